"""Recording what a deployment was asked to be, and comparing that with what is asked now."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llamadeploy.deploy.options import TLS, as_option, layered
from llamadeploy.deploy.results import Difference, in_words
from llamadeploy.deploy.state.folder import Deployment
from llamadeploy.deploy.state.inputs import Inputs, ModelInputs, stamp
from llamadeploy.deploy.state.records import Release
from llamadeploy.plan.plan import Plan
from llamadeploy.profile import file_keys
from llamadeploy.profile.imports.spellings import is_secret
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import Reporter
from llamadeploy.settings import LOOPBACK, Choices, ClusterChoices, Settings
from llamadeploy.support import paths
from llamadeploy.support.userfile import flattened

Values = dict[str, Any]

# The settings that make another server. The rest say only how a change is carried out.
_SHAPING = {*Choices.model_fields, *ClusterChoices.model_fields, "registry"} - {"overlap"}
_OFF_BY_DEFAULT = ("gateway", "tls", "cpu")
_ITS_FILE = " (its file)"
_FOR_PEOPLE = ("description", "deprecated")
# The chosen keys that depend on how much memory happened to be free.
_BY_FREE_MEMORY = (
    *("context", "parallel", "shared_context", "batch", "ubatch", "cache_type_k", "cache_type_v"),
    *("load_mode", "cache_ram", "context_checkpoints"),
)
_WEIGHTS_KEY = {"model": "model", "mmproj": "mmproj", "draft": "draft.model"}


def record(
    models: Sequence[Loaded], settings: Settings, serving: Release | None, **options: int | None
) -> Inputs:
    """`options` are a router's."""
    typed = set() if settings.declared else settings.explicit & _SHAPING - {"registry"}
    given = _SHAPING | (
        settings.explicit - {"name", "profile_dirs"} if settings.declared else set()
    )
    earlier = serving.inputs.file if serving and serving.inputs else None
    return Inputs(
        models=tuple(map(_record_model, models)),
        settings=settings.model_dump(mode="json", include=given - typed, exclude_none=True),
        file=settings.declared.file if settings.declared else earlier,
        **options,
    )


def _record_model(loaded: Loaded) -> ModelInputs:
    profile = loaded.profile
    named = [*profile.local_sources().values(), *(file.path for file in profile.other_files())]
    return ModelInputs(
        name=loaded.name,
        values=profile.as_values(),
        wishes=tuple(sorted(loaded.wishes)),
        built_in=loaded.built_in,
        overridden=tuple(map(_dotted, loaded.overridden)),
        profile_files={str(path): stamp(path) for path in loaded.files},
        named_files={str(path): stamp(path) for path in named},
    )


def settings_of(release: Release) -> Values:
    """The settings that it runs with, from whichever source."""
    return _tidied(release.inputs.settings if release.inputs else {}, release.kept_options)


def build_pin(release: Release) -> Values:
    """The setting that would get another machine the same llama.cpp."""
    server = release.plan.server
    if server.binary:
        fetched = (paths.state_dir(), paths.cache_dir())
        if not any(map(Path(server.binary).is_relative_to, fetched)):
            return {"server_bin": server.binary}
    return {"llama_ref": f"b{release.build}"} if release.build else {}


def size_pins(part: Plan) -> Values:
    """The chosen values that another machine like this one might not choose again."""
    return {key: value for key, value in part.chosen.items() if key in _BY_FREE_MEMORY}


def differences(
    serving: Release, inputs: Inputs, plan: Plan, settings: Settings
) -> list[Difference]:
    """What would change, key by key, if `plan` were made of `inputs` and served."""
    given = settings.model_dump(mode="json", include=set(settings.explicit), exclude_none=True)
    wanted = _tidied(inputs.settings, {} if settings.declared else serving.kept_options, given)
    if serving.inputs:
        old = _keys(serving.inputs, settings_of(serving), serving.plan)
        new = _keys(inputs, wanted, plan)
    else:  # an earlier version's, of which the plan is all that is known
        old, new = _facts(serving.plan), _facts(plan)
    # To name what runs more exactly, as `export` does, changes nothing.
    pins = build_pin(serving) | {"models_max": serving.plan.models_max}
    for prefix, part in _parts(serving.plan):
        own = size_pins(part) | {_WEIGHTS_KEY[w.role]: w.exact_source for w in part.weights}
        pins |= {prefix + key: value for key, value in own.items()}
    return [
        Difference(key=key, old=_shown(key, old.get(key)), new=_shown(key, new.get(key)))
        for key in new | old
        if new.get(key) not in (old.get(key), pins.get(key, old.get(key)))
        and not (key.endswith(_ITS_FILE) and None in (old.get(key), new.get(key)))
    ]


def warn_of_losses(
    deployment: Deployment[Any], inputs: Inputs, plan: Plan, settings: Settings, reporter: Reporter
) -> None:
    """Say what the deployment had, before any `down` too, that it will not have now."""
    state = deployment.read()
    if not (last := state.current):
        return
    was, now = last.plan.endpoint, plan.endpoint
    lost = ["TLS"] * (was.url.startswith("https") and not now.url.startswith("https"))
    lost += ["its API key"] * bool(was.key_file and not now.key_file)
    if last.inputs and not settings.declared:
        lost += dict.fromkeys(_lost_overrides(last.inputs, inputs))
    if not lost:
        return
    moves = f" It moves from {was.url} to {now.url}." if was.url != now.url else ""
    again = f" `{deployment.command('restart')}` brings it back as it was." * state.stopped
    reporter.warn(f"This deployment will no longer have {', '.join(lost)}.{moves}{again}")


def _lost_overrides(old: Inputs, new: Inputs) -> Iterator[str]:
    for key in ("models_max", "sleep_idle"):
        if getattr(old, key) and not getattr(new, key) and new.models[1:]:
            yield f"{as_option(key)} {getattr(old, key)}"
    again = {key for model in new.models for key in model.overridden}
    now = [_dotted_values(model.values) for model in new.models]
    for model in old.models:
        values = _dotted_values(model.values)
        for key in model.overridden:
            if key not in again and any(each.get(key) != values.get(key) for each in now):
                yield f"--set {key}={in_words(_shown(key, values.get(key)), 'null')}"


def _keys(inputs: Inputs, settings: Values, plan: Plan) -> Values:
    own: Values = {}
    for model, (prefix, _) in zip(inputs.models, _parts(plan), strict=True):
        keys = {key: value for key, value in model.values.items() if key not in _FOR_PEOPLE}
        keys = {"profile": model.name} | _dotted_values(keys)
        for file in file_keys.files(model.values):
            keys[_dotted(file.key) + _ITS_FILE] = model.named_files.get(file.text)
        own |= {prefix + key: value for key, value in keys.items() if key not in ("port", "bind")}
    return layered(own, _address(settings, plan)) | {"models_max": inputs.models_max}


def _facts(plan: Plan) -> Values:
    facts = {"profile": plan.profile, "server": plan.server.location, "device": str(plan.device)}
    facts |= {f"{prefix}flags": shlex.join(part.flags) for prefix, part in _parts(plan)}
    return (
        facts
        | _address({"gateway": bool(plan.endpoint.gateway)}, plan)
        | {"url": plan.endpoint.url}
    )


def _address(settings: Values, plan: Plan) -> Values:
    """The settings, with the address as it came out, whoever chose it."""
    endpoint = plan.endpoint
    found = {"port": endpoint.port, "bind": endpoint.bind, "auth": bool(endpoint.key_file)}
    return {key: value for key, value in settings.items() if key in _SHAPING} | found


def _parts(plan: Plan) -> list[tuple[str, Plan]]:
    """Each model's plan, with what its keys start with."""
    prefixes = [f"models.{model.name}." for model in plan.models] or [""]
    return list(zip(prefixes, plan.parts, strict=True))


def _tidied(*layers: Values) -> Values:
    """Merge settings, less those that say what would be so anyway."""
    merged = layered(*layers)
    needless = {key for key in _OFF_BY_DEFAULT if not merged.get(key)}
    needless |= {"gateway"} if any(map(merged.get, TLS)) else set()
    defaults = {"runtime": "auto", "bind": LOOPBACK, "name": merged.get("name")}
    return {k: v for k, v in merged.items() if k not in needless and v != defaults.get(k)}


def _shown(key: str, value: Any) -> Any:
    named = key.rpartition("env.")[2] if "env." in key else ""
    return "(a secret)" if value and is_secret(named, str(value)) else value


def _dotted_values(values: Mapping[str, Any]) -> Values:
    return {_dotted(key): value for key, value in flattened(values).items()}


def _dotted(key: Sequence[object]) -> str:
    return ".".join(map(str, key))
