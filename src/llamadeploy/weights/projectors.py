"""Finding the vision projector that belongs to a model, in its repository or its folder."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from llamadeploy import causes
from llamadeploy.errors import Failure
from llamadeploy.report import SILENT, Reporter
from llamadeploy.weights import cache, cache_index, file_names, hub, ollama, store
from llamadeploy.weights.check import check_file, projector_width
from llamadeploy.weights.header import Header
from llamadeploy.weights.source import HubSource, Source
from llamadeploy.weights.store import Located

# The best first: F32 is twice the size for nothing, and older cards are slow at BF16.
_PRECISIONS = ("f16", "bf16", "q8_0", "f32")
_NAME_OR_DECLINE = "Name one as `mmproj`, or set that to null."
_NOT_USED = "It is not used as the projector."


def find(model: Located, reporter: Reporter, *, record: bool) -> Source | None:
    """The model's projector, if headers show one. With `record`, the Hub is asked only once."""
    file = model.exact_source
    if isinstance(file, Path):
        return _beside(model.weight.path, reporter)
    if not model.pin:
        return None
    if str(file) in cache_index.read().projectors:
        return _recorded(file)
    names, complete = _listing(model, file, reporter)
    name = _among(model, file, names, complete, reporter)
    if record and complete:
        with cache_index.editing() as index:
            index.projectors[str(file)] = name
    return replace(file, file=name) if name else None


def find_offline(model: Source, reporter: Reporter) -> Source | None:
    """The one beside a local file, or the one that `find` recorded."""
    if isinstance(model, Path):
        first_shard = store.expected("model", model).path
        return _beside(first_shard, reporter) if first_shard.is_file() else None
    pin = store.known_pin("model", model)
    return _recorded(HubSource(model.repo, pin.commit, pin.files[0].name) if pin else model)


def _recorded(file: HubSource) -> HubSource | None:
    name = cache_index.read().projectors.get(str(file))
    return replace(file, file=name) if name else None


def _has_its_width(projector: Header, model: Header) -> bool:
    width = projector_width(projector)
    return bool(width) and width == model.parameter("embedding_length")


def _has_its_name(projector: Header, model: Header) -> bool | None:
    """Unrelated models share a width, but the converter also writes one name into both files."""
    names = [str(header.metadata.get("general.name", "")) for header in (projector, model)]
    theirs, its = (re.sub(r"[\W_]", "", name.lower()) for name in names)
    return theirs == its if theirs and its else None


def _pools(model: Header) -> bool:
    """Whether it embeds or reranks, and so can't be asked about an image."""
    return bool(model.parameter("pooling_type"))


def _has_one_model(names: Collection[str]) -> bool:
    models = file_names.without_side_files(file_names.of_role("model", names))
    return len(file_names.by_model(models)) == 1


def _say_none_belongs(place: Source, reporter: Reporter) -> None:
    reporter.warn(
        f"No projector in {place} shows that it is this model's, so it will take no images. "
        + _NAME_OR_DECLINE
    )


def _beside(path: Path, reporter: Reporter) -> Path | None:
    if held := ollama.projector_of(path):
        return held
    names = [file.name for file in path.parent.glob("*.gguf") if file.is_file()]
    names += [] if path.name in names else ["this model.gguf"]  # it counts, whatever its name
    candidates = file_names.of_role("mmproj", names)
    if not candidates or _pools(model := check_file(path)):
        return None
    alone, found = _has_one_model(names), dict[Path, Path]()
    for file in map(path.with_name, candidates):
        try:
            header = check_file(file)
        except Failure as failure:
            reporter.warn(f"{failure.message} {_NOT_USED}")
            continue
        named = _has_its_name(header, model)
        if _has_its_width(header, model) and (alone if named is None else named):
            found.setdefault(file.resolve(), file)
    if len(found) > 1:
        several = ", ".join(file.name for file in found.values())
        reporter.warn(f"Several projectors match, so none is used: {several}. {_NAME_OR_DECLINE}")
        return None
    if not found and alone:  # else they are likely another model's
        _say_none_belongs(path.parent, reporter)
    return next(iter(found.values()), None)


def _listing(model: Located, file: HubSource, reporter: Reporter) -> tuple[Collection[str], bool]:
    """The repository's files, and whether that is all of them or only those in the cache."""
    # A bundle or another tool put it here. Nothing else needs the Hub, which may be out of reach.
    placed = model.source == file and not (model.bytes_to_fetch or store.known_pin("model", file))
    if not placed:
        try:
            return hub.list_files(replace(file, file=None)).names, True
        except Failure as failure:
            reporter.warn(
                f"Only the cache was searched for a projector. {failure.message} "
                "With `mmproj: null`, none is looked for."
            )
    return cache.listing(file.repo, file.branch), False


def _among(
    model: Located, file: HubSource, names: Collection[str], complete: bool, reporter: Reporter
) -> str | None:
    candidates = file_names.of_role("mmproj", names)
    if not candidates or _pools(own := store.headers_of(model)[0]):
        return None
    # A fine-tune's publisher may supply the base model's projector, under the base's name.
    alone = complete and _has_one_model(names)
    for name in sorted(candidates, key=lambda name: _preference(name, file.file or "")):
        try:
            source = replace(file, file=name)
            (item,) = store.locate({"mmproj": source}, SILENT, record=False, check_disk=False)
            header = store.headers_of(item)[0]
        except Failure as failure:
            if failure.cause in causes.HUB_NOT_ASKED:
                failure.fix += " To do without its projector, pass --set mmproj=null."
                raise
            reporter.warn(f"{failure.message} {_NOT_USED}")
            continue
        if _has_its_width(header, own) and (alone or _has_its_name(header, own)):
            return name
    _say_none_belongs(HubSource(file.repo), reporter)
    return None


def _preference(name: str, model: str) -> tuple[int, int]:
    """The nearest folder first, and then the best precision."""
    shared = PurePosixPath(os.path.commonpath([name, model])).parts
    quant = (file_names.quant_of(name) or "").lower()
    return -len(shared), _PRECISIONS.index(quant) if quant in _PRECISIONS else len(_PRECISIONS)
