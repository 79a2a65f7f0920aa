"""A value in another program's YAML file, which knows its line and refuses the wrong shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports.imported import CAUSE, Given
from llamadeploy.support import yamlfile
from llamadeploy.support.userfile import Document, Key


@dataclass(frozen=True)
class Node:
    document: Document
    key: Key
    value: Any  # None if it is not there

    @classmethod
    def read(cls, path: Path) -> "Node":
        document = yamlfile.read(path, CAUSE)
        return cls(document, (), document.values)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, name: str) -> "Node":
        return Node(self.document, (*self.key, name), self._mapping().get(name))

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    @property
    def here(self) -> Given:
        return Given("", self.document.place(self.key))

    @property
    def given(self) -> Given:
        if isinstance(self.value, dict | list):
            raise self._should_be("text")
        return self.here.but(str(self.value or ""))

    def items(self) -> list[tuple[str, "Node"]]:
        return [(name, self[name]) for name in self._mapping()]

    def each(self) -> list["Node"]:
        """The items of a list. One value stands for a list of one."""
        if not isinstance(self.value, list):
            return [self] if self else []
        return [Node(self.document, (*self.key, n), item) for n, item in enumerate(self.value)]

    def refuse(self, problem: str, fix: str) -> InvalidInput:
        return self.here.refuse(problem, fix)

    def _mapping(self) -> dict[str, Any]:
        if not isinstance(self.value, dict | None):
            raise self._should_be("keys and values")
        return self.value or {}

    def _should_be(self, shape: str) -> InvalidInput:
        return self.refuse(f"`{'.'.join(map(str, self.key))}` should be {shape}", "Correct it.")
