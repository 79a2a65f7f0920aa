"""Our place on a host, and folders in it that can't be removed while a command uses them."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def own() -> Path:
    return _place("remote", "XDG_DATA_HOME", ".local/share")


def state() -> Path:
    """The same as `paths.state_dir`, which needs a library that the host's own Python lacks."""
    return _place("state", "XDG_STATE_HOME", ".local/state")


def config() -> Path:
    return _place("", "XDG_CONFIG_HOME", ".config")


@contextmanager
def held(folder: Path) -> Iterator[Path]:
    """Keep a folder from being removed. Make it if need be, and mark it as used now."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".held").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock.fileno()).st_nlink:  # or it was removed while we waited
                os.utime(folder)
                yield folder
                return


def remove_unless_held(folder: Path) -> int:
    """Remove a folder that no command holds, and return the bytes freed."""
    with suppress(OSError), (folder / ".held").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
        shutil.rmtree(folder)
        return size
    return 0


def _place(under_home: str, variable: str, default: str) -> Path:
    if home := os.environ.get("LLAMADEPLOY_HOME"):
        return Path(home).expanduser().resolve() / under_home
    return Path(os.environ.get(variable) or Path.home() / default, "llamadeploy").resolve()
