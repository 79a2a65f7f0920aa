"""The assignments in a .env file."""

import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from dotenv.parser import parse_stream

from llamadeploy.profile.imports import variables
from llamadeploy.profile.imports.imported import CAUSE, Given
from llamadeploy.support import userfile


@dataclass
class EnvFile:
    assignments: list[tuple[str, Given]] = field(default_factory=list)
    referred_to: set[str] = field(default_factory=set)  # by the values of later lines
    first: variables.Lookup | None = None  # what wins over its own lines, as for Compose

    def lookup(self, name: str) -> str | None:
        if self.first and (value := self.first(name)) is not None:
            return value
        for key, given in reversed(self.assignments):
            if key == name:
                self.referred_to.add(name)
                if given.problem:
                    raise variables.Unexpandable(given.problem)
                return given.text
        return os.environ.get(name)

    def expanded(self, given: Given) -> Given:
        try:
            text = variables.expand(given.text, self.lookup)
        except variables.Unexpandable as error:
            return Given("", given.place, str(error))
        if len(text) > userfile.MAX_BYTES:  # each line may double the one before
            return Given("", given.place, "it expands to too long a text")
        return given.but(text)


def read(path: Path, *, expands: bool = True, first: variables.Lookup | None = None) -> EnvFile:
    """Read a .env file. No error quotes its line, which may hold a secret."""
    text = userfile.read_text(path, CAUSE)
    if first:  # Compose also takes `KEY: value`, and a name alone
        text = re.sub(r"(?m)^(\w+):[ \t]", r"\1=", re.sub(r"(?m)^\w+[ \t\r]*$", "", text))
    return _parse(text, path, EnvFile(first=first), expands=expands)


def read_for_systemd(path: Path) -> EnvFile:
    """There `;` starts a comment too, a backslash joins lines, and nothing is expanded."""

    def joined(lines: re.Match[str]) -> str:  # and the lines below keep their numbers
        return re.sub(r"\\\r?\n", "", lines[0]) + "\n" * lines[0].count("\n")

    text = re.sub(r"(?m)^[ \t]*[#;].*", "", userfile.read_text(path, CAUSE))
    return _parse(re.sub(r"(?m)^(.*\\\r?\n)+.*", joined, text), path, EnvFile(), expands=False)


def _parse(text: str, path: Path, found: EnvFile, *, expands: bool) -> EnvFile:
    for binding in parse_stream(io.StringIO(text)):
        source = binding.original.string
        # The parser counts from the blank lines before it.
        blank = source[: len(source) - len(source.lstrip())]
        line = binding.original.line + len(re.findall(r"\r\n|\r|\n", blank))
        given = Given(binding.value or "", f"{path}:{line}")
        if binding.key is None and not binding.error:
            continue
        if userfile.STRAY_BYTE.search(source if binding.error else f"{binding.key}{binding.value}"):
            raise given.refuse(*userfile.NOT_UTF8)
        if binding.value is None or not re.fullmatch(r"[\w.-]+", binding.key or ""):
            if "\0" in source:  # as in UTF-16 with no mark
                raise given.refuse(*userfile.NOT_UTF8)
            fix = "Close any quote, and start a comment with #."
            raise given.refuse("not a KEY=value line", fix)
        literal = not expands or source.partition("=")[2].lstrip().startswith("'")
        found.assignments.append((binding.key or "", given if literal else found.expanded(given)))
    return found
