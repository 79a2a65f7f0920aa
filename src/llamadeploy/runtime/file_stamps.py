"""The files that a server opened when it started. It carries their stamps as a label."""

import json
from contextlib import suppress
from pathlib import Path

from llamadeploy.plan.plan import Plan
from llamadeploy.runtime.base import Instance
from llamadeploy.support.files import short_hash

_CLOCK_SLACK = 2  # seconds: a process's start is reckoned from a rounded time of boot


def label(plan: Plan) -> str:
    return json.dumps({str(path): _stamp(path, plan) for path in _files(plan)})


def changed(plan: Plan, instance: Instance) -> list[Path]:
    """The files that have changed since the server read them. One that is gone has not."""
    stamps = json.loads(instance.opened or "{}")

    def differs(path: Path) -> bool:
        if str(path) not in stamps:
            return _newer_than(instance, path, plan)
        # Docker may have restarted it since, on keys that the label knows nothing of.
        reread = path == plan.endpoint.key_file and plan.server.runtime == "docker"
        return stamps[str(path)] != _stamp(path, plan) or (
            reread and _newer_than(instance, path, plan)
        )

    return [path for path in _files(plan) if path.exists() and differs(path)]


def key_ids(plan: Plan, instance: Instance) -> list[str]:
    """The ids of the keys that a server was started with, as `key list` shows them."""
    stamp: str = json.loads(instance.opened or "{}").get(str(plan.endpoint.key_file), "")
    return stamp.split()


def _files(plan: Plan) -> list[Path]:
    # A folder is read as requests come, so it may change while the server runs.
    read = [mount.source for mount in plan.mounts if mount.kind not in ("slots", "folder")]
    return read + ([Path(plan.server.binary)] if plan.server.binary else [])


def _stamp(path: Path, plan: Plan) -> str:
    with suppress(OSError):
        if path == plan.endpoint.key_file:  # by its keys, so that a new comment changes nothing
            lines = path.read_bytes().split(b"\n")
            keys = {line for line in lines if line and not line.startswith(b"#")}
            return " ".join(sorted(short_hash(key, 8) for key in keys))
        return f"{path.stat().st_size}-{path.stat().st_mtime_ns}"
    return ""


def _newer_than(instance: Instance, path: Path, plan: Plan) -> bool:
    """Whether a file changed, told without the label, which an earlier version's server lacks."""
    stat = path.stat()
    for file in (file for weight in plan.weights for file in weight.files):
        if file.path == path and file.modified_ns:
            return file.modified_ns != stat.st_mtime_ns
    return bool(instance.started and stat.st_mtime > instance.started.timestamp() + _CLOCK_SLACK)
