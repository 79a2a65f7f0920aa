"""A systemd service with its drop-ins, or a Podman quadlet.

Not configparser: a key may come many times here, and each time adds to it.
"""

import codecs
import getpass
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from llamadeploy.profile.imports import command, docker_run, envfile, programs
from llamadeploy.profile.imports.imported import CAUSE, OR_RUNNING, Given
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Setup
from llamadeploy.profile.imports.variables import NAME, Unknowns
from llamadeploy.support import paths, userfile

_PIECE = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|[^\s"'\\])"""
_ESCAPE = re.compile(r"""\\(x[0-9a-fA-F]{2}|[0-3][0-7]{2}|[abfnrtvs\\"'])""")
# These change how fast the server runs, or which files it sees.
_MATTER = re.compile(
    r"CPUAffinity|AllowedCPUs|CPUQuota|NUMA\w+|Nice|Memory(Max|High)|Root(Directory|Image)"
    r"|Bind(ReadOnly)?Paths|PassEnvironment"
)
_FOLDERS = {
    "E": ("/etc", ".config"),
    "S": ("/var/lib", ".local/state"),
    "C": ("/var/cache", ".cache"),
}
_QUADLET = {"Volume": "--volume", "Mount": "--mount", "PublishPort": "--publish"}
_QUADLET |= {"EnvironmentFile": "--env-file", "WorkingDir": "--workdir", "Network": "--network"}
_QUADLET |= {"Entrypoint": "--entrypoint", "AddDevice": "--device"}


def file_of(path: Path) -> Path:
    """The unit's file, which for an instance such as `llama@big.service` is its template."""
    template = _template(path)
    return path if os.path.exists(path) or not os.path.exists(template) else template  # noqa: PTH110


def read(path: Path) -> Setup:
    unit = _Unit(path)
    launch = Launch.at(str(path), unit.folder())
    launch.mounts.beside = path.parent
    launch.variables, launch.outside = unit.variables(), unit.login()
    for given in unit.all("Service.EnvironmentFile"):
        file = Path(unit.unknowns.given(given.text, given.place).value.removeprefix("-"))
        if os.path.exists(file) or not given.text.startswith("-"):  # noqa: PTH110
            launch.variables |= dict(envfile.read_for_systemd(file).assignments)
        else:
            launch.out.warn(given, f"{file} is not here, or only root may see it. It is left out.")
    for given in unit.all("Service.UnsetEnvironment"):
        for name in given.value.split():
            launch.variables.pop(name, None)
    for key, values in unit.values.items():
        if values and _MATTER.fullmatch(name := key.partition(".")[2]):
            launch.out.warn(values[-1].named(name), "Left out, as a profile has no such key.")
    launch = _quadlet(unit, launch) if unit.all("Container.Image") else _service(unit, launch)
    return command.setup(launch, path.stem)


def _service(unit: "_Unit", launch: Launch) -> Launch:
    starts = unit.all("Service.ExecStart")
    if len(starts) != 1:
        raise Given("", str(unit.path)).refuse("it needs exactly one ExecStart", OR_RUNNING)
    line = starts[0].text.lstrip("@-:+!")
    marks, words = starts[0].text.removesuffix(line), _split(starts[0].but(line), unit.unknowns)
    if "@" in marks:  # the second word is only what the process calls itself
        del words[1:2]
    return programs.follow(words if ":" in marks else unit.substituted(words, launch), launch)


def _quadlet(unit: "_Unit", launch: Launch) -> Launch:
    def words(key: str) -> list[Given]:
        found = [word for given in unit.all(key) for word in _split(given, unit.unknowns)]
        return unit.substituted(found, launch)

    run = []
    launch.mounts.base = unit.path.parent
    for key, flag in _QUADLET.items():
        run += [word for given in words(f"Container.{key}") for word in (given.but(flag), given)]
    run += [word for given in words("Container.Environment") for word in (given.but("-e"), given)]
    run += [
        *words("Container.PodmanArgs"),
        *words("Container.Image")[-1:],
        *words("Container.Exec"),
    ]
    return programs.in_container(docker_run.read(run, launch), launch)


class _Unit:
    def __init__(self, path: Path) -> None:
        self.path, self.unknowns = path, Unknowns()
        self.instance = path.stem.partition("@")[2]
        self.values: dict[str, list[Given]] = defaultdict(list)  # by Section.Key
        for file in (file_of(path), *_drop_ins(path)):
            for key, given in _entries(file):
                self.values[key] = [*self.values[key], given] if given.text else []
        wanted_by = " ".join(given.text for given in self.values["Install.WantedBy"])
        users = [given.text.replace("%i", self.instance) for given in self.values["Service.User"]]
        self.user = users[-1] if users else None
        self.is_system = (
            bool(self.user) or path.parent.name == "system" or "multi-user" in wanted_by
        )
        self.is_system &= path.parent.name != "user"

    def all(self, key: str) -> list[Given]:
        """A key's values, with specifiers such as %h filled in. Those not known are marked."""
        return [
            given.but(re.sub("%(.)", self._specifier, given.text))
            for given in self.values.get(key, ())
        ]

    def _specifier(self, found: re.Match[str]) -> str:
        prefix, instance = self.path.stem.partition("@")[0], self.instance
        known = {"%": "%", "n": self.path.name, "N": self.path.stem, "p": prefix, "i": instance}
        # The manager's, whatever User= says.
        known["u"] = "root" if self.is_system else getpass.getuser()
        known["h"] = "/root" if self.is_system else str(Path.home())
        known["I"] = instance.replace("-", "/")
        for letter, (system, user) in _FOLDERS.items():
            known[letter] = system if self.is_system else f"{known['h']}/{user}"
        return known.get(found[1]) or self.unknowns.mark(found[0], f"{found[0]} is not known here")

    def folder(self) -> Path:
        for given in self.all("Service.WorkingDirectory")[-1:]:
            text = self.unknowns.given(given.text, given.place).value.removeprefix("-")
            return paths.expand(f"~{self.user or ''}" if text == "~" else text)
        return Path("/") if self.is_system else Path.home()

    def login(self) -> dict[str, str]:
        """The variables that systemd sets for a user. Those of whoever imports it are not there."""
        if self.is_system and not self.user:
            return {}
        home = str(paths.expand(f"~{self.user or ''}"))
        return {"USER": self.user or getpass.getuser()} | ({"HOME": home} if home[0] == "/" else {})

    def variables(self) -> dict[str, Given]:
        found = {}
        for given in self.all("Service.Environment"):
            for word in _split(given, self.unknowns):
                name, equals, value = word.text.partition("=")
                if not equals:
                    fix = 'Put the whole assignment in quotes, as in Environment="NAME=a b".'
                    raise word.refuse("systemd ignores a word here that is no assignment", fix)
                found[name] = word.but(value)
        return found

    def substituted(self, words: list[Given], launch: Launch) -> list[Given]:
        """`${NAME}` is put in anywhere. `$NAME` is only as a whole word, and is then split."""
        known = launch.known_variables

        def value(found: re.Match[str]) -> str:
            if not (name := found[1]):
                return "$"
            launch.used.add(name)
            given = known.get(name) or Given("", "", f"${name} is not set")
            return self.unknowns.mark(found[0], given.problem) if given.problem else given.text

        done = []
        for word in words:
            whole = re.fullmatch(rf"\$({NAME})", word.text)
            if whole and whole[1] not in known:
                launch.out.warn(word, f"{word.text} is not set, so it adds no words.")
            elif whole:
                done += _split(word.but(value(whole)), self.unknowns)
            else:
                text = re.sub(rf"\$\$|\$\{{({NAME})\}}", value, word.text)
                given = self.unknowns.given(text, word.place)
                done.append(given if given.problem else word.but(text))
        return done


def _template(path: Path) -> Path:
    return path.parent / re.sub(r"@.+(?=\.(service|container)$)", "@", path.name)


def _drop_ins(path: Path) -> list[Path]:
    folders = [path.parent]
    if path.parent.match("lib/systemd/system"):
        folders.append(Path("/etc/systemd/system"))
    folders = [folder / f"{unit.name}.d" for folder in folders for unit in (_template(path), path)]
    found = {file.name: file for folder in folders for file in folder.glob("*.conf")}
    return [found[name] for name in sorted(found)]


def _entries(path: Path) -> Iterator[tuple[str, Given]]:
    section, text, first = "", "", 0
    for number, line in enumerate([*userfile.read_text(path, CAUSE).splitlines(), ""], 1):
        if (line := line.strip()).startswith(("#", ";")):  # even amid continued lines
            continue
        first = first if text else number
        if line.endswith("\\"):
            text += f"{line[:-1]} "
            continue
        line, text, here = (text + line).strip(), "", Given("", f"{path}:{first}")
        key, equals, value = line.partition("=")
        if re.fullmatch(r"\[.+\]", line):
            section = line[1:-1]
        elif equals and re.fullmatch(r"\w[\w-]*\s*", key):
            yield f"{section}.{key.strip()}", here.but(value.strip())
        elif line:
            fix = "If it goes on from the line before, end that with a backslash."
            raise here.refuse("systemd ignores this line, as it is no Key=value", fix)


def _split(given: Given, unknowns: Unknowns) -> list[Given]:
    if re.sub(_PIECE, "", given.text).strip():
        raise given.refuse("a quote is not closed", "Close it.")
    words = []
    for word in re.findall(f"{_PIECE}+", given.text):
        pieces = (p[1:-1] if p[0] in "\"'" else p for p in re.findall(_PIECE, word))
        words.append(unknowns.given(_ESCAPE.sub(_unescaped, "".join(pieces)), given.place))
    return words


def _unescaped(found: re.Match[str]) -> str:
    return " " if found[1] == "s" else codecs.decode(found[0], "unicode_escape")
