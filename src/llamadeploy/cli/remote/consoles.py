"""A host's output on this terminal."""

import os
import shutil
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llamadeploy.cli import output
from llamadeploy.errors import Failure
from llamadeploy.ops.remote.agent.wire import Terminal
from llamadeploy.ops.remote.runner import Console
from llamadeploy.report import Reporter


class Direct(Console):
    """Shows output as if the command ran here. JSON is kept back, to be printed whole."""

    def __init__(self, *, as_json: bool, may_ask: bool) -> None:
        super().__init__()
        self._as_json = as_json
        size = shutil.get_terminal_size()
        self.terminal = Terminal(
            stdin=may_ask and sys.stderr.isatty() and _has_keyboard(),
            stdout=sys.stdout.isatty() and not as_json,
            stderr=sys.stderr.isatty(),
            columns=size.columns,
            lines=size.lines,
        )

    def stdout(self, data: bytes) -> None:
        if self._as_json:
            super().stdout(data)
        else:
            sys.stdout.buffer.write(data)
            sys.stdout.flush()

    def stderr(self, data: bytes) -> None:
        with suppress(OSError):
            sys.stderr.buffer.write(data)
            sys.stderr.flush()

    def failure(self, failure: Failure) -> None:
        output.failure(failure, as_json=False)

    @contextmanager
    def keyboard(self) -> Iterator[int | None]:
        """Hand over raw keys: only the host's terminal knows when sudo wants a password."""
        if not self.terminal.stdin:
            yield None
            return
        before = termios.tcgetattr(0)
        try:
            tty.setcbreak(0, termios.TCSADRAIN)
            yield 0
        finally:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, before)


class Labelled(Console, Reporter):
    """Whole lines, each behind its host's name, for hosts that talk at the same time."""

    def __init__(self, host: str) -> None:
        super().__init__()
        self._host = host

    def stdout(self, data: bytes) -> None:
        for line in self._lines(self.results, data):
            output.result(line)

    def stderr(self, data: bytes) -> None:
        for line in self._lines(self.errors, data):
            output.reporter.output(line)

    def step(self, text: str) -> None:
        output.reporter.step(f"{self._host} | {text}")

    def output(self, line: str) -> None:
        output.reporter.output(f"{self._host} | {line}")

    def _lines(self, pending: bytearray, data: bytes) -> list[str]:
        *lines, pending[:] = (pending + data).split(b"\n")
        return [f"{self._host} | {line.decode(errors='replace')}" for line in lines]


def _has_keyboard() -> bool:
    """Whether we are in the foreground. In the background, touching the terminal would stop us."""
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
