"""What a router says of its models, each of which is a child process with a port of its own."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from llamadeploy.server.client import Client


@dataclass(frozen=True)
class ModelState:
    name: str
    value: str  # unloaded, loading, loaded, sleeping, failed or withdrawn
    port: int  # of its latest process; 0 if it has had none

    @property
    def running(self) -> bool:
        return self.value in ("loading", "loaded", "sleeping")


def read_states(client: Client, timeout: float = 30) -> dict[str, ModelState]:
    """The state of each of a router's models. Asking loads nothing and wakes nothing."""
    return {
        entry["id"]: ModelState(
            name=entry["id"],
            value="failed" if status.get("failed") else status["value"],
            port=port_in(status.get("args", ())),
        )
        for entry in client.get("/models", timeout)["data"]
        if (status := entry.get("status"))  # a plain server gives none
    }


def value_in(args: Sequence[str], *spellings: str) -> str | None:
    """A flag's value: the last that is given, as llama.cpp takes it."""
    return next((b for b, a in pairwise(reversed(args)) if a in spellings), None)


def port_in(args: Sequence[str]) -> int:
    text = value_in(args, "--port") or ""
    return int(text) if text.isdecimal() else 0


def child_log(log: Iterable[str], port: int) -> list[str]:
    """The lines of the latest child on that port, which the router passes on with a prefix."""
    prefix, born = f"[{port:5d}] ", re.compile(rf"spawning server instance .* on port {port}$")
    lines: list[str] = []
    for line in log:
        if line.startswith(prefix):
            lines.append(line.removeprefix(prefix))
        elif not line.startswith("[") and born.search(line):
            lines.clear()
    return lines
