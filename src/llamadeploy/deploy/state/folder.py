"""A deployment's folder: its state, its lock, its keys and its last failed log."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from llamadeploy.deploy.state.key_file import KeyFile
from llamadeploy.deploy.state.records import AnyState
from llamadeploy.deploy.state.state_file import StateFile
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Plan
from llamadeploy.report import Reporter
from llamadeploy.support import files, paths

StateT = TypeVar("StateT", bound=AnyState)

_RESERVE_BYTES = 1 << 20  # for the state, the gateway's and Compose's files, and one start's log


class Deployment(Generic[StateT]):
    """What every deployment has. Each backend's subclass adds the way to its servers."""

    def __init__(self, name: str, state_file: str, kind: type[StateT]) -> None:
        self.name = name
        self.folder = paths.deployment_dir(name)
        self.key_file = self.folder / "api-key"
        self.keys = KeyFile(self.key_file)
        remedy = f"Run `{self.command('down')}`, which sets it aside, and then `up` again."
        self.state_file = StateFile(self.folder / state_file, kind, remedy)
        self.reserve = DiskReserve(self.folder / "reserve")
        self.slots_dir = self.folder / "slots"
        self.failed_log = self.folder / "failed.log"

    def exists(self) -> bool:
        """Whether there may be anything for `down` to stop."""
        return self.state_file.path.exists() or bool(self.state_file.spare())

    def read(self) -> StateT:
        # With no file, the spare counts only if a server would be lost without it.
        spare = None if self.state_file.path.exists() else self.state_file.spare()
        return spare if spare and (spare.serving or spare.pending) else self.state_file.read()

    def write(self, state: StateT) -> None:
        self.state_file.write(state)

    def update(self, **changes: object) -> None:
        self.write(self.read().model_copy(update=changes))

    def needs_recovery(self) -> bool:
        return self.read().in_mid_switch or self.state_file.is_damaged()

    def mend_state(self, reporter: Reporter) -> None:
        """Make the state and its spare agree again. The caller holds the lock."""
        state = self.read()
        if self.state_file.is_damaged():
            kept = self.state_file.set_aside()
            reporter.warn(f"The state was damaged, so its spare is used. It is kept as {kept}")
        if (state.current or state.pending) and not self.state_file.in_step():
            with suppress(OSError):  # on a full disk, one of the two will do
                self.write(state)

    def has_served(self, plan: Plan) -> bool:
        """Whether this very plan is the one on record."""
        current = self.read().current
        return bool(current and current.plan.digest == plan.digest)

    def require_running(self) -> Any:
        """The release that serves."""
        if not (serving := self.read().serving):
            raise self.not_running()
        return serving

    def not_running(self, start: str = "up PROFILE") -> Failure:
        fix = f"Start it with `{self.command(start)}`."
        return Failure("not-running", f"The deployment `{self.name}` is not running.", fix)

    def note_failed_proof(self, failure: Failure) -> None:
        """Keep the earlier proof from being shown as the latest. The caller holds the lock."""
        if (current := self.read().current) and failure.exit_code == 1:
            with suppress(OSError):
                self.update(current=current.failed(failure))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out. The kernel drops the lock with its holder, however that ends."""
        from filelock import FileLock, Timeout

        self.make_folder()
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            message = f"Another command is working on the deployment `{self.name}`."
            raise Failure("deployment-busy", message, "Wait for it to end.") from None
        try:
            yield
        finally:
            lock.release()

    def make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def key_for(self, plan: Plan) -> str | None:
        return next(iter(self.keys.read()), None) if plan.endpoint.key_file else None

    def write_failed_log(self, lines: Iterable[str]) -> dict[str, object]:
        """Save a failed start's log, and return what a report of the failure should add."""
        files.write_atomic(self.failed_log, "".join(f"{line}\n" for line in lines))
        return {"log": str(self.failed_log)}

    def read_failed_log(self, tail: int | None, lacking: str = "no failed start") -> Iterator[str]:
        if not self.failed_log.exists():
            fix = f"See `{self.command('status')}`."
            raise Failure("not-running", f"The deployment `{self.name}` has {lacking}.", fix)
        lines = self.failed_log.read_text(errors="replace").splitlines()
        return iter(lines if tail is None else lines[max(0, len(lines) - tail) :])

    def command(self, words: str) -> str:
        return command_for(self.name, words)


class DiskReserve:
    """Room kept on the disk, so that a switch can be undone after something has filled it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def claim(self) -> None:
        """Take the room. A disk that is full now is better found before anything is stopped."""
        with files.named_in_errors(self._path.parent), self._path.open("ab") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
            except OSError:
                self.release()
                raise

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def folder_names() -> list[str]:
    """The names that have a folder. One may hold only keys, or the lock of a mistyped command."""
    return sorted(folder.name for folder in paths.state_dir().glob("deployments/*"))


def command_for(name: str, words: str) -> str:
    """A command line for the deployment of that name, as a fix would give it."""
    return f"llamadeploy {words}" + ("" if name == "default" else f" --name {name}")
