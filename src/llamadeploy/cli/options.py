"""Options that several commands share, and the steps that follow from them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from llamadeploy.cli import output
from llamadeploy.errors import InvalidInput
from llamadeploy.support import paths

if TYPE_CHECKING:
    from llamadeploy.deploy.local.deployment import LocalDeployment
    from llamadeploy.deploy.selection import Selection
    from llamadeploy.profile.loader import Loaded
    from llamadeploy.settings import Settings


def _profile_names(incomplete: str) -> list[str]:
    from llamadeploy.profile.catalog import files_by_name

    return [name for name in files_by_name() if name.startswith(incomplete)]


def _text(flag: str, metavar: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, metavar=metavar, help=help)
    return option


ProfileSpec = Annotated[
    str,
    typer.Argument(
        metavar="PROFILE",
        help="A name, a YAML or .env file, a .gguf file, or an hf:// or ollama:// source.",
        autocompletion=_profile_names,
    ),
]
PROFILES_OR_FILE = "PROFILE... | FILE"
ProfilesOrFile = Annotated[
    list[str],
    typer.Argument(
        metavar=PROFILES_OR_FILE,
        help="A profile as for `up`, several as for `router`, or a file as for `apply`.",
        autocompletion=_profile_names,
    ),
]
EntryName = Annotated[
    str | None, _text("--name", "NAME", "Which deployment. Default: default, or all of a file's.")
]
ModelsMax = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="A router's models loaded at once. Default: all that fit."
    ),
]
SleepIdle = Annotated[
    int | None,
    typer.Option(
        metavar="SECONDS", min=1, max=2**31 - 1, help="A router's idle models free their memory."
    ),
]
Overrides = Annotated[list[str] | None, _text("--set", "KEY=VALUE", "Override a profile key.")]
Use = Annotated[
    Literal["chat", "agent", "embeddings", "rerank"] | None,
    typer.Option("--use", help="What the model is for. Default: chat, or what its header says."),
]
Name = Annotated[str | None, _text("--name", "NAME", "Which deployment. Default: default.")]
Port = Annotated[int | None, _text("--port", "PORT", "The port for clients. Default: 8089.")]
Bind = Annotated[
    str | None, _text("--bind", "IP", "The address. Default: 127.0.0.1; any other makes a key.")
]
Auth = Annotated[bool | None, typer.Option("--auth/--no-auth", help="Require an API key, or not.")]
Network = Annotated[str | None, _text("--network", "bridge|host", "The container's network.")]
_RUNTIMES = "|".join(["auto", "docker", "native", *paths.other_backends()])
Runtime = Annotated[
    str | None, _text("--runtime", _RUNTIMES, "How to run the server. Default: auto.")
]
Image = Annotated[str | None, _text("--image", "IMAGE", "Run this image.")]
ServerBin = Annotated[Path | None, _text("--server-bin", "PATH", "Run this llama-server natively.")]
LlamaRef = Annotated[str | None, _text("--llama-ref", "REF", "A llama.cpp tag or commit.")]
Registry = Annotated[str | None, _text("--registry", "REPO", "Where your own images are kept.")]
Target = Annotated[str | None, _text("--target", "TARGET", "Such as sm_86 or cpu; see `targets`.")]
Gpus = Annotated[
    str | None, _text("--gpus", "LIST", "all (the default), or indexes or UUIDs: 0,1.")
]
Cpu = Annotated[bool | None, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")]
Gateway = Annotated[
    bool | None, typer.Option("--gateway/--no-gateway", help="Switch with no request dropped.")
]
Overlap = Annotated[
    bool | None,
    typer.Option(
        "--overlap/--no-overlap",
        help="Behind a gateway, start the new server beside the old. Default: if both fit.",
    ),
]
Tls = Annotated[bool | None, typer.Option("--tls/--no-tls", help="HTTPS, from the gateway's CA.")]
TlsNames = Annotated[
    list[str] | None, _text("--tls-name", "NAME", "Another name for the CA's certificate.")
]
TlsCert = Annotated[Path | None, _text("--tls-cert", "FILE", "HTTPS, with this certificate.")]
TlsKey = Annotated[Path | None, _text("--tls-key", "FILE", "The certificate's key.")]
Context = Annotated[str | None, _text("--context", "NAME", "The context in kubectl's config.")]
Namespace = Annotated[str | None, _text("--namespace", "NAME", "The namespace.")]
Replicas = Annotated[int | None, _text("--replicas", "N", "How many pods. Default: 1.")]
GpuCount = Annotated[int | None, _text("--gpu-count", "N", "GPUs for each pod. Default: 1.")]
NodeLabels = Annotated[
    list[str] | None, _text("--node-label", "KEY=VALUE", "Run only on nodes with this label.")
]
RuntimeClass = Annotated[
    str | None, _text("--runtime-class", "NAME", "The RuntimeClass, such as nvidia on k3s.")
]
MemoryLimit = Annotated[str | None, _text("--memory-limit", "SIZE", "RAM for a pod, such as 24Gi.")]
WeightsClaim = Annotated[
    str | None, _text("--weights-claim", "PVC", "Keep the weights in this claim.")
]
HfSecret = Annotated[
    str | None, _text("--hf-secret", "SECRET", "A Secret whose `token` is the Hub's.")
]
PullSecret = Annotated[
    str | None, _text("--pull-secret", "SECRET", "A Secret for a private registry.")
]
# For the commands that find the deployment by themselves.
if TYPE_CHECKING:
    _OtherBackend = str
else:
    _OtherBackend = Literal[tuple(paths.other_backends())]
OnBackend = Annotated[
    _OtherBackend | None, typer.Option("--runtime", help="Refuse if it runs elsewhere.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Go on even if it may not fit, or can't be undone.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and don't.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

# Options that only `settings_from` reads, by the name of their setting.
ADDRESS = {"port": Port, "bind": Bind, "auth": Auth}
SERVER = {
    "runtime": Runtime,
    "network": Network,
    "image": Image,
    "server_bin": ServerBin,
    "llama_ref": LlamaRef,
    "registry": Registry,
    "target": Target,
    "gpus": Gpus,
    "cpu": Cpu,
}
GATEWAY = {
    "gateway": Gateway,
    "overlap": Overlap,
    "tls": Tls,
    "tls_names": TlsNames,
    "tls_cert": TlsCert,
    "tls_key": TlsKey,
}
PODS = {
    "namespace": Namespace,
    "replicas": Replicas,
    "gpu_count": GpuCount,
    "node_labels": NodeLabels,
    "runtime_class": RuntimeClass,
    "memory_limit": MemoryLimit,
    "weights_claim": WeightsClaim,
    "hf_secret": HfSecret,
    "pull_secret": PullSecret,
}
DEPLOYMENT = {
    "name": Name,
    "runtime": OnBackend,
    "kube_context": Context,
    "namespace": Namespace,
}

Command = Callable[..., None]


def with_settings(*groups: Mapping[str, Any], **more: Any) -> Callable[[Command], Command]:
    """Give a command these options, at the `*` in its signature. It is not passed their values."""
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for group in (*groups, more)
        for name, kind in group.items()
    ]

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        everything = sorted([*added, *own.values()], key=lambda parameter: parameter.kind)

        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(**{name: given[name] for name in own})

        run.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in everything}
        return run

    return decorate


def settings_from(context: typer.Context) -> "Settings":
    """Load the settings, with each of the command's parameters that has a setting's name."""
    from llamadeploy.settings import Settings, config_files, load_settings

    given = {key: value for key, value in context.params.items() if key in Settings.model_fields}
    for ignored in config_files()[1:]:
        output.reporter.warn(f"{ignored} is not read, since config.yaml is beside it.")
    return load_settings(**given)


def local_deployment(context: typer.Context) -> "LocalDeployment":
    """The deployment of a command that works only on this machine."""
    from llamadeploy.deploy.choose_backend import require_local
    from llamadeploy.deploy.local.backend import recovered

    settings = settings_from(context)
    require_local(settings, context.command_path.split()[1])
    return recovered(settings, output.reporter)


def refuse_endless_json(what: str, both: bool) -> None:
    if both:
        raise InvalidInput(
            "invalid-usage", f"{what} has no end, so no --json.", "Leave --json out."
        )


def with_use(overrides: list[str] | None, use: str | None) -> list[str]:
    """--use is short for one more --set."""
    return [*(overrides or ()), *([f"use={use}"] if use else ())]


def load_profile(spec: str, overrides: list[str] | None, settings: "Settings") -> "Loaded":
    from llamadeploy.profile.loader import load_and_report

    return load_and_report(spec, settings, output.reporter, overrides or ())


def selection_from(context: typer.Context, settings: "Settings") -> "Selection":
    """What the command's `profiles` name, with its --set, its --use and a router's options."""
    from llamadeploy.deploy.selection import select

    given = context.params
    overrides = with_use(given["overrides"], given.get("use"))
    own = {key: given.get(key) for key in ("models_max", "sleep_idle")}
    return select(given["profiles"], overrides, settings, output.reporter, **own)
