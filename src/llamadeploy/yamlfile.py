"""YAML that people write: profiles and the config file.

Scalars are kept as text and typed by the schema that reads them, so `on`, `1e3` and an all-digit
commit mean what their key needs. Every value remembers where it stood, for error messages.
"""

from pathlib import Path
from typing import Any

import yaml

from llamadeploy.errors import InvalidInput
from llamadeploy.userfile import Document, Key, Unquoted, read_text

MAX_VALUES = 10_000  # counted after aliases are expanded
MAX_DEPTH = 20


def read(path: Path, cause: str) -> Document:
    reader = _Reader(str(path), cause)
    values = reader.parse(read_text(path, cause))
    if not isinstance(values, dict | None):
        raise InvalidInput(cause, f"{path} is not a set of keys.", "Write `key: value` lines.")
    return Document(values or {}, {**reader.places, (): str(path)})


def parse_value(text: str, origin: str, cause: str) -> Any:
    """One YAML value, such as a list on the command line."""
    return _Reader(origin, cause).parse(text)


class _Reader:
    def __init__(self, origin: str, cause: str) -> None:
        self.origin = origin
        self.cause = cause
        self.places: dict[Key, str] = {}

    def parse(self, text: str) -> Any:
        try:
            node = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = " ".join(filter(None, [error.context, error.problem]))
            tab = "'\\t'" in problem
            raise self._refuse(
                mark.line if mark else 0,
                "YAML allows no tab here" if tab else f"not valid YAML: {problem}",
                "Use spaces." if tab else "Check the indent, and quote values that hold `: `.",
            ) from error
        except (yaml.YAMLError, RecursionError) as error:
            raise self._refuse(0, "not a YAML text", "Give a plain text file.") from error
        return None if node is None else self._value(node, ())

    def _value(self, node: yaml.Node, key: Key, line: int | None = None) -> Any:
        line = node.start_mark.line if line is None else line
        if len(self.places) > MAX_VALUES or len(key) > MAX_DEPTH:
            raise self._refuse(
                line,
                f"over {MAX_VALUES} values or {MAX_DEPTH} levels, with aliases expanded",
                "Look for an alias that repeats or contains itself.",
            )
        self.places[key] = f"{self.origin}:{line + 1}"
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if node.tag.endswith(":null"):
            return None
        return node.value if node.tag.endswith(":str") else Unquoted(node.value)

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in node.value:
            line = name.start_mark.line
            if not isinstance(name, yaml.ScalarNode):
                raise self._refuse(line, "a key must be a word", "Quote values that start with {.")
            if name.value in values:
                raise self._refuse(line, f"`{name.value}` is set twice", "Keep one of the two.")
            values[name.value] = self._value(value, (*key, name.value), line)
        return values

    def _refuse(self, line: int, problem: str, fix: str) -> InvalidInput:
        return InvalidInput(self.cause, f"{self.origin}:{line + 1}: {problem}.", fix)
