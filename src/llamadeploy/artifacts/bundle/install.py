"""The last step of a load: putting a checked bundle's image, files and profile in place."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llamadeploy.artifacts import loaded_bundles
from llamadeploy.artifacts.bundle import profiles
from llamadeploy.artifacts.bundle.changes import LoadChanges, holding_interrupts
from llamadeploy.artifacts.bundle.manifest import (
    CADDY,
    IMAGE,
    File,
    ImageFacts,
    Manifest,
    Part,
    damaged,
)
from llamadeploy.artifacts.loaded_bundles import LoadedBundle
from llamadeploy.diagnose.matcher import explain
from llamadeploy.errors import Failure
from llamadeploy.host.docker_engine import Engine, Image
from llamadeploy.image import conda
from llamadeploy.report import Reporter
from llamadeploy.support.files import short_hash
from llamadeploy.weights import cache, cache_index
from llamadeploy.weights.cache_index import RemoteFile
from llamadeploy.weights.source import HubSource


@dataclass(frozen=True)
class CheckedBundle:
    manifest: Manifest
    name: str
    text: bytes  # its profile, or its file of deployments
    image: ImageFacts | None
    drafts: Mapping[Path, Path]  # by where each belongs, for those that are not there yet


def install(
    bundle: CheckedBundle, engine: Engine, changes: LoadChanges, reporter: Reporter
) -> None:
    manifest, drafts, loaded = bundle.manifest, dict(bundle.drafts), loaded_bundles.read()
    members = {place_of(part, file): (part.folder, file) for part, file in manifest.members}
    kept = {path: file for path, (folder, file) in members.items() if folder not in (IMAGE, CADDY)}
    new = {path for path in kept if not path.exists()}
    saved = [drafts.pop(path) for path in bundle.drafts if members[path][0] == IMAGE]
    with holding_interrupts() as interrupts:
        if bundle.image:
            loaded.tags |= _install_image(bundle.image, saved, engine, changes, reporter)
        if interrupts:  # past this point, finishing is as quick as undoing
            raise KeyboardInterrupt
        for path, draft in drafts.items():
            changes.put(draft, path)
            if members[path][0] == CADDY:
                changes.write(caddy_marker(), b"")
        for part, file in manifest.members:
            if part.hub:
                link = cache.link_path(part.hub.repo, part.hub.commit, file.name)
                changes.link(link, place_of(part, file))
        loaded.bundles[bundle.name] = LoadedBundle(
            target=manifest.target,
            created=manifest.created,
            image=bundle.image.tag if bundle.image else None,
            files=tuple(kept),
            deployments=tuple(manifest.deployments),
        )
        changes.write(loaded_bundles.path(), loaded.model_dump_json(indent=2).encode())
        changes.write(profiles.path(bundle.name, manifest.deployments), bundle.text)
        _note_hashed(kept, new)  # last, since it can't be undone
        changes.keep()
        for draft in saved:
            with suppress(OSError):
                draft.parent.rmdir()


def _note_hashed(kept: Mapping[Path, File], new: set[Path]) -> None:
    """Record the checksums, so that `up` need not hash them, and `prune` knows which are ours."""
    with cache_index.editing() as hashes:
        for path, file in kept.items():
            hashes.note(path, file.sha256, fetched=path in new)


def place_of(part: Part, file: File) -> Path:
    """Where a file goes: where `up` would have put it, as far as `up` has a place for it."""
    if part.hub:
        blob = RemoteFile(name=file.name, size=file.size, etag=file.sha256)
        return cache.blob_path(part.hub.repo, blob)
    if part.folder == CADDY:
        return conda.caddy_path()
    return _folder_of(part) / file.name


def _folder_of(part: Part) -> Path:
    """Named by its content, so that bundles share it, and a rollback finds the file that it had."""
    listing = "".join(f"{each.sha256} {each.name}\n" for each in part.files)
    return loaded_bundles.folder() / short_hash(listing)


def source_of(part: Part) -> str:
    """The installed part, as a profile names it."""
    first = part.files[0]
    if part.hub:
        return str(HubSource(part.hub.repo, part.hub.commit, first.name))
    return str(_folder_of(part) if part.is_tree else place_of(part, first))


def caddy_marker() -> Path:
    """What tells `up` that Caddy needs no installing."""
    return conda.marker(conda.caddy_path().parents[1])


def find_loaded_image(facts: ImageFacts, engine: Engine) -> Image | None:
    return engine.image(facts.tag) or engine.image(facts.id)


def _install_image(
    facts: ImageFacts,
    saved: Sequence[Path],
    engine: Engine,
    changes: LoadChanges,
    reporter: Reporter,
) -> dict[str, str]:
    """Load and tag it, and return the new tags. By its published name, other profiles find it."""
    if saved:
        reporter.step("Loading the image")
        image = _load_image(saved[0], facts, engine, changes)
    elif found := find_loaded_image(facts, engine):
        image = found
    else:
        message = "The image was removed from the engine while the bundle was being checked."
        raise Failure("image-not-found", message, "Load the bundle again.")
    made = {}
    for tag in filter(None, [facts.tag, facts.published_as]):
        if not engine.image(tag):
            engine.tag(image.id, tag)
            changes.on_failure(partial(engine.remove_image, tag))
            made[tag] = image.id
    return made


def _load_image(archive: Path, facts: ImageFacts, engine: Engine, changes: LoadChanges) -> Image:
    before = engine.image_ids()
    result = engine.load(archive)
    # Not `facts.id`: Docker's two image stores give one image different ids.
    names = re.findall(r"^Loaded image(?: ID)?: (\S+)$", result.output, re.MULTILINE)
    images = list(filter(None, map(engine.image, names)))
    for image in images:
        if image.id not in before:
            changes.on_failure(partial(engine.remove_image, image.id))
    # The containerd store says that it is loaded, and exits 0, even if it could not unpack it.
    if not (result.ok and images) or "Error unpacking image" in result.output:
        fix = "See the engine's log: journalctl -u docker"
        raise explain(result.output, "engine-error", "Docker did not load the image.", fix)
    listed = (facts.architecture, facts.labels)
    if [(image.architecture, image.labels) for image in images] != [listed]:
        raise damaged("its image is not the one that is listed")
    return images[0]
