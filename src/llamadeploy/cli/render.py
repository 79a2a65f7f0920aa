"""render."""

import shlex
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import InvalidInput

if TYPE_CHECKING:
    from llamadeploy.plan.plan import RuntimeName
    from llamadeploy.profile.loader import Loaded
    from llamadeploy.settings import Settings

app = typer.Typer()


@app.command()
@options.with_settings(options.ADDRESS, options.SERVER, options.PODS, overlap=options.Overlap)
def render(
    context: typer.Context,
    profile: options.ProfileSpec,
    form: Annotated[
        Literal["compose", "flags", "k8s"] | None,
        typer.Option("--format", help="Default: compose, or k8s for Kubernetes."),
    ] = None,
    overrides: options.Overrides = None,
    use: options.Use = None,
    name: options.Name = None,
    *,
    pin: Annotated[bool, typer.Option("--pin", help="Kubernetes: ask the Hub for hashes.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print what `up` would run. With --target it needs no GPU, engine or network."""
    from llamadeploy.deploy.choose_backend import refuse_settings_of_others
    from llamadeploy.deploy.local.prepare.dry_run import export
    from llamadeploy.plan import render

    settings = options.settings_from(context)
    given, overrides = settings.explicit, options.with_use(overrides, use)
    runtime = settings.runtime if "runtime" in given else None
    form = form or ("k8s" if settings.runtime == "kubernetes" else "compose")
    if runtime not in (None, "auto") and (form == "k8s") != (runtime == "kubernetes"):
        message = f"--format {form} does not go with --runtime {runtime}."
        raise InvalidInput("invalid-usage", message, "Give only one.")
    if form == "k8s":
        _render_manifests(
            options.load_profile(profile, overrides, settings), settings, pin, as_json
        )
        return
    refuse_settings_of_others(settings, "Pass --format k8s.")
    if pin:
        raise InvalidInput("invalid-usage", "--pin is only for Kubernetes.", "Pass --format k8s.")
    if form == "compose" and (runtime == "native" or "server_bin" in given):
        message = "A native server has no Compose file."
        raise InvalidInput("invalid-usage", message, "Pass --format flags.")
    loaded = options.load_profile(profile, overrides, settings)
    for file in loaded.profile.other_files():
        if not file.path.exists():  # no error, since the export may be for another machine
            output.reporter.warn(f"{file.named_by}: {file.path} is not on this machine.")
    in_docker = form == "compose" or runtime == "docker" or "image" in given
    kind: RuntimeName = "docker" if in_docker else "native"
    plan = export(loaded, settings, kind, output.reporter)
    text = render.compose(plan) if form == "compose" else render.flags(plan)
    if as_json:
        output.json_result({"format": form, "text": text, "args": plan.args, "env": plan.env})
        return
    if form == "flags" and plan.env:
        variables = " ".join(f"{key}={shlex.quote(value)}" for key, value in plan.env.items())
        output.reporter.step(f"The server also needs, in its environment: {variables}")
    output.verbatim(text)


def _render_manifests(loaded: "Loaded", settings: "Settings", pin: bool, as_json: bool) -> None:
    from llamadeploy.deploy.kubernetes.prepare import export

    spec = export(loaded, settings, output.reporter, pin=pin)
    plan, text = spec.plan, spec.manifests.text
    if plan.endpoint.key_file:
        output.reporter.step("The key's Secret is left empty; the comment above it says what to do")
    if as_json:
        output.json_result({"format": "k8s", "text": text, "args": plan.args, "env": plan.env})
    else:
        output.verbatim(text)
