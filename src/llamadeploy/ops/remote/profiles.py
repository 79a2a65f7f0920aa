"""Local profiles for a host: each file is copied, with its paths turned to their copies'."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from llamadeploy.deploy import model_choice
from llamadeploy.errors import InvalidInput
from llamadeploy.ops.remote.uploads import Uploads, require_absolute
from llamadeploy.profile import catalog, file_keys, loader
from llamadeploy.profile.audit import files_within
from llamadeploy.profile.deployments import write
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.file_keys import NamedFile, Values
from llamadeploy.profile.imports.imported import Imported
from llamadeploy.profile.loader import Loaded
from llamadeploy.support import yamlfile
from llamadeploy.support.userfile import Unquoted
from llamadeploy.weights import ollama

_CAUSE = "invalid-profile"


def pack(
    specs: Sequence[str], overrides: Sequence[str], user_dirs: Sequence[Path], uploads: Uploads
) -> tuple[list[str], list[str]]:
    """The profiles and the `--set` values, as a host is to be given them."""
    packed = [_pack_spec(spec, overrides, user_dirs, uploads) for spec in specs]
    return packed, [_pack_override(text, uploads) for text in overrides]


def pack_entry(entry: Entry, uploads: Uploads) -> Values:
    """An entry of a file of deployments, for a copy of that file."""
    given = entry.settings.explicit - {"name", "profile_dirs"}
    settings = entry.settings.model_dump(mode="json", include=set(given))
    for key, written in entry.spellings:
        if key in ("tls_cert", "tls_key"):
            path = _here_or_as_written(settings[key], written)
            is_here = uploads.is_here(path, Path.cwd())
            settings[key] = uploads.beside(uploads.add_file(Path(path))) if is_here else path
        else:  # a program of the host's, which counts from its home folder as an option would
            is_relative = "/" in written and not written.startswith(("/", "~"))
            settings[key] = f"~/{written}" if is_relative else written
    settings |= {"models_max": entry.models_max} if entry.models_max else {}
    models = [_pack_in_place(loaded, uploads) for loaded in entry.models]
    return write.entry_values(models, dict(sorted(settings.items())), is_router=entry.is_router)


def _pack_in_place(loaded: Loaded, uploads: Uploads) -> str | Values:
    def located(file: NamedFile) -> str:
        written = loaded.spellings.get(file.text, file.text)
        return _here_or_as_written(file.text, written) if file.is_local else file.text

    profile = loaded.profile
    if (model := profile.local_sources().get("model")) and model.exists():
        # Its copy has a folder to itself, so the host could not find a projector beside it.
        profile = model_choice.settle_offline(loaded, uploads.reporter).profile
    values = write.as_written(
        loaded.name, profile.as_values(), loaded.wishes, built_in=loaded.built_in
    )
    values = file_keys.with_files(values, located)
    return write.model_entry(
        loaded.name, _pack_files(values, Path.cwd(), uploads, None, in_copy=True)
    )


def _here_or_as_written(path: str, written: str) -> str:
    if os.path.lexists(path):
        return path
    require_absolute(written, Path(path))
    return written


def _pack_spec(
    spec: str, overrides: Sequence[str], user_dirs: Sequence[Path], uploads: Uploads
) -> str:
    is_path = "://" not in spec and catalog.is_path(spec, user_dirs)
    if is_path and spec.startswith(("/", "~")) and not uploads.is_here(spec, Path.cwd()):
        return spec
    if not (is_path or loader.is_model(spec) or spec in catalog.files_by_name(user_dirs)):
        return spec  # the host may know the name
    # Here, so that an error names the user's own file, and comes before any host is touched.
    loaded = _load(spec, overrides, user_dirs)
    packed = _pack_layers(spec, loaded, user_dirs, uploads)
    if "model" not in loaded.profile.local_sources():
        return packed
    # The model's copy has a folder to itself, so the host could not find what is beside it here.
    projector = model_choice.settle_offline(loaded, uploads.reporter).profile.mmproj
    found = projector if not loaded.profile.mmproj else None
    if not (found or spec.startswith(ollama.SCHEME)):  # whose file would give it another name
        return packed
    values = {"extends" if loaded.path else "model": _from_a_copy(packed, uploads)}
    if found:
        values["mmproj"] = uploads.beside(uploads.add_weights(Path(found), "mmproj"))
    return uploads.add_text(f"{loaded.name}.yaml", _dump(values))


def _load(spec: str, overrides: Sequence[str], user_dirs: Sequence[Path]) -> Loaded:
    """The profile, with a stand-in for each model that only the host's Ollama may hold."""
    try:
        return loader.load(spec, overrides, user_dirs)
    except InvalidInput as error:
        faults = error.__cause__.errors() if isinstance(error.__cause__, ValidationError) else []
        absent = [f for f in faults if isinstance(f.get("ctx", {}).get("error"), ollama.NotHeld)]
        if not absent:
            raise
    stand_ins = [f"{'.'.join(map(str, fault['loc']))}=hf://on/host" for fault in absent]
    return loader.load(spec, [*overrides, *stand_ins], user_dirs)


def _from_a_copy(spec: str, uploads: Uploads) -> str:
    return uploads.beside(spec) if "/" in spec and "://" not in spec else spec


def _pack_layers(spec: str, loaded: Loaded, user_dirs: Sequence[Path], uploads: Uploads) -> str:
    profile = loaded.profile
    used = {*profile.local_sources().values(), *(file.path for file in profile.other_files())}
    if not loaded.path:
        return str(_pack_files({"model": spec}, Path.cwd(), uploads, used)["model"])
    below = None
    for layer in loader.chain_of(loaded.path, user_dirs, ()):
        path = Path(layer.place(()))
        if catalog.is_builtin(path):
            below = path.stem
            continue
        if isinstance(layer, Imported):
            # As YAML: the file may hold secrets, and its paths and variables are this machine's.
            values, name = layer.values, f"{catalog.name_of(path)}.yaml"
            for warning in layer.warnings:
                uploads.reporter.warn(warning)
            for note in layer.notes:
                uploads.reporter.step(note)
        else:
            values, name = yamlfile.read(path, _CAUSE).values, path.name
        values = _pack_files(values, path.parent, uploads, used, in_copy=True)
        if below:
            values["extends"] = _from_a_copy(below, uploads)
        below = uploads.add_text(name, _dump(values))
    return below or spec


def _pack_override(text: str, uploads: Uploads) -> str:
    key, values = loader.parse_override(text)
    for part in reversed(key):
        values = {part: values}
    packed: Any = _pack_files(values, Path.cwd(), uploads, None)
    if packed == values:
        return text
    for part in key:
        packed = packed[part]
    written = packed if isinstance(packed, str) else _dump(packed, flow=True).strip()
    return f"{'.'.join(key)}={written}"


def _pack_files(
    values: Values, base: Path, uploads: Uploads, used: set[Path] | None, *, in_copy: bool = False
) -> Values:
    """Upload the files in use, but not overridden ones, and name their copies instead."""

    def sent(file: NamedFile) -> str:
        if file.text.startswith(ollama.SCHEME) and file.label in file_keys.WEIGHTS:
            file = replace(file, text=uploads.from_ollama(file.text))
        file, as_given = replace(file, text=file.anchored(base)), file.text
        wanted = file.is_local and (used is None or file.path in used)
        if not (wanted and uploads.is_here(as_given, base)):
            return as_given
        if file.is_folder:
            copy = uploads.add_folder(file.path, files_within(file))
        elif file.label in file_keys.WEIGHTS or file.is_adapter:
            copy = uploads.add_weights(file.path, str(file.key[0]))
        else:  # the server may run as another user, and the folder of copies is private
            copy = uploads.add_file(file.path, mode=0o644 if file.flag else 0o600)
        return uploads.beside(copy) if in_copy else copy

    return file_keys.with_files(values, sent)


class _Dumper(yaml.SafeDumper):
    """Writes YAML in which each value keeps its type: only what had no quotes gets none."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, Unquoted):
            tag = self.resolve(yaml.ScalarNode, data, (True, False))  # type: ignore[no-untyped-call]
            return yaml.ScalarNode(tag, str(data))
        if isinstance(data, str):
            return yaml.ScalarNode("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def _dump(values: object, *, flow: bool = False) -> str:
    return yaml.dump(
        values, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, width=1 << 20
    )
