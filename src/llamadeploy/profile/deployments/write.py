"""Writing the entries of a file of deployments."""

from collections.abc import Collection, Sequence
from typing import Any

from llamadeploy.profile import catalog, loader
from llamadeploy.profile.deployments.keys import (
    SETTINGS,
)


def as_written(
    name: str, values: dict[str, Any], wishes: Collection[str], *, built_in: bool
) -> dict[str, Any]:
    """The keys that make that profile, with no file of the user's."""
    builtin = catalog.builtin_dir() / f"{name}.yaml"
    if built_in and builtin.exists():
        below = loader.load(str(builtin)).profile.as_values()
        # A value that was set to the built-in's own no longer gives way, so it is written too.
        own = {key: value for key, value in values.items() if key not in wishes}
        values = {"extends": name} | own | _overrides(below, values)
    adjustable = [key for key in values if key in wishes and key != "extends"]
    return values | ({"adjustable": adjustable} if adjustable else {})


def _overrides(below: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The overrides that make `values` of `below`."""
    found = {}
    for key in values | below:
        was, now = below.get(key), values.get(key)
        if was != now:
            both = isinstance(was, dict) and isinstance(now, dict)
            found[key] = _overrides(below[key], values[key]) if both else now
    return found


def model_entry(name: str, values: dict[str, Any]) -> str | dict[str, Any]:
    """The shortest way to write a profile with that name in place."""
    if loader.name_for(values) != name:
        return {"name": name} | values
    lone = values.get("extends") or values["model"]
    return values if len(values) > 1 or not ("extends" in values or loader.is_model(lone)) else lone


def entry_values(
    models: Sequence[str | dict[str, Any]], settings: dict[str, Any], *, is_router: bool
) -> dict[str, Any]:
    """An entry as `read` takes it. One model's keys stand beside the settings where they can."""
    if is_router:
        return _router(models) | settings
    (model,) = models
    if isinstance(model, str) or model.keys() & {"name", "alias", *SETTINGS}:
        return {"profile": model} | settings
    first = "extends" if "extends" in model else "model"
    if first == "model" and not loader.is_model(model[first]):
        return {"profile": model} | settings
    return {"profile": model[first]} | {k: v for k, v in model.items() if k != first} | settings


def _router(models: Sequence[str | dict[str, Any]]) -> dict[str, Any]:
    written = [model for model in models if isinstance(model, dict)]
    seconds = {model.get("sleep_idle") for model in written}
    if len(written) < len(models) or len(seconds) > 1 or None in seconds:
        return {"models": list(models)}
    each = [{key: model[key] for key in model if key != "sleep_idle"} for model in written]
    return {"models": each, "sleep_idle": seconds.pop()}
