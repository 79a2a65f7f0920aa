"""Looking profiles over: listing them, and checking the files that they name."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel

from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.profile import catalog
from llamadeploy.profile.file_keys import NamedFile
from llamadeploy.profile.loader import Loaded, load
from llamadeploy.profile.schema import Profile
from llamadeploy.weights import hub
from llamadeploy.weights.check import check_file
from llamadeploy.weights.header import Header
from llamadeploy.weights.quants import list_quants
from llamadeploy.weights.source import HubSource, Role

_MOST_FILES = 1000  # more is likely the wrong folder, such as a home
_CONVERT_ADAPTER = "Name the GGUF that llama.cpp's convert_lora_to_gguf.py makes of the adapter."


class Summary(BaseModel):
    name: str
    path: Path
    builtin: bool
    description: str | None = None
    deprecated: bool = False
    error: str | None = None


class Lookup(BaseModel):
    profile: str
    source: str
    commit: str | None = None
    size: int | None = None
    cause: str | None = None
    message: str | None = None
    fix: str | None = None


def summaries(user_dirs: Sequence[Path]) -> list[Summary]:
    """A summary of every profile. One broken file does not hide the others."""
    found = []
    for name, (path, *_) in catalog.files_by_name(user_dirs).items():
        summary = Summary(name=name, path=path, builtin=catalog.is_builtin(path))
        try:
            profile = load(name, (), user_dirs).profile
            summary.description, summary.deprecated = profile.description, bool(profile.deprecated)
        except Failure as failure:
            summary.error = failure.message
        found.append(summary)
    return found


def missing_files(profile: Profile) -> list[tuple[str, Path]]:
    named = [(f"`{role}`", path) for role, path in profile.local_sources().items()]
    named += [(file.named_by, file.path) for file in profile.other_files()]
    return [(key, path) for key, path in named if not path.exists()]


def require_files(profile: Profile) -> None:
    for file in profile.other_files():
        path, fix = file.path, "Check the path; it counts from the profile's folder."
        if not (path.is_dir() if file.is_folder else path.is_file()):
            if file.is_adapter and any(path.glob("adapter_model.*")):
                fix = _CONVERT_ADAPTER
            elif file.flag and not path.parent.exists():
                fix += " If it is inside an image, name that image in the profile's `image`."
            message = f"{file.named_by}: {path} is not a {'folder' if file.is_folder else 'file'}."
            raise InvalidInput("invalid-profile", message, fix)
        if not os.access(path, os.R_OK):
            raise Failure("mount-permission", f"{path} can't be read.", "Check its mode.")
        if file.is_adapter:
            _adapter_header(file)


def adapter_headers(profile: Profile) -> list[Header]:
    """The headers of those of its LoRA adapters that are on this machine."""
    here = [file for file in profile.other_files() if file.is_adapter and file.path.is_file()]
    return [_adapter_header(file) for file in here]


def files_within(folder: NamedFile) -> dict[str, Path]:
    """The files of a folder that is to be copied to another machine, by their names in it."""
    found: dict[str, Path] = {}

    def refuse(problem: object) -> NoReturn:
        message = f"{folder.named_by}: {folder.path} can't be copied: {problem}."
        fix = "Name a folder of the files to copy, or set this key on the other machine."
        raise InvalidInput("invalid-profile", message, fix)

    for parent, _, names in os.walk(folder.path, onerror=refuse, followlinks=True):
        paths = [Path(parent, name) for name in names]
        found |= {str(path.relative_to(folder.path)): path for path in paths if path.is_file()}
        if len(found) > _MOST_FILES:
            refuse(f"it holds over {_MOST_FILES:,} files")
    if not found:
        refuse("it holds no file")
    return dict(sorted(found.items()))


def _adapter_header(file: NamedFile) -> Header:
    header = None if file.path.suffix == ".safetensors" else check_file(file.path)
    if not header or header.metadata.get("general.type") != "adapter":
        message = f"{file.named_by}: {file.path} is not a LoRA adapter in GGUF form."
        raise Failure("lora-mismatch", message, _CONVERT_ADAPTER)
    return header


def look_up(profiles: Sequence[Loaded]) -> list[Lookup]:
    """Ask the Hub for every file, downloading and recording nothing."""

    @cache
    def ask(source: HubSource, role: Role) -> dict[str, Any]:
        try:
            if role == "model" and source.names_only_a_repo:  # any of its quants shows it is there
                quants = list_quants(source)
                pin = quants.pin(quants.names[0])
            else:
                pin = hub.resolve(source, role)
        except Failure as failure:
            return {"cause": failure.cause, "message": failure.message, "fix": failure.fix}
        return {"commit": pin.commit, "size": sum(file.size for file in pin.files)}

    return [
        Lookup(profile=loaded.name, source=str(source), **ask(source, role))
        for loaded in profiles
        for role, source in loaded.profile.sources().items()
        if isinstance(source, HubSource)
    ]


def json_schema() -> dict[str, Any]:
    """The JSON Schema of one file, which may leave `model` to the profile that it extends."""
    schema = Profile.model_json_schema()
    del schema["required"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "anyOf": [{"required": ["model"]}, {"required": ["extends"]}],
    }
