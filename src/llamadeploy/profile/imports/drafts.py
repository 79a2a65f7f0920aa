"""From a server's flags for speculative decoding to a profile's `draft`."""

import re

from llamadeploy.profile.imports import sources, spellings
from llamadeploy.profile.imports.imported import Given
from llamadeploy.profile.imports.invocation import Invocation

_DRAFT_TYPES = {"draft-mtp": "mtp", "mtp": "mtp", "draft-simple": "simple", "ngram-mod": "ngram"}
_DRAFT_NUMBERS = ("n_max", "n_min", "p_min", "gpu_layers")
_KEYLESS_DRAFT = "draft-(eagle3|dflash|dspark|lilicorr)"
_DRAFT_FLAGS = {name: f"--spec-draft-{name.replace('_', '-')}" for name in _DRAFT_NUMBERS}
_DRAFT_FLAGS |= {"gpu_layers": "--spec-draft-ngl", "repo": "--spec-draft-hf"}
_BY_A_MODEL = ("draft-mtp", "mtp", "draft-simple", "draft-eagle3", "draft-dflash")
_BY_A_MAP = ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
_OLDER_DRAFT_FLAGS = {
    **{
        f"draft.{end}": dict.fromkeys(_BY_A_MODEL, f"draft.n_{end}")
        | {"ngram-mod": f"--spec-ngram-mod-n-{end}"}
        for end in ("max", "min")
    },
    **{
        f"ngram.{name}": {kind: f"--spec-{kind}-{name}" for kind in _BY_A_MAP}
        for name in ("size-n", "size-m", "min-hits")
    },
}
_OLDER_DRAFT_FLAGS["ngram.size-n"]["ngram-mod"] = "--spec-ngram-mod-n-match"


def translate(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    given = settings.pop("draft.type", None) or _implied_draft_type(invocation)
    named = dict.fromkeys(map(str.strip, given.value.lower().split(","))) if given else {}
    types = [name for name in named if name not in ("none", "off")]
    # If there are two, the key goes to the one that has a model and numbers.
    ours = min((name for name in types if name in _DRAFT_TYPES), key="ngram-mod".__eq__, default="")
    if given and (others := ",".join(name for name in types if name != ours)):
        if not all(re.match(rf"ngram-|{_KEYLESS_DRAFT}", name) for name in others.split(",")):
            fix = "Use draft-mtp, draft-simple, none or another of llama.cpp's types."
            raise given.refuse(f"a profile can't draft by {others!r:.80}", fix)
        out.note(given, f"No key has {others}, so it goes to `extra_args`.")
        invocation.extra_args += [given.but("--spec-type"), given.but(others)]
    if given and ours:
        out.give("draft.type", _DRAFT_TYPES[ours], given)
    _older_draft_flags(invocation, types)
    if ours not in ("", "ngram-mod"):
        sources.give(invocation, "draft.model", "draft.repo")
    elif any(re.match(_KEYLESS_DRAFT, name) for name in types):
        _keyless_draft(invocation)
    for key in (f"draft.{name}" for name in _DRAFT_NUMBERS if ours):
        if number := settings.pop(key, None):
            words = spellings.NEGATIVE_NUMBERS if key == "draft.gpu_layers" else {}
            out.give(key, words.get(number.value, number.value), number)
    for key in [key for key in settings if key.startswith(("draft.", "ngram."))]:
        out.warn(settings.pop(key), "Left out, as no type of draft that uses it is asked for.")


def _keyless_draft(invocation: Invocation) -> None:
    """A draft model of a type that `draft` lacks is given to the server as it was."""
    out, settings = invocation.out, invocation.settings
    if file := settings.pop("draft.model", None):
        path = file.value if "draft.repo" in settings else invocation.mounts.on_host(file, out)
        out.give("env.LLAMA_ARG_SPEC_DRAFT_MODEL", str(path), file)
        out.warn(file, "No container will see this draft. Give `up` --runtime native.")
    for name, flag in _DRAFT_FLAGS.items():
        if given := settings.pop(f"draft.{name}", None):
            invocation.extra_args += [given.but(flag), given]


def _implied_draft_type(invocation: Invocation) -> Given | None:
    """With no --spec-type, a draft model is enough, and llama.cpp tells its type by its tensors."""
    model = invocation.settings.get("draft.model") or invocation.settings.get("draft.repo")
    if model and (kind := re.search("mtp|dflash|dspark", model.value.lower().split("/")[-1])):
        invocation.out.warn(model, f"By its name, this is taken to be a draft-{kind[0]} model.")
        return model.but(f"draft-{kind[0]}")
    return model and model.but("draft-simple")


def _older_draft_flags(invocation: Invocation, types: list[str]) -> None:
    """Those that once held for every type. Now each type has its own."""
    settings = invocation.settings
    for setting, by_type in _OLDER_DRAFT_FLAGS.items():
        names = [by_type[kind] for kind in types if kind in by_type]
        if names and (given := settings.pop(setting, None)):
            for name in names:
                if name.startswith("--"):
                    invocation.extra_args += [given.but(name), given]
                else:
                    invocation.set(name, given)
