"""Choosing a deployment's backend: the one that it runs on, or else the one that is asked for.

Each folder here that has a `backend.py` is a backend. Apart from `local`, its name is a value of
the setting `runtime`.
"""

import json
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamadeploy.deploy.options import as_option
from llamadeploy.deploy.state.folder import Deployment, command_for
from llamadeploy.deploy.state.state_file import spare_of
from llamadeploy.errors import InvalidInput
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings, load_settings
from llamadeploy.support import paths

if TYPE_CHECKING:
    from llamadeploy.deploy.backend import AnyBackend

LOCAL = "local"


@dataclass(frozen=True)
class BackendInfo:
    """What is known of a backend before its code is loaded. Its package has one, as `INFO`."""

    backend: str  # its class, as module:name
    state_file: str
    place: str  # in messages, after "on"
    own_settings: frozenset[str] = frozenset()  # which other backends refuse as options
    # What to do there in place of each command that works only on this machine.
    instead_of: Mapping[str, str] = field(default_factory=dict)


def backend_for(
    settings: Settings | None, reporter: Reporter = SILENT, *, fresh: bool = False
) -> "AnyBackend":
    settings = settings or load_settings()
    kind: type[AnyBackend] = pkgutil.resolve_name(backends()[choose(settings, fresh=fresh)].backend)
    return kind(settings, reporter, fresh=fresh)


def choose(settings: Settings, *, fresh: bool = False) -> str:
    """The backend's name. `fresh` is for `up`, which after a `down` goes by the settings alone."""
    asked = _asked_for(settings)
    insists = bool({"runtime", "server_bin"} & settings.explicit) and settings.runtime != "auto"
    if chosen := running_on(settings.name):
        if chosen != asked and (insists or settings.declared or (fresh and asked != LOCAL)):
            raise InvalidInput(
                "invalid-usage",
                f"The deployment `{settings.name}` runs on {backends()[chosen].place}.",
                f"Run `{command_for(settings.name, 'down')}` first, "
                "or give the new one another --name.",
            )
    else:
        chosen = asked if fresh or insists else next(iter(_stored_states(settings.name)), asked)
    refuse_settings_of_others(settings, chosen=chosen)
    return chosen


def running_on(name: str) -> str | None:
    """The backend on which the deployment serves, or is being switched."""
    states = _stored_states(name)
    live = [backend for backend, state in states.items() if state and _is_live(state)]
    damaged = [backend for backend, state in states.items() if not state]  # its reader will say so
    return next(iter(live + damaged), None)


def is_recorded(name: str) -> bool:
    """Whether it serves, has served or is starting. A record that can't be read counts."""
    try:
        states = _stored_states(name).values()
    except OSError:
        return True
    return any(not state or state["current"] or state["pending"] for state in states)


def forget_others(deployment: Deployment[Any]) -> None:
    """Delete what other backends stored before the deployment moved, so that none leads back."""
    for file in (deployment.folder / info.state_file for info in backends().values()):
        if file != deployment.state_file.path:
            file.unlink(missing_ok=True)
            spare_of(file).unlink(missing_ok=True)


def require_local(settings: Settings, command: str, instead: str | None = None) -> None:
    """Refuse a command that works only on this machine, if the deployment is elsewhere."""
    asked = _asked_for(settings) if "runtime" in settings.explicit else LOCAL
    elsewhere = running_on(settings.name) if asked == LOCAL else asked
    if elsewhere and elsewhere != LOCAL:
        info = backends()[elsewhere]
        where = f", where the deployment `{settings.name}` runs" if asked == LOCAL else ""
        fix = instead or info.instead_of.get(command, "It works only on this machine.")
        raise InvalidInput(
            "invalid-usage", f"`{command}` does not work on {info.place}{where}.", fix
        )


def refuse_settings_of_others(
    settings: Settings, fix: str | None = None, *, chosen: str = LOCAL
) -> None:
    for name, info in backends().items():
        if name != chosen and (given := settings.explicit & info.own_settings):
            message = f"{as_option(min(given))} is only for {info.place}."
            raise InvalidInput("invalid-usage", message, fix or f"Add --runtime {name}.")


@cache
def backends() -> dict[str, BackendInfo]:
    names = (LOCAL, *paths.other_backends())
    return {name: pkgutil.resolve_name(f"{__package__}.{name}:INFO") for name in names}


def _asked_for(settings: Settings) -> str:
    by_its_binary = "server_bin" in settings.explicit and "runtime" not in settings.explicit
    return settings.runtime if settings.runtime in backends() and not by_its_binary else LOCAL


def _stored_states(name: str) -> dict[str, dict[str, object]]:
    """The state of each backend that has one, which is empty if it is damaged."""
    found = {}
    for backend, info in backends().items():
        file = paths.deployment_dir(name) / info.state_file
        # With the state gone or damaged, its spare may still know of a server.
        if there := list(filter(Path.exists, (file, spare_of(file)))):
            found[backend] = next(filter(None, map(_peek, there)), {})
    return found


def _is_live(state: dict[str, object]) -> bool:
    return bool(state["pending"] or (state["current"] and not state["stopped"]))


def _peek(file: Path) -> dict[str, object]:
    """The keys that every backend's state has. Empty if the file is damaged."""
    try:
        state = json.loads(file.read_bytes())
        return {key: state[key] for key in ("current", "pending", "stopped")}
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return {}
