"""The file of deployments for what runs, with its models and its llama.cpp pinned."""

import shlex
from pathlib import Path

from llamadeploy.deploy import asked, listing
from llamadeploy.deploy.choose_backend import backend_for
from llamadeploy.deploy.options import NAME_A_BUILD
from llamadeploy.deploy.state.inputs import ModelInputs
from llamadeploy.deploy.state.records import Release
from llamadeploy.plan.plan import Plan
from llamadeploy.profile import file_keys
from llamadeploy.profile.deployments import write
from llamadeploy.profile.file_keys import Values
from llamadeploy.profile.imports import command
from llamadeploy.profile.secrets import without_secrets
from llamadeploy.report import Prefixed, Reporter
from llamadeploy.settings import LOOPBACK
from llamadeploy.support import paths
from llamadeploy.weights import ollama

_CACHES = {"cache_ram", "context_checkpoints"}
_PROFILES_SETTINGS = ("port", "bind", "image", "llama_ref")


def export(reporter: Reporter, name: str | None = None) -> Values:
    """Every running deployment, or the one of that name.

    One that can't be read is an error, since `apply --prune` would stop what a file lacks.
    """
    entries = {}
    for each in [name] if name else listing.names():
        deployment = backend_for(listing.settings_for(each)).deployment
        if release := deployment.require_running() if name else deployment.read().serving:
            entries[each] = _entry(release, Prefixed(each, reporter))
    return {"deployments": entries}


def _entry(release: Release, reporter: Reporter) -> Values:
    plan, inputs = release.plan, release.inputs
    if not inputs:
        reporter.warn("An earlier llamadeploy made it, so its keys are read from its flags.")
    recorded = inputs.models if inputs else list(map(_from_flags, plan.parts))
    settings = asked.settings_of(release) | {"port": plan.endpoint.port}
    if settings.get("runtime") not in paths.other_backends() and plan.endpoint.bind != LOOPBACK:
        settings["bind"] = plan.endpoint.bind
    if not any(NAME_A_BUILD & keys.keys() for keys in (settings, *(m.values for m in recorded))):
        settings |= asked.build_pin(release)
    if plan.models:
        settings["models_max"] = plan.models_max
    models = []
    for model, part in zip(recorded, plan.parts, strict=True):
        sizes = asked.size_pins(part) if inputs else {}
        values, secrets = without_secrets(_pinned(model.values | sizes, part))
        for name in secrets:
            reporter.warn(f"{name} is left out, as it may be a secret.")
        # A cache is cut to the RAM that is spare at the moment, if it may be.
        wishes = {*model.wishes, *sizes} - (sizes.keys() & _CACHES)
        if local := [file.text for file in file_keys.files(values) if file.is_local]:
            reporter.step(f"Another machine needs its own copy of {', '.join(local)}")
        values = write.as_written(model.name, values, wishes, built_in=model.built_in)
        values = {key: value for key, value in values.items() if key not in settings}
        models.append(write.model_entry(model.name, values))
    return write.entry_values(models, settings, is_router=bool(plan.models))


def _pinned(values: Values, part: Plan) -> Values:
    """With the files that it serves: a projector that was found, and no draft that was gone."""
    pins = {weight.role: weight.exact_source for weight in part.weights}
    # Ollama's name is the one that another machine can pull.
    kept = {role for role in pins if str(values.get(role)).startswith(ollama.SCHEME)}
    values = values | {
        role: pins[role] for role in ("model", "mmproj") if role in pins.keys() - kept
    }
    if (values.get("draft") or {}).get("model"):
        values["draft"] = values["draft"] | {"model": pins["draft"]} if "draft" in pins else None
    return values


def _from_flags(part: Plan) -> ModelInputs:
    outside = {Path(mount.target): mount.source for mount in part.files}

    def on_this_machine(word: str) -> str:
        inner = next((target for target in outside if Path(word).is_relative_to(target)), None)
        return str(outside[inner] / Path(word).relative_to(inner)) if inner else word

    words = [f"{name}={shlex.quote(value)}" for name, value in part.env.items()]
    words += ["llama-server", *(shlex.quote(on_this_machine(word)) for word in part.flags)]
    (found,) = command.read(" ".join(words)).models
    values = {k: v for k, v in found.values.items() if k not in _PROFILES_SETTINGS}
    values |= part.expectations.model_dump(
        mode="json", include={"probes", "min_tok_s"}, exclude_none=True, exclude_unset=True
    )
    if not part.device.is_gpu:
        values["gpu"] = "off"
    return ModelInputs(name=part.profile, values=values)
