"""The programs that a script runs, each with its words and variables. Nothing in it is run.

This is no interpreter: it tests no condition, and only marks what a branch, a loop, a function or
another file may have changed. Such a value is refused if the server needs it.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import spellings
from llamadeploy.profile.imports.imported import CAUSE, OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.shell import Block, Shell
from llamadeploy.profile.imports.shell_syntax import ASSIGNMENT, Word, simple_commands
from llamadeploy.profile.imports.variables import NAME
from llamadeploy.support import paths, userfile

_OPENERS = {"if": "branch", "case": "branch", "{": "group"}
_OPENERS |= dict.fromkeys(("for", "select", "while", "until"), "loop")
_NEXT_BRANCH = ("then", "elif", "else")
_CLOSERS = ("fi", "esac", "done", "}")
_CHAINS = ("&&", "||")
_DECLARES = ("export", "declare", "typeset", "readonly", "local")
# These set the variables that they name, to what can't be known.
_SETTERS = ("read", "mapfile", "readarray", "getopts", "let")
_SUCCEED = ("cd", "mkdir", "echo", "set", ":", *_DECLARES)  # so `&&` after them is no branch


@dataclass(frozen=True)
class Command:
    words: list[Given]
    variables: dict[str, Given]  # its environment
    unexported: dict[str, Given]
    folder: Given
    blocks: tuple[Block, ...]


class Script:
    def __init__(self, shell: Shell, out: Imported, *, pasted: bool) -> None:
        """A paste may have lost the backslash at the end of a line. A file has not."""
        self.shell, self.out, self.pasted = shell, out, pasted
        self.last_eval: Given | None = None
        self._exports_all = False
        self._function: Word | None = None  # named, and its body not yet begun

    def commands(self, text: str, origin: str) -> Iterator[Command]:
        for words, end in simple_commands(text, origin):
            words = self._keywords(words)
            succeeds = False
            if end == "()" and words:
                self._function = words[-1]
            elif words and not (end == ")" and self._inside("case")):
                command, succeeds = self._run(words)
                yield from [command] if command else []
            self._operator(end, words[-1].place if words else origin, succeeds)

    def _inside(self, *openers: str) -> bool:
        return any(block.opener in openers for block in self.shell.blocks[-1:])

    def _open(self, opener: str, kind: str, place: str) -> None:
        if named := self._function:
            opener, kind, place, self._function = named.written, "function", named.place, None
        self.shell.blocks.append(Block(opener, kind, place))

    def _next_branch(self) -> None:
        self.shell.blocks[-1:] = [replace(block) for block in self.shell.blocks[-1:]]

    def _end_chain(self) -> None:
        if self._inside(*_CHAINS):
            self.shell.blocks.pop()

    def _keywords(self, words: list[Word]) -> list[Word]:
        """Open and close the blocks that they begin with, and return the command after that."""
        while words:
            first, rest = words[0], words[1:]
            if first.written in _OPENERS:
                self._open(first.written, _OPENERS[first.written], first.place)
                if first.written in ("for", "select"):
                    self._unknown(rest[:1], "a loop")
                if first.written in ("for", "select", "case"):
                    return []
            elif first.written in _NEXT_BRANCH:
                self._next_branch()
            elif first.written in _CLOSERS:
                del self.shell.blocks[-1:]
            elif first.written == "function" and rest:
                self._function = rest.pop(0)
            elif first.written not in ("do", "!"):
                break
            words = rest
        return words

    def _operator(self, operator: str, place: str, succeeds: bool) -> None:
        if operator == "&&" and not self._inside("||") and (succeeds or self._inside("&&")):
            return
        if operator in ("|", "|&", "()"):
            return
        if operator == "(":
            self._open("(", "subshell", place)
            return
        self._end_chain()
        if operator in _CHAINS:
            self._open(operator, "branch", place)
        elif operator in (")", ";;", ";&", ";;&") and self._inside("case"):
            self._next_branch()
        elif operator == ")":
            del self.shell.blocks[-1:]

    def _run(self, words: list[Word]) -> tuple[Command | None, bool]:
        """The program that it runs, if any, and whether it is sure to succeed."""
        shell = self.shell
        count = next((n for n, w in enumerate(words) if not ASSIGNMENT.match(w.written)), None)
        if count is None:
            problems = [self._assign(word).problem for word in words]
            return None, not any(problems)
        own, words = dict(map(self._assignment, words[:count])), words[count:]
        name = words[0].written
        if name in _DECLARES:
            self._declare(name, words[1:])
            return None, True
        given = [each for word in words for each in self._expanded(word)]
        if not given or self._builtin(name, words, given):
            return None, name in _SUCCEED
        known = {each: value for each in shell.names if (value := shell.get(each))}
        exported = {each: value for each, value in known.items() if each in shell.exported} | own
        others = {each: value for each, value in known.items() if each not in exported}
        return Command(given, exported, others, shell.folder, tuple(shell.blocks)), name in _SUCCEED

    def _expanded(self, word: Word) -> list[Given]:
        given = self.shell.words(word)
        if word.detached and not self.pasted:
            problem = "no backslash joins this line to the command, so the server never got it"
            return [replace(each, problem=problem) for each in given]
        if word.detached:
            self.out.warn(given[0], "Read as part of the command, though no backslash joins it.")
        return given

    def _assignment(self, word: Word) -> tuple[str, Given]:
        found = ASSIGNMENT.match(word.written)
        assert found
        name, is_element, appends = found.groups()
        if is_element or word.written.startswith("(", found.end()):
            return name, Given("", word.place, f"${name} is an array, set at {word.place}")
        given = self.shell.text(word.parts[found.end() :], word.place)  # a letter is a part
        if given.problem and " at " not in given.problem:
            given = replace(given, problem=f"${name} is set at {word.place}, where {given.problem}")
        if appends and (before := self.shell.get(name)):
            given = Given(before.text + given.text, word.place, before.problem or given.problem)
        return name, given

    def _assign(self, word: Word, *, export: bool = False, local: bool = False) -> Given:
        name, given = self._assignment(word)
        self.shell.set(name, given, local=local)
        if export or self._exports_all:
            self.shell.exported.add(name)
        return given

    def _declare(self, how: str, words: Sequence[Word]) -> None:
        options = "".join(word.written for word in words if word.written.startswith("-"))
        export = how == "export" or "x" in options
        if set(options) - set("-xrg"):  # such as -i, which makes arithmetic of its values
            self._unknown(words, f"`{how} {options}`")
            return
        for word in words:
            if ASSIGNMENT.match(word.written):
                self._assign(word, export=export, local=how == "local")
            elif export and re.fullmatch(NAME, word.written):
                self.shell.set(word.written, self.shell.get(word.written))
                self.shell.exported.add(word.written)
            elif not re.fullmatch(rf"-.*|{NAME}", word.written):
                self._source(Given(f"the `{how}`", word.place), None)

    def _builtin(self, name: str, words: Sequence[Word], given: Sequence[Given]) -> bool:
        shell, place = self.shell, words[0].place
        texts = [each.text for each in given[1:]]
        if name in ("cd", "pushd", "popd"):
            back = name == "popd" or texts == ["-"]
            to = given[-1] if texts else Given("~", place)
            shell.change_folder(Given("", place, f"the folder changes at {place}") if back else to)
        elif name in ("source", "."):
            self._source(Given("the file that is sourced", place), given[1] if texts else None)
        elif name == "eval":
            self.last_eval = Given("the `eval`", place)
            self._source(self.last_eval, None)
        elif name == "unset":
            for each in texts:
                shell.set(each, None)
        elif name == "set":
            self._set(texts, place)
        elif name == "shift" and shell.arguments:
            self._shift(texts, place)
        elif name in _SETTERS or (name == "printf" and "-v" in texts):
            self._unknown(words[1:], f"`{name}`")
        elif name.startswith("(("):
            self._unknown(words, "arithmetic")
        else:
            return name == ":"
        return True

    def _set(self, texts: Sequence[str], place: str) -> None:
        for before, text in zip(["", *texts], texts, strict=False):
            if text == "allexport" or re.fullmatch(r"[-+]\w*a\w*", text):
                self._exports_all = (before if text == "allexport" else text).startswith("-")
            elif text == "--" or not (text.startswith(("-", "+")) or before.endswith("o")):
                self._change_arguments("set", place)
                return

    def _shift(self, texts: Sequence[str], place: str) -> None:
        if texts or self.shell.blocks:
            self._change_arguments("shift", place)
        self.shell.arguments = self.shell.arguments[1:]

    def _change_arguments(self, how: str, place: str) -> None:
        problem = f"the script's arguments are changed by the `{how}` at {place}"
        self.shell.arguments_changed = Given("$@", place, problem)

    def _unknown(self, words: Sequence[Word], how: str) -> None:
        for word in words:
            for name in re.findall(NAME, word.written):
                problem = f"${name} is set by {how} at {word.place}"
                self.shell.set(name, Given(f"${name}", word.place, problem))

    def _source(self, cause: Given, file: Given | None) -> None:
        text = ""
        if file and not file.problem:
            with suppress(InvalidInput, ValueError, OSError):
                path = Path(self.shell.folder.text) / paths.expand(file.text)
                text = userfile.read_text(path, CAUSE) if path.is_file() else ""
        if found := re.search(rf"(?m)^[^#\n]*\b({spellings.SETS_THE_SERVER}\w*)=", text):
            raise cause.refuse(f"the server's {found[1]} comes from a sourced file", OR_RUNNING)
        self.shell.forget_all(cause)
        self.out.warn(cause, f"If {cause.text} exports variables for the server, they are lost.")
