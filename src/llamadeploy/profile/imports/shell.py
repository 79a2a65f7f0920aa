"""A shell's variables, and plain expansion. What is not certain carries the reason why."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llamadeploy.profile.imports.imported import Given
from llamadeploy.profile.imports.shell_syntax import Part, Word
from llamadeploy.support import paths
from llamadeploy.support.userfile import MAX_BYTES

_STEADY = ("PWD", "HOME", "USER")  # taken to outlast a sourced file
_ITSELF = r"\$(0|\{0\}|BASH_SOURCE|\{BASH_SOURCE(\[0\])?\})"
_DIRNAME = rf"dirname (-- )?({_ITSELF}|\$\((realpath|readlink -f) {_ITSELF}\))"
_OWN_FOLDER = re.compile(rf"{_DIRNAME}|cd (-- )?\$\({_DIRNAME}\) ?(&&|;) ?pwd( -P)?")


@dataclass(eq=False)
class Block:
    """Commands that may not run, or not once: a branch, a loop, a function or a subshell."""

    opener: str
    kind: str
    place: str

    def __str__(self) -> str:
        return f"a {self.kind} (the `{self.opener}` at {self.place})"


class Shell:
    def __init__(
        self,
        folder: Given,
        inherited: Mapping[str, Given],
        outside: Mapping[str, str],
        file: Path | None = None,
        arguments: Sequence[Given] = (),
    ) -> None:
        """`outside` is this machine's environment, which is looked in but not imported."""
        self.blocks: list[Block] = []
        self.arguments: Sequence[Given] = arguments
        self.arguments_changed: Given | None = None  # in a way that can't be followed
        self.exported = set(inherited)
        self.referred_to: set[str] = set()
        self._outside, self._file = outside, file
        self._values: dict[str, tuple[Given | None, list[Block]]] = {
            name: (given, []) for name, given in {**inherited, "PWD": folder}.items()
        }
        self._in_functions: dict[str, Given] = {}  # which may be called at any time
        self._sourced: Given | None = None
        self._sourced_in_function = False

    @property
    def names(self) -> list[str]:
        return list(self._values)

    @property
    def folder(self) -> Given:
        return self.get("PWD") or Given("", "", "$PWD is not set")

    def get(self, name: str) -> Given | None:
        if self._sourced and name not in _STEADY:
            place, how = self._sourced.place, self._sourced.text
            if self._sourced_in_function or name not in self._values:
                return Given(f"${name}", place, f"${name} may be set by {how} at {place}")
        if name in self._in_functions:
            return self._in_functions[name]
        if name not in self._values:
            return Given(self._outside[name], name) if name in self._outside else None
        given, blocks = self._values[name]
        if ended := next((block for block in blocks if block not in self.blocks), None):
            return self._uncertain(name, given or Given("", ended.place), ended)
        return given

    def set(self, name: str, given: Given | None, *, local: bool = False) -> None:
        function = next((block for block in self.blocks if block.kind == "function"), None)
        if not function:
            self._values[name] = (given, [block for block in self.blocks if block.kind != "group"])
        elif not local:
            self._values.setdefault(name, (None, []))
            self._in_functions[name] = self._uncertain(
                name, given or Given("", function.place), function
            )

    def _uncertain(self, name: str, given: Given, block: Block) -> Given:
        what = "the folder" if name == "PWD" else f"${name}"
        return replace(given, problem=f"{what} is set at {given.place}, in {block}")

    def forget_all(self, cause: Given) -> None:
        """After a sourced file or an `eval`, any variable may have any value."""
        self._sourced = cause
        self._sourced_in_function |= any(block.kind == "function" for block in self.blocks)
        for name in self._values.keys() - _STEADY:
            text = (self._values[name][0] or cause).text
            problem = f"${name} may be set again by {cause.text} at {cause.place}"
            self._values[name] = (Given(text, cause.place, problem), [])

    def change_folder(self, to: Given) -> None:
        path = str(paths.expand(to.text))
        problem = to.problem or (None if path.startswith("/") else self.folder.problem)
        self.set("PWD", Given(posixpath.join(self.folder.text, path), to.place, problem))

    def text(self, parts: Sequence[Part], place: str) -> Given:
        """An assignment's value, which is neither split nor matched against files."""
        pieces = list(self._expand(parts, place))
        text = "".join(piece.text for piece in pieces)
        if len(text) > MAX_BYTES:  # each line may double the one before
            return Given("", place, "it expands to too long a text")
        return Given(text, place, next((piece.problem for piece in pieces if piece.problem), None))

    def words(self, word: Word) -> list[Given]:
        fields: list[list[Part]] = [[]]
        for piece in self._expand(word.parts, word.place):
            if piece.quoted or piece.problem:
                fields[-1].append(piece)
            elif piece.name and "IFS" in self._values:
                fields[-1].append(replace(piece, problem="the script's IFS decides how it splits"))
            else:
                first, *rest = re.split(r"[ \t\n]+", piece.text)
                fields[-1] += [replace(piece, text=first)] if first else []
                fields += [[replace(piece, text=text)] if text else [] for text in rest]
        return [_joined(field, word.place) for field in fields if field]

    def _expand(self, parts: Sequence[Part], place: str) -> Iterator[Part]:
        if parts and parts[0] == Part("~", False) and all(p.text == "/" for p in parts[1:2]):
            parts = [Part("~", True, "HOME"), *parts[1:]]
        for part in parts:
            if part.name:
                yield from self._reference(part, place)
            elif part.problem and (output := self._output_of(part.text)):
                yield Part(output.text, part.quoted, problem=output.problem)
            else:
                yield part

    def _reference(self, part: Part, place: str) -> Iterator[Part]:
        name, operator = part.name, part.operator[-1:]
        self.referred_to.add(name)
        is_argument = name.isdigit() or name in "@*"
        if name in "@*" and self.arguments and not self.arguments_changed and operator != "+":
            for number, each in enumerate(self.arguments):
                yield from [Part(" ", part.quoted and name == "*")] * bool(number)
                yield Part(each.text, part.quoted, name, problem=each.problem)
            return
        if name == "0" and self._file:
            given: Given | None = Given(str(self._file), place)
        elif is_argument:
            at = int(name[:9]) - 1 if name.isdigit() else 0
            given = self.arguments_changed or next(iter(self.arguments[at : at + 1]), None)
        else:
            given = self.get(name)
        if given and not (given.text or given.problem) and part.operator.startswith(":"):
            given = None
        if given and (given.problem or operator != "+"):
            yield Part(given.text, part.quoted, name, problem=given.problem)
        elif operator == "=":
            self.set(name, value := self.text(part.other, place))
            yield Part(value.text, part.quoted, name, problem=value.problem)
        elif given or operator == "-":
            yield Part("", part.quoted)
            yield from self._expand(part.other, place)
        elif operator == "+":
            yield Part("", part.quoted)
        elif name not in "@*":
            why = "an argument of the script, and not known" if is_argument else "not set"
            yield Part(part.text, part.quoted, problem=f"${name} is {why}")

    def _output_of(self, written: str) -> Given | None:
        """What one of the few commands prints whose answer is known without running it."""
        found = re.fullmatch(r"\$\((.*)\)|`(.*)`", written.replace('"', ""), re.DOTALL)
        command = " ".join((found[1] or found[2] or "").split()) if found else ""
        if command == "nproc":
            return Given(str(len(os.sched_getaffinity(0))), "")
        if self._file and _OWN_FOLDER.fullmatch(command):
            return Given(str(self._file.parent), "")
        return self.folder if command == "pwd" else None


def _joined(pieces: Sequence[Part], place: str) -> Given:
    text = "".join(piece.text for piece in pieces)
    problem = next((piece.problem for piece in pieces if piece.problem), None)
    bare = "".join("_" if piece.quoted else piece.text for piece in pieces)
    # A link, or a pattern such as `blk.*=CPU`, matches no file and so is passed on as it is.
    names_files = "://" not in text and ("=" not in text or "/" in text or ".gguf" in text)
    if names_files and re.search(r"[*?]|\[[^:]+\]", bare):
        problem = problem or "it is a glob, which depends on the files that are there"
    if re.search(
        r"\{.*(,|\.\.).*\}", "".join("_" if p.quoted or p.name else p.text for p in pieces)
    ):
        problem = problem or "its braces make several words of it"
    return Given(text, place, problem)
