"""Bringing a native server, or a gateway in mid-switch, back after a reboot."""

import os
from pathlib import Path

from llamadeploy import files, process, systemd
from llamadeploy.deploy.state import Deployment
from llamadeploy.report import Reporter


def unit_text(name: str, *, system: bool) -> str:
    # The watchdog already knows how to start a server that should be running, and to prove it.
    return systemd.service("boot", ["watchdog", "run", "--name", name], name=name, system=system)


def enable(deployment: Deployment, reporter: Reporter) -> None:
    """A system unit for root and a user unit for others, so that `up` never needs sudo."""
    if not systemd.is_running():
        return
    path, text = _unit_path(deployment), unit_text(deployment.name, system=_is_root())
    if path.exists() and path.read_text() == text:
        return
    steps = [_systemctl("daemon-reload"), _systemctl("enable", path.name)]
    if not _is_root():  # or the unit would wait for a login
        steps.append(["loginctl", "--no-ask-password", "enable-linger", systemd.user_name()])
    try:
        files.write_atomic(path, text, mode=0o644)
        problem = next((r.output for r in map(process.run, steps) if not r.ok), None)
        if problem is not None:
            path.unlink()  # so that the next `up` tries again
    except OSError as error:
        problem = str(error)
    if problem is None:
        reporter.step(f"{path.name} will start it after a reboot")
    else:
        reporter.warn(
            f"It will not start after a reboot: {problem.strip()} "
            "`llamadeploy watchdog install` would also see to that."
        )


def disable(deployment: Deployment) -> None:
    path = _unit_path(deployment)
    if path.exists():
        process.run(_systemctl("disable", path.name))
        path.unlink()


def _is_root() -> bool:
    return os.geteuid() == 0


def _systemctl(*args: str) -> list[str]:
    return ["systemctl", *([] if _is_root() else ["--user"]), *args]


def _unit_path(deployment: Deployment) -> Path:
    folder = systemd.SYSTEM_UNITS if _is_root() else systemd.user_units()
    return folder / f"{systemd.unit_name(deployment.unique_name)}.service"
