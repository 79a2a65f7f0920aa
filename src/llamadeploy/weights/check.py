"""Catching a bad file by its header, before the running server is touched."""

import os
from collections.abc import Sequence
from pathlib import Path

from llamadeploy.errors import Failure
from llamadeploy.weights.convert import refuse_unconverted
from llamadeploy.weights.header import BadHeader, Header, read_header
from llamadeploy.weights.header_cache import remembered
from llamadeploy.weights.weight import Weight

_FETCH_AGAIN = "Download it again, or give the profile an hf:// source and let llamadeploy do it."
_DRAFT_ARCHITECTURES = ("dflash", "eagle3", "gemma4-assistant")


def check_weights(weights: Sequence[Weight]) -> None:
    shards = [[check_file(file.path) for file in weight.files] for weight in weights]
    check_headers([(weight, first) for weight, (first, *_) in zip(weights, shards, strict=True)])


def check_headers(weights: Sequence[tuple[Weight, Header]]) -> None:
    """Whether each weight, by its first shard's header, suits its role and the others."""
    for weight, header in weights:
        _check_weight(weight, header)
    headers = {weight.role: header for weight, header in weights}
    by_role = {weight.role: weight for weight, _ in weights}
    if "model" in headers and "mmproj" in headers:
        wanted = headers["model"].parameter("embedding_length")
        given = projector_width(headers["mmproj"])
        if _is_width(wanted) and _is_width(given) and wanted != given:
            raise Failure(
                "mmproj-mismatch",
                f"{by_role['mmproj'].path} is for a model of width {given}, "
                f"but {by_role['model'].path.name} has width {wanted}.",
                "Use the mmproj published with this very model, or set `mmproj: null`.",
            )


def require_intact(weights: Sequence[Weight]) -> None:
    """Check again the files of a plan that was proven some time ago."""
    for weight in weights:
        for file in weight.files:
            require_file(file.path, weight.role, split=len(weight.files) > 1)
    check_weights(weights)


def check_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            # The change time too: a copy can keep the size and the modification time.
            key = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            header = remembered(key, lambda: read_header(file))
        header.require_whole(stat.st_size)
    except BadHeader as error:
        raise Failure("model-corrupt", f"{path} {error}.", _FETCH_AGAIN) from error
    except PermissionError as error:
        raise Failure("mount-permission", f"{path} can't be read.", "Check its mode.") from error
    return header


def require_file(path: Path, role: str, split: bool) -> None:
    if path.is_file():
        return
    refuse_unconverted(path, [file.name for file in path.glob("*")])
    if path.exists():
        problem, fix = "is not a file", "Name the .gguf file itself."
    elif path.is_symlink():
        problem, fix = f"is a link to {path.readlink()}, which is gone", "Name the real file."
    elif split:
        problem, fix = "is a missing shard", "Put every shard in one folder."
    elif {"hf.co", "huggingface.co"} & set(path.parts):
        problem, fix = "does not exist", "If it is a link, put https:// in front of it."
    else:
        problem, fix = "does not exist", "Check the path; it counts from the profile's folder."
    raise Failure("model-missing", f"`{role}`: {path} {problem}.", fix)


def side_file_kind(header: Header) -> str | None:
    """What a file is, if its header shows that it can't be served as a model."""
    kinds = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix"}
    if header.architecture == "clip":
        return "a projector"
    if header.architecture in _DRAFT_ARCHITECTURES:
        return "a draft"
    return kinds.get(header.metadata.get("general.type", ""))


def _check_weight(weight: Weight, header: Header) -> None:
    shards = header.metadata.get("split.count")
    if isinstance(shards, int) and shards > len(weight.files):
        raise Failure(
            "model-missing",
            f"{weight.path} is one of {shards} shards, but is not named as one.",
            f"Keep the shards together, named like NAME-00001-of-{shards:05}.gguf.",
        )
    if (header.architecture == "clip") != (weight.role == "mmproj"):
        what = "a model" if weight.role == "mmproj" else "a projector"
        raise Failure(
            "mmproj-mismatch",
            f"`{weight.role}`: {weight.path} is {what}.",
            "`mmproj` takes the projector, and `model` the language model.",
        )
    if weight.role == "model" and (kind := side_file_kind(header)):
        message = f"`model`: {weight.path} is {kind}."
        raise Failure("model-unsupported", message, "Name the model that it was made for.")


def _is_width(value: object) -> bool:
    return type(value) is int and value > 0


def projector_width(header: Header) -> object:
    """The text model's width, which upstream's converter records in a projector.

    Older LLaVA-style files, which have no `general.type`, mean something else by this key.
    """
    if header.metadata.get("general.type") not in ("mmproj", "clip-vision"):
        return None
    return header.parameter("vision.projection_dim")
