"""The profile that is tuned, and the tuned one that is saved on top of it."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import InvalidInput
from llamadeploy.ops.tune.tunables import Values, as_overrides
from llamadeploy.plan.auto.choose import Choice
from llamadeploy.plan.dialect import Dialect
from llamadeploy.plan.memory.arguments import threads_by_variable
from llamadeploy.plan.memory.placement import experts_margin
from llamadeploy.plan.plan import Plan
from llamadeploy.profile import catalog, loader
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Draft
from llamadeploy.settings import Settings
from llamadeploy.support import yamlfile

_NAME_IT = "Name it as you did for `up`, with any --set: llamadeploy tune PROFILE"


@dataclass(frozen=True)
class Origin:
    """The profile that is tuned, as the user named it."""

    spec: str
    overrides: Sequence[str] = ()
    user_dirs: Sequence[Path] = ()

    def load(self, changes: Values | None = None) -> Loaded:
        # Mappings merge, and another kind of draft must not get the keys of the profile's own.
        cleared = ["draft=null"] if changes and "draft" in changes else []
        overrides = [*self.overrides, *cleared, *as_overrides(changes or {})]
        return loader.load(self.spec, overrides, self.user_dirs)


def pinned(choice: Choice, dialect: Dialect) -> Values:
    """The changes that make the planner's choice the profile's own.

    Left to choose again, it would pay for a trial's larger batch with a shorter context.
    """
    if not choice.request.profile.auto:
        return {}
    wanted, spelt = choice.profile, choice.profile_for(dialect)
    known = (key for key in choice.values if getattr(spelt, key) == getattr(wanted, key))
    pins = {"auto": False, **{key: choice.values[key] for key in known}}
    if choice.assessment and choice.assessment.cpu_expert_layers is not None:
        pins["experts_margin"] = experts_margin(wanted)
    threads = threads_by_variable(wanted) or ""
    return pins | {"threads": int(threads)} if threads.isdecimal() and int(threads) else pins


def running_origin(settings: Settings, overrides: Sequence[str]) -> tuple[Origin, Plan]:
    """Guess the running profile. A plan keeps only its name, so `require_same` must confirm it."""
    serving = LocalDeployment(settings.name).read().serving
    if not serving:
        message = f"The deployment `{settings.name}` is not running, and no profile was named."
        raise InvalidInput("invalid-usage", message, "Run `llamadeploy tune PROFILE`.")
    plan = serving.plan
    if plan.models:
        raise InvalidInput("invalid-usage", "A router's profiles are tuned one by one.", _NAME_IT)
    model = next(weight.source for weight in plan.weights if weight.role == "model")
    files = [plan.profile + suffix for suffix in (".yaml", ".yml", ".env")]
    for spec in (plan.profile, *files, ".env", model):
        with suppress(InvalidInput):
            origin = Origin(spec, overrides, settings.profile_dirs)
            loaded = origin.load()
            if (loaded.name, loaded.profile.model) == (plan.profile, model):
                return origin, plan
    raise _not_found(plan)


def require_same(guessed: Plan, running: Plan) -> None:
    if (guessed.flags, guessed.env) != (running.flags, running.env):
        raise _not_found(running)


def _not_found(plan: Plan) -> InvalidInput:
    message = f"No profile here gives the settings that `{plan.profile}` is running with."
    return InvalidInput("invalid-usage", message, _NAME_IT)


def destination(origin: Origin, name: str | None) -> Path:
    """A new file where profiles are found by name. Nothing is overwritten, or hidden."""
    taken = catalog.files_by_name(origin.user_dirs)
    if name is None:
        stem = re.sub(r"[^\w.-]+", "-", origin.load().name).lstrip(".-")
        stem = re.sub(r"-tuned(-\d+)?$", "", stem) + "-tuned"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        name = next(each for each in names if each not in taken)
    elif not re.fullmatch(r"\w[\w.-]{0,99}", name) or loader.names_a_file(name.lower()):
        message = "--save-as takes a profile's name, not a file's."
        raise InvalidInput("invalid-usage", message, "Use letters, digits, - and _, as in my-qwen.")
    elif name in taken:
        message = f"There is a profile `{name}` already: {taken[name][0]}"
        raise InvalidInput("invalid-usage", message, "Choose another name, or remove that file.")
    return catalog.user_dir() / f"{name}.yaml"


def save(path: Path, origin: Origin, changes: Values, comment: Sequence[str]) -> None:
    """Write the changes as a small profile that extends the original."""
    text = yamlfile.dump(_keys(origin, changes), comment)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def _keys(origin: Origin, changes: Values) -> dict[str, Any]:
    loaded = origin.load(changes)
    keys: dict[str, Any]
    if not loaded.path:
        keys = {"model": loaded.profile.model}  # a bare model is no file to extend
    else:
        by_name = origin.spec == loaded.name
        keys = {"extends": origin.spec if by_name else str(loaded.path)}
    keys["description"] = f"{loaded.name}, tuned for this machine"
    if not loaded.profile.alias:
        keys["alias"] = loaded.name  # so that clients see the name that they know
    whole = keys | loaded.profile.model_dump(mode="json", exclude_unset=True)
    for dotted in (*(text.partition("=")[0].strip() for text in origin.overrides), *changes):
        _copy(dotted.split("."), whole, keys)
    if changes.get("draft") and loaded.path:  # nulls unset the keys of the draft that it extends
        keys["draft"] = dict.fromkeys(Draft.model_fields) | keys["draft"]
    return keys


def _copy(key: Sequence[str], source: dict[str, Any], target: dict[str, Any]) -> None:
    """Copy one nested key. What the source lacks becomes `null`, which unsets it."""
    first, *rest = key
    value = source.get(first)
    if rest and isinstance(value, dict):
        _copy(rest, value, target.setdefault(first, {}))
    else:
        target[first] = value
