"""Room kept on the disk, so that a switch can be undone after something has filled it."""

import os
from contextlib import suppress
from pathlib import Path

from llamadeploy import files

_BYTES = 1 << 20  # for the state, the gateway's and Compose's files, and the log of one start


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path

    def claim(self) -> None:
        """Fails on a disk that is full now, which is better found before anything is stopped."""
        with files.named_in_errors(self._path.parent), self._path.open("ab") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, _BYTES)
            except OSError:
                self.release()
                raise

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
