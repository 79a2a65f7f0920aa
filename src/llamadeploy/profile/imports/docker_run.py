"""The options of `docker run`, in which other ways to describe a container are put too."""

import posixpath
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from llamadeploy.profile.imports import envfile, mounts
from llamadeploy.profile.imports.container import Container
from llamadeploy.profile.imports.imported import OR_RUNNING, Given
from llamadeploy.profile.imports.invocation import read_gpus
from llamadeploy.profile.imports.launch import Launch

_SHORT = {"-v": "--volume", "-p": "--publish", "-e": "--env", "-w": "--workdir"}
_NO_VALUE = re.compile(
    r"-[ditPq]|--(detach|interactive|tty|rm|init|privileged|read-only|publish-all|quiet|sig-proxy"
    r"|no-healthcheck|oom-kill-disable|disable-content-trust|use-api-socket|replace)"
)
# llamadeploy has its own way to do what these do.
_MANAGED = re.compile(
    r"-[ditqu]|--(detach|interactive|tty|rm|init|read-only|quiet|name|restart|runtime|pull|user"
    r"|ulimit|health-.*|log-.*|label|hostname|replace|stop-.*)"
)


def read(words: Sequence[Given], launch: Launch) -> list[Given]:
    """Read the words after `run` into the launch, and return those after the image."""
    left, exported, outside = deque(words), launch.variables, launch.known_variables
    container, managed = begin(launch), []
    for flag, given in _options(left):
        if _MANAGED.fullmatch(flag):
            managed.append(flag)
        else:
            option(_SHORT.get(flag, flag), given, launch, outside)
    whole = launch.out.whole
    if managed:
        flags = ", ".join(dict.fromkeys(managed))
        launch.out.note(whole, f"Left out, as llamadeploy sets up its own container: {flags}")
    for name, given in exported.items():
        if name.startswith("LLAMA_ARG_") and name not in launch.variables:
            launch.out.warn(given.named(name), "Left out: no -e gives it to the container.")
    if not left:
        raise whole.refuse("`docker run` names no image", "Paste the whole command.")
    container.image = left.popleft()
    if container.image.problem and not re.match(r"[\w.-]+[/:]", container.image.text):
        raise container.image.refuse(container.image.problem, OR_RUNNING)  # it may be options
    return list(left)


def begin(launch: Launch) -> Container:
    """From here on, the launch's variables and paths are those inside a container."""
    launch.container, launch.variables, launch.outside = Container(), {}, {}
    launch.mounts.folders, launch.mounts.copied = {}, []
    launch.mounts.workdir = "/app"  # that of upstream's images
    return launch.container


def option(flag: str, bare: Given, launch: Launch, outside: Mapping[str, Given]) -> None:
    """Read one option, by its long name. `outside` has the variables that `--env NAME` hands on."""
    given, out, container = bare.named(flag), launch.out, launch.container
    assert container
    if flag == "--volume":
        mount(*split_volume(given), launch)
    elif flag == "--mount":
        parts = dict(part.strip('"').partition("=")[::2] for part in given.value.split(","))
        inside = parts.get("target") or parts.get("destination") or parts.get("dst") or ""
        mount(given.but(parts.get("source") or parts.get("src") or ""), inside, launch)
    elif flag == "--publish":
        container.published.append(given)
    elif flag == "--env":
        name, equals, value = bare.text.partition("=")
        if equals:
            launch.variables[name] = bare.but(value)
        elif bare.value in outside:
            launch.variables[name] = replace(outside[name], place=bare.place)
        elif found := re.match(r"LLAMA_ARG_\w*", name):
            out.warn(bare.named(found[0]), "Left out, as it is handed on but not set here.")
    elif flag == "--env-file":  # --env wins, wherever it stands
        assigned = dict(envfile.read(launch.mounts.here(given), expands=False).assignments)
        launch.variables = assigned | launch.variables
    elif flag == "--workdir":
        launch.mounts.workdir = given.value
    elif flag == "--entrypoint":
        container.entry_point = [bare] if bare.text else []
    elif flag == "--gpus" or (flag == "--device" and given.text.startswith("nvidia.com/gpu=")):
        read_gpus(given.but(given.text.removeprefix("nvidia.com/gpu=")), out)
    elif flag in ("--network", "--net") and given.value == "host":
        container.host_network = True
        out.note(given, "No profile holds this. If it is still needed, give it to `up`.")
    else:
        out.warn(given, "Left out, as this option of Docker's has no meaning here.")


def split_volume(given: Given) -> tuple[Given, str]:
    """The source and the target of `SOURCE:TARGET:OPTIONS`. One with no colon has no source."""
    drive = 2 * bool(mounts.DRIVE.match(given.value))
    source, _, rest = given.text[drive:].partition(":")
    return given.but(given.text[:drive] + source if rest else ""), rest.partition(":")[0]


def mount(source: Given, inside: str, launch: Launch) -> None:
    """Mount a path of this machine's, or a volume."""
    if not (source.value and inside):
        launch.out.note(source, "Left out, as it mounts nothing of this machine's.")
        return
    is_path = re.search(r"[/\\]|^[.~]", source.text)
    here = launch.mounts.here(source) if is_path else mounts.volume(source.text)
    launch.mounts.folders[posixpath.normpath(inside)] = here


def _options(left: deque[Given]) -> Iterator[tuple[str, Given]]:
    """Take the options up to the image. Docker reads `-it`, `-p80:80` and `--name=x`."""
    while left and left[0].text.startswith("-"):
        word = left.popleft()
        if word.text.startswith("--"):
            flag, equals, rest = word.text.partition("=")
        else:
            flag, equals, rest = word.text[:2], word.text[2:], word.text[2:].removeprefix("=")
            if _NO_VALUE.fullmatch(flag) and equals[:1].isalpha():
                left.appendleft(word.but(f"-{rest}"))
        if equals or _NO_VALUE.fullmatch(flag):
            yield flag, word.but(rest)
        elif left:
            yield flag, left.popleft()
        else:
            raise word.refuse(f"{flag} lacks its value", "Paste the whole command.")
