"""Which settings hold on a cluster, and which have no meaning there."""

from dataclasses import dataclass
from typing import Any

from llamadeploy.deploy.kubernetes.state import Spec
from llamadeploy.deploy.options import as_option, layered, refuse_conflicts
from llamadeploy.errors import InvalidInput
from llamadeploy.profile.schema import Profile
from llamadeploy.settings import Choices, ClusterChoices, Settings

_INGRESS = "Put an Ingress or a Gateway of the cluster's before the Service."
# Refused as options. From the config file they are meant for other deployments, and are ignored.
_MEANINGLESS = {
    "server_bin": "A pod runs an image; pass --image.",
    "gpus": "The scheduler picks the GPUs; --gpu-count says how many.",
    "bind": _INGRESS,
    "network": _INGRESS,
    "gateway": "The Service already spreads requests over the replicas that are ready.",
    **dict.fromkeys(("tls", "tls_names", "tls_cert", "tls_key"), _INGRESS),
}


@dataclass(frozen=True)
class ResolvedOptions:
    choices: Choices
    cluster: ClusterChoices
    options: Choices  # these two are to be remembered
    cluster_options: ClusterChoices
    registry: str | None


def resolve(
    settings: Settings, profile: Profile, last: Spec | None, *, switch: bool
) -> ResolvedOptions:
    """Combine them. Options stay until `down`, and a switch also keeps the port and the key."""
    for key, instead in _MEANINGLESS.items():
        if key in settings.explicit and getattr(settings, key):
            named = f"`{key}`" if settings.declared else as_option(key)
            raise InvalidInput("invalid-usage", f"{named} has no meaning on Kubernetes.", instead)
    keys = {*Choices.model_fields, *ClusterChoices.model_fields} - _MEANINGLESS.keys()
    ambient = settings.model_dump(include=keys - settings.explicit)
    given = settings.model_dump(include=keys & settings.explicit)
    refuse_conflicts(given | ({"gpus": True} if given.get("gpu_count") else {}))
    if ambient.get("auth") is False:  # meant for loopback; a Service is open to the whole cluster
        del ambient["auth"]
    last = None if settings.declared else last
    earlier = last.options.model_dump() | last.cluster_options.model_dump() if last else {}
    held = {}
    if last and switch:
        held = {"port": last.plan.endpoint.port, "auth": bool(last.plan.endpoint.key_file)}
    from_profile = profile.model_dump(include={"port", "image", "llama_ref"})
    chosen = _split(layered(from_profile, ambient, earlier, held, given))
    kept = last.registry if last and "registry" not in settings.explicit else None
    return ResolvedOptions(*chosen, *_split(layered(earlier, given)), kept or settings.registry)


def _split(values: dict[str, Any]) -> tuple[Choices, ClusterChoices]:
    own = {key: value for key, value in values.items() if key in ClusterChoices.model_fields}
    others = {key: value for key, value in values.items() if key not in own}
    return Choices(**others), ClusterChoices(**own)
