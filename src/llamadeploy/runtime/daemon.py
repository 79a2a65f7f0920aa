"""A background process, found again by a label in its environment."""

import os
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

import psutil

from llamadeploy import process
from llamadeploy.errors import Failure
from llamadeploy.runtime.base import OWNER_VARIABLE, STOP_SECONDS, Instance

# With the label in the environment, no pid file can go stale or go unwritten.
_PLAN = "LLAMADEPLOY_PLAN"


class Daemon:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._log = folder / "server.log"
        self._child: tuple[subprocess.Popen[bytes], str] | None = None

    def launch(self, command: Sequence[str], env: Mapping[str, str], digest: str) -> None:
        self.stop()
        self._folder.mkdir(exist_ok=True)
        self._log.unlink(missing_ok=True)
        with self._log.open("ab") as log:
            child = subprocess.Popen(
                command,
                env={**env, OWNER_VARIABLE: str(self._folder), _PLAN: digest},
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._child = child, digest

    def stop(self) -> None:
        ours = [found for found, _ in self._labelled()]
        if self._child and self._child[0].poll() is None:  # it may not show its label yet
            ours.append(psutil.Process(self._child[0].pid))
        for signal, patience in (
            (psutil.Process.terminate, STOP_SECONDS),
            (psutil.Process.kill, 60),
        ):
            for each in set(ours):
                with suppress(psutil.NoSuchProcess):
                    signal(each)
            deadline = time.monotonic() + patience
            while (ours := list(filter(_alive, ours))) and time.monotonic() < deadline:
                time.sleep(0.02)
        if self._child:
            self._child[0].poll()
            self._child = None
        if ours:
            message = f"Process {ours[0].pid} does not die, even of SIGKILL."
            raise Failure(
                "server-stuck", message, "It is likely stuck in the GPU's driver. Reboot."
            )

    def instance(self) -> Instance | None:
        if self._child:
            child, digest = self._child
            if (code := child.poll()) is not None:
                return Instance(digest, running=False, exit_code=process.shell_code(code))
            return _running(psutil.Process(child.pid), digest)
        for found, digest in self._labelled():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(found.pid) == found.pid:  # and not a child that outlived it
                    return _running(found, digest)
        return None

    def pids(self) -> list[int]:
        return [found.pid for found, _ in self._labelled()]

    def log(self, *, tail: int | None = None, follow: bool = False) -> Iterator[str]:
        if not self._log.exists():
            return
        with self._log.open(errors="replace") as file:
            yield from (line.rstrip("\n") for line in (file if tail is None else deque(file, tail)))
            pending = ""
            while follow:
                follow = any(self._labelled()) and os.fstat(file.fileno()).st_nlink > 0
                *lines, pending = (pending + file.read()).split("\n")
                yield from lines
                time.sleep(0.2)

    def _labelled(self) -> Iterator[tuple[psutil.Process, str]]:
        for found, environment in _labelled_under(str(self._folder)):
            if environment[OWNER_VARIABLE] == str(self._folder):
                yield found, environment[_PLAN]


def owned() -> list[tuple[psutil.Process, Path]]:
    """Each of our processes that this user can see, with the folder that it belongs to."""
    return [(found, Path(values[OWNER_VARIABLE])) for found, values in _labelled_under("/")]


def _labelled_under(prefix: str) -> Iterator[tuple[psutil.Process, dict[str, str]]]:
    label = os.fsencode(f"{OWNER_VARIABLE}={prefix}")
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            # A glance first: psutil's reading of every process would be a tenth of `status`.
            if label not in Path(f"/proc/{pid}/environ").read_bytes():
                continue
            candidate = psutil.Process(pid)
            environment = candidate.environ()
            if {OWNER_VARIABLE, _PLAN} <= environment.keys():
                yield candidate, environment


def _running(found: psutil.Process, digest: str) -> Instance:
    started = datetime.fromtimestamp(found.create_time(), timezone.utc)
    return Instance(digest, running=True, started=started)


def _alive(each: psutil.Process) -> bool:
    try:
        # A zombie's other threads may still be giving back the port and the GPU's memory.
        return each.is_running() and (
            each.status() != psutil.STATUS_ZOMBIE or each.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
