"""From the paths that a server saw to the paths on this machine."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from llamadeploy.profile.imports.imported import OR_RUNNING, Given, Imported
from llamadeploy.support.paths import absolute, expand

VOLUMES = Path("/var/lib/docker/volumes")  # unless the engine's data-root was moved


def volume(name: str) -> Path:
    return VOLUMES / name / "_data"


@dataclass
class Mounts:
    base: Path  # what relative paths on this machine count from
    folders: dict[str, Path] = field(default_factory=dict)  # inside -> here
    workdir: str | None = None  # a container's, where every path is known to be a container's
    unknown_folder: str | None = None  # why a relative path can't be followed

    def enter(self, folder: Given) -> None:
        """Let relative paths count from this folder, which is a container's if we are in one."""
        self.unknown_folder = folder.problem
        if self.workdir:
            self.workdir = folder.text
        else:
            self.base = Path(folder.text)

    def here(self, given: Given) -> Path:
        """A path that is known to be this machine's."""
        self._require_folder(given)
        return self.base / expand(given.value)

    def on_host(self, given: Given, out: Imported) -> Path:
        self._require_folder(given)
        text = posixpath.join(self.workdir or "", given.value)
        path = self._mapped(text)
        if not path:
            if self.workdir:
                out.warn(given, f"{text} is in no mount, so it may exist only inside the image.")
            return self._absolute(text if self.workdir else given.value, given)
        # A link that was made to work inside the container dangles outside it.
        dangles = os.path.islink(path) and not os.path.exists(path)  # noqa: PTH110, PTH114
        if dangles and (target := self._mapped(str(path.readlink()))):
            path = target
        path = self._absolute(str(path), given)
        out.note(given, f"The container's {text} is {path} here.")
        if path.is_relative_to(VOLUMES):
            out.warn(given, f"{path} is in a Docker volume: it takes root, and goes with it.")
        return path

    def caches(self) -> list[Path]:
        """Where the old server may have kept what it downloaded."""
        return [path for inside, path in self.folders.items() if "cache" in inside]

    def _require_folder(self, given: Given) -> None:
        if re.match(r"[A-Za-z]:[\\/]|\.\\", given.value):
            raise given.refuse("it is a Windows path", "Write the file's path on this machine.")
        if self.unknown_folder and not given.value.startswith(("/", "~")):
            raise given.refuse(f"it is a relative path, and {self.unknown_folder}", OR_RUNNING)

    def _mapped(self, text: str) -> Path | None:
        inside = PurePosixPath(posixpath.normpath(text))
        for parent in (inside, *inside.parents):
            if folder := self.folders.get(str(parent)):
                return folder / inside.relative_to(parent)
        return None

    def _absolute(self, text: str, given: Given) -> Path:
        try:
            return absolute(text, self.base)
        except (OSError, RuntimeError, ValueError) as error:  # such as a loop of links
            raise given.refuse(f"{text!r:.80} is no usable path", "Correct it.") from error
