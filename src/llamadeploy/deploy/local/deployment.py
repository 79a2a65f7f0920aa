"""A deployment on this machine: the ways to its servers, and the files that they read."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.deploy.local import INFO
from llamadeploy.deploy.local.gateway import CaddyGateway, Gateway
from llamadeploy.deploy.local.state import LocalRelease, LocalState, SwitchStage
from llamadeploy.deploy.proof import access
from llamadeploy.deploy.state.folder import Deployment, folder_names
from llamadeploy.errors import Failure
from llamadeploy.host.docker_engine import Engine
from llamadeploy.host.usage import Usage, usage_of
from llamadeploy.plan import caddy
from llamadeploy.plan.plan import LaneName, Plan, RuntimeName
from llamadeploy.report import SILENT, Reporter
from llamadeploy.runtime import container, daemon, file_stamps
from llamadeploy.runtime.base import Instance, Runtime
from llamadeploy.runtime.compose import ComposeRuntime
from llamadeploy.runtime.gateway import Caddy
from llamadeploy.runtime.native import NativeRuntime
from llamadeploy.server.client import Client
from llamadeploy.settings import Settings
from llamadeploy.support import files
from llamadeploy.support.files import short_hash


class LocalDeployment(Deployment[LocalState]):
    def __init__(self, name: str) -> None:
        super().__init__(name, INFO.state_file, LocalState)
        # Two users, or two homes, may each have a deployment of the same name.
        self.unique_name = f"{name}-{short_hash(bytes(self.folder), 6)}"
        self.engine = Engine()
        self._project = f"llamadeploy-{self.unique_name}"
        self.caddy = Caddy(self.folder / "gateway", f"{self._project}-gateway", self.engine)
        self._runtimes: dict[tuple[RuntimeName, LaneName | None], Runtime] = {}

    @classmethod
    def all(cls) -> list["LocalDeployment"]:
        return [cls(name) for name in folder_names()]

    def exists(self) -> bool:
        return self.folder.exists() or self.has_server()

    def record(self, pending: Plan, stage: SwitchStage) -> None:
        """Write a switch's next stage down, before the step that brings it about."""
        self.update(pending=pending, old_untouched=stage is SwitchStage.OLD_RUNNING)

    def gateway(self, plan: Plan) -> Gateway:
        return CaddyGateway(self.name, self.caddy, plan) if plan.endpoint.gateway else Gateway()

    def lane_folder(self, lane: LaneName | None) -> Path:
        return self.folder / f"lane-{lane}" if lane else self.folder

    def runtime(self, name: RuntimeName, lane: LaneName | None = None) -> Runtime:
        if (name, lane) not in self._runtimes:
            folder = self.lane_folder(lane)
            project = f"{self._project}-{lane}" if lane else self._project
            self._runtimes[name, lane] = (
                ComposeRuntime(folder, project, self.engine, self.caddy.network)
                if name == "docker"
                else NativeRuntime(folder)
            )
        return self._runtimes[name, lane]

    def runtime_of(self, plan: Plan) -> Runtime:
        return self.runtime(plan.server.runtime, plan.lane.name if plan.lane else None)

    def instance_of(self, plan: Plan) -> Instance | None:
        instance = self.runtime_of(plan).instance()
        return instance if instance and instance.digest == plan.digest else None

    def is_running(self, plan: Plan) -> bool:
        instance = self.instance_of(plan)
        return bool(instance and instance.running)

    def running_plan(self) -> Plan | None:
        """The plan that should be serving, if its server does run."""
        serving = self.read().serving
        return serving.plan if serving and self.is_running(serving.plan) else None

    def require_running(self) -> LocalRelease:
        serving = self.read().serving
        if not (serving and self.instance_of(serving.plan)):
            raise self.not_running()
        return serving

    def holds_port(self, plan: Plan) -> bool:
        if plan.endpoint.gateway:
            return self.gateway(plan).is_running()
        return bool(self.instance_of(plan))

    def usage(self, plan: Plan) -> Usage | None:
        """What the plan's server holds now. None if it does not run, or can't be seen from here."""
        pids = self.runtime_of(plan).pids() if self.is_running(plan) else []
        return usage_of(pids, gpu=plan.device.is_gpu) if pids else None

    def client(self, plan: Plan, timeout: float = 600) -> Client:
        """A client of the server itself, whether or not a gateway sends it others."""
        key = self.key_for(plan)
        if not (plan.endpoint.gateway and plan.lane):
            return Client(plan.endpoint.url, key, timeout)
        if plan.lane.port:
            return Client(plan.own_url, key, timeout)
        # Through a descriptor, since a socket's path may have only 107 bytes.
        folder = os.open(self.folder, os.O_PATH)
        path = f"/proc/self/fd/{folder}/{self.caddy.socket.relative_to(self.folder)}"
        client = Client(f"http://{caddy.host_name(plan.lane.name)}", key, timeout, socket=path)
        weakref.finalize(client, os.close, folder)
        return client

    def public_client(self, plan: Plan, timeout: float = 600) -> Client:
        """A client that goes the way that users do. It checks no certificate of this machine's."""
        return Client(plan.endpoint.url, self.key_for(plan), timeout, verify=False)

    def require_key(self, plan: Plan) -> None:
        """Check that the server holds exactly the keys that the file has now."""
        if plan.endpoint.key_file:
            access.require_keys(self.keys, lambda key: self.client(plan).with_key(key))
            if self.key_file in self.changed_files(plan):  # it may hold some that have left it
                raise access.keys_changed(self.keys)

    def changed_files(self, plan: Plan) -> list[Path]:
        """The files that have changed since the plan's running server opened them."""
        instance = self.instance_of(plan)
        return file_stamps.changed(plan, instance) if instance and instance.running else []

    def require_same_files(self, plan: Plan) -> None:
        """Check the files that it may read again. A replaced program goes on as it was loaded."""
        for path in self.changed_files(plan):
            if path != self.key_file and (plan.models or str(path) != plan.server.binary):
                raise self.file_changed(plan, path)

    def file_changed(self, plan: Plan, path: Path) -> Failure:
        again = self.command("router PROFILE..." if plan.models else "up PROFILE")
        fix = f"`{again}` checks it, and starts the server on it."
        return Failure("file-changed", f"{path} has changed since the server opened it.", fix)

    def has_server(self) -> bool:
        return any(owner.is_relative_to(self.folder) for owner in server_folders(self.engine))

    def provide_for(self, plan: Plan) -> None:
        """Make the key and the slots folder, if the plan has them and they are not there yet."""
        self.make_folder()
        for mount in plan.mounts:
            if mount.kind == "slots":
                mount.source.mkdir(exist_ok=True)
            elif mount.kind == "key":
                self.keys.prepare()

    def keep(self, content: bytes, suffix: str, mode: int = 0o644) -> Path:
        """Store a copy that is named by its content, so that a rollback finds the old one."""
        copy = self.kept_as(content, suffix)
        if not copy.exists() or copy.read_bytes() != content:
            self.make_folder()
            files.write_atomic(copy, content, mode)
        return copy

    def kept_as(self, content: bytes, suffix: str) -> Path:
        return self.folder / "kept" / f"{short_hash(content)}{suffix}"


@dataclass(frozen=True)
class Context:
    """What every step on this machine needs."""

    deployment: LocalDeployment
    settings: Settings
    reporter: Reporter = SILENT

    def reporting_to(self, reporter: Reporter) -> "Context":
        return Context(self.deployment, self.settings, reporter)


def server_folders(engine: Engine) -> list[Path]:
    """The folders that our servers' labels name. One may have been deleted by hand."""
    owners = [owner for _, owner in daemon.owned()]
    with suppress(Failure):  # there may be no engine
        owners += container.owners(engine)
    return owners
