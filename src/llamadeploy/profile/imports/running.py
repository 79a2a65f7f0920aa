"""A llama-server that is running, as a process or in a container. It is only looked at."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host.docker_engine import Engine
from llamadeploy.profile.imports import docker_run, programs
from llamadeploy.profile.imports.imported import Imported
from llamadeploy.profile.imports.invocation import is_for_the_server, read_gpus
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Setup

_USAGE = "invalid-usage"
_NAME_ONE = "Name its process id or its container: `llamadeploy profiles import --running NAME`."


def read(which: str | None) -> Setup:
    """Import a process by its id, a container by its name, or else the only server there is."""
    try:
        if which and not (which.isascii() and which.isdigit() and len(which) < 10):
            with Engine().api() as api:
                launch = _of_container(dict(api.inspect_container(which)))
        else:
            launch = _of_process(psutil.Process(int(which)) if which else _the_only_server())
    except psutil.NoSuchProcess as error:
        raise InvalidInput(_USAGE, f"There is no process {error.pid}.", _NAME_ONE) from error
    except (psutil.AccessDenied, PermissionError) as error:
        fix = "Run this with sudo, or as that user. If it is in a container, name the container."
        raise Failure("file-error", "The server is another user's process.", fix) from error
    return Setup([launch.deployment("default")], Imported())


def _is_server(words: Sequence[str]) -> bool:
    return bool(words) and programs.is_server(words)


def _servers(among: Sequence[psutil.Process]) -> Iterator[psutil.Process]:
    """Those that are llama-server, but not one of a router's."""
    for process in among:
        with suppress(psutil.Error):
            parent = process.parent()
            if _is_server(process.cmdline()) and not (parent and _is_server(parent.cmdline())):
                yield process


def _the_only_server() -> psutil.Process:
    found = list(_servers(list(psutil.process_iter())))
    if len(found) == 1:
        return found[0]
    count = f"{len(found)} llama-servers are" if found else "No llama-server is"
    failure = InvalidInput(_USAGE, f"{count} running on this machine.", _NAME_ONE)
    failure.evidence = tuple(f"process {each.pid}: {_model_of(each)}" for each in found)
    raise failure


def _model_of(process: psutil.Process) -> str:
    """Enough to tell it from others. Its whole command may hold a key."""
    words = process.cmdline()
    flags = ("-m", "--model", "-hf", "--hf-repo", "--port", "--models-preset", "--models-dir")
    return " ".join(f"{a} {b}" for a, b in pairwise(words) if a in flags)


def _of_process(process: psutil.Process) -> Launch:
    with suppress(FileNotFoundError):  # it has just ended, as psutil will say
        if not Path(f"/proc/{process.pid}/root").samefile("/"):
            return _of_container(_container_of(process))
    launch = Launch.at(f"process {process.pid}", Path(process.cwd()))
    launch = _started(launch, process.cmdline(), process.environ())
    # The default port differs between builds.
    ports = {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}
    named = any(re.match("--port(=|$)", word.text) for word in launch.flags)
    if len(ports) == 1 and not named:
        launch.variables["LLAMA_ARG_PORT"] = launch.out.whole.but(str(ports.pop()))
    return launch


def _container_of(process: psutil.Process) -> dict[str, Any]:
    family = {each.pid for each in (process, *process.parents())}
    with Engine().api() as api:
        for each in api.containers():
            if (found := dict(api.inspect_container(each["Id"])))["State"]["Pid"] in family:
                return found
    message = (
        f"Process {process.pid} has its own root folder, and is in none of Docker's containers."
    )
    raise InvalidInput(_USAGE, message, "Import the command or the file that starts it.")


def _of_container(found: Mapping[str, Any]) -> Launch:
    name, config, host = found["Name"].lstrip("/"), found["Config"], found["HostConfig"]
    if not found["State"]["Running"]:
        raise InvalidInput(_USAGE, f"The container `{name}` is not running.", "Start it first.")
    launch = Launch.at(f"container {name}", Path("/"))
    here, container = launch.out.whole, docker_run.begin(launch)
    container.image, container.host_network = (
        here.but(config["Image"]),
        host["NetworkMode"] == "host",
    )
    launch.mounts.workdir = config["WorkingDir"] or "/"
    for mount in found["Mounts"]:
        if mount.get("Source"):
            launch.mounts.folders[posixpath.normpath(mount["Destination"])] = Path(mount["Source"])
    for inside, bindings in (found["NetworkSettings"]["Ports"] or {}).items():
        for each in (bindings or ())[:1]:  # the next is the same, for IPv6
            container.published.append(here.but(f"{each['HostIp']}:{each['HostPort']}:{inside}"))
    for request in host.get("DeviceRequests") or ():
        read_gpus(here.but("all" if request["Count"] == -1 else "some"), launch.out)
    words = [found["Path"], *found["Args"]]
    variables = dict(entry.partition("=")[::2] for entry in config["Env"] or ())
    container.can_serve = found["Path"] == "/app/llama-server" or (
        len(entry_point := config["Entrypoint"] or ()) == 1 and programs.is_server(entry_point)
    )
    # Of a script, only the process knows what it came to.
    if not programs.is_server(words) or words[0].endswith(".sh"):
        first = psutil.Process(found["State"]["Pid"])
        servers = list(_servers([first, *first.children(recursive=True)]))
        if len(servers) != 1:
            message = f"The container `{name}` runs {len(servers)} llama-servers."
            raise InvalidInput(_USAGE, message, "Import the file that starts them.")
        words = servers[0].cmdline()
        try:
            variables, launch.mounts.workdir = servers[0].environ(), servers[0].cwd()
        except psutil.AccessDenied:
            launch.out.warn(
                here, "Only root sees the variables and the folder that its script set."
            )
    return _started(launch, words, variables)


def _started(launch: Launch, words: Sequence[str], variables: Mapping[str, str]) -> Launch:
    here = launch.out.whole
    if not _is_server(words):
        raise InvalidInput(_USAGE, f"The {here.place} is not llama-server.", _NAME_ONE)
    # The image's own CUDA_VERSION and the like describe the image, and set nothing.
    wanted = [name for name in variables if is_for_the_server(name) and "VERSION" not in name]
    launch.variables = {name: here.but(variables[name]) for name in wanted}
    launch.flags = programs.flags_of([here.but(word) for word in words])
    return launch
