"""From the paths that a server saw to the paths on this machine."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from llamadeploy.profile.imports.imported import OR_RUNNING, Given, Imported
from llamadeploy.support.paths import absolute, expand

VOLUMES = Path("/var/lib/docker/volumes")  # unless the engine's data-root was moved
DRIVE = re.compile(r"[A-Za-z]:(?=[\\/])")
_PATH = ("/usr/local/bin", "/usr/bin", "/bin")


def volume(name: str) -> Path:
    return VOLUMES / name / "_data"


@dataclass
class Mounts:
    base: Path  # what relative paths on this machine count from
    folders: dict[str, Path] = field(default_factory=dict)  # inside -> here
    workdir: str | None = None  # a container's, where every path is known to be a container's
    unknown_folder: str | None = None  # why a relative path can't be followed
    copied: list[tuple[str, Path]] = field(default_factory=list)  # into the image; the last wins
    beside: Path | None = None  # the folder of the file that is imported

    @property
    def folder(self) -> Path:
        """The server's working folder, as it saw it."""
        return Path(self.workdir or self.base)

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
        return self.base / expand(_from_windows(given.value))

    def programs(self, text: str, *, guess: bool = True) -> list[Path]:
        """Where on this machine a program's file may be."""
        found: list[Path] = []
        if "\0" in text or (self.unknown_folder and not text.startswith(("/", "~"))):
            return found
        if self.workdir:
            folders = (self.workdir,) if "/" in text else _PATH
            found += filter(None, (self._mapped(posixpath.join(each, text)) for each in folders))
        elif "/" in text:
            found.append(self.base / expand(text))
        if guess and self.beside and text.endswith(".sh"):
            found.append(self.beside / Path(text).name)
        return found

    def on_host(self, given: Given, out: Imported) -> Path:
        self._require_folder(given)
        if (linux := _from_windows(given.value)) != given.text:
            out.warn(given, "This is a Windows path, which is read as WSL has it, under /mnt.")
            given = given.but(linux)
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
        if self.unknown_folder and not given.value.startswith(("/", "~")):
            raise given.refuse(f"it is a relative path, and {self.unknown_folder}", OR_RUNNING)

    def _mapped(self, text: str) -> Path | None:
        inside = PurePosixPath(posixpath.normpath(text))
        for parent in (inside, *inside.parents):
            if folder := self.folders.get(str(parent)):
                return folder / inside.relative_to(parent)
        for target, source in reversed(self.copied):
            if inside.is_relative_to(target) and os.path.exists(  # noqa: PTH110
                path := source / inside.relative_to(target)
            ):
                return path
        return None

    def _absolute(self, text: str, given: Given) -> Path:
        try:
            return absolute(text, self.base)
        except (OSError, RuntimeError, ValueError) as error:  # such as a loop of links
            raise given.refuse(f"{text!r:.80} is no usable path", "Correct it.") from error


def _from_windows(text: str) -> str:
    if DRIVE.match(text):
        return f"/mnt/{text[0].lower()}{text[2:]}".replace("\\", "/")
    return text.replace("\\", "/") if re.fullmatch(r"\.\.?\\.*|[^/]+\.gguf", text) else text
