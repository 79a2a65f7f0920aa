"""Waiting for other programs that are installing packages, as they do on a new machine."""

import re
import time
from collections.abc import Callable

from llamadeploy.errors import Failure
from llamadeploy.report import Reporter

PATIENCE_SECONDS, POLL_SECONDS = 900.0, 2.0

# apt's, dpkg's and DNF 5's words. apt's own timeout covers dpkg's locks, and not those of its
# lists and its downloads. DNF 4 waits by itself.
_LOCKED = re.compile(
    r"^E: Could not get lock|locked by another process|Failed to obtain rpm transaction lock"
)


def says_locked(line: str) -> bool:
    return bool(_LOCKED.search(line))


def wait_out(attempt: Callable[[], Failure | None], reporter: Reporter) -> None:
    """Try until nothing is in the way, and in the end raise what still is."""
    deadline, told = time.monotonic() + PATIENCE_SECONDS, False
    while obstacle := attempt():
        if time.monotonic() >= deadline:
            raise obstacle
        if not told:
            reporter.step(f"{obstacle.message} Waiting up to {PATIENCE_SECONDS / 60:.0f} minutes")
            told = True
        time.sleep(POLL_SECONDS)
