"""A deployment: its folder, its lock, and the ways to its server."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, get_args

from llamadeploy import files, paths
from llamadeploy.deploy import access, whereabouts
from llamadeploy.deploy.keyfile import KeyFile
from llamadeploy.deploy.records import Proof, Release, State
from llamadeploy.deploy.reserve import Reserve
from llamadeploy.deploy.statefile import StateFile
from llamadeploy.engine import Engine
from llamadeploy.errors import Failure
from llamadeploy.files import short_hash
from llamadeploy.host.usage import Usage, usage_of
from llamadeploy.plan import caddy
from llamadeploy.plan.plan import LaneName, Plan, RuntimeName
from llamadeploy.report import Reporter
from llamadeploy.runtime import container, daemon, opened
from llamadeploy.runtime.base import Instance, Runtime
from llamadeploy.runtime.compose import ComposeRuntime
from llamadeploy.runtime.gateway import Caddy
from llamadeploy.runtime.native import NativeRuntime
from llamadeploy.server.client import Client

__all__ = ["Deployment", "Proof", "Release", "State"]  # the records too, for older callers

Place = LaneName | Literal["aside"] | None  # each has a folder and a label, and holds one server
PLACES: tuple[Place, ...] = (None, *get_args(LaneName), "aside")


class Deployment:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = whereabouts.folder(name)
        self.key_file = self.folder / "api-key"
        self.keys = KeyFile(self.key_file)
        remedy = f"Run `{self.command('down')}`, which sets it aside, and then `up` again."
        self.state_file = StateFile(self.folder / "state.json", State, remedy)
        self.reserve = Reserve(self.folder / "reserve")
        self.slots_dir = self.folder / "slots"
        self.failed_log = self.folder / "failed.log"
        # Two users, or two homes, may each have a deployment of the same name.
        self.unique_name = f"{name}-{short_hash(bytes(self.folder), 6)}"
        self.engine = Engine()
        self._project = f"llamadeploy-{self.unique_name}"
        self.caddy = Caddy(self.folder / "gateway", f"{self._project}-gateway", self.engine)
        self._runtimes: dict[tuple[RuntimeName, Place], Runtime] = {}

    @classmethod
    def all(cls) -> list["Deployment"]:
        return [cls(folder.name) for folder in sorted(paths.state_dir().glob("deployments/*"))]

    def read(self) -> State:
        # With no file, the spare counts only if a server would be lost without it.
        spare = None if self.state_file.path.exists() else self.state_file.spare()
        return spare if spare and (spare.serving or spare.pending) else self.state_file.read()

    def write(self, state: State) -> None:
        self.state_file.write(state)

    def update(self, **changes: object) -> None:
        self.write(self.read().model_copy(update=changes))

    def set_state_aside(self) -> Path:
        return self.state_file.set_aside()

    def mend_state(self, reporter: Reporter) -> None:
        """Make the state and its spare agree again. The caller holds the lock."""
        state = self.read()
        if self.state_file.is_damaged():
            kept = self.set_state_aside()
            reporter.warn(f"The state was damaged, so its spare is used. It is kept as {kept}")
        if (state.current or state.pending) and not self.state_file.in_step():
            with suppress(OSError):  # on a full disk, one of the two will do
                self.write(state)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops this lock with its holder, so `kill -9` can't leave it behind."""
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

    def runtime(self, name: RuntimeName, lane: Place = None) -> Runtime:
        if (name, lane) not in self._runtimes:
            folder = self.folder / f"lane-{lane}" if lane else self.folder
            project = f"{self._project}-{lane}" if lane else self._project
            self._runtimes[name, lane] = (
                ComposeRuntime(folder, project, self.engine, self.caddy.network)
                if name == "docker"
                else NativeRuntime(folder)
            )
        return self._runtimes[name, lane]

    def runtime_of(self, plan: Plan) -> Runtime:
        lane = plan.lane.name if plan.lane else None
        return self.runtime(plan.server.runtime, "aside" if plan.aside else lane)

    def instance_of(self, plan: Plan) -> Instance | None:
        instance = self.runtime_of(plan).instance()
        return instance if instance and instance.digest == plan.digest else None

    def is_running(self, plan: Plan) -> bool:
        instance = self.instance_of(plan)
        return bool(instance and instance.running)

    def require_running(self) -> Release:
        serving = self.read().serving
        if not (serving and self.instance_of(serving.plan)):
            fix = f"Start it with `{self.command('up PROFILE')}`."
            raise Failure("not-running", f"The deployment `{self.name}` is not running.", fix)
        return serving

    def holds_port(self, plan: Plan) -> bool:
        return self.caddy.stands_before(plan) if plan.lane else bool(self.instance_of(plan))

    def usage(self, plan: Plan) -> Usage | None:
        """What the plan's server holds now. None if it does not run, or can't be seen from here."""
        pids = self.runtime_of(plan).pids() if self.is_running(plan) else []
        return usage_of(pids, gpu=plan.device.is_gpu) if pids else None

    def client(self, plan: Plan, timeout: float = 600) -> Client:
        """Of the server itself, whether or not a gateway sends it clients."""
        key = self.key_for(plan)
        if not plan.lane:
            return Client(plan.endpoint.url, key, timeout)
        if plan.lane.port:
            return Client(plan.own_url, key, timeout)
        # Through a descriptor, since a socket's path may have only 107 bytes.
        folder = os.open(self.folder, os.O_PATH)
        door = f"/proc/self/fd/{folder}/{self.caddy.door.relative_to(self.folder)}"
        client = Client(f"http://{caddy.host_name(plan.lane.name)}", key, timeout, socket=door)
        weakref.finalize(client, os.close, folder)
        return client

    def public_client(self, plan: Plan, timeout: float = 600) -> Client:
        """As users reach it. The address is this machine's, so its certificate is not checked."""
        return Client(plan.endpoint.url, self.key_for(plan), timeout, verify=False)

    def key_for(self, plan: Plan) -> str | None:
        return next(iter(self.keys.read()), None) if plan.endpoint.key_file else None

    def require_key(self, plan: Plan) -> None:
        """That the server holds exactly the keys that the file has now."""
        if plan.endpoint.key_file:
            access.require_keys(self.keys, lambda key: self.client(plan).with_key(key))
            if self.key_file in self.changed_files(plan):  # it may hold some that have left it
                raise access.keys_changed(self.keys)

    def changed_files(self, plan: Plan) -> list[Path]:
        """Since its running server opened them."""
        instance = self.instance_of(plan)
        return opened.changed(plan, instance) if instance and instance.running else []

    def require_same_files(self, plan: Plan) -> None:
        """Those that it may read again. A program that is replaced goes on as it was loaded."""
        for path in self.changed_files(plan):
            if path != self.key_file and (plan.models or str(path) != plan.server.binary):
                raise self.file_changed(path)

    def file_changed(self, path: Path) -> Failure:
        fix = f"`{self.command('up PROFILE')}` checks it, and starts the server on it."
        return Failure("file-changed", f"{path} has changed since the server opened it.", fix)

    def has_server(self) -> bool:
        return any(owner.is_relative_to(self.folder) for owner in server_folders(self.engine))

    def note_failed_proof(self, failure: Failure) -> None:
        """So that nothing shows the earlier proof as the latest. The caller holds the lock."""
        if (current := self.read().current) and failure.exit_code == 1:
            latest = current.latest_proof.failed(failure)
            with suppress(OSError):
                self.update(current=current.model_copy(update={"latest_proof": latest}))

    def provide_for(self, plan: Plan) -> None:
        """Make the key and the slots folder, if the plan has them and they are not there yet."""
        self.make_folder()
        for mount in plan.mounts:
            if mount.kind == "slots":
                mount.source.mkdir(exist_ok=True)
            elif mount.kind == "key":
                self.keys.prepare()

    def keep(self, content: bytes, suffix: str, mode: int = 0o644) -> Path:
        copy = self.kept_as(content, suffix)
        if not copy.exists() or copy.read_bytes() != content:
            self.make_folder()
            files.write_atomic(copy, content, mode)
        return copy

    def kept_as(self, content: bytes, suffix: str) -> Path:
        """A file named by its content: an edit makes a new plan, and a rollback has the old one."""
        return self.folder / "kept" / f"{short_hash(content)}{suffix}"

    def command(self, words: str) -> str:
        return whereabouts.command(self.name, words)


def server_folders(engine: Engine) -> list[Path]:
    """By their labels, as a server outlives a folder that was deleted by hand."""
    owners = [owner for _, owner in daemon.owned()]
    with suppress(Failure):  # there may be no engine
        owners += container.owners(engine)
    return owners
