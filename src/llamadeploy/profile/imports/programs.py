"""From a command to the llama-server that it starts, through Docker, `sh -c` and scripts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import docker_run, spellings
from llamadeploy.profile.imports.imported import CAUSE, OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.script import Command, Script
from llamadeploy.profile.imports.shell import Shell
from llamadeploy.profile.imports.variables import NAME
from llamadeploy.support import paths, userfile

GIVE_ONE = f"Import the one command, script or file that starts it. {OR_RUNNING}"
LLAMA_IMAGE = re.compile(r"llama[-._]?(cpp|server)|(?<!o)llama-swap", re.IGNORECASE)
_SERVER = re.compile(r"(.*[/\\])?(ik[-_])?llama-server(\.(?!sh$)\w+|[-_][\w-]+)?")
_MODES = {"llama": ("serve", "server"), "tools.sh": ("--server", "-s")}  # of many programs in one
_SWAP = re.compile(r"(.*/)?llama-swap")
_MAY_START_ONE = re.compile(r"llama.?(serve|swap)|/server\b", re.IGNORECASE)
_ENGINE = re.compile(r"(.*/)?(docker|podman|nerdctl)")
_SHELL = re.compile(r"(.*/)?(ba|da|a)?sh")
_HARMLESS = ("$", "sudo", "env", "exec", "nohup", "time", "setsid", "tini", "dumb-init", "--")
# These run the rest of the command too, but may change how it runs.
_WRAPPERS = re.compile(r"nice|ionice|taskset|numactl|chrt|prlimit|stdbuf|timeout|screen|gosu")
# Their options that give the program another folder or other variables.
_RESETS = re.compile(
    r"env:(-[iuCS].*|-|--(ignore-env|unset|chdir|split).*)|sudo:(-[iD]|--(login|chdir).*)"
)
_OTHER_IMAGE = re.compile(r"vllm|sglang|whisper|kobold|diffusion|cpp-python|ollama")
_NAMES_A_MODEL = re.compile(r"-m|-mu|-hf|-hfr|--(hf-repo|model-url|models-\w+)(=.*)?|.*\.gguf")
_ONLY_PRINTS = {"--version", "--help", "-h", "--list-devices"}
_DEEPEST = 3  # scripts that start one another


class OtherProgram(InvalidInput):
    """What is started is not llama-server, or not visibly so."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(CAUSE, f"{place}: {problem}.", GIVE_ONE)
        self.problem = problem


def follow(words: Sequence[Given], launch: Launch) -> Launch:
    """The launch that a program and its arguments come to. `launch` is left as it was."""
    start = _program(words, launch)
    launch, (program, *rest) = deepcopy(launch), words[start:]
    _read_prefix(words[:start], launch)
    texts = [word.text for word in rest]
    if file := _script_file(words, start, launch):
        try:
            return _in_file(program, file, rest, deepcopy(launch))
        except OtherProgram:
            if not is_server([program.text, *texts]):  # else it wraps one by another name
                raise
    if _ENGINE.fullmatch(program.text):
        return in_container(docker_run.read(rest[texts.index("run") + 1 :], launch), launch)
    if _SHELL.fullmatch(program.text):
        at = _script_at(texts)
        return _in_wrapper(rest[at], launch, None, rest[at + 2 :])
    launch.swaps = bool(_SWAP.fullmatch(program.text))
    launch.flags = flags_of(words[start:])
    return launch


def in_container(words: Sequence[Given], launch: Launch) -> Launch:
    """Follow what a container runs: flags for its image's entry point, or a program."""
    container = launch.container
    assert container
    texts = [word.text for word in words]
    if container.entry_point or (texts and not texts[0].startswith("-")):
        words = [*container.entry_point, *words]
        container.can_serve |= words[0].text == "/app/llama-server"
        return follow(words, launch)
    image = container.origin
    for_the_server = any(name.startswith("LLAMA_ARG_") for name in launch.variables)
    serves = (
        LLAMA_IMAGE.search(image) or for_the_server or any(map(_NAMES_A_MODEL.fullmatch, texts))
    )
    if _OTHER_IMAGE.search(image) or not serves:
        raise OtherProgram(launch.out.place(()), f"`{image:.80}` is not llama-server's image")
    launch.swaps = "llama-swap" in image
    container.own_entry_point = container.can_serve = not launch.swaps
    # With one of these, upstream's `full` image serves.
    launch.flags = list(words[1:] if texts[:1] in (["--server"], ["-s"]) else words)
    return launch


def is_server(words: Sequence[str]) -> bool:
    name = Path(words[0]).name
    if name == "server":  # its first name, which many programs have
        return "llama" in words[0] or any(re.search(r"\.gguf$|^-(m|hf|ngl)$", w) for w in words)
    return bool(_SERVER.fullmatch(words[0])) or any(
        mode in words[1:2] for mode in _MODES.get(name, ())
    )


def flags_of(words: Sequence[Given]) -> list[Given]:
    """Those after the program, and after the word that tells it to serve."""
    return list(words[1 + (Path(words[0].text).name in _MODES) :])


def _program(words: Sequence[Given], launch: Launch) -> int:
    """Where the server begins, or the `docker run`, `sh -c` or script that may hold it."""
    texts = [word.text for word in words]
    for at, word in enumerate(words):
        name, rest = Path(word.text).name, texts[at + 1 :]
        if re.match(rf"{NAME}=", word.text):
            continue
        if (
            is_server(texts[at:])
            or _SWAP.fullmatch(word.text)
            or (_ENGINE.fullmatch(word.text) and "run" in rest[: 1 + (rest[:1] == ["container"])])
            or (_SHELL.fullmatch(word.text) and _script_at(rest))
            or (word.problem and re.search(r"(which|command -v) llama-server", word.text))
            or _script_file(words, at, launch)
        ):
            return at
        before = texts[at - 1] if at else ""
        is_argument = at and (re.match(r"-|\d", word.text) or re.match("-[^-]|gosu$", before))
        if name in _HARMLESS or _WRAPPERS.fullmatch(name) or _SHELL.fullmatch(name) or is_argument:
            continue
        may_serve = re.search("(?i)llama|server", name) or {"-m", "--model", "-hf"} & set(rest)
        if word.problem and may_serve and not _ONLY_PRINTS & set(rest):
            raise word.refuse(f"the program is not known, as {word.problem}", OR_RUNNING)
        what = "which is not on this machine" if name.endswith(".sh") else "not llama-server"
        raise OtherProgram(word.place, f"this runs `{word.text:.80}`, {what}")
    raise OtherProgram(words[0].place if words else launch.out.place(()), "this runs no program")


def _read_prefix(words: Sequence[Given], launch: Launch) -> None:
    """The variables, and the programs such as `nice`, that stand before a program."""
    runner = ""
    for word in words:
        name = Path(word.text).name
        if found := re.match(rf"({NAME})=", word.text):
            launch.variables[found[1]] = word.but(word.text[found.end() :])
        elif word.problem:
            raise word.refuse(word.problem, OR_RUNNING)
        elif _RESETS.fullmatch(f"{runner}:{word.text}"):
            problem = f"`{runner} {word.text[:2]}` changes the server's folder or variables"
            raise word.refuse(problem, OR_RUNNING)
        elif _WRAPPERS.fullmatch(name):
            runner = name
            launch.out.warn(word, f"`{word.text:.40}` is left out, as it is not the server.")
        elif name in _HARMLESS:
            runner = name
            if name == "sudo" and any(
                re.match(spellings.SETS_THE_SERVER, n) for n in launch.variables
            ):
                launch.out.warn(word, "The variables are kept, though sudo may not pass them on.")


def _script_file(words: Sequence[Given], at: int, launch: Launch) -> Path | None:
    """This machine's copy of the shell script that a word names."""
    word = words[at]
    if word.problem or launch.depth >= _DEEPEST:
        return None
    by_a_shell = any(_SHELL.fullmatch(each.text) for each in words[:at])
    for file in launch.mounts.programs(
        f"./{word.text}" if by_a_shell and "/" not in word.text else word.text
    ):
        with suppress(OSError, ValueError):
            if file.is_file():
                with file.open("rb") as opened:
                    is_script = re.search(rb"#!.*\b(ba|da|a)?sh\b", opened.readline(200))
                return file if is_script or by_a_shell or file.suffix == ".sh" else None
    return None


def _in_file(program: Given, file: Path, arguments: Sequence[Given], launch: Launch) -> Launch:
    mounts = launch.mounts
    if file.parent == mounts.beside and file not in mounts.programs(program.text, guess=False):
        launch.out.warn(program, f"{program.text} is not here, so {file} is read in its place.")
    launch.depth += 1
    script = Given(userfile.read_text(file, CAUSE), str(file))
    return _in_wrapper(script, launch, mounts.folder / paths.expand(program.text), arguments)


def _in_wrapper(
    script: Given, launch: Launch, file: Path | None, arguments: Sequence[Given]
) -> Launch:
    """A script that something else starts. If it is another program's, its faults don't matter."""
    try:
        return in_script(script, launch, file, arguments)
    except InvalidInput as error:
        if _MAY_START_ONE.search(script.text):
            raise
        raise OtherProgram(script.place, "its script does not name llama-server") from error


def _script_at(arguments: Sequence[str]) -> int:
    """Where the script of `sh -c` is among the shell's arguments, or 0."""
    for at, text in enumerate(arguments[:-1]):
        if re.fullmatch(r"-[a-z]*c[a-z]*", text):
            return at + 1
        if not text.startswith("-") and text != "pipefail":
            break
    return 0


def in_script(
    script: Given,
    launch: Launch,
    file: Path | None = None,
    arguments: Sequence[Given] | None = None,
    *,
    pasted: bool = False,
) -> Launch:
    """The one launch in a script. `file` is its `$0`, and its `arguments` may be unknown."""
    folder = Given(str(launch.mounts.folder), script.place, launch.mounts.unknown_folder)
    shell = Shell(folder, launch.variables, launch.outside, file, arguments or ())
    remarks = Imported()
    found: tuple[Command, Launch] | None = None
    other = OtherProgram(script.place, "nothing here starts llama-server")
    text = script.value if script.problem else script.text
    reader = Script(shell, remarks, pasted=pasted)
    for command in reader.commands(text, script.place):
        first = command.words[0]
        # Flags alone will do, as `render` prints them.
        alone = pasted and not found and re.match("--?[a-z]", first.text)
        words = [first.but("llama-server")] * bool(alone) + command.words
        try:
            server = follow(words, _as_started(command, launch))
        except OtherProgram as error:
            other = error if _ENGINE.fullmatch(first.text) else other
            continue
        if not _ONLY_PRINTS & {word.text for word in server.flags}:
            _require_one_start(command, found[0] if found else None)
            found = command, server
            server.out.warnings += remarks.warnings
    if not found and reader.last_eval and _MAY_START_ONE.search(text):
        raise reader.last_eval.refuse("what this `eval` starts is not read", OR_RUNNING)
    if not found:
        raise other
    command, server = found
    server.used |= shell.referred_to
    for name, given in command.unexported.items():
        if re.match(spellings.SETS_THE_SERVER, name) and name not in shell.referred_to:
            server.out.warn(given.named(name), "Left out, as the script does not export it.")
    if arguments is None and shell.referred_to & {"@", "*", "1"}:
        server.out.note(script, "Read as if the script were given no arguments.")
    return server


def _as_started(command: Command, launch: Launch) -> Launch:
    launch = replace(launch, variables=command.variables, mounts=copy(launch.mounts))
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
        raise first.refuse(f"this is a second server{where}", GIVE_ONE)
