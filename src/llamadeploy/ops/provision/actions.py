"""What provisioning does, as data. Every action needs root; looking does not."""

import difflib
import shlex
from dataclasses import dataclass

from llamadeploy.errors import Failure


@dataclass(frozen=True)
class Run:
    command: tuple[str, ...]
    may_fail: bool = False

    def describe(self) -> list[str]:
        return [f"$ {shlex.join(self.command)}"]


@dataclass(frozen=True)
class Write:
    path: str
    content: str
    before: str = ""
    mode: int = 0o644

    def describe(self) -> list[str]:
        diff = difflib.unified_diff(self.before.splitlines(), self.content.splitlines(), n=1)
        changes = [f"  {line}" for line in list(diff)[2:] if not line.startswith("@@")]
        return [f"write {self.path}", *changes]


@dataclass(frozen=True)
class Fetch:
    urls: tuple[str, ...]  # the first that has it
    path: str
    looks_like: bytes  # a pattern for its start, which a proxy's login page does not match

    def describe(self) -> list[str]:
        return [f"fetch {' or '.join(self.urls)} to {self.path}"]


@dataclass(frozen=True)
class Restart:
    """A command that stops what may be someone else's work, and so needs consent of its own."""

    command: tuple[str, ...]
    what: str
    stops: tuple[str, ...] | None = None  # None: the engine's containers, looked up at the time

    def describe(self) -> list[str]:
        whose = ", ".join(self.stops) if self.stops else "other people's containers"
        return [f"$ {shlex.join(self.command)}  # needs consent to stop {whose}"]


Action = Run | Write | Fetch | Restart


@dataclass(frozen=True)
class Step:
    id: str
    title: str
    actions: tuple[Action, ...]
    undo: tuple[Action, ...] = ()  # if one of them fails
    after_restart: bool = False  # pointless if an earlier restart was refused
    advice: str = ""  # for its likeliest failure

    def describe(self) -> list[str]:
        return [line for action in self.actions for line in action.describe()]


@dataclass(frozen=True)
class Changes:
    """What a host lacks."""

    steps: tuple[Step, ...]
    notes: tuple[str, ...] = ()
    unmended: Failure | None = None  # will still be wrong afterwards, such as a missing driver


def run(*command: str) -> Run:
    return Run(command)
