"""Shell text as simple commands, and their words as parts. Nothing is expanded here.

Not shlex, which forgets what was quoted and so can't tell `$HOME` from `'$HOME'`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports.imported import Given
from llamadeploy.profile.imports.variables import HOLDS_A_COMMAND, NAME, ONLY_PLAIN

ASSIGNMENT = re.compile(rf"({NAME})(\[[^\]]*\])?(\+?)=")
# A paste may add spaces after a backslash, or join the lines.
_GAP = re.compile(r"[^\S\n]+|\\[^\S\n]*\n|\\(?=\s|\Z)|#[^\n]*")
_BEFORE_A_FLAG = re.compile(r"\n(?:\s|#[^\n]*\n)*(?=--?[A-Za-z][\w-]*(?:[\s=]|\Z))")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|\(\s*\)|\((?!\()|&(?!>)|[\n;|)]")
_HERE_DOCUMENT = re.compile(r"""<<-?[^\S\n]*['"\\]?([\w.-]+)['"]?""")
_REDIRECTION = re.compile(r"[\d&]?(?:<<<|>>|[<>][&|]?)[^\S\n]*")
_END_OF_WORD = re.compile(r"[\s;&|<>()]|\\(?= +-|[^\S\n]+\n|\Z)|\Z")
_PARAMETER = re.compile(rf"{NAME}|[0-9@*#?$!]")
_IN_BRACES = re.compile(rf"({NAME}|[0-9]+|[@*])(:?[-+?=]|(?=\}}))")
_QUOTE, _BRACE = re.compile('"'), re.compile(r"\}")
_WINDOWS_PATH = re.compile(r"([A-Za-z]:|\.\.?)\\[\w.][^\s\"']*")  # whose backslashes escape nothing
_DEEPEST = 20


@dataclass(frozen=True)
class Part:
    """Text, or else a reference or a command as it was written."""

    text: str
    quoted: bool
    name: str = ""  # of the variable that it refers to
    operator: str = ""  # such as `:-`, before `other`
    other: tuple["Part", ...] = ()
    problem: str | None = None  # why it has no plain value


@dataclass(frozen=True)
class Word:
    written: str
    parts: tuple[Part, ...]
    place: str
    detached: bool = False  # a flag on a new line, with no backslash before it


def simple_commands(text: str, origin: str) -> Iterator[tuple[list[Word], str]]:
    """Each command's words, less its redirections, and the operator that ends it."""
    return _Scanner(text.removeprefix("\ufeff").replace("\r\n", "\n"), origin).commands()


class _Scanner:
    def __init__(self, text: str, origin: str) -> None:
        self.text, self.origin = text, origin
        self.at = self.depth = 0
        self.line, self.counted = 1, 0
        self.documents: list[str] = []  # the words that end the here-documents after this line

    def commands(self) -> Iterator[tuple[list[Word], str]]:
        words: list[Word] = []
        last, detached = "", False
        while self.at < len(self.text):
            if self._take(_GAP) or self._redirection():
                continue
            if words and not self.documents and self._take(_BEFORE_A_FLAG):
                detached = True
            elif found := self._take(_OPERATOR):
                operator = re.sub(r"\(\s*\)", "()", found[0])
                if operator == "\n":
                    self._skip_documents()
                if words or operator != "\n" or last not in ("&&", "||", "|"):
                    yield words, operator
                    words, last = [], operator
            else:
                words.append(self._word(detached))
                detached = False
        yield words, "\n"

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def _place(self) -> str:
        self.line += self.text.count("\n", self.counted, self.at)
        self.counted = self.at
        return f"{self.origin}:{self.line}"

    def _refuse(self, problem: str, fix: str = "Give the whole command.") -> InvalidInput:
        return Given("", f"{self.origin}:{self.line}").refuse(problem, fix)

    def _redirection(self) -> bool:
        if found := self._take(_HERE_DOCUMENT):
            self.documents.append(found[1])
        elif found := self._take(_REDIRECTION):
            self._word(detached=False)
        return bool(found)

    def _skip_documents(self) -> None:
        while self.documents:
            last = re.escape(self.documents.pop(0))
            self._take(re.compile(rf"(?ms).*?(^\t*{last}$|\Z)"))

    def _word(self, detached: bool) -> Word:
        start, place = self.at, self._place()
        if (mark := self.text[start : start + 1]) and mark in "“”‘’–—":  # noqa: RUF001
            raise self._refuse(f"{mark} is a typographic mark", "Type plain quotes and dashes.")
        if path := self._take(_WINDOWS_PATH):
            return Word(path[0], (Part(path[0], True),), place, detached)
        parts = self._parts(_END_OF_WORD, quoted=False)
        before = self.text[start : self.at]
        assigns = ASSIGNMENT.fullmatch(before)
        if self.text.startswith("(", self.at) and (assigns or not before):
            problem = "it is an array" if assigns else HOLDS_A_COMMAND
            parts.append(Part(self._brackets(), False, problem=problem))
        return Word(self.text[start : self.at], tuple(parts), place, detached)

    def _parts(self, end: re.Pattern[str], *, quoted: bool) -> list[Part]:
        """The parts up to `end`, which is left unread."""
        self._descend()
        parts: list[Part] = []
        while not end.match(self.text, self.at):
            parts += self._next(quoted)
        self.depth -= 1
        return parts

    def _descend(self) -> None:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise self._refuse("its quotes and brackets are nested too deeply")

    def _next(self, quoted: bool) -> list[Part]:
        if self.at >= len(self.text):
            raise self._refuse("a quote is not closed")
        start, char = self.at, self.text[self.at]
        self.at += 1
        following = self.text[self.at : self.at + 1]
        if char == "\\" and (not quoted or following in '\\"$`\n'):
            self.at += 1
            return [] if following == "\n" else [Part(following, True)]
        if char == "'" and not quoted:
            return [Part(self._closed_by(r"([^']*)'"), True)]
        if char == '"':
            parts = self._parts(_QUOTE, quoted=True)
            self.at += 1
            return parts or [Part("", True)]
        if char == "`":
            self._closed_by(r"((?:\\.|[^`\\])*)`")
            return [Part(self.text[start : self.at], quoted, problem=HOLDS_A_COMMAND)]
        return [self._dollar(start, following, quoted) if char == "$" else Part(char, quoted)]

    def _closed_by(self, pattern: str) -> str:
        if found := self._take(re.compile(pattern, re.DOTALL)):
            return found[1]
        raise self._refuse("a quote is not closed")

    def _dollar(self, start: int, following: str, quoted: bool) -> Part:
        if found := self._take(_PARAMETER):
            return Part(f"${found[0]}", quoted, found[0])
        if following == "(":
            text = f"${self._brackets()}"
            arithmetic = "it holds arithmetic, and llamadeploy works out none"
            return Part(text, quoted, problem=arithmetic if text[2] == "(" else HOLDS_A_COMMAND)
        if following == "'" and not quoted:
            text = self._closed_by(r"'((?:\\.|[^'\\])*)'")
            return Part(text, True, problem="it holds $'...' escapes" if "\\" in text else None)
        if following != "{":
            return Part("$", quoted)
        self.at += 1
        found = self._take(_IN_BRACES)
        other = tuple(self._parts(_BRACE, quoted=quoted))
        self.at += 1
        text = self.text[start : self.at]
        if found:
            return Part(text, quoted, found[1], found[2], other)
        array = re.match(rf"\$\{{#?({NAME})\[", text)
        return Part(text, quoted, problem=f"${array[1]} is an array" if array else ONLY_PLAIN)

    def _brackets(self) -> str:
        """From a `(` to its `)`."""
        self._descend()
        start, self.at = self.at, self.at + 1
        while not self.text.startswith(")", self.at):
            if self.text.startswith("(", self.at):
                self._brackets()
            elif self.text[self.at - 1 : self.at + 1] in (" #", "\t#", "\n#"):
                self._take(_GAP)
            elif found := self._take(_HERE_DOCUMENT):
                self._take(re.compile(rf"(?ms).*?^\t*{re.escape(found[1])}$"))
            else:
                self._next(quoted=False)
        self.at, self.depth = self.at + 1, self.depth - 1
        return self.text[start : self.at]
