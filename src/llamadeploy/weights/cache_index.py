"""Our index of the cache, weights.json: the commit behind each branch, and the files' hashes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from llamadeploy.support import files, paths


class RemoteFile(BaseModel):
    name: str
    size: int
    etag: str  # the SHA-256 of a large file, or git's SHA-1 of a small one

    @property
    def has_sha256(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{64}", self.etag))


class Pin(BaseModel):
    commit: str
    files: tuple[RemoteFile, ...]  # none: the Hub said that they are gone
    reason: str | None = None  # if it was chosen for this machine, from a repository's quants


class Blob(BaseModel):
    size: int
    modified_ns: int
    sha256: str
    ours: bool  # we fetched or adopted it, so `prune` may free it


class CacheIndex(BaseModel):
    format: int = 1
    pins: dict[str, Pin] = {}
    projectors: dict[str, str | None] = {}  # a model's file -> that of its projector, if any
    blobs: dict[Path, Blob] = {}

    def note(self, blob: Path, sha256: str, *, fetched: bool) -> Blob:
        with blob.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could keep this record and lose the data
        stat = blob.stat()
        ours = fetched or (blob in self.blobs and self.blobs[blob].ours)
        self.blobs[blob] = Blob(
            size=stat.st_size, modified_ns=stat.st_mtime_ns, sha256=sha256, ours=ours
        )
        return self.blobs[blob]


def _path() -> Path:
    return paths.state_dir() / "weights.json"


def read() -> CacheIndex:
    remedy = "Move it aside. Branches will be resolved again, and cached files hashed again."
    return files.read_stored(_path(), CacheIndex, remedy)


@contextmanager
def editing() -> Iterator[CacheIndex]:
    _path().parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_path().with_suffix(".lock")):
        index = read()
        yield index
        files.write_atomic(_path(), index.model_dump_json(indent=2))


def hashed(blob: Path) -> Blob | None:
    """The record of a file that has not changed since we hashed it."""
    record = read().blobs.get(blob)
    if not record or not blob.is_file():
        return None
    stat = blob.stat()
    return record if (stat.st_size, stat.st_mtime_ns) == (record.size, record.modified_ns) else None


def note_hashed(blob: Path, sha256: str, *, fetched: bool) -> Blob:
    with editing() as index:
        return index.note(blob, sha256, fetched=fetched)
