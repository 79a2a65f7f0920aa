"""Whether a deployment lives on this machine or on a cluster. Cheap, as every command asks."""

import json
from pathlib import Path

from llamadeploy import paths
from llamadeploy.errors import InvalidInput
from llamadeploy.settings import ClusterChoices, Settings

CLUSTER_STATE = "cluster.json"
_LOCAL_STATES = ("state.json", "state.spare.json")


def on_cluster(settings: Settings, *, fresh: bool = False) -> bool:
    """`fresh` is for `up`, which after a `down` starts from the settings alone."""
    home = folder(settings.name)
    # With the state gone, its spare may still know of a server.
    local = next(filter(Path.exists, map(home.joinpath, _LOCAL_STATES)), None)
    wanted = settings.runtime == "kubernetes"
    insists = bool({"runtime", "server_bin"} & settings.explicit) and settings.runtime != "auto"
    if is_live(home / CLUSTER_STATE):
        if insists and not wanted:
            raise _elsewhere(settings.name, "on Kubernetes")
        return True
    if wanted and (fresh or insists) and local and is_live(local):
        raise _elsewhere(settings.name, "on this machine")
    if fresh or insists:
        there = wanted and ("runtime" in settings.explicit or "server_bin" not in settings.explicit)
    else:
        there = not local and (wanted or (home / CLUSTER_STATE).exists())
    if not there:
        refuse_cluster_options(settings, "Add --runtime kubernetes.")
    return there


def refuse_cluster_options(settings: Settings, fix: str) -> None:
    for key in sorted(settings.explicit & ClusterChoices.model_fields.keys()):
        raise InvalidInput("invalid-usage", f"{option(key)} is only for Kubernetes.", fix)


def require_this_machine(settings: Settings, command: str, instead: str) -> None:
    asked = settings.runtime == "kubernetes" and "runtime" in settings.explicit
    if asked or is_live(folder(settings.name) / CLUSTER_STATE):
        message = f"`{command}` does not work on Kubernetes."
        if not asked:
            message = f"{message[:-1]}, where the deployment `{settings.name}` runs."
        raise InvalidInput("invalid-usage", message, instead)


def option(key: str) -> str:
    spelt = {"kube_context": "context", "node_labels": "node-label", "tls_names": "tls-name"}
    return f"--{spelt.get(key, key).replace('_', '-')}"


def folder(name: str) -> Path:
    return paths.state_dir() / "deployments" / name


def command(name: str, words: str) -> str:
    return f"llamadeploy {words}" + ("" if name == "default" else f" --name {name}")


def is_live(file: Path) -> bool:
    try:
        state = json.loads(file.read_bytes())
        return bool(state["pending"] or (state["current"] and not state["stopped"]))
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError):
        return True  # its own reader will say what is wrong with it


def _elsewhere(name: str, where: str) -> InvalidInput:
    fix = f"Run `{command(name, 'down')}` first, or give the new one another --name."
    return InvalidInput("invalid-usage", f"The deployment `{name}` runs {where}.", fix)
