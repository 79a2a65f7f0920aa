"""What a Dockerfile adds to a container: a command, variables, and the files that it copies."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path

from llamadeploy.profile.imports import docker_run
from llamadeploy.profile.imports.imported import CAUSE, Given
from llamadeploy.profile.imports.invocation import is_for_the_server
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.programs import LLAMA_IMAGE, is_server
from llamadeploy.profile.imports.variables import Unexpandable, Unknowns
from llamadeploy.support import userfile

# Instructions that a Modelfile does not have.
TELLTALE = re.compile(r"(?m)^(RUN|COPY|CMD|ENTRYPOINT|WORKDIR|ENV)\s")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*)""")


@dataclass
class Stage:
    base: Given
    workdir: str
    entry_point: list[Given] = field(default_factory=list)  # if empty, the base's
    command: list[Given] = field(default_factory=list)
    own_command: bool = False  # and not that of the stage before
    variables: dict[str, Given] = field(default_factory=dict)
    copied: list[tuple[str, Path]] = field(default_factory=list)

    def begin(self, launch: Launch) -> None:
        """Put the launch into a container of this image."""
        container = docker_run.begin(launch)
        container.base, container.entry_point = self.base, self.entry_point
        container.can_serve = len(self.entry_point) == 1 and is_server([self.entry_point[0].text])
        launch.mounts.workdir, launch.mounts.copied = self.workdir, self.copied
        launch.variables = dict(self.variables)
        launch.used |= {name for name in self.variables if not is_for_the_server(name)}


def read(path: Path, context: Path, arguments: Mapping[str, Given], target: str = "") -> Stage:
    """The stage that is built: the `target`, or else the last."""
    reader = _Reader(context, arguments)
    for instruction, given in _instructions(path):
        if instruction == "FROM" and target.lower() in reader.named:
            break
        reader.read(instruction, given)
    if not reader.stage or (target and target.lower() not in reader.named):
        raise Given("", str(path)).refuse("it lacks the stage to build", "Check its FROM lines.")
    return reader.stage


class _Reader:
    def __init__(self, context: Path, given: Mapping[str, Given]) -> None:
        self.context, self.given = context, given
        self.named: dict[str, Stage] = {}
        self.stage: Stage | None = None
        self._arguments: dict[str, Given] = {}
        self._unknowns = Unknowns()

    def read(self, instruction: str, line: Given) -> None:
        if instruction == "FROM":
            self._begin(self._words(line))
        elif instruction == "ARG":
            for word in self._words(line):
                name, equals, value = word.text.partition("=")
                default = word.but(value) if equals else self._arguments.get(name, word.but(""))
                self._arguments[name] = self.given.get(name, default)
        elif self.stage:
            self._add(self.stage, instruction, line)

    def _begin(self, words: list[Given]) -> None:
        words = [word for word in words if not word.text.startswith("--")]
        if not words:
            return
        base, earlier = words[0], self.named.get(words[0].text.lower())
        workdir = "/app" if LLAMA_IMAGE.search(base.text) else "/"
        self.stage = deepcopy(earlier) if earlier else Stage(base, workdir)
        self.stage.own_command = False
        self.named |= {name.text.lower(): self.stage for name in words[2:3]}

    def _add(self, stage: Stage, instruction: str, line: Given) -> None:
        if instruction in ("CMD", "ENTRYPOINT"):
            words = _listed(line)
            words = [line.but("/bin/sh"), line.but("-c"), line] if words is None else words
            if instruction == "CMD":
                stage.command, stage.own_command = words, True
            else:
                stage.entry_point, stage.command = words, stage.command * stage.own_command
        elif instruction == "ENV":
            name, *values = words = self._words(line)
            if "=" not in name.text and values:  # its earlier form, NAME VALUE
                problem = next((word.problem for word in values if word.problem), None)
                text = " ".join(word.text for word in values)
                words = [Given(f"{name.text}={text}", line.place, problem)]
            for word in words:
                variable, _, value = word.text.partition("=")
                stage.variables[variable] = word.but(value)
        elif instruction == "WORKDIR":
            text = " ".join(word.text for word in self._words(line))
            stage.workdir = posixpath.join(stage.workdir, text)
        elif instruction in ("COPY", "ADD") and "--from" not in line.text:
            self._copy(stage, [word.text for word in _listed(line) or self._words(line)])

    def _copy(self, stage: Stage, words: list[str]) -> None:
        target = posixpath.normpath(posixpath.join(stage.workdir, words[-1]))
        for pattern in words[:-1]:
            for name in glob(pattern.lstrip("/"), root_dir=self.context):  # noqa: PTH207
                # A file goes to the target, or into it if that is a folder.
                source = self.context / name
                stage.copied.append((target, source))
                stage.copied += [(posixpath.join(target, source.name), source)] * source.is_file()

    def _words(self, line: Given) -> list[Given]:
        words = self._unknowns.words(line.text, line.place)
        texts = (self._unknowns.expand(word.text, self._lookup) for word in words)
        return [self._unknowns.given(text, line.place) for text in texts]

    def _lookup(self, name: str) -> str | None:
        given = (self.stage.variables if self.stage else {}).get(name) or self._arguments.get(name)
        if given and given.problem:
            raise Unexpandable(given.problem)
        return given.text if given else None


def _listed(line: Given) -> list[Given] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(line.text), list):
            return [line.but(str(word)) for word in words]
    return None


def _instructions(path: Path) -> Iterator[tuple[str, Given]]:
    text, first, ends = "", 0, list[str]()
    for number, line in enumerate(userfile.read_text(path, CAUSE).split("\n"), 1):
        if ends:  # within a here-document
            ends = ends[line.strip() == ends[0] :]
        elif line.strip() and not line.lstrip().startswith("#"):
            first, text = first if text else number, text + line.rstrip()
            if text.endswith("\\"):
                text = text[:-1]
                continue
            instruction, *rest = text.split(maxsplit=1)
            if rest:
                yield instruction.upper(), Given(rest[0], f"{path}:{first}")
            text, ends = "", _HERE_DOCUMENT.findall(text)
