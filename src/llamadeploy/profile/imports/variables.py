"""`$NAME` and `${NAME:-default}`, as Compose and .env files have them. Nothing is ever run."""

import re
import shlex
from collections.abc import Callable

from llamadeploy.profile.imports.imported import Given

Lookup = Callable[[str], str | None]

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_WITHIN = r"[^{}]*"
for _ in range(3):  # levels of nesting, as in ${A:-${B}}
    _WITHIN = rf"(?:[^{{}}]|\{{{_WITHIN}\}})*"
_REFERENCE = rf"\$\$|\$(?:{NAME}|\{{{_WITHIN}\}}|\{{)"
HOLDS_A_COMMAND = "it holds a command, and llamadeploy runs none"
ONLY_PLAIN = "only $NAME, ${NAME} and ${NAME:-default} can be expanded"
_PARTS = re.compile(rf"({NAME}|[0-9])(?:(:?)([-+?])(.*))?", re.DOTALL)


class Unexpandable(Exception):
    """A reference has no value that we can know. The message is worded to follow a place."""


def expand(text: str, lookup: Lookup) -> str:
    return re.sub(rf"{_REFERENCE}|\$\(|`", lambda found: _value(found[0], lookup), text)


class Unknowns:
    """Marks for references with no value, so that each spoils only the word that it lands in."""

    def __init__(self) -> None:
        self._found: list[tuple[str, str]] = []

    def mark(self, reference: str, problem: str) -> str:
        self._found.append((reference, problem))
        return f"\0{len(self._found) - 1}\0"

    def expand(self, text: str, lookup: Lookup, where: str = "") -> str:
        """The text with each reference's value, or its mark. `where` says where it was sought."""

        def value(found: re.Match[str]) -> str:
            try:
                return _value(found[0], lookup)
            except Unexpandable as error:
                return self.mark(found[0], f"{error}{where}")

        return re.sub(_REFERENCE, value, text)

    def given(self, text: str, place: str) -> Given:
        problem = None
        for number, (reference, why) in enumerate(self._found):
            if (mark := f"\0{number}\0") in text:
                text, problem = text.replace(mark, reference), problem or why
        return Given(text, place, problem)

    def words(self, text: str, place: str) -> list[Given]:
        """Split a command that no shell reads: only quotes and backslashes count."""
        try:
            words = shlex.split(re.sub(r"\\[^\S\n]*(\n|\Z)", " ", text))
        except ValueError as error:
            raise Given("", place).refuse("a quote is not closed", "Close it.") from error
        return [self.given(word, place) for word in words]


def _value(reference: str, lookup: Lookup) -> str:
    if reference == "$$":
        return "$"
    if reference in ("$(", "`"):
        raise Unexpandable(HOLDS_A_COMMAND)
    parts = _PARTS.fullmatch(reference[2:-1] if reference[1] == "{" else reference[1:])
    if not parts:
        raise Unexpandable(ONLY_PLAIN)
    name, colon, operator, other = parts.groups()
    value = lookup(name)
    if colon and not value:
        value = None
    if operator == "+":
        return "" if value is None else expand(other, lookup)
    if value is not None:
        return value
    if operator == "-":
        return expand(other, lookup)
    # They would put nothing there, and so make another path or number out of it.
    raise Unexpandable(f"${name} is not set")
