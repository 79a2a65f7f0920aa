"""What a user wrote, with the place of each value, so that an error can name it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, get_args

import webencodings
from pydantic import BaseModel, ValidationError

from llamadeploy.errors import InvalidInput, suggest

Key = tuple[str | int, ...]
MAX_BYTES = 256 * 1024
# How `read_text` keeps a byte that is not UTF-8. Its code page can't be known, so only a
# comment may hold one.
STRAY_BYTE = re.compile(r"[\udc80-\udcff]")
NOT_UTF8 = ("not UTF-8", "Save it as UTF-8.")


class Unquoted(str):
    """A scalar written without quotes, which YAML would have read as a number or a boolean."""


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    # How each path that has been made absolute was written.
    spellings: dict[str, str] = field(default_factory=dict, kw_only=True)

    def place(self, key: Key) -> str:
        """Where `key` was set, or else its nearest parent."""
        while key and key not in self.places:
            key = key[:-1]
        return self.places.get(key, "input")

    def part(self, key: Key, values: dict[str, Any]) -> "Document":
        """Values that were written at `key`, as a document of their own."""
        within = {
            at[len(key) :]: place for at, place in self.places.items() if at[: len(key)] == key
        }
        kept = {at: place for at, place in within.items() if at and at[0] in values}
        return Document(values, kept | {(): self.place(key)})

    def put(self, name: str, value: object, place: str) -> None:
        self.values[name] = value
        self.places = {key: at for key, at in self.places.items() if key[:1] != (name,)}
        self.places[(name,)] = place


def flattened(values: Mapping[str, Any], within: Key = ()) -> dict[Key, Any]:
    """Each value that is not a mapping, by the keys that lead to it."""
    found: dict[Key, Any] = {}
    for name, value in values.items():
        key = (*within, name)
        found |= flattened(value, key) if isinstance(value, dict) else {key: value}
    return found


def decode(chunks: Iterable[bytes], errors: str) -> Iterator[str]:
    """Bytes as text: UTF-8, or the UTF-16 that a byte-order mark declares."""
    pieces, _ = webencodings.iter_decode(chunks, webencodings.UTF8, errors)
    return cast(Iterator[str], pieces)  # its stub is wider than what it yields


def read_text(path: Path, cause: str) -> str:
    """A small file's text. The caller refuses each value that holds a STRAY_BYTE."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(cause, f"{path}: {error.strerror}.", "Check the path.") from error
    if len(raw) > MAX_BYTES:
        raise InvalidInput(
            cause, f"{path} is over {MAX_BYTES // 1024} KiB.", "Give the path of a text file."
        )
    try:
        return "".join(decode([raw], "surrogateescape"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, len(raw) - len(error.object) + error.start) + 1
        raise InvalidInput(cause, f"{path}:{line}: damaged UTF-16.", "Save it as UTF-8.") from error


def explain(
    error: ValidationError, schema: type[BaseModel], document: Document, cause: str, hint: str
) -> InvalidInput:
    """The first fault that pydantic found, as the place, the key and the fix."""
    faults = error.errors()
    # A misspelt key also makes the right one missing; the misspelling is the better news.
    fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
    key = fault["loc"]
    name = ".".join(str(part) for part in key)
    place = document.place(key)
    if fault["type"] == "extra_forbidden":
        fix = suggest(str(key[-1]).lower().replace("-", "_"), _keys_beside(schema, key), hint)
        return InvalidInput(cause, f"{place}: unknown key `{name}`.", fix)
    if fault["type"] == "missing":
        return InvalidInput(cause, f"{place}: `{name}` is missing.", f"Add `{name}`. {hint}")
    problem = _PLAIN_WORDS.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    problem = problem.replace("Input should", "should").rstrip(".")
    if not name:
        return InvalidInput(cause, f"{place}: {problem}.", hint)
    secret = any(key[0] == known and not it.repr for known, it in schema.model_fields.items())
    shown = isinstance(fault["input"], str | int) and not secret
    given = f" is {fault['input']!r:.80}, but" if shown else ""
    return InvalidInput(cause, f"{place}: `{name}`{given} {problem}.", f"Correct `{name}`. {hint}")


_PLAIN_WORDS = {
    "int_parsing": "should be a whole number",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
    "tuple_type": "should be a list, such as [a, b]",
    "model_type": "should hold keys and values",
    "dict_type": "should hold keys and values",
    "string_type": "should be text",
    "string_unicode": "should be valid UTF-8",
    "path_type": "should be a path",
    "string_too_short": "should not be empty",
}


def _keys_beside(schema: type[BaseModel], key: Key) -> list[str]:
    fields: Mapping[str, Any] = schema.model_fields
    for part in key[:-1]:
        if isinstance(part, str) and part in fields:
            fields = _fields_within(fields[part].annotation)
    return list(fields)


def _fields_within(annotation: Any) -> Mapping[str, Any]:
    if hasattr(annotation, "model_fields"):
        return dict(annotation.model_fields)
    return next(filter(None, map(_fields_within, get_args(annotation))), {})
