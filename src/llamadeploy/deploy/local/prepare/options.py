"""Which of an option, a variable, the config file, the running deployment and the profile wins."""

from dataclasses import dataclass
from typing import Any

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.options import TLS, layered, refuse_conflicts
from llamadeploy.errors import InvalidInput
from llamadeploy.plan.plan import Endpoint, GatewaySpec
from llamadeploy.profile.schema import Profile
from llamadeploy.settings import DEFAULT_PORT, LOOPBACK, Choices, Settings
from llamadeploy.support import paths

# Where clients reach a deployment. A rollback leaves these as they are.
ADDRESS = {"port", "bind", "auth", "network", "gateway", *TLS}
_SET_THE_RUNTIME = {"runtime", "image", "server_bin"}


@dataclass(frozen=True)
class ResolvedOptions:
    choices: Choices  # from every source
    options: Choices  # to remember
    kept: dict[str, Any]  # earlier options that still hold
    gateway: GatewaySpec | None = None  # the running one, if it is to stay just as it is


def resolve(
    settings: Settings, profile: Profile, last: LocalRelease | None, *, switch: bool
) -> ResolvedOptions:
    """Combine them. Options stay until `down`, and a switch also keeps the address and runtime."""
    everything = settings.model_dump(include=set(Choices.model_fields), exclude_none=True)
    given = {key: value for key, value in everything.items() if key in settings.explicit}
    ambient = {key: value for key, value in everything.items() if key not in given}
    refuse_conflicts(given)
    earlier = last.options.model_dump(exclude_none=True) if last else {}
    # An entry of a file says all, so what it no longer says is withdrawn.
    withdrawn, earlier = (earlier, {}) if settings.declared else ({}, earlier)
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
    elif "runtime" in held and not _SET_THE_RUNTIME & {*given, *withdrawn}:
        choices.setdefault("runtime", held["runtime"])
    if given.keys() & {"image", "server_bin"} and "runtime" not in given:
        choices["runtime"] = "docker" if "image" in given else "native"
    if (runtime := choices.get("runtime")) in paths.other_backends():
        message = f"The runtime is set to {runtime}, and this works only on one machine."
        raise InvalidInput("invalid-usage", message, "Pass --runtime docker or --runtime native.")
    options = layered(earlier, given)
    options.pop("overlap", None)  # whether two models fit is a question for each switch
    gateway = None
    if switch and last and not given.keys() & set(TLS):
        choices = {key: value for key, value in choices.items() if key not in TLS}
        gateway = last.plan.endpoint.gateway
    for each in (choices, options):
        if any(map(each.get, TLS)):
            each["gateway"] = True
    kept = {k: v for k, v in earlier.items() if k not in given and choices.get(k) == v}
    return ResolvedOptions(Choices(**choices), Choices(**options), kept, gateway)


def endpoint_for(
    choices: Choices, deployment: LocalDeployment, gateway: GatewaySpec | None = None
) -> Endpoint:
    endpoint = Endpoint(
        gateway=gateway,
        bind=choices.bind or LOOPBACK,
        port=choices.port or DEFAULT_PORT,
        host_network=choices.network == "host",
    )
    auth = not endpoint.loopback if choices.auth is None else choices.auth
    return endpoint.model_copy(update={"key_file": deployment.key_file if auth else None})


def _held_by(release: LocalRelease) -> dict[str, Any]:
    endpoint = release.plan.endpoint
    return {
        "port": endpoint.port,
        "bind": endpoint.bind,
        "auth": bool(endpoint.key_file),
        "network": "host" if endpoint.host_network else "bridge",
        "gateway": bool(endpoint.gateway),
        "runtime": release.plan.server.runtime,
    }
