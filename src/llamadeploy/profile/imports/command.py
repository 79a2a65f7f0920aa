"""From a command or a script to the llama-server that it starts, through Docker and `sh -c`."""

import os
import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import docker_run, spellings
from llamadeploy.profile.imports.imported import CAUSE, OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.script import Command, Script
from llamadeploy.profile.imports.setup import Setup
from llamadeploy.profile.imports.shell import Shell
from llamadeploy.profile.imports.variables import NAME
from llamadeploy.support.userfile import MAX_BYTES

_ORIGIN = "--command"
_SERVER = re.compile(r"(.*/)?llama-server(\.exe|[-_][\w-]+)?|.*/server")
_ENGINE = re.compile(r"(.*/)?(docker|podman|nerdctl)")
_SHELL = re.compile(r"(.*/)?(ba|da|a)?sh")
_HARMLESS = ("$", "sudo", "env", "exec", "nohup", "time", "setsid", "tini", "dumb-init", "--")
# These run the rest of the command too, but may change how it runs.
_WRAPPERS = re.compile(r"nice|ionice|taskset|numactl|chrt|prlimit|stdbuf|timeout|screen|gosu")
_LLAMA_IMAGE = re.compile(r"llama[-._]?(cpp|server)", re.IGNORECASE)
_OTHER_IMAGE = re.compile(r"vllm|sglang|whisper|kobold|diffusion|cpp-python|llama-swap|ollama")
_NAMES_A_MODEL = re.compile(r"-m|-mu|-hf|-hfr|--(hf-repo|model-url|models-\w+)(=.*)?|.*\.gguf")
_ONLY_PRINTS = {"--version", "--help", "-h", "--list-devices"}
_GIVE_ONE = f"Import the one command, script or file that starts it. {OR_RUNNING}"


class OtherProgram(InvalidInput):
    """What is started is not llama-server, or not visibly so."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(CAUSE, f"{place}: {problem}.", _GIVE_ONE)
        self.problem = problem


def read(text: str, folder: Path | None = None, file: Path | None = None) -> Setup:
    """Import a command or a script. Relative paths count from `folder`, or the current one."""
    origin = str(file or _ORIGIN)
    if len(text) > MAX_BYTES:
        raise InvalidInput(CAUSE, f"{origin} is over {MAX_BYTES // 1024} KiB.", _GIVE_ONE)
    launch = Launch.at(origin, folder or Path.cwd())
    pasted = not (file or text.startswith("#!"))
    launch = _in_script(Given(text, origin), launch, file, pasted=pasted)
    return Setup([launch.deployment(file.stem if file else "default")], Imported())


def follow(words: Sequence[Given], launch: Launch) -> Launch:
    """The launch that a program and its arguments come to. `launch` is left as it was."""
    start = _program(words)
    launch, (program, *rest) = deepcopy(launch), words[start:]
    for word in words[:start]:
        if found := re.match(rf"({NAME})=", word.text):
            launch.variables[found[1]] = word.but(word.text[found.end() :])
        elif word.problem:
            raise word.refuse(word.problem, OR_RUNNING)
        elif _WRAPPERS.fullmatch(Path(word.text).name):
            launch.out.warn(word, f"`{word.text:.40}` is left out, as it is not the server.")
    texts = [word.text for word in rest]
    if _ENGINE.fullmatch(program.text):
        return in_container(docker_run.read(rest[texts.index("run") + 1 :], launch), launch)
    if _SHELL.fullmatch(program.text):
        script = rest[(at := _script_at(texts))]
        if rest[at + 2 :]:
            raise script.refuse("this script is given arguments, which are not read", OR_RUNNING)
        return _in_script(script, launch)
    launch.flags = rest[1:] if Path(program.text).name == "llama" else rest
    return launch


def in_container(words: Sequence[Given], launch: Launch) -> Launch:
    """Follow what a container runs: flags for its image's entry point, or a program."""
    container = launch.container
    assert container
    texts = [word.text for word in words]
    if container.entry_point or (texts and not texts[0].startswith("-")):
        return follow([*container.entry_point, *words], launch)
    image = container.image.text if container.image else ""
    for_the_server = any(name.startswith("LLAMA_ARG_") for name in launch.variables)
    serves = (
        _LLAMA_IMAGE.search(image) or for_the_server or any(map(_NAMES_A_MODEL.fullmatch, texts))
    )
    if _OTHER_IMAGE.search(image) or not serves:
        raise OtherProgram(launch.out.place(()), f"`{image:.80}` is not llama-server's image")
    container.own_entry_point = True
    # With one of these, upstream's `full` image serves.
    launch.flags = list(words[1:] if texts[:1] in (["--server"], ["-s"]) else words)
    return launch


def is_server(words: Sequence[str]) -> bool:
    in_one_program = Path(words[0]).name == "llama" and words[1:2] in (["serve"], ["server"])
    return bool(_SERVER.fullmatch(words[0])) or in_one_program


def _program(words: Sequence[Given]) -> int:
    """Where the server begins, or the `docker run` or `sh -c` that may hold it."""
    texts = [word.text for word in words]
    for at, word in enumerate(words):
        name, rest = Path(word.text).name, texts[at + 1 :]
        if re.match(rf"{NAME}=", word.text):
            continue
        if (
            is_server(texts[at:])
            or (_ENGINE.fullmatch(word.text) and "run" in rest[: 1 + (rest[:1] == ["container"])])
            or (_SHELL.fullmatch(word.text) and _script_at(rest))
            or (word.problem and re.search(r"(which|command -v) llama-server", word.text))
        ):
            return at
        before = texts[at - 1] if at else ""
        is_argument = at and (re.match(r"-|\d", word.text) or re.match("-[^-]|gosu$", before))
        if name in _HARMLESS or _WRAPPERS.fullmatch(name) or is_argument:
            continue
        may_serve = re.search("(?i)llama|server", name) or {"-m", "--model", "-hf"} & set(rest)
        if word.problem and may_serve and not _ONLY_PRINTS & set(rest):
            raise word.refuse(f"the program is not known, as {word.problem}", OR_RUNNING)
        runs = " ".join(texts[at : at + 1 + bool(_SHELL.fullmatch(word.text))])
        raise OtherProgram(word.place, f"this runs `{runs:.80}`, not llama-server")
    raise OtherProgram(words[0].place if words else "the command", "this runs no program")


def _script_at(arguments: Sequence[str]) -> int:
    """Where the script of `sh -c` is among the shell's arguments, or 0."""
    for at, text in enumerate(arguments[:-1]):
        if re.fullmatch(r"-[a-z]*c[a-z]*", text):
            return at + 1
        if not text.startswith("-") and text != "pipefail":
            break
    return 0


def _in_script(
    script: Given, launch: Launch, file: Path | None = None, *, pasted: bool = False
) -> Launch:
    mounts = launch.mounts
    folder = Given(mounts.workdir or str(mounts.base), script.place, mounts.unknown_folder)
    shell = Shell(folder, launch.variables, {} if launch.container else os.environ, file)
    remarks = Imported()
    found: tuple[Command, Launch] | None = None
    other = OtherProgram(script.place, "nothing here starts llama-server")
    text = script.value if script.problem else script.text
    for command in Script(shell, remarks, pasted=pasted).commands(text, script.place):
        first = command.words[0]
        # Flags alone will do, as `render` prints them.
        alone = pasted and not found and re.match("--?[a-z]", first.text)
        words = [first.but("llama-server")] * bool(alone) + command.words
        try:
            _program(words)  # first, as most commands are not worth a copy of the launch
            server = follow(words, _as_started(command, launch))
        except OtherProgram as error:
            other = error if _ENGINE.fullmatch(first.text) else other
            continue
        if not _ONLY_PRINTS & {word.text for word in server.flags}:
            _require_one_start(command, found[0] if found else None)
            found = command, server
            server.out.warnings += remarks.warnings
    if not found:
        raise other
    command, server = found
    server.used |= shell.referred_to
    for name, given in command.unexported.items():
        if re.match(spellings.SETS_THE_SERVER, name) and name not in shell.referred_to:
            server.out.warn(given.named(name), "Left out, as the script does not export it.")
    if shell.referred_to & {"@", "*", "1"}:
        server.out.note(script, "Read as if the script were given no arguments.")
    return server


def _as_started(command: Command, launch: Launch) -> Launch:
    launch = deepcopy(launch)
    launch.variables = command.variables
    launch.mounts.enter(command.folder)
    return launch


def _require_one_start(command: Command, earlier: Command | None) -> None:
    first = command.words[0]
    blocks = [block for block in command.blocks if block.kind != "group"]
    if again := next((block for block in blocks if block.kind in ("loop", "function")), None):
        problem = f"the server starts in {again}, so its values depend on how that runs"
        raise first.refuse(problem, OR_RUNNING)
    if earlier:
        blocks += [block for block in earlier.blocks if block.kind == "branch"]
        where = f", and which one starts depends on {blocks[0]}" if blocks else ""
        raise first.refuse(f"this is a second server{where}", _GIVE_ONE)
