"""`prune`: freeing what no deployment needs."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import Timeout

from llamadeploy.artifacts import loaded_bundles
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.host.docker_engine import Engine, short_id
from llamadeploy.image import build, choose, download, install, labels, native
from llamadeploy.plan.plan import Plan
from llamadeploy.weights import unused


@dataclass(frozen=True)
class Leftover:
    name: str
    size: int
    remove: Callable[[], None]


def prune(approve: Callable[[list[Leftover]], bool]) -> list[Leftover]:
    """Free what no deployment serves or could roll back to, if `approve` agrees.

    What a bundle brought stays until another replaces it, or it is removed.
    """
    with ExitStack() as locks:
        locks.enter_context(loaded_bundles.locked())
        plans: list[Plan] = []
        for deployment in LocalDeployment.all():
            locks.enter_context(deployment.locked())  # an `up` may be between fetching and using
            plans += deployment.read().plans
        leftovers = _old_files(plans) + _old_builds(plans) + _old_images(plans)
        leftovers += _unfinished(locks)
        if leftovers and approve(leftovers):
            for leftover in leftovers:
                leftover.remove()
        return leftovers


def _old_files(plans: list[Plan]) -> list[Leftover]:
    parts = [part for plan in plans for part in plan.parts]
    kept = {path for bundle in loaded_bundles.read().bundles.values() for path in bundle.files}
    kept |= {p.image for part in parts for p in part.expectations.probes or () if p.image}
    kept |= {mount.source for plan in plans for mount in plan.files if mount.is_users}
    in_use = (weight for plan in (*plans, *parts) for weight in plan.weights)
    return [
        Leftover(unused.name_of(path), unused.size_of(path), partial(_remove_file, path))
        for path in (*unused.find(in_use), *loaded_bundles.drafts())
        if kept.isdisjoint((path, *path.parents))
    ]


def _remove_file(path: Path) -> None:
    unused.remove(path)
    with suppress(OSError):  # it holds further files
        for folder in path.parents:
            if loaded_bundles.folder() in folder.parents:
                folder.rmdir()


def _old_builds(plans: list[Plan]) -> list[Leftover]:
    """Unused builds, but for the newest of each kind: it took long, and `up` may want it."""
    used = {plan.server.location for plan in plans}
    kinds, old = [], []
    for binary in native.native_builds():
        kind = native.labels_of(binary)
        if kind in kinds and str(binary) not in used:
            size = _size_of(binary.parent)
            old.append(Leftover(str(binary.parent), size, partial(shutil.rmtree, binary.parent)))
        kinds.append(kind)
    return old


def _unfinished(locks: ExitStack) -> list[Leftover]:
    """Compiles and archives that were left for a later command, unless one is at work on them."""
    folders = {work: build.lock_of(work) for work in build.compiles()}
    if any(download.folder().glob("*")):
        folders[download.folder()] = install.lock()
    left = []
    for folder, lock in folders.items():
        with suppress(Timeout):
            locks.enter_context(lock.acquire(timeout=0))
            size = _size_of(folder)
            left.append(Leftover(str(folder), size, partial(build.discard, folder)))
    return left


def _size_of(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*"))


def _old_images(plans: list[Plan]) -> list[Leftover]:
    """Images that a newer build or bundle has superseded, and that no container uses."""
    engine = Engine()
    if engine.problem():
        return []
    with engine.api() as api:
        used = {plan.server.id for plan in plans}
        used |= {container["ImageID"] for container in api.containers(all=True)}
        ours = {"label": labels.ARCH}
        untagged = api.images(filters={**ours, "dangling": True})
        tagged = api.images(filters=ours)
    names = [(each, each["Id"]) for each in untagged]
    names += [
        (each, tag) for each in tagged for tag in each["RepoTags"] or () if choose.is_spare_tag(tag)
    ]
    old = [
        Leftover(f"image {short_id(each['Id'])}", each["Size"], partial(engine.remove_image, name))
        for each, name in names
        if each["Id"] not in used
    ]
    return old + _old_bundle_images(engine, used)


def _old_bundle_images(engine: Engine, used: set[str]) -> list[Leftover]:
    loaded = loaded_bundles.read()
    used = used | {loaded.tags.get(each.image or "", "") for each in loaded.bundles.values()}

    def remove(image_id: str) -> None:
        loaded = loaded_bundles.read()
        for tag in [tag for tag, tagged in loaded.tags.items() if tagged == image_id]:
            if (image := engine.image(tag)) and image.id == image_id:
                engine.remove_image(tag)
            del loaded.tags[tag]
        loaded_bundles.write(loaded)

    old = {
        image.id: Leftover(f"image {tag}", image.size, partial(remove, image.id))
        for tag, image_id in reversed(loaded.tags.items())  # so that our own tag names it
        if image_id not in used and (image := engine.image(tag)) and image.id == image_id
    }
    return list(old.values())
