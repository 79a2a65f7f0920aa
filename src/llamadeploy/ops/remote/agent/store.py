"""The files that were sent to a host. A changed file gets a new folder, so rollback has the old."""

import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from llamadeploy.errors import Failure
from llamadeploy.ops.remote.agent import folders
from llamadeploy.ops.remote.agent.wire import CHUNK, Kind, Upload, UploadedFile, Wire

KEY_LENGTH = 20
_SPARE_DISK = 200_000_000
# A cable that is pulled sends no word, and the next attempt waits for this one's lock.
_PATIENCE = 60


@contextmanager
def received(uploads: Sequence[Upload], wire: Wire) -> Iterator[dict[str, Path]]:
    """Receive the uploads, and yield their folders by key. Those that don't stay go afterwards."""
    store, passing = folders.own() / "files", folders.own() / "passing"
    for each in (store, passing):
        each.mkdir(mode=0o700, exist_ok=True)
    for left_by_a_kill in passing.iterdir():
        folders.remove_unless_held(left_by_a_kill)
    with ExitStack() as stack:
        scratch = passing / os.urandom(8).hex()
        if not all(upload.stays for upload in uploads):
            stack.callback(folders.remove_unless_held, scratch)
            stack.enter_context(folders.held(scratch))
        places = {}
        for upload in uploads:
            kept = store / upload.key
            place = places[upload.key] = kept if upload.stays else scratch / upload.key
            if upload.stays:
                stack.enter_context(folders.held(kept))
            elif all(_is_whole(kept, item) for item in upload.items):
                place.symlink_to(stack.enter_context(folders.held(kept)))
            else:
                place.mkdir()
            for item in upload.items:
                if not _is_whole(place, item):
                    _receive(upload, item, place, wire)
        yield places


def sweep(spare_days: float) -> int:
    """Remove what no deployment or profile names and no command has used of late. Returns bytes."""
    store = folders.own() / "files"
    limit = time.time() - spare_days * 86400
    idle = [folder for folder in store.iterdir() if folder.stat().st_mtime <= limit]
    named = _named(store) if idle else set()
    return sum(folders.remove_unless_held(folder) for folder in idle if folder.name not in named)


def _named(store: Path) -> set[str]:
    readers = [
        *folders.state().glob("deployments/*/state*.json"),
        *folders.config().glob("config.y*ml"),
        *folders.config().glob("profiles/*.y*ml"),  # a tuned one extends a copy
    ]
    keys: set[str] = set()
    while readers:
        text = readers.pop().read_text(errors="replace")
        for key in set(re.findall(f"/([0-9a-f]{{{KEY_LENGTH}}})(?=/)", text)) - keys:
            keys.add(key)
            readers += (store / key).glob("*.y*ml")
    return keys


def _is_whole(folder: Path, item: UploadedFile) -> bool:
    path = folder / item.name
    return path.is_file() and path.stat().st_size == item.size


def _receive(upload: Upload, item: UploadedFile, folder: Path, wire: Wire) -> None:
    """Receive one file, going on from where an earlier attempt was cut off."""
    part = folder / f".{item.sha256}.part"
    with part.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if _is_whole(folder, item):  # another connection has just brought it
            return
        digest = hashlib.sha256()
        file.seek(0)
        while data := file.read(CHUNK):
            digest.update(data)
        start, end = file.tell(), item.size if item.head is None else item.head
        _require_space(folder, item.name, end - start)
        wire.tell(Kind.WANT, {"key": upload.key, "name": item.name, "start": start, "end": end})
        while data := wire.receive(_PATIENCE)[1]:
            digest.update(data)
            file.write(data)
        if item.head is None and digest.hexdigest() != item.sha256:
            part.unlink()
            fix = "Run the same command again, once nothing is writing to the file."
            raise Failure("transfer-damaged", f"{item.name} did not arrive as it was.", fix)
        file.truncate(item.size)
        os.fsync(file.fileno())
        part.chmod(item.mode)
        (folder / item.name).parent.mkdir(parents=True, exist_ok=True)
        part.rename(folder / item.name)


def _require_space(folder: Path, name: str, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > CHUNK and free < size + _SPARE_DISK:
        message = f"{name} needs {size / 1e9:.1f} GB; {folder.parent} has {free / 1e9:.1f} GB free."
        raise Failure("disk-full", message, "Free some space; `llamadeploy prune --yes` may help.")
