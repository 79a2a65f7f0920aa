"""Empty engines, each in a network namespace with no way out. They need root."""

import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from rig import CACHE, ROOT, run, tools
from rig.cli import wait_for

# Starts it again whenever it ends, as systemd would, but not while there is a file named `away`.
_SUPERVISE = """cd "$1" && ip link set lo up && echo '{}' >daemon.json
until [ -e end ]; do
    [ -e away ] || "$2" --host "unix://$1/docker.sock" --config-file daemon.json \
        --data-root "$1/data" --exec-root "$1/exec" --pidfile "$1/pid" >>log 2>&1
    sleep 0.1
done
"""
_STOP = 'pid=$(cat "$1/pid") && kill "$pid" && while [ -e "/proc/$pid" ]; do sleep 0.05; done'
_AWAIT = "until docker info >/dev/null 2>&1; do sleep 0.1; done"


@contextmanager
def empty_engine():
    """A second machine."""
    _require_dockerd()
    wait = 'echo "$$ $DOCKER_HOST $DOCKER_CONFIG"; cat'  # until its stdin closes
    command = [ROOT / ".ci" / "engine", "--empty", "sh", "-c", wait]
    env = {**os.environ, "LLAMADEPLOY_TEST_CACHE": str(CACHE)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as rig:
        pid, address, config = rig.stdout.readline().split()
        env = {"DOCKER_HOST": address, "DOCKER_CONFIG": config}
        inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        yield SimpleNamespace(
            env=env,
            inside=inside,
            run=lambda *words: run(*inside, *words, env={**os.environ, **env}),
        )


@contextmanager
def restartable_engine():
    """`stop` is a command that returns once it has gone, and `restart` once it is back."""
    _require_dockerd()
    folder = Path(tempfile.mkdtemp(prefix="llamadeploy-engine."))  # short, for its sockets
    (folder / "config/cli-plugins").mkdir(parents=True)
    (folder / "config/cli-plugins/docker-compose").symlink_to(CACHE / "tools/bin/docker-compose")
    env = {"DOCKER_HOST": f"unix://{folder}/docker.sock", "DOCKER_CONFIG": f"{folder}/config"}
    stop = ["sh", "-c", _STOP, "stop", folder]
    supervise = ["sh", "-c", _SUPERVISE, "engine", folder, ROOT / ".ci" / "dockerd"]
    supervisor = subprocess.Popen(["unshare", "--net", *supervise])

    def answers():
        ask = subprocess.run(["docker", "info"], env={**os.environ, **env}, capture_output=True)
        return ask.returncode == 0

    try:
        wait_for(answers, "the engine")
        yield SimpleNamespace(
            env=env,
            inside=["nsenter", f"--net=/proc/{supervisor.pid}/ns/net"],
            stop=stop,
            restart=["sh", "-c", f"{_STOP}; {_AWAIT}", "restart", folder],
            away=folder / "away",
            wait=lambda: wait_for(answers, "the engine"),
        )
    finally:
        (folder / "end").touch()
        while supervisor.poll() is None:
            subprocess.run(stop, capture_output=True)
        print((folder / "log").read_text()[-6000:])  # shown if the test failed
        for left in ("exec/netns/default", "data"):
            subprocess.run(["umount", "--recursive", folder / left], capture_output=True)
        shutil.rmtree(folder)


def _require_dockerd():
    if problem := _why_no_engine():
        pytest.skip(problem)


@functools.cache
def _why_no_engine():
    """By starting one: Docker comes in parts, and a sandbox may forbid what it needs."""
    programs = ("dockerd", "docker", "ip", "nsenter", "unshare")
    if missing := ["root"] * bool(os.geteuid()) + [p for p in programs if not shutil.which(p)]:
        return f"A second engine needs {', '.join(missing)}."
    tools.install()  # its Compose, whether or not this machine's Docker has one
    env = {**os.environ, "LLAMADEPLOY_TEST_CACHE": str(CACHE)}
    try:
        run(ROOT / ".ci" / "engine", "--empty", "docker", "compose", "version", env=env)
    except RuntimeError as error:
        return f"A second engine does not start here: {str(error)[-300:]}"
    return None
