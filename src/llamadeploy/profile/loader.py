"""From what the user typed to a profile: find it, follow `extends`, apply `--set`, validate."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from llamadeploy import old_paths
from llamadeploy.errors import InvalidInput, suggest
from llamadeploy.profile import catalog, file_keys
from llamadeploy.profile.imports.imported import Imported
from llamadeploy.profile.schema import DECLINABLE, Profile
from llamadeploy.report import Reporter
from llamadeploy.settings import Settings
from llamadeploy.support import paths, userfile, yamlfile
from llamadeploy.support.userfile import Document, Unquoted
from llamadeploy.weights.source import Role, is_gguf

if not TYPE_CHECKING:
    __getattr__ = old_paths.getattr_for(__name__)

_CAUSE = "invalid-profile"
_NOT_INHERITED = ("description", "deprecated")


@dataclass(frozen=True)
class Loaded:
    """A validated profile, with the name that it goes by."""

    name: str
    profile: Profile
    path: Path | None = None
    # A built-in's draft only adds speed, so the model serves without it if it is gone.
    optional: Role | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # how a .env file was read
    # The keys whose values are a built-in's, or `adjustable`. They give way where they don't fit.
    wishes: frozenset[str] = frozenset()
    files: tuple[Path, ...] = ()  # the user's own that it was read from
    overridden: tuple[userfile.Key, ...] = ()  # by --set, or beside it in a file of deployments
    built_in: bool = False  # it is the built-in profile of its name, with any overrides
    # Its paths as they were written, since on another machine `~` is another folder.
    spellings: Mapping[str, str] = field(default_factory=dict, compare=False)


def load_and_report(
    spec: Loaded | str, settings: Settings, reporter: Reporter, overrides: Sequence[str] = ()
) -> Loaded:
    """Load a profile as the command line does, unless it is loaded already."""
    if isinstance(spec, Loaded):
        return spec
    return reported(load(spec, overrides, settings.profile_dirs), reporter)


def reported(loaded: Loaded, reporter: Reporter) -> Loaded:
    for note in loaded.notes:
        reporter.step(note)
    for warning in loaded.warnings:
        reporter.warn(warning)
    return loaded


def load(spec: str, overrides: Sequence[str] = (), user_dirs: Sequence[Path] = ()) -> Loaded:
    """Load a profile by its name, its YAML or .env file, a GGUF's path, hf:// or ollama://.

    Each override is KEY=VALUE, as for --set. Names are also looked for in `user_dirs`.
    """
    return load_written(spec, [_override(text) for text in overrides], Path.cwd(), user_dirs)


def load_written(
    spec: str | Document,
    changes: Sequence[Document],
    base: Path,
    user_dirs: Sequence[Path],
    place: str | None = None,
    name: str | None = None,
) -> Loaded:
    """Load a profile that is named at `place`, or written there. Paths count from `base`."""
    if isinstance(spec, str) and is_model(spec, user_dirs, base):
        spec = Document({"model": spec}, {(): place or "PROFILE"})
    if isinstance(spec, Document):
        path, layers = None, _with_ancestors(spec, base, user_dirs, ())
        name = name or name_for(spec.values)
    else:
        path = _find(spec, base, user_dirs, child=None, place=place)
        name, layers = catalog.name_of(path), chain_of(path, user_dirs, ())
    read = [Path(layer.place(())) for layer in layers if layer is not spec]
    changes = [_anchored(change, base) for change in changes]
    warnings = [
        f"{Path(layer.place(())).stem} is deprecated: {layer.values['deprecated']}"
        for layer in layers
        if layer.values.get("deprecated")
    ]
    # A .env file extends nothing, so it can only be the first.
    imported = layers[0] if isinstance(layers[0], Imported) else Imported()
    for parent in layers[:-1]:
        parent.values = {k: v for k, v in parent.values.items() if k not in _NOT_INHERITED}
    merged = Document()
    for layer in (*layers, *changes):
        merged.values = _merge(merged.values, layer.values)
        merged.values |= {key: None for key in DECLINABLE if layer.values.get(key, "") is None}
        merged.places |= layer.places
        merged.spellings |= layer.spellings
    merged.places[()] = layers[-1].place(())
    try:
        profile = Profile.model_validate(merged.values)
    except ValidationError as error:
        hint = "docs/profile-keys.md and `llamadeploy profiles schema` describe every key."
        raise userfile.explain(error, Profile, merged, _CAUSE, hint) from error
    return Loaded(
        name,
        _keeping_thinking(profile, [*layers, *changes]),
        path,
        optional="draft" if _is_builtin(merged, ("draft", "model")) else None,
        warnings=(*warnings, *imported.warnings),
        notes=tuple(imported.notes),
        wishes=frozenset(_wishes([*layers, *changes]) & merged.values.keys()),
        files=tuple(file for file in read if not catalog.is_builtin(file)),
        built_in=bool(read) and all(map(catalog.is_builtin, read)) and read[-1].stem == name,
        overridden=tuple(key for change in changes for key in userfile.flattened(change.values)),
        spellings=merged.spellings,
    )


def name_for(values: Mapping[str, Any]) -> str:
    """The name of a profile that has no file: its alias, its parent's name, or its model's."""
    alias, parent = values.get("alias"), values.get("extends")
    if first := next(iter(alias), None) if isinstance(alias, list) else alias:
        return str(first)
    if parent:
        return catalog.name_of(Path(str(parent))) if catalog.is_path(str(parent)) else str(parent)
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", Path(str(values.get("model"))).name)


def _wishes(layers: Sequence[Document]) -> set[str]:
    """The keys that were last set by a built-in, or that a file has since called `adjustable`."""
    wishes: set[str] = set()
    for layer in layers:
        if catalog.is_builtin(Path(layer.place(()))):
            wishes |= layer.values.keys()
        else:
            wishes -= layer.values.keys()
            listed = layer.values.get("adjustable")
            wishes |= set(map(str, listed)) if isinstance(listed, list) else set()
    return wishes


def _keeping_thinking(profile: Profile, layers: Sequence[Document]) -> Profile:
    """Built-ins drop earlier thinking to save context. An agent would lose its prompt cache."""
    key, section = "preserve_thinking", "chat_template_kwargs"
    kwargs = profile.chat_template_kwargs
    declined = "--no-reasoning-preserve" in profile.extra_args
    if profile.purpose != "agent" or kwargs.get(key) is not False or declined:
        return profile
    last = next(layer for layer in reversed(layers) if key in str(layer.values.get(section)))
    if not catalog.is_builtin(Path(last.place(()))):
        return profile
    return profile.model_copy(update={section: kwargs | {key: True}})


def _is_builtin(document: Document, key: userfile.Key) -> bool:
    return catalog.is_builtin(Path(document.place(key).rpartition(":")[0]))


def is_model(spec: str, user_dirs: Sequence[Path] = (), base: Path = Path()) -> bool:
    if "://" in spec or spec.lower().endswith((".gguf", ".safetensors")):
        return True
    if is_gguf(path := base / paths.expand(spec)):
        return spec not in catalog.files_by_name(user_dirs)  # a profile's name wins
    return "/" in spec and path.is_dir()


def names_a_file(spec: str) -> bool:
    return is_model(spec) or catalog.is_path(spec)


def _find(
    spec: str, base: Path, user_dirs: Sequence[Path], child: Path | None, place: str | None
) -> Path:
    prefix = f"{place}: " if place else ""
    if catalog.is_path(spec, user_dirs):
        path = paths.absolute(spec, base)
        if not path.is_file():
            hub = f" For a Hub repository, write hf://{spec}" if spec.count("/") == 1 else ""
            if spec.startswith(("hf.co/", "huggingface.co/")):
                hub = " If it is a link, put https:// in front of it."
            raise InvalidInput(_CAUSE, f"{prefix}{path} does not exist.", f"Check the path.{hub}")
        return path
    known = catalog.files_by_name(user_dirs)
    candidates = known.get(spec, [])
    if child:
        # Its own folder comes first, so that shadowing `qwen` leaves the built-in `qwen-q5` alone.
        beside = [child.with_name(spec + suffix) for suffix in catalog.SUFFIXES]
        # A profile may extend the one that it shadows.
        below = candidates[candidates.index(child) + 1 :] if child in candidates else candidates
        candidates = [path for path in beside if path.is_file() and path != child] + below
    if not candidates:
        fix = suggest(spec, list(known), "`llamadeploy profiles` lists them.")
        raise InvalidInput(_CAUSE, f"{prefix}There is no profile `{spec}`.", fix)
    return candidates[0]


def chain_of(path: Path, user_dirs: Sequence[Path], children: tuple[Path, ...]) -> list[Document]:
    """The file and those that it extends, oldest ancestor first."""
    if path.resolve() in map(Path.resolve, children):
        cycle = " -> ".join(p.name for p in (*children, path))
        message = f"{children[-1]}: `extends` goes in a circle: {cycle}."
        raise InvalidInput(_CAUSE, message, "Remove `extends` from one of them.")
    if catalog.is_env_file(path.name):
        from llamadeploy.profile.imports import formats  # many modules, and seldom needed

        return [formats.read_env(path)]
    document = yamlfile.read(path, _CAUSE)
    if "deployments" in document.values:
        message = f"{path} is a file of deployments, and not a profile."
        raise InvalidInput(_CAUSE, message, f"`llamadeploy apply {path}` serves them.")
    return _with_ancestors(document, path.parent, user_dirs, (*children, path))


def _with_ancestors(
    document: Document, base: Path, user_dirs: Sequence[Path], files: tuple[Path, ...]
) -> list[Document]:
    """`files` lead to the document, and end with its own if it has one."""
    parent = _anchored(document, base).values.get("extends")
    if not parent or not isinstance(parent, str):  # the schema refuses any other type
        return [document]
    place = f"{document.place(('extends',))}: `extends`"
    found = _find(parent, base, user_dirs, files[-1] if files else None, place)
    return [*chain_of(found, user_dirs, files), document]


def parse_override(text: str) -> tuple[tuple[str, ...], Any]:
    """`--set key=value`. The value is text, unless it is `null` or starts a list or a mapping."""
    dotted, equals, raw = text.partition("=")
    key = tuple(dotted.strip().split("."))
    if not equals or not all(key) or key[0] == "extends":
        fix = "Write it as --set context=8192 or --set draft.n_max=2. `extends` needs a file."
        raise InvalidInput(_CAUSE, f"--set {text}: not a key and a value that can be set.", fix)
    value: Any = None if raw == "null" else Unquoted(raw)
    if raw.startswith(("[", "{")) and key[:-1] != ("env",):
        value = yamlfile.parse_value(raw, f"--set {dotted}", _CAUSE)
    return key, value


def _override(text: str) -> Document:
    key, value = parse_override(text)
    for part in reversed(key):
        value = {part: value}
    origins: dict[userfile.Key, str] = {key[: n + 1]: "--set" for n in range(len(key))}
    return Document(value, origins)


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        if value is None and (key in merged or key in Profile.model_fields):
            merged.pop(key, None)
        elif isinstance(value, dict):
            below = merged.get(key)
            merged[key] = _merge(below if isinstance(below, dict) else {}, value)
        else:
            merged[key] = value
    return merged


def _anchored(document: Document, base: Path) -> Document:
    """Make paths absolute while we still know which file they count from."""
    document.spellings = {f.anchored(base): f.text for f in file_keys.files(document.values)}
    document.values = file_keys.with_files(document.values, lambda file: file.anchored(base))
    return document
