"""llama-server in a container, started from a Compose file that also works without us."""

import os
import stat
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.errors import Failure
from llamadeploy.host.docker_engine import Engine
from llamadeploy.plan import render
from llamadeploy.plan.plan import Plan
from llamadeploy.runtime import file_stamps
from llamadeploy.runtime.base import OWNER_VARIABLE, count_connections
from llamadeploy.runtime.container import Container, compose
from llamadeploy.runtime.preset_copy import with_own_preset
from llamadeploy.support import process

# With the shell alone, which is all that an image is sure to have.
_READ_SOCKETS = 'while read -r line; do echo "$line"; done < /proc/net/tcp'


@dataclass
class ComposeRuntime(Container):
    gateway_network: str

    def execute(self, plan: Plan, flags: Sequence[str]) -> process.Finished:
        mounts = tuple(mount for mount in plan.files if mount.kind != "weights")
        one_off = _with_present_nodes(plan).model_copy(
            update={"flags": tuple(flags), "files": mounts}
        )
        chown_mounts(one_off)
        _require_readable(one_off)
        project = f"{self.project}-check"
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "compose.yaml")
            file.write_text(
                render.compose(one_off, project=project, one_off=True), encoding="utf-8"
            )
            return compose(file, project, "run", "--rm", "--no-TTY", "server")

    def start(self, plan: Plan) -> None:
        chown_mounts(plan)
        marked = {**plan.env, OWNER_VARIABLE: str(self.folder)}  # for `doctor` to know it by
        as_run = _with_present_nodes(with_own_preset(plan, self.folder))
        self.launch(
            render.compose(
                as_run.model_copy(update={"env": marked}),
                project=self.project,
                labels=self.labels(plan.digest, file_stamps.label(plan)),
                image=proven_image(plan, self.engine),
                gateway_network=self.gateway_network,
            )
        )

    def connections(self, plan: Plan) -> int:
        return count_connections(self.run_inside("sh", "-c", _READ_SOCKETS), plan.listens_on[1])

    def has_lost_gpu(self) -> bool:
        return "not permitted" in self.run_inside("sh", "-c", ": < /dev/nvidiactl")


def proven_image(plan: Plan, engine: Engine) -> str:
    """The plan's image: by its name, or by its id if the tag has moved since the proof."""
    tagged = engine.image(plan.server.location)
    return tagged.name if tagged and tagged.id == plan.server.id else plan.server.id


def _with_present_nodes(plan: Plan) -> Plan:
    """The plan less missing device nodes, which the engine refuses. Some are made on first use."""
    nodes = plan.device.nodes
    if not all(Path(node).exists() for node in nodes):
        process.run(["nvidia-modprobe", "--unified-memory", "--create-nvidia-device-file=0"])
    present = tuple(node for node in nodes if Path(node).exists())
    return plan.model_copy(update={"device": plan.device.model_copy(update={"nodes": present})})


def _require_readable(plan: Plan) -> None:
    """Check the profile's files for root's containers, whose user is not the one who runs this."""
    if os.geteuid() or not plan.user:
        return
    uid, gid = map(int, plan.user.split(":"))
    for path in (mount.source for mount in plan.files if mount.is_users):
        found = path.stat()
        by_group = found.st_gid == gid and found.st_mode & stat.S_IRGRP
        if not (found.st_uid == uid or by_group or found.st_mode & stat.S_IROTH):
            message = f"The server runs as uid {uid}, which may not read {path}."
            raise Failure("mount-permission", message, "Let it, with `chmod -R a+rX`.")


def chown_mounts(plan: Plan) -> None:
    """Give the key and the slots folder to the user that root's containers run as."""
    chown_for_container(
        plan, (mount.source for mount in plan.mounts if mount.kind in ("key", "slots"))
    )


def chown_for_container(plan: Plan, paths: Iterable[Path]) -> None:
    if os.geteuid() == 0 and plan.user:
        uid, gid = map(int, plan.user.split(":"))
        for path in paths:
            os.chown(path, uid, gid, follow_symlinks=False)
