"""Which of an option, a variable, the config file, the running deployment and the profile wins."""

from dataclasses import dataclass
from typing import Any

from llamadeploy.deploy.records import Release
from llamadeploy.deploy.state import Deployment
from llamadeploy.errors import InvalidInput
from llamadeploy.plan.plan import Endpoint, Gateway
from llamadeploy.profile.schema import Profile
from llamadeploy.report import Reporter
from llamadeploy.settings import DEFAULT_PORT, LOOPBACK, Choices, Settings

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
_TLS = ("tls", "tls_names", "tls_cert", "tls_key")
# Where clients reach a deployment. A rollback leaves these as they are.
ADDRESS = {"port", "bind", "auth", "network", "gateway", *_TLS}


@dataclass(frozen=True)
class Resolved:
    choices: Choices
    options: Choices  # to remember
    kept: dict[str, Any]  # earlier options that still hold
    gateway: Gateway | None = None  # the running one, if it is to stay just as it is


def resolve(
    settings: Settings, profile: Profile, last: Release | None, *, switch: bool
) -> Resolved:
    """Options stay with a deployment until `down`. A switch also keeps its address and runtime."""
    everything = settings.model_dump(include=set(Choices.model_fields), exclude_none=True)
    given = {key: value for key, value in everything.items() if key in settings.explicit}
    ambient = {key: value for key, value in everything.items() if key not in given}
    refuse_conflicts(given)
    earlier = last.options.model_dump(exclude_none=True) if last else {}
    held = _held_by(last) if last else {}
    from_profile = profile.model_dump(include={"port", "bind", "image", "llama_ref"})
    bind = layered(from_profile, ambient, earlier, held if switch else {}, given).get("bind")
    if bind not in (None, held.get("bind")):  # an old --no-auth never opens a new address
        earlier, held = (
            {key: value for key, value in layer.items() if (key, value) != ("auth", False)}
            for layer in (earlier, held)
        )
    choices = layered(from_profile, ambient, earlier, given)
    if switch:
        choices |= {key: value for key, value in layered(held, given).items() if key in held}
        if choices.get("network") == "bridge" and "network" not in layered(ambient, earlier, given):
            del choices["network"]  # it was only the default, which may no longer work here
    elif "runtime" in held and not given.keys() & {"runtime", "image", "server_bin"}:
        choices.setdefault("runtime", held["runtime"])
    if given.keys() & {"image", "server_bin"} and "runtime" not in given:
        choices["runtime"] = "docker" if "image" in given else "native"
    if choices.get("runtime") == "kubernetes":
        message = "The runtime is set to kubernetes, and this works only on one machine."
        raise InvalidInput("invalid-usage", message, "Pass --runtime docker or --runtime native.")
    options = layered(earlier, given)
    options.pop("overlap", None)  # whether two models fit is a question for each switch
    gateway = None
    if switch and last and not given.keys() & set(_TLS):
        choices = {key: value for key, value in choices.items() if key not in _TLS}
        gateway = last.plan.endpoint.gateway
    for each in (choices, options):
        if any(map(each.get, _TLS)):
            each["gateway"] = True
    kept = {k: v for k, v in earlier.items() if k not in given and choices.get(k) == v}
    return Resolved(Choices(**choices), Choices(**options), kept, gateway)


def say_if_address_stays(
    profile: Profile, settings: Settings, endpoint: Endpoint, reporter: Reporter
) -> None:
    """For a switch, which the profile's own address does not move."""
    wanted = profile.model_dump(include={"bind", "port"} - settings.explicit, exclude_none=True)
    keys = [f"`{key}: {value}`" for key, value in wanted.items() if value != getattr(endpoint, key)]
    if keys:
        reporter.step(f"A switch keeps the address, in spite of the profile's {' and '.join(keys)}")


def endpoint_for(
    choices: Choices, deployment: Deployment, gateway: Gateway | None = None
) -> Endpoint:
    endpoint = Endpoint(
        gateway=gateway,
        bind=choices.bind or LOOPBACK,
        port=choices.port or DEFAULT_PORT,
        host_network=choices.network == "host",
    )
    auth = not endpoint.loopback if choices.auth is None else choices.auth
    return endpoint.model_copy(update={"key_file": deployment.key_file if auth else None})


def _held_by(release: Release) -> dict[str, Any]:
    endpoint = release.plan.endpoint
    return {
        "port": endpoint.port,
        "bind": endpoint.bind,
        "auth": bool(endpoint.key_file),
        "network": "host" if endpoint.host_network else "bridge",
        "gateway": bool(endpoint.gateway),
        "runtime": release.plan.server.runtime,
    }


def layered(*layers: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        chosen = {key: value for key, value in layer.items() if value is not None}
        withdrawn = {other for key in chosen if chosen[key] for other in _WITHDRAWS.get(key, ())}
        if False in (chosen.get("gateway"), chosen.get("tls")):
            withdrawn.update(_TLS)
        result = {key: value for key, value in result.items() if key not in withdrawn} | chosen
    return result


def refuse_conflicts(given: dict[str, Any]) -> None:
    cpu = given.get("cpu") or given.get("target") == "cpu"
    conflicts = {
        "--image and --server-bin": "image" in given and "server_bin" in given,
        "--image and --runtime native": "image" in given and given.get("runtime") == "native",
        "--server-bin and --runtime docker": "server_bin" in given
        and given.get("runtime") == "docker",
        "--server-bin and --runtime kubernetes": "server_bin" in given
        and given.get("runtime") == "kubernetes",
        "TLS and --no-gateway": given.get("gateway") is False and any(map(given.get, _TLS)),
        "The CPU and a GPU": cpu and ("gpus" in given or given.get("target", "cpu") != "cpu"),
    }
    for pair, clash in conflicts.items():
        if clash:
            raise InvalidInput("invalid-usage", f"{pair} can't both be chosen.", "Give only one.")
