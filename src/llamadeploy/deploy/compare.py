"""Comparing what serves with what is asked now: key by key, and for what would be lost."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from llamadeploy.deploy.asked import (
    SHAPING,
    build_pin,
    dotted,
    settings_of,
    size_pins,
    tidied,
)
from llamadeploy.deploy.options import as_option, layered
from llamadeploy.deploy.results import Difference, in_words
from llamadeploy.deploy.state.folder import Deployment
from llamadeploy.deploy.state.inputs import Inputs
from llamadeploy.deploy.state.records import Release
from llamadeploy.plan.plan import Plan
from llamadeploy.profile import file_keys
from llamadeploy.profile.file_keys import Values
from llamadeploy.profile.secrets import is_secret, without_secrets
from llamadeploy.report import Reporter
from llamadeploy.settings import Settings
from llamadeploy.support.userfile import flattened

Pairs = dict[str, tuple[Any, Any]]  # by key, its old value and its new one
_HIDDEN = "(a secret)"
_ITS_FILE = " (its file)"
_FOR_PEOPLE = ("description", "deprecated")
_WEIGHTS_KEY = {"model": "model", "mmproj": "mmproj", "draft": "draft.model"}


def differences(
    serving: Release, inputs: Inputs, plan: Plan, settings: Settings
) -> list[Difference]:
    """What would change, key by key, if `plan` were made of `inputs` and served."""
    given = settings.model_dump(mode="json", include=set(settings.explicit), exclude_none=True)
    wanted = tidied(inputs.settings, {} if settings.declared else serving.kept_options, given)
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
    pairs = {
        key: (old.get(key), new.get(key))
        for key in new | old
        if new.get(key) not in (old.get(key), pins.get(key, old.get(key)))
        and not (key.endswith(_ITS_FILE) and None in (old.get(key), new.get(key)))
    }
    if serving.inputs:
        pairs |= _chosen_anew(serving.plan, plan, old, new, said=pairs)
        pairs = pairs or _found_anew(serving.plan, plan)
    return [
        Difference(key=key, old=_shown(key, was), new=_shown(key, now))
        for key, (was, now) in pairs.items()
    ]


def _chosen_anew(before: Plan, after: Plan, old: Values, new: Values, said: Pairs) -> Pairs:
    """The values that would come out otherwise, though nobody has asked for that."""
    earlier = dict(_parts(before))
    pairs: Pairs = {}
    for prefix, part in _parts(after):
        if not ((was := earlier.get(prefix)) and was.footprint and part.footprint):
            continue
        if was.weights[0].path != part.weights[0].path and prefix + "model" in said:
            continue  # for another model, all of them are new
        for name in was.chosen | part.chosen:
            key = prefix + name
            pairs[key] = was.chosen.get(name, old.get(key)), part.chosen.get(name, new.get(key))
    if before.models and after.models:
        pairs["models_max"] = before.models_max, after.models_max
    return {
        f"{k} (chosen)": pair for k, pair in pairs.items() if pair[0] != pair[1] and k not in said
    }


def _found_anew(before: Plan, after: Plan) -> Pairs:
    """What the same keys stand for now: after `pull --update`, or with a renewed certificate."""

    def found(plan: Plan) -> Values:
        gateway, server = plan.endpoint.gateway, plan.server
        return {
            "weights": sorted(w.exact_source for w in plan.weights if w.commit),
            "hold_timeout": gateway and gateway.hold_seconds,
            "caddy_bin": gateway and gateway.caddy,
            "tls_names": gateway and list(gateway.tls_names),
            "server": server.location,
            "server" + _ITS_FILE: server.id,
            "tls_cert" + _ITS_FILE: gateway and gateway.certificate and gateway.certificate[0].stem,
        }

    old, new = found(before), found(after)
    return {key: (old[key], now) for key, now in new.items() if now and now != old[key]}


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
    own: Values = {"models": [model.name for model in plan.models] or None}  # the first is loaded
    for model, (prefix, _) in zip(inputs.models, _parts(plan), strict=True):
        keys = {key: value for key, value in model.values.items() if key not in _FOR_PEOPLE}
        keys = {"profile": model.name} | _dotted_values(keys)
        for file in file_keys.files(model.values):
            keys[dotted(file.key) + _ITS_FILE] = model.named_files.get(file.text)
        own |= {prefix + key: value for key, value in keys.items() if key not in ("port", "bind")}
    return layered(own, _address(settings, plan)) | {"models_max": inputs.models_max}


def _facts(plan: Plan) -> Values:
    facts = {"profile": plan.profile, "server": plan.server.location, "device": str(plan.device)}
    facts |= {f"{prefix}flags": shlex.join(part.flags) for prefix, part in _parts(plan)}
    facts["url"] = plan.endpoint.url
    return facts | _address({"gateway": bool(plan.endpoint.gateway)}, plan)


def _address(settings: Values, plan: Plan) -> Values:
    """The settings, with the address as it came out, whoever chose it."""
    endpoint = plan.endpoint
    found = {"port": endpoint.port, "bind": endpoint.bind, "auth": bool(endpoint.key_file)}
    return {key: value for key, value in settings.items() if key in SHAPING} | found


def _parts(plan: Plan) -> list[tuple[str, Plan]]:
    """Each model's plan, with what its keys start with."""
    prefixes = [f"models.{model.name}." for model in plan.models] or [""]
    return list(zip(prefixes, plan.parts, strict=True))


def _shown(key: str, value: Any) -> Any:
    if key.endswith("extra_args") and value:
        left, secrets = without_secrets({"extra_args": value})
        return [*left["extra_args"], *(word for flag in secrets for word in (flag, _HIDDEN))]
    named = key.rpartition("env.")[2] if "env." in key else ""
    return _HIDDEN if value and is_secret(named, str(value)) else value


def _dotted_values(values: Mapping[str, Any]) -> Values:
    return {dotted(key): value for key, value in flattened(values).items()}
