"""Running jobs on one host."""

import io
import json
import os
import select
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Any

from llamadeploy.errors import Failure, Interrupted
from llamadeploy.ops.remote.agent.wire import CHUNK, Disconnected, Kind, Request, Terminal, Wire
from llamadeploy.ops.remote.connection import Connection
from llamadeploy.ops.remote.job import Job
from llamadeploy.ops.remote.program import this_program
from llamadeploy.report import SILENT, Reporter
from llamadeploy.support.threads import in_background

# As locally, the first undoes and the second cuts that short. A third is for a dead line.
_MOST_INTERRUPTS = 2


class Console:
    """Where a host's output goes, and the answers to its questions come from.

    This one keeps the output and has no keyboard; subclass it to show the output.
    """

    terminal = Terminal()

    def __init__(self) -> None:
        self.results = bytearray()
        self.errors = bytearray()

    def stdout(self, data: bytes) -> None:
        self.results += data

    def stderr(self, data: bytes) -> None:
        self.errors += data

    def failure(self, failure: Failure) -> None:
        """One that the host could not report itself."""

    @contextmanager
    def keyboard(self) -> Iterator[int | None]:
        """A descriptor to read keys from while the command runs."""
        yield None


class Remote:
    """A host to run jobs on. It connects on first use, until `close` or a failure."""

    def __init__(self, host: str, reporter: Reporter = SILENT, *, may_ask: bool = False) -> None:
        self.host = host
        self.reporter = reporter
        self.interrupts = 0
        self._may_ask = may_ask
        self._abandoned = False
        self._connection: Connection | None = None

    def run(self, job: Job, console: Console) -> int:
        """Run a job, and return its exit code. Raises Failure if it can't be run, or followed."""
        started = False
        connection = self._connection or Connection(self.host, self.reporter, may_ask=self._may_ask)
        try:
            if not self._connection:
                self._connection = connection
                if self._abandoned:
                    raise Interrupted
                connection.start_agent()
            connection.wire.send(Kind.REQUEST, _request(job, console).encode())
            self._send_files(job, connection.wire)
            started = True
            return self._relay(console, connection.wire)
        except Disconnected:
            lost = self._lost(started and job.changes, connection.stderr())
            failure = Interrupted() if self._abandoned else lost
            self.close()
            connection.release()
            raise failure from None
        except BaseException as error:
            self.close()
            if isinstance(error, Failure):  # so no other thread is reading
                connection.release()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def abandon(self) -> None:
        """From another thread: end the `run` under way, even one that has yet to connect."""
        self._abandoned = True
        self.close()

    def _send_files(self, job: Job, wire: Wire) -> None:
        """Send whatever the host lacks, until the command has started."""
        while (frame := self._next(wire))[0] != Kind.STARTED:
            if wanted := json.loads(frame[1]):
                self._send_file(job, wanted, wire)
            else:
                self.reporter.step(f"Sending this version of llamadeploy to {self.host}")
                wire.send(Kind.DATA, this_program().archive())

    def _send_file(self, job: Job, wanted: dict[str, Any], wire: Wire) -> None:
        source = job.uploads.sources[wanted["key"], wanted["name"]]
        start, end = wanted["start"], wanted["end"]
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            self.reporter.transfer(f"Sending {wanted['name']}", end, start) as advance,
        ):
            file.seek(start)
            while data := file.read(max(0, min(CHUNK, end - file.tell()))):
                wire.send(Kind.DATA, data)
                advance(len(data))
        wire.send(Kind.DATA)

    def _relay(self, console: Console, wire: Wire) -> int:
        """Pass on keys and Ctrl-C. Another thread reads, so that Ctrl-C can't split a frame."""
        code = in_background(lambda: self._read_output(console, wire))
        with console.keyboard() as keyboard:
            while not code.done():
                try:
                    wait([code], timeout=0.5 if keyboard is None else 0.02)
                    if keyboard is not None and select.select([keyboard], [], [], 0)[0]:
                        _try_send(wire, Kind.KEYS, os.read(keyboard, 256))
                except KeyboardInterrupt:
                    self.interrupts += 1
                    if self.interrupts > _MOST_INTERRUPTS:
                        raise
                    _try_send(wire, Kind.INTERRUPT)
        return code.result()

    def _read_output(self, console: Console, wire: Wire) -> int:
        while (frame := self._next(wire))[0] != Kind.EXIT:
            (console.stdout if frame[0] == Kind.STDOUT else console.stderr)(frame[1])
        return int(frame[1])

    def _next(self, wire: Wire) -> tuple[Kind, bytes]:
        while (frame := wire.receive())[0] == Kind.STEP:
            self.reporter.step(json.loads(frame[1]))
        if frame[0] == Kind.FAILURE:
            cause, message, fix, evidence = json.loads(frame[1])
            raise Failure(cause, f"{self.host}: {message}", fix, evidence)
        return frame

    def _lost(self, in_a_change: bool, said: str) -> Failure:
        fix = "Run the same command again; weights that were sent are not sent twice."
        if in_a_change:
            fix = (
                "The command goes on there, to its end or its undoing. "
                f"`llamadeploy status --host {self.host}` shows which."
            )
        message = f"The connection to {self.host} was lost."
        return Failure("connection-lost", message, fix, said.splitlines()[-1:])


def _request(job: Job, console: Console) -> Request:
    program = this_program()
    return Request(
        version=program.version,
        requirements=program.requirements,
        constraints=program.constraints,
        args=job.args,
        variables=job.variables,
        uploads=list(job.uploads.by_key.values()),
        stdin=job.stdin and job.uploads.key_of(job.stdin),
        terminal=console.terminal,
        changes=job.changes,
        endless=job.endless,
        spare_days=job.spare_days,
    )


def _try_send(wire: Wire, kind: Kind, payload: bytes = b"") -> None:
    with suppress(Disconnected):  # the reader will find that out, once it has read all that came
        wire.send(kind, payload)
