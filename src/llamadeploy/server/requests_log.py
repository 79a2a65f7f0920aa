"""What llama-server's log, at verbosity 4, says about the requests that it has answered."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_TASK = re.compile(r"slot +\S+ id +\d+ \| task (\d+) \|")
_COUNTS = (
    re.compile(r"new prompt,.* task\.n_tokens = (?P<prompt>\d{1,9})"),
    re.compile(r"prompt eval time = +[\d.]+ ms / +(?P<read>\d{1,9}) tokens"),
    re.compile(r"(?<!prompt) eval time = +[\d.]+ ms / +(?P<generated>\d{1,9}) tokens"),
    re.compile(r"\( *(?P<accepted>\d{1,9}) accepted / +(?P<drafted>\d{1,9}) generated\)"),
)
_NO_CHECKPOINT = "forcing full prompt re-processing"


@dataclass(frozen=True)
class Request:
    """The tokens of one request."""

    prompt: int = 0
    read: int = 0  # of those; the rest were cached
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    lacked_checkpoint: bool = False  # the cache had its start, but could not be wound back to it


def answered(log: Iterable[str]) -> list[Request]:
    """The requests of one start of the server, in the order in which they came."""
    tasks: dict[str, dict[str, int]] = {}
    counts: dict[str, int] = {}
    for line in log:
        if task := _TASK.search(line):  # else it may go on from the line before
            counts = tasks.setdefault(task[1], {})
        if _NO_CHECKPOINT in line:
            counts["lacked_checkpoint"] = True
        elif found := next(filter(None, (pattern.search(line) for pattern in _COUNTS)), None):
            counts |= {name: int(number) for name, number in found.groupdict().items()}
    whole = (each for each in tasks.values() if {"prompt", "read"} <= each.keys())
    return [Request(**each) for each in whole]  # type: ignore[arg-type]
