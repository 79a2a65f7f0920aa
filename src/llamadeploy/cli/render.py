"""render."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import InvalidInput

if TYPE_CHECKING:
    from llamadeploy.deploy.exports import Export
    from llamadeploy.deploy.selection import Selection
    from llamadeploy.plan.plan import RuntimeName
    from llamadeploy.profile.deployments.entry import Entry

app = typer.Typer()

_Form = Literal["compose", "flags", "k8s"]


@app.command()
@options.with_settings(options.ADDRESS, options.SERVER, options.PODS, overlap=options.Overlap)
def render(
    context: typer.Context,
    profiles: options.ProfilesOrFile,
    form: Annotated[
        _Form | None,
        typer.Option("--format", help="Default: compose, or k8s for Kubernetes."),
    ] = None,
    overrides: options.Overrides = None,
    use: options.Use = None,
    models_max: options.ModelsMax = None,
    sleep_idle: options.SleepIdle = None,
    name: options.EntryName = None,
    *,
    pin: Annotated[bool, typer.Option("--pin", help="Kubernetes: ask the Hub for hashes.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print what would be run. With --target it needs no GPU, engine or network."""
    selection = options.selection_from(context, options.settings_from(context))
    if not form:
        fix = "Pick one with --name."
        selection.require_same(_on_kubernetes, "can't be in one file: one is for Kubernetes", fix)
        form = "k8s" if _on_kubernetes(selection.entries[0]) else "compose"
    for entry in selection.entries:
        with selection.about(entry):
            _require_suited(entry, form, pin=pin, in_file=bool(selection.file))
    text, exports = _manifests(selection, pin) if form == "k8s" else _servers(selection, form)
    if not as_json:
        output.verbatim(text)
    elif selection.file:
        each = [{"name": found.plan.name, **_facts(found)} for found in exports]
        output.json_result({"format": form, "text": text, "deployments": each})
    else:
        output.json_result({"format": form, "text": text, **_facts(exports[0])})


def _facts(found: "Export") -> dict[str, Any]:
    preset = {"preset": found.preset} if found.preset else {}
    return {"args": found.plan.args, "env": found.plan.env, **preset}


def _on_kubernetes(entry: "Entry") -> bool:
    return entry.settings.runtime == "kubernetes"


def _require_suited(entry: "Entry", form: _Form, *, pin: bool, in_file: bool) -> None:
    from llamadeploy.deploy.choose_backend import backends, refuse_settings_of_others

    def refuse(message: str, fix: str) -> InvalidInput:
        return InvalidInput("invalid-usage", message, fix + " --name picks one entry." * in_file)

    settings = entry.settings
    runtime = settings.runtime if "runtime" in settings.explicit else None
    if runtime not in (None, "auto") and (form == "k8s") != (runtime == "kubernetes"):
        if in_file:
            raise refuse(f"Its runtime, {runtime}, has no --format {form}.", "Take another format.")
        raise refuse(f"--format {form} does not go with --runtime {runtime}.", "Give only one.")
    if form == "k8s":
        if entry.is_router:
            fix = backends()["kubernetes"].instead_of["router"]
            raise refuse("A router does not work on Kubernetes.", fix)
        return
    refuse_settings_of_others(settings, "Pass --format k8s.")
    if pin:
        raise InvalidInput("invalid-usage", "--pin is only for Kubernetes.", "Pass --format k8s.")
    if form == "compose" and (runtime == "native" or "server_bin" in settings.explicit):
        raise refuse("A native server has no Compose file.", "Pass --format flags.")
    if in_file and form == "flags" and _runtime(entry, form) == "docker":
        raise refuse("A container has no command of its own to print.", "Pass --format compose.")
    if entry.hosts and not settings.target:
        message = f"It is for {', '.join(entry.hosts)}, and this is another machine."
        raise refuse(message, f"Pass --host {entry.hosts[0]}, or describe that with --target.")


def _runtime(entry: "Entry", form: _Form) -> "RuntimeName":
    given = entry.settings.model_dump(include=set(entry.settings.explicit))
    in_docker = form == "compose" or given.get("runtime") == "docker" or "image" in given
    return "docker" if in_docker else "native"


def _servers(selection: "Selection", form: _Form) -> tuple[str, list["Export"]]:
    from llamadeploy.deploy.exports import export
    from llamadeploy.deploy.selection import require_own_ports
    from llamadeploy.plan import render

    selection.require_one_machine()
    exports = []
    for entry in _sharing_memory(selection, form):
        reporter = selection.reporter_for(entry, output.reporter)
        for file in (file for model in entry.models for file in model.profile.other_files()):
            if not file.path.exists():  # no error, since the export may be for another machine
                reporter.warn(f"{file.named_by}: {file.path} is not on this machine.")
        with selection.about(entry):
            exports.append(export(entry, _runtime(entry, form), reporter))
    endpoints = zip(selection.entries, (each.plan.endpoint for each in exports), strict=True)
    require_own_ports((entry, at.bind, at.port) for entry, at in endpoints)
    if form == "compose":
        named = {each.plan.name if selection.file else "server": each for each in exports}
        plans = {name: each.plan for name, each in named.items()}
        presets = {name: each.preset for name, each in named.items() if each.preset}
        project = selection.name if selection.file else exports[0].plan.name
        return render.compose_all(project, plans, presets), exports
    for path in filter(None, (each.write_preset() for each in exports)):
        output.reporter.step(f"The router's preset is now in {path}")
    if selection.file:
        return render.commands(each.plan for each in exports), exports
    if env := exports[0].plan.env:
        variables = " ".join(f"{key}={shlex.quote(value)}" for key, value in env.items())
        output.reporter.step(f"The server also needs, in its environment: {variables}")
    return render.flags(exports[0].plan), exports


def _sharing_memory(selection: "Selection", form: _Form) -> Sequence["Entry"]:
    """The entries, each held to its part of this machine's memory, as `apply` would hold it."""
    if not selection.entries[1:] or all(entry.settings.target for entry in selection.entries):
        return selection.entries
    from llamadeploy.deploy.exports import export
    from llamadeploy.deploy.local.prepare.dry_run import describe
    from llamadeploy.host.detect import detect
    from llamadeploy.ops.apply.memory import Sharing
    from llamadeploy.ops.apply.step import Step

    def look(entry: "Entry") -> Step:
        with selection.about(entry):
            return Step(entry, describe(export(entry, _runtime(entry, form)).plan), None, ())

    steps = Sharing(detect(), look).allot(list(map(look, selection.entries)), (), force=True)
    return [step.entry for step in steps]


def _manifests(selection: "Selection", pin: bool) -> tuple[str, list["Export"]]:
    from llamadeploy.deploy.exports import Export
    from llamadeploy.deploy.kubernetes.prepare import export

    selection.require_same(
        lambda entry: (entry.settings.kube_context, frozenset(entry.hosts)),
        "are for different clusters",
        "Pick one with --name.",
    )
    specs = []
    for entry in selection.entries:
        reporter = selection.reporter_for(entry, output.reporter)
        with selection.about(entry):
            specs.append(spec := export(entry.models[0], entry.settings, reporter, pin=pin))
        if spec.plan.endpoint.key_file:
            reporter.step("The key's Secret is left empty; the comment above it says what to do")
    return "".join(spec.manifests.text for spec in specs), [Export(spec.plan) for spec in specs]
