"""Reading a file of deployments, so that an error names its line."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from llamadeploy.errors import InvalidInput, suggest
from llamadeploy.profile import catalog, loader
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.deployments.keys import (
    NOT_AN_ENTRYS,
    ORIGIN_KEY,
    SETTINGS,
    Named,
    Origin,
    OwnKeys,
    Whole,
    listed,
)
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile, Sampling
from llamadeploy.profile.secrets import is_secret
from llamadeploy.settings import Declared, settings_with
from llamadeploy.support import paths, userfile, yamlfile
from llamadeploy.support.userfile import Document, Key

_CAUSE = "invalid-config"
_HINT = "docs/apply.md describes the file."
_PROGRAMS = ("server_bin", "caddy_bin")
_PATHS = (*_PROGRAMS, "tls_cert", "tls_key")
_Section = TypeVar("_Section", bound=BaseModel)


@dataclass(frozen=True)
class DeploymentsFile:
    identity: str  # as the deployments that it makes record it
    entries: tuple[Entry, ...]


def read(path: Path) -> DeploymentsFile:
    """Read the file and every profile that it names. An error gives its line."""
    document = yamlfile.read(path, _CAUSE)
    if "deployments" not in document.values and document.values.keys() & {"model", "extends"}:
        message = f"{path} is a profile, and not a file of deployments."
        raise InvalidInput(_CAUSE, message, f"`llamadeploy up {path}` serves it.")
    if document.values.get("deployments", "") is None:  # its last entry has been deleted
        document.values["deployments"] = {}
    # As in Compose, a key that starts with `x-` is there to hold an anchor.
    values = {key: value for key, value in document.values.items() if not key.startswith("x-")}
    written = _validated(Whole, document.part((), values)).deployments
    entries = [_entry(document, name, each, path) for name, each in written.items()]
    origin = _validated(Origin, Document(document.values.get(ORIGIN_KEY) or {}))
    file = origin.file or str(path.resolve())
    entries = [
        replace(
            entry,
            settings=entry.settings.declaring(Declared(file)),
            place=origin.places.get(entry.name, entry.place),
        )
        for entry in entries
    ]
    return DeploymentsFile(file, tuple(entries))


def is_one(spec: str) -> bool:
    """Whether what was given for a profile is such a file, going by its content."""
    path = paths.expand(spec)
    if not (catalog.is_path(spec) and not catalog.is_env_file(spec) and not loader.is_model(spec)):
        return False
    return path.is_file() and "deployments" in yamlfile.read(path, "invalid-profile").values


def _entry(document: Document, name: str, written: object, path: Path) -> Entry:
    key: Key = ("deployments", name)
    place, base = document.place(key), path.parent
    values = {"profile": written} if isinstance(written, str) else written
    if not isinstance(values, dict) or not values:
        raise _refuse(place, f"`{name}` has no keys", "Give it a `profile`, or `models`.")
    _require_known(document, key, values)

    def part(keys: Iterable[str]) -> Document:
        return document.part(key, {each: values[each] for each in keys if each in values})

    own = _validated(OwnKeys, part(OwnKeys.model_fields))
    options = part(SETTINGS)
    options.put("name", name, place)
    spellings = tuple((each, str(values[each])) for each in _PATHS if values.get(each))
    settings = settings_with(_anchored(options, base), _CAUSE)
    changes = part(each for each in Profile.model_fields if each not in SETTINGS)
    specs: list[tuple[Key, Any]] = [
        ((*key, "models", n), m) for n, m in enumerate(own.models or ())
    ]
    specs += [((*key, "profile"), own.profile)] if own.profile else []
    if own.profile and own.models:
        raise _refuse(place, f"`{name}` has both `profile` and `models`", "Keep one of the two.")
    if own.models_max and not own.models:
        at = document.place((*key, "models_max"))
        raise _refuse(at, "`models_max` is only for a router", "List its models under `models`.")
    if own.models and "model" in values:
        at = document.place((*key, "model"))
        raise _refuse(at, "`model` would replace every one of `models`", "Put it in that list.")
    if specs and "extends" in values:
        fix = "Put it inside a profile that is written in place."
        raise _refuse(document.place((*key, "extends")), "`extends` can't be an override", fix)
    if not (specs or values.keys() & {"model", "extends"}):
        raise _refuse(place, f"`{name}` names no model", "Give it a `profile`, or `models`.")
    dirs = settings.profile_dirs
    models = [_model(document, at, spec, changes, base, dirs) for at, spec in specs]
    return Entry(
        settings,
        tuple(models or [loader.load_written(changes, [], base, dirs)]),
        bool(own.models),
        own.models_max,
        own.host,
        place,
        spellings,
    )


def _model(
    document: Document, key: Key, spec: Any, changes: Document, base: Path, dirs: Sequence[Path]
) -> Loaded:
    place, changes = document.place(key), replace(changes)
    if isinstance(spec, str) and spec:
        return loader.load_written(spec, [changes], base, dirs, place)
    if not isinstance(spec, dict):
        fix = "Give a name, a path, an hf:// source, or a profile's keys."
        raise _refuse(place, "this is not a profile", fix)
    name = _validated(Named, document.part(key, spec)).name
    written = document.part(key, {each: spec[each] for each in spec if each != "name"})
    return loader.load_written(written, [changes], base, dirs, name=name)


def _require_known(document: Document, key: Key, values: dict[str, Any]) -> None:
    known = [*OwnKeys.model_fields, *SETTINGS, *Profile.model_fields]
    for word in (word for word in values if word not in known):
        place = document.place((*key, word))
        if word in NOT_AN_ENTRYS:
            raise _refuse(place, f"an entry can't have `{word}`", NOT_AN_ENTRYS[word])
        if word in Sampling.model_fields:
            raise _refuse(place, f"`{word}` belongs under `sampling`", _HINT)
        if is_secret(word):
            fix = "The file holds no secret. `auth: true` makes a key, and HF_TOKEN is a variable."
            raise _refuse(place, f"unknown key `{word}`", fix)
        fix = suggest(word.lower().replace("-", "_"), known, _HINT)
        raise _refuse(place, f"unknown key `{word}`", fix)


def _anchored(options: Document, base: Path) -> Document:
    """Make the settings' paths count from the file's folder. A bare program is one on PATH."""

    def anchored(value: Any) -> Any:
        if not isinstance(value, str) or "\0" in value:
            return value
        # Not through `base`, whose name on a host changes with each edit of the file.
        goes_up = value.startswith("../")
        return str(paths.absolute(value, base) if goes_up else base / paths.expand(value))

    for key, value in options.values.items():
        on_path = isinstance(value, str) and "/" not in value and not (base / value).exists()
        if key in _PATHS and not (key in _PROGRAMS and on_path):
            options.values[key] = anchored(value)
        elif key == "profile_dirs" and isinstance(folders := listed(value), list):
            options.values[key] = list(map(anchored, folders))
    return options


def _validated(schema: type[_Section], document: Document) -> _Section:
    try:
        return schema.model_validate(document.values)
    except ValidationError as error:
        raise userfile.explain(error, schema, document, _CAUSE, _HINT) from error


def _refuse(place: str, problem: str, fix: str) -> InvalidInput:
    return InvalidInput(_CAUSE, f"{place}: {problem}.", fix)
