"""What bundles have put on this machine. It can't be fetched again here, so `prune` must know."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from llamadeploy.errors import Failure
from llamadeploy.support import files, paths
from llamadeploy.weights import cache

DRAFT = ".loading"  # how the files of a load under way end


class LoadedBundle(BaseModel):
    target: str
    created: datetime
    image: str | None = None
    files: tuple[Path, ...]
    deployments: tuple[str, ...] = ()  # of its file; none if it is a profile


class LoadedBundles(BaseModel):
    format: int = 1
    bundles: dict[str, LoadedBundle] = {}  # by the name that each was loaded as
    tags: dict[str, str] = {}  # every tag that a load has made, with its image's id


def path() -> Path:
    return paths.state_dir() / "bundles.json"


def folder() -> Path:
    """The folder for the files that are not from the Hub."""
    return paths.state_dir() / "bundles"


def read() -> LoadedBundles:
    return files.read_stored(path(), LoadedBundles, "Move it aside, and load each bundle again.")


def write(loaded: LoadedBundles) -> None:
    files.write_atomic(path(), loaded.model_dump_json(indent=2))


def drafts() -> list[Path]:
    """The files of a load under way. With the lock held, they are what a killed one has left."""
    return [*folder().rglob(f".*{DRAFT}"), *cache.root().glob(f"*/blobs/.*{DRAFT}")]


@contextmanager
def locked() -> Iterator[None]:
    """Keep other loads and prunes out. It locks the folder, so a refusal leaves no lock file."""
    if not paths.state_dir().exists():  # a load makes it first
        yield
        return
    descriptor = os.open(paths.state_dir(), os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = "Another command is loading a bundle or pruning."
            raise Failure("bundle-busy", message, "Wait for it to end.") from None
        yield
    finally:
        os.close(descriptor)
