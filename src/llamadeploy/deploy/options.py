"""Combining options with settings and profiles, by the rules that hold on every backend."""

from typing import TYPE_CHECKING, Any

from llamadeploy.errors import InvalidInput
from llamadeploy.plan.plan import Endpoint
from llamadeploy.report import Reporter
from llamadeploy.settings import Settings

if TYPE_CHECKING:
    from llamadeploy.profile.schema import Profile

# Giving the first withdraws the others, where they come from a weaker source.
_WITHDRAWS = {
    "image": ("server_bin", "runtime"),
    "server_bin": ("image", "runtime"),
    "llama_ref": ("image", "server_bin"),
    "cpu": ("gpus", "target"),
    "gpus": ("cpu", "target"),
    "target": ("cpu",),
    "tls_cert": ("tls", "tls_names"),
    "tls": ("tls_cert", "tls_key"),
}
TLS = ("tls", "tls_names", "tls_cert", "tls_key")
NAME_A_BUILD = frozenset({"image", "server_bin", "llama_ref"})


def layered(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merge choices from the weakest source to the strongest."""
    result: dict[str, Any] = {}
    for layer in layers:
        chosen = {key: value for key, value in layer.items() if value is not None}
        withdrawn = {other for key in chosen if chosen[key] for other in _WITHDRAWS.get(key, ())}
        if False in (chosen.get("gateway"), chosen.get("tls")):
            withdrawn.update(TLS)
        result = {key: value for key, value in result.items() if key not in withdrawn} | chosen
    return result


def refuse_conflicts(given: dict[str, Any]) -> None:
    cpu = given.get("cpu") or given.get("target") == "cpu"
    runtime = given.get("runtime")
    conflicts = {
        "--image and --server-bin": "image" in given and "server_bin" in given,
        "--image and --runtime native": "image" in given and runtime == "native",
        f"--server-bin and --runtime {runtime}": "server_bin" in given
        and runtime not in (None, "auto", "native"),
        "TLS and --no-gateway": given.get("gateway") is False and any(map(given.get, TLS)),
        "The CPU and a GPU": cpu and ("gpus" in given or given.get("target", "cpu") != "cpu"),
    }
    for pair, clash in conflicts.items():
        if clash:
            raise InvalidInput("invalid-usage", f"{pair} can't both be chosen.", "Give only one.")


def say_if_address_stays(
    profile: "Profile", settings: Settings, endpoint: Endpoint, reporter: Reporter
) -> None:
    """Tell the user that a switch does not move to the profile's own address."""
    wanted = profile.model_dump(include={"bind", "port"} - settings.explicit, exclude_none=True)
    keys = [f"`{key}: {value}`" for key, value in wanted.items() if value != getattr(endpoint, key)]
    if keys:
        reporter.step(f"A switch keeps the address, in spite of the profile's {' and '.join(keys)}")


def as_option(setting: str) -> str:
    spelt = {"kube_context": "context", "node_labels": "node-label", "tls_names": "tls-name"}
    return f"--{spelt.get(setting, setting).replace('_', '-')}"
