"""A port on this machine that leads to a server on a host or in a cluster."""

import ctypes
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO
from urllib.parse import urlsplit

from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.plan.plan import Frozen
from llamadeploy.runtime.kubectl import Place
from llamadeploy.server.client import Client
from llamadeploy.settings import LOOPBACK

_OPEN_SECONDS = 120  # for a password to be typed, or a login to a cluster
_RETRY_SECONDS = 1
_PR_SET_PDEATHSIG = 1


class SshTunnel(Frozen):
    host: str
    reaches: bool  # not if the server is in a cluster that the host manages

    def command(self, url: str, port: int) -> list[str]:
        if not self.reaches:
            message = f"The deployment of {self.host} runs in a cluster, which ssh can't lead to."
            raise InvalidInput("invalid-usage", message, "Give its address from here with --url.")
        # A shared connection would keep the port open after this command has ended.
        options = ["-N", "-oControlPath=none", "-oServerAliveInterval=10"]
        return ["ssh", *options, "-L", f"localhost:{port}:{urlsplit(url).netloc}", self.host]


class KubectlTunnel(Frozen):
    place: Place
    service: str

    def command(self, url: str, port: int) -> list[str]:
        words = f"port-forward service/{self.service} {port}:{urlsplit(url).port}"
        return shlex.split(self.place.command(words))


@contextmanager
def held_open(command: list[str], url: str) -> Iterator[None]:
    """Run a tunnel to `url`, and again whenever it ends: kubectl's does at a request's abort."""
    done = threading.Event()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        first = _start(command, log, may_ask=True)
        keeper = threading.Thread(target=_keep, args=(first, command, log, done), daemon=True)
        try:
            if not (_listens(first, url) and Client(url, verify=False).health() != "unreachable"):
                log.seek(0)
                fix = f"See whether `{shlex.join(command)}` works, or give an address with --url."
                message = f"{command[0]} could not open a way to the server."
                raise Failure("server-unreachable", message, fix, log.read().splitlines()[-3:])
            keeper.start()
            yield
        finally:
            done.set()
            _end(first)
            if keeper.ident:
                keeper.join()


def _keep(
    child: "subprocess.Popen[bytes]", command: list[str], log: IO[str], done: threading.Event
) -> None:
    while not done.wait(_RETRY_SECONDS):
        if child.poll() is not None:
            child = _start(command, log, may_ask=False)  # the terminal is the client's by now
    _end(child)


def _start(command: list[str], log: IO[str], *, may_ask: bool) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=log,
        start_new_session=not may_ask,
        preexec_fn=_live_as_long_as_we_do,
    )


def _live_as_long_as_we_do() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is meant for an answer
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.terminate()
    child.wait()


def _listens(child: "subprocess.Popen[bytes]", url: str) -> bool:
    deadline = time.monotonic() + _OPEN_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((LOOPBACK, urlsplit(url).port)):
            return True
        time.sleep(0.05)
    return False
