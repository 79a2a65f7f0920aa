"""A bundle as a stream of bytes: a tar that is written and read once, front to back.

The reader extracts nothing by a name in the archive. It takes the plain files that the manifest
lists, in that order, and refuses all else. `tarfile` codes the headers, but does not walk them: it
takes a cut-off archive for a finished one, and holds extended headers of any size in memory.
"""

import hashlib
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from llamadeploy.artifacts.bundle import manifest as manifests
from llamadeploy.artifacts.bundle.manifest import CHECKSUMS, MANIFEST, File, Manifest, damaged
from llamadeploy.errors import Failure

CHUNK = 1 << 20
_BLOCK = tarfile.BLOCKSIZE
_END = bytes(2 * _BLOCK)
_LARGEST_MANIFEST = 4 << 20
_LONGEST_NAME = 4096


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK):
        yield chunk


class Writer:
    def __init__(self, stream: IO[bytes], manifest: Manifest) -> None:
        self._stream = stream
        self._time = int(manifest.created.timestamp())
        self.size = 0
        text = manifest.text()
        for name, content in ((MANIFEST, text), (CHECKSUMS, manifest.checksums(text))):
            self._member(name, len(content), [content], lambda count: None)

    def add(self, path: str, file: File, source: IO[bytes], advance: Callable[[int], None]) -> None:
        if self._member(path, file.size, chunks(source), advance) != file.sha256:
            raise Failure(
                "model-corrupt",
                f"{source.name} has changed since it was hashed.",
                "If it was being written, run the command again. Otherwise fetch it anew.",
            )

    def finish(self) -> None:
        self._write(_END)
        self._stream.flush()

    def _member(
        self, name: str, size: int, content: Iterable[bytes], advance: Callable[[int], None]
    ) -> str:
        header, digest = tarfile.TarInfo(name), hashlib.sha256()
        header.size, header.mtime = size, self._time
        self._write(header.tobuf(tarfile.GNU_FORMAT, "utf-8"))
        for chunk in content:
            self._write(chunk)
            digest.update(chunk)
            advance(len(chunk))
        self._write(bytes(-size % _BLOCK))
        return digest.hexdigest()

    def _write(self, data: bytes) -> None:
        self._stream.write(data)
        self.size += len(data)


class Reader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._started = False
        text = self._small(MANIFEST)
        self.manifest = manifests.parse(text)
        if self._small(CHECKSUMS) != self.manifest.checksums(text):
            raise damaged(f"its {MANIFEST} does not match its {CHECKSUMS}")

    def content(self, path: str, file: File, advance: Callable[[int], None]) -> Iterator[bytes]:
        """The next file. It is known to be sound only when this has run to its end."""
        if self._expect(path) != file.size:
            raise damaged(f"{path} is not of the size that is listed")
        digest = hashlib.sha256()
        for chunk in self._body(file.size):
            digest.update(chunk)
            yield chunk
            advance(len(chunk))
        if digest.hexdigest() != file.sha256:
            raise damaged(f"{path} does not match its checksum")

    def finish(self) -> None:
        if header := self._header():
            raise damaged(f"it holds {header.name!r}, beyond what is listed")
        # `tar` itself pads its archives further.
        if any(self._read(_BLOCK)) or any(chunk.strip(b"\0") for chunk in chunks(self._stream)):
            raise damaged("something follows its end")

    def _small(self, name: str) -> bytes:
        if not 0 <= (size := self._expect(name)) <= _LARGEST_MANIFEST:
            raise damaged(f"its {name} is too large")
        return b"".join(self._body(size))

    def _expect(self, name: str) -> int:
        header = self._header()
        if not header:
            raise damaged(f"it lacks {name}")
        if header.name != name:
            raise damaged(f"it holds {header.name!r} where {name} should be")
        if header.type != tarfile.REGTYPE:
            raise damaged(f"{name} is not a plain file")
        return header.size

    def _header(self) -> tarfile.TarInfo | None:
        header = self._block()
        if header and header.type == tarfile.GNUTYPE_LONGNAME and 0 < header.size <= _LONGEST_NAME:
            name = b"".join(self._body(header.size)).rstrip(b"\0")
            if header := self._block():
                header.name = name.decode(errors="replace")
        return header

    def _block(self) -> tarfile.TarInfo | None:
        first, self._started = not self._started, True
        try:
            block = self._read(_BLOCK)
            return tarfile.TarInfo.frombuf(block, "utf-8", "replace") if any(block) else None
        except (tarfile.HeaderError, Failure) as error:
            if first:
                fix = "If it was compressed, pipe it in: zcat FILE | llamadeploy bundle load -"
                raise Failure("bundle-damaged", "This is not a bundle.", fix) from error
            if isinstance(error, Failure):
                raise
            raise damaged("a header in it can't be read") from error

    def _body(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, CHUNK):
            yield self._read(min(CHUNK, size - start))
        if any(self._read(-size % _BLOCK)):
            raise damaged("the padding after a file is not blank")

    def _read(self, count: int) -> bytes:
        pieces = []
        while count:
            if not (piece := self._stream.read(count)):
                raise damaged("it is truncated")
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)
