"""What one deployment is to be."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llamadeploy.errors import Failure
from llamadeploy.profile.loader import Loaded
from llamadeploy.settings import Settings


@dataclass(frozen=True)
class Entry:
    settings: Settings  # with its name
    models: tuple[Loaded, ...]
    is_router: bool = False
    models_max: int | None = None
    hosts: tuple[str, ...] = ()  # none: this machine
    place: str = ""  # its line
    # The settings that are paths, as they were written: on another machine they may be its own.
    spellings: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        return self.settings.name

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            failure.message = f"{self.place}: `{self.name}`: {failure.message}"
            raise

    def declaring(self, **changes: Any) -> "Entry":
        """The same, with other values in its `Declared`."""
        assert self.settings.declared
        declared = replace(self.settings.declared, **changes)
        return replace(self, settings=self.settings.declaring(declared))
