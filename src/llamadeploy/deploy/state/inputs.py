"""What a release was made from. `export` prints it, and a dry run shows how it would change."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from llamadeploy.support.files import short_hash

_LARGEST_TO_HASH = 1 << 20


class ModelInputs(BaseModel, frozen=True):
    name: str
    values: dict[str, Any]  # its profile, with `extends` and --set applied
    wishes: tuple[str, ...] = ()
    built_in: bool = False  # it is that built-in profile, with any overrides
    overridden: tuple[str, ...] = ()  # dotted keys
    # The stamps of the files that it was read from, and of those that it names, by their paths.
    profile_files: dict[str, str] = {}
    named_files: dict[str, str] = {}


class Inputs(BaseModel, frozen=True):
    models: tuple[ModelInputs, ...]
    # The settings that a release does not keep as options: variables and the config file, mostly.
    settings: dict[str, Any] = {}
    # A router's options.
    models_max: int | None = None
    sleep_idle: int | None = None
    file: str | None = None  # the file of deployments that made it

    def restamped(self, paths: Collection[str]) -> "Inputs":
        """For a server that has opened those files anew."""
        models = []
        for model in self.models:
            now = {path: stamp(Path(path)) for path in model.named_files if path in paths}
            models.append(model.model_copy(update={"named_files": model.named_files | now}))
        return self.model_copy(update={"models": tuple(models)})

    def changed_profiles(self) -> list[str]:
        """The profiles' files that have been edited or removed since."""
        stamps = {path: was for model in self.models for path, was in model.profile_files.items()}
        return [path for path, was in stamps.items() if stamp(Path(path)) != was]


def stamp(path: Path) -> str:
    """Words for a file's content. A small one is hashed, so that a checkout is no change."""
    with suppress(OSError, ValueError):
        if not path.is_file():
            return "a folder" if path.is_dir() else "missing"
        if (found := path.stat()).st_size <= _LARGEST_TO_HASH:
            return f"content {short_hash(path.read_bytes(), 8)}"
        written = datetime.fromtimestamp(found.st_mtime, timezone.utc)
        return f"{found.st_size:,} bytes of {written:%Y-%m-%d %H:%M:%S.%f} UTC"
    return "unreadable"
