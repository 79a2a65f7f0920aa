"""The local files that go along with a command."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.ops.remote.agent.store import KEY_LENGTH
from llamadeploy.ops.remote.agent.wire import CHUNK, PLACEHOLDER, Upload, UploadedFile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.support import files, paths
from llamadeploy.support.files import short_hash
from llamadeploy.weights import ollama
from llamadeploy.weights.check import check_file, require_file
from llamadeploy.weights.fetch import sha256_of
from llamadeploy.weights.source import shard_names

_Source = Path | bytes


def require_absolute(text: str, missing: Path) -> None:
    """Refuse a path that is not here, unless it is written so that it can be a host's own."""
    if not text.startswith(("/", "~")):
        fix = "Check the path. To name a file on the box, start it with / or a quoted ~."
        raise InvalidInput("invalid-usage", f"{missing} does not exist.", fix)


class Uploads:
    """Collects the files to send. Each `add` returns what stands for the copy's path in a job.

    With `for_a_look`, nothing stays on the host, and only the headers of weights are sent.
    """

    def __init__(self, reporter: Reporter = SILENT, *, for_a_look: bool = False) -> None:
        self.reporter = reporter
        self.by_key: dict[str, Upload] = {}
        self.sources: dict[tuple[str, str], _Source] = {}  # by upload and name
        self._for_a_look = for_a_look

    def is_here(self, text: str, base: Path) -> bool:
        """Whether a file is local. If not, a path that starts at `/` or `~` is the host's own."""
        if os.path.lexists(base / paths.expand(text)):
            return True
        require_absolute(text, base / text)
        self.reporter.step(f"{text} is not on this machine, so it is taken to be on the box")
        return False

    def from_ollama(self, source: str) -> str:
        """The file that Ollama holds here. If it holds none, the name is left to the host."""
        try:
            return str(ollama.model_file(source))
        except ValueError:
            self.reporter.step(f"{source} is not on this machine, so it is taken to be on the box")
            return source

    def add_weights(self, path: Path, role: str) -> str:
        shards = [path.with_name(name) for name in shard_names(path.name)]
        for shard in shards:
            require_file(shard, role, split=len(shards) > 1)
        # First, as a bad file is not worth sending.
        heads = [check_file(shard).data_start for shard in shards]
        items = [(self._item(shard, shard.name, 0o644), shard) for shard in shards]
        if self._for_a_look:
            items = [
                (replace(item, head=min(head, item.size)), shard)
                for (item, shard), head in zip(items, heads, strict=True)
            ]
        return f"{self._add(items)}/{path.name}"

    def add_folder(self, path: Path, by_name: Mapping[str, Path]) -> str:
        self.reporter.step(f"{path} goes along as it is now, with its {len(by_name)} files")
        top = "folder"  # below the upload's own, which holds a lock
        items = [(self._item(file, f"{top}/{name}", 0o644), file) for name, file in by_name.items()]
        return f"{self._add(items)}/{top}"

    def add_file(
        self, path: Path, *, stays: bool = True, name: str | None = None, mode: int = 0o600
    ) -> str:
        if not path.is_file():
            fix = "Name a file here, or by its full path a file that only the box has."
            raise InvalidInput("invalid-usage", f"{path} is not a file.", fix)
        item = self._item(path, name or path.name, mode)
        return f"{self._add([(item, path)], stays=stays)}/{item.name}"

    def add_text(self, name: str, text: str) -> str:
        content = text.encode()
        item = UploadedFile(name, len(content), hashlib.sha256(content).hexdigest(), 0o600)
        return f"{self._add([(item, content)])}/{name}"

    def beside(self, copy: str) -> str:
        """A copy's path as seen from another copy, which is the same on every host."""
        return f"../{copy.removeprefix(PLACEHOLDER)}"

    def original_of(self, path: str) -> str:
        """The local file of which a host's path is the copy, or else that path."""
        found = re.fullmatch(f"/.*/([0-9a-f]{{{KEY_LENGTH}}})/(.+)", path)
        source = self.sources.get((found[1], found[2])) if found else None
        return str(source) if isinstance(source, Path) else path

    def key_of(self, copy: str) -> str:
        return copy.removeprefix(PLACEHOLDER).partition("/")[0]

    def _add(self, items: Sequence[tuple[UploadedFile, _Source]], *, stays: bool = True) -> str:
        """Add files that share a folder, and return what stands for its path."""
        key = short_hash(repr([(item.name, item.sha256) for item, _ in items]), KEY_LENGTH)
        self.sources |= {(key, item.name): source for item, source in items}
        self.by_key[key] = Upload(key, [item for item, _ in items], stays and not self._for_a_look)
        return PLACEHOLDER + key

    def _item(self, path: Path, name: str, mode: int) -> UploadedFile:
        """Describe a file. A large one's hash is remembered until it changes."""
        stat = path.stat()
        place = short_hash(bytes(path.resolve()), 32)
        note = paths.cache_dir() / "hashes" / place
        seen = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
        with suppress(OSError, ValueError):
            if (noted := note.read_text()).startswith(seen):
                return UploadedFile(name, stat.st_size, noted.removeprefix(seen), mode)
        digest = sha256_of(path, name, self.reporter)
        if stat.st_size > CHUNK and name == path.name:
            with suppress(OSError):
                files.write_atomic(note, seen + digest)
        return UploadedFile(name, stat.st_size, digest, mode)
