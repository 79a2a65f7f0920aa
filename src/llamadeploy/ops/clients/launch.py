"""Running a terminal agent with its settings, which last only as long as it does."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from llamadeploy.deploy.results import ServedModel
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host import ports
from llamadeploy.ops.clients import models, templates, tunnel
from llamadeploy.ops.clients.connection import Connection
from llamadeploy.report import Reporter
from llamadeploy.support import files, process

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)  # these reach the client without our help


@contextmanager
def reached(connection: Connection, reporter: Reporter) -> Iterator[Connection]:
    """The connection as it works from this machine, with any tunnel held open."""
    if not connection.tunnel:
        yield connection
        return
    port = ports.private_port()
    command, here = connection.tunnel.command(connection.url, port), connection.through(port)
    reporter.step(f"Opening a tunnel with {command[0]}")
    with tunnel.held_open(command, here.url):
        yield here


def launch(
    template: Path,
    args: Sequence[str],
    connection: Connection,
    model: ServedModel,
    reporter: Reporter,
) -> int:
    """Run the client on this terminal, and return its exit code."""
    models.require_generates(model, template.stem)
    with (
        reached(connection, reporter) as here,
        tempfile.TemporaryDirectory(prefix="llamadeploy-") as folder,
    ):
        setup = templates.set_up(template, here, model, reporter, Path(folder))
        _require_program(template.stem, setup, here)
        here.check(reporter)
        for name, text in setup.files.items():
            files.write_atomic(Path(folder, name), text)
        env = {**os.environ, **_without_proxy(here), **setup.env}
        kept = {name: value for name, value in env.items() if value is not None}
        return _run([*setup.command, *args], kept)


def _require_program(client: str, setup: templates.Setup, connection: Connection) -> None:
    if not setup.command:
        fix = f"`{connection.command(f'connect {client}')}` prints its settings."
        raise InvalidInput("invalid-usage", f"{client} is not a program for the terminal.", fix)
    if not shutil.which(setup.command[0]):
        fix = f"Install it: {setup.install}" if setup.install else "Install it."
        raise Failure("client-missing", f"There is no `{setup.command[0]}` on PATH.", fix)


def _without_proxy(connection: Connection) -> dict[str, str]:
    """Exempt our address from the user's proxy, which would get the key and lead nowhere."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if connection.url_is_given or listed == "*":
        return {}
    hosts = ",".join(filter(None, [listed, urlsplit(connection.url).hostname]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _run(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Run it, and outlive it, so as to remove its files and close its tunnel."""
    waiting: list[int] = []  # signals that come while it is being started
    child = None

    def pass_on(number: int, _frame: object) -> None:
        if number not in _FROM_THE_KEYBOARD:
            (child.send_signal if child else waiting.append)(number)

    caught = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, pass_on) for number in caught}
    try:
        child = subprocess.Popen(command, env=env)
        for number in waiting:
            child.send_signal(number)
        return process.shell_code(child.wait())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
