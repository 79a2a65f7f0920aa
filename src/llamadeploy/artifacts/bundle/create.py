"""`bundle create`: gather what `up` would fetch for a target, and write it out."""

import errno
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

from llamadeploy import __version__
from llamadeploy.artifacts.bundle import entries, programs
from llamadeploy.artifacts.bundle.archive import Writer
from llamadeploy.artifacts.bundle.disk_space import require_space
from llamadeploy.artifacts.bundle.manifest import (
    CADDY,
    IMAGE,
    OF_DEPLOYMENTS,
    Deployment,
    File,
    HubPin,
    Manifest,
    Model,
    Part,
    is_safe,
    require_name,
)
from llamadeploy.deploy import model_choice
from llamadeploy.deploy.local.prepare.obtain_server import ServerFinder
from llamadeploy.deploy.selection import Selection
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.image.targets import Target
from llamadeploy.profile.audit import files_within, require_files
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.file_keys import WEIGHTS, NamedFile, with_files
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings
from llamadeploy.support import paths
from llamadeploy.weights import cache, smollm, store
from llamadeploy.weights.fetch import sha256_of
from llamadeploy.weights.source import HubSource
from llamadeploy.weights.store import Located
from llamadeploy.weights.weight import Weight


@dataclass(frozen=True)
class CreateOptions:
    name: str | None = None  # for it on the target
    with_image: bool = True
    driver: int | None = None  # the target's; without it, upstream's CUDA images are passed over
    dry_run: bool = False


@dataclass(frozen=True)
class Created:
    name: str
    target: str
    platform: str
    path: Path | None
    image: str | None
    weights: tuple[Weight, ...]
    size: int  # in a dry run, of the weights and of an image that is already here
    deployments: tuple[str, ...] = ()  # none in a bundle of one profile


@dataclass(frozen=True)
class _Found:
    """One model, with all its files known and none fetched."""

    entry: Entry
    loaded: Loaded
    located: Sequence[Located]
    others: Mapping[NamedFile, Mapping[str, Path]]


def create(
    loaded: Loaded | Selection,
    settings: Settings,
    output: Path | IO[bytes],
    options: CreateOptions,
    reporter: Reporter = SILENT,
) -> Created:
    """Write a bundle to `output`: a file, a folder to put one in, or a stream. It needs no GPU."""
    selection = Selection.of(loaded, settings) if isinstance(loaded, Loaded) else loaded
    entries.require_portable(selection, with_image=options.with_image)
    finders = programs.finders_for(
        selection, settings, options.driver, with_image=options.with_image
    )
    entries.require_servable(selection, finders)
    finder = next(iter(finders.values()))
    target = finder.target
    name = require_name(options.name or re.sub(r"[^\w.-]+", "-", selection.name)[:100].strip("-."))
    if options.with_image:
        programs.require_engine(finder.engine)
    elif "image" in settings.explicit:
        message = "--image and --no-image can't both be chosen."
        raise InvalidInput("invalid-usage", message, "Give only one.")
    found = list(_find(selection, reporter, record=not options.dry_run))
    located = list({item.weight.path: item for each in found for item in each.located}.values())
    if isinstance(output, Path):
        output = (
            output / f"{name}-{settings.target or target.name}.tar" if output.is_dir() else output
        )
        _require_usable(output, _inputs(selection, found))
    path = output if isinstance(output, Path) else None
    expected, image_size = programs.preview_image(finder) if options.with_image else (None, 0)
    _require_space(path, located, image_size)
    size, weights = image_size + _size(located), tuple(item.weight for item in located)
    deployments = () if selection.is_profile else tuple(finders)
    result = Created(name, target.name, target.platform, path, expected, weights, size, deployments)
    if options.dry_run:
        return result

    contents = _Contents(reporter, share=not selection.is_profile)
    if fronted := [entry.settings for entry in selection.entries if entries.wants_caddy(entry)]:
        own = next((each for each in fronted if each.caddy_bin), fronted[0])
        contents.add_files(CADDY, {"caddy": programs.obtain_caddy(finder, own, reporter)})
    image = programs.obtain_image(finder, reporter) if options.with_image else None
    _require_space(path, located, image.size if image else 0)  # now that its size is known
    models: dict[str, list[Model]] = {entry: [] for entry in finders}
    fetched: dict[Path, Weight] = {}
    for each in found:
        weights = store.fetch(each.located, reporter)
        fetched |= {weight.path: weight for weight in weights}
        called = name if selection.is_profile else each.loaded.name
        values = _resolved(
            each.loaded, called, weights, finders[each.entry.name], with_image=bool(image)
        )
        models[each.entry.name].append(contents.add_model(each, weights, values))
    with ExitStack() as stack:
        if image:
            paths.cache_dir().mkdir(parents=True, exist_ok=True)
            # Not under /tmp, which may be in RAM.
            spool = stack.enter_context(tempfile.TemporaryFile(dir=paths.cache_dir()))
            contents.add_image(finder.engine.save(image.id, image.architecture), image.size, spool)
        manifest = Manifest(
            llamadeploy=__version__,
            created=datetime.now(timezone.utc).replace(microsecond=0),
            name=name,
            target=target.name,
            image=programs.image_facts(image, finder) if image else None,
            parts=tuple(contents.parts),
            **_served(selection, models, target, with_image=bool(image)),
        )
        size = contents.write(manifest, stack.enter_context(_opened(output)))
    weights = tuple(fetched.values())
    return replace(result, image=image.name if image else None, weights=weights, size=size)


def _find(selection: Selection, reporter: Reporter, *, record: bool) -> Iterator[_Found]:
    for entry in selection.entries:
        entries.warn_of_secrets(entry, selection.reporter_for(entry, reporter))
        for loaded in entry.models:
            said = selection.reporter_for(entry, reporter, loaded)
            with selection.about(entry, loaded):
                require_files(loaded.profile)
                others = {file: _members(file) for file in loaded.profile.other_files()}
                entries.warn_of_secret_files(others, said)
                settled = model_choice.settle(loaded, None, said, record=record)
                sources = settled.profile.sources()
                located = store.locate(sources, said, optional=settled.optional, record=record)
            yield _Found(entry, settled, located, others)


def _served(
    selection: Selection, models: Mapping[str, Sequence[Model]], target: Target, *, with_image: bool
) -> dict[str, Any]:
    """The manifest's keys for what is to be served."""
    if selection.is_profile:
        ((model,),) = models.values()
        return {"profile": model.profile, "adjustable": model.adjustable}
    deployments = {
        entry.name: Deployment(
            models=tuple(models[entry.name]),
            router=entry.is_router,
            models_max=entry.models_max,
            settings=entries.carried_settings(entry, target, with_image=with_image),
        )
        for entry in selection.entries
    }
    return {"format": OF_DEPLOYMENTS, "deployments": deployments}


class _Contents:
    """The parts of a bundle in the making, and where each file is read from."""

    def __init__(self, reporter: Reporter, *, share: bool) -> None:
        """With `share`, equal files are held once. A bundle of one profile can't say that."""
        self.parts: list[Part] = []
        self._sources: dict[str, Path | IO[bytes]] = {}
        self._reporter, self._share = reporter, share
        self._hashes: dict[Path, str] = {}

    def add_model(self, found: _Found, weights: Sequence[Weight], values: dict[str, Any]) -> Model:
        """Add all that a profile names, and point its `values` at that."""
        parts: dict[str, Part] = {
            weight.role: self.add_weight(item, weight)
            for item, weight in zip(found.located, weights, strict=True)
        }
        parts |= {
            file.label: self.add_files(file.label, held) for file, held in found.others.items()
        }
        profile = with_files(
            values, lambda f: parts[f.label].path() if f.label in parts else f.text
        )
        adjustable = tuple(key for key in profile if key in found.loaded.wishes)
        return Model(name=found.loaded.name, profile=profile, adjustable=adjustable)

    def add_files(self, folder: str, by_name: Mapping[str, Path]) -> Part:
        files = tuple(self._describe(path, name) for name, path in by_name.items())
        return self._add(Part(folder=folder, files=files), list(by_name.values()))

    def add_weight(self, item: Located, weight: Weight) -> Part:
        """Add a model. SmolLM2, and a mirror's with no commit, go as local files."""
        hub, names = None, [file.path.name for file in weight.files]
        source, pin = item.source, item.pin
        if isinstance(source, HubSource) and pin and HubSource(source.repo, pin.commit).commit:
            hub, names = HubPin(repo=source.repo, commit=pin.commit), [f.name for f in pin.files]
        files = [
            self._describe(file.path, name, file.sha256)
            for file, name in zip(weight.files, names, strict=True)
        ]
        part = Part(folder=weight.role, files=tuple(files), hub=hub)
        return self._add(part, [file.path for file in weight.files])

    def add_image(self, saved: Iterable[bytes], about: int, spool: IO[bytes]) -> Part:
        """Add a saved image by way of `spool`, as a tar gives a file's size before its bytes."""
        digest = hashlib.sha256()
        with self._reporter.transfer("Saving the image", about) as advance:
            for chunk in saved:
                spool.write(chunk)
                digest.update(chunk)
                advance(len(chunk))
        file = File(name="image.tar", size=spool.tell(), sha256=digest.hexdigest())
        spool.seek(0)
        return self._add(Part(folder=IMAGE, files=(file,)), [spool])

    def write(self, manifest: Manifest, stream: IO[bytes]) -> int:
        writer = Writer(stream, manifest)
        with self._reporter.transfer("Writing the bundle", manifest.size) as advance:
            for part, file in manifest.members:
                source = self._sources[part.path(file)]
                with source.open("rb") if isinstance(source, Path) else source as content:
                    writer.add(part.path(file), file, content, advance)
        writer.finish()
        return writer.size

    def _add(self, part: Part, sources: Sequence[Path | IO[bytes]]) -> Part:
        if self._share and (same := next((p for p in self.parts if _is_same(p, part)), None)):
            return same
        if earlier := sum(each.folder.partition(".")[0] == part.folder for each in self.parts):
            part = part.model_copy(update={"folder": f"{part.folder}.{earlier + 1}"})
        self.parts.append(part)
        self._sources |= zip(map(part.path, part.files), sources, strict=True)
        return part

    def _describe(self, path: Path, name: str, sha256: str | None = None) -> File:
        if not is_safe(name):
            message = f"{str(path)!r} has a name that a bundle can't hold."
            raise InvalidInput("invalid-profile", message, "Rename it.")
        sha256 = sha256 or self._hashes.get(path) or sha256_of(path, name, self._reporter)
        self._hashes[path] = sha256
        return File(name=name, size=path.stat().st_size, sha256=sha256)


def _is_same(one: Part, other: Part) -> bool:
    """Whether one can stand for the other. Weights may differ in name and in source."""
    if all(part.folder.partition(".")[0] in WEIGHTS for part in (one, other)):
        return [file.sha256 for file in one.files] == [file.sha256 for file in other.files]
    return (one.files, one.hub, one.is_tree) == (other.files, other.hub, other.is_tree)


def _members(file: NamedFile) -> dict[str, Path]:
    return files_within(file) if file.is_folder else {file.path.name: file.path}


def _inputs(selection: Selection, found: Sequence[_Found]) -> Iterator[Path]:
    yield from filter(None, [selection.file, *(each.loaded.path for each in found)])
    for each in found:
        yield from (file.path for item in each.located for file in item.weight.files)
        yield from (path for members in each.others.values() for path in members.values())


def _size(located: Sequence[store.Located]) -> int:
    """The size of the weights. Only SmolLM2 has none before it is fetched."""
    converted = sum(tensor.size for tensor in smollm.header().tensors)
    return sum(item.weight.size or converted for item in located)


def _require_space(path: Path | None, located: Sequence[store.Located], image_size: int) -> None:
    needs = [(cache.root(), sum(item.bytes_to_fetch for item in located))]
    needs.append((paths.cache_dir(), image_size))
    if path and not _is_stream(path):
        needs.append((path.resolve(), image_size + _size(located)))
    require_space(needs, "Free some space, or give --output another disk, or `-` for stdout.")


def _resolved(
    loaded: Loaded, name: str, weights: Sequence[Weight], finder: ServerFinder, *, with_image: bool
) -> dict[str, Any]:
    """The profile with nothing left to look up, so that the target's own can't change it."""
    values = loaded.profile.as_values()
    if "draft" in loaded.profile.sources() and all(weight.role != "draft" for weight in weights):
        del values["draft"]  # a built-in's, which is gone from the Hub
    if model_choice.wants_projector(loaded):
        values["mmproj"] = None  # it has none
    if name != loaded.name:
        values.setdefault("alias", loaded.name)
    if not finder.target.archs:
        values["gpu"] = "off"
    if with_image:
        values.pop("image", None)
        values.pop("llama_ref", None)
    if finder.choices.llama_ref:
        values["llama_ref"] = finder.choices.llama_ref
    return values


def _is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe, which is written to rather than replaced."""
    return path.exists() and not path.is_file()


def _require_usable(path: Path, inputs: Iterable[Path]) -> None:
    folder = path.resolve().parent
    if path.resolve() in map(Path.resolve, inputs):
        problem = "it is one of the files to be bundled"
    elif _is_stream(path):
        return
    elif not folder.is_dir():
        problem = f"there is no folder {folder}"
    elif not os.access(folder, os.W_OK):
        problem = f"{folder} is not writable"
    else:
        return
    raise InvalidInput("invalid-usage", f"Can't write {path}: {problem}.", "Give another --output.")


@contextmanager
def _opened(output: Path | IO[bytes]) -> Iterator[IO[bytes]]:
    try:
        if not isinstance(output, Path):
            yield output
            return
        with output.open("wb") if _is_stream(output) else _replacing(output.resolve()) as stream:
            yield stream
    except BrokenPipeError as error:
        message = "What was reading the bundle stopped before its end."
        raise Failure("file-error", message, "See that program's error.") from error
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        fix = "FAT32 stops at 4 GiB. Use exFAT or ext4, or pipe `--output -` into `split`."
        raise Failure("file-error", "The bundle is too large a file for that disk.", fix) from error


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file. An older one stays until the new one is whole, and on the disk."""
    draft = path.with_name(f".bundle-{os.getpid()}.partial")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
