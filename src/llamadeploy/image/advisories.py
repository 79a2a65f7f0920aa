"""The known security advisories that reach llama-server, by build number."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from llamadeploy.settings import DEFAULT_LLAMA_REF


class Advisory(BaseModel, frozen=True, extra="forbid"):
    id: str
    severity: str | None = None
    since: int = 0
    fixed_in: int
    summary: str


@cache
def known() -> tuple[Advisory, ...]:
    """All the advisories, the worst first."""
    data = Path(__file__).with_name("advisories.json").read_bytes()
    return TypeAdapter(tuple[Advisory, ...]).validate_json(data)


def affecting(build: int | None) -> tuple[Advisory, ...]:
    return tuple(each for each in known() if build and each.since <= build < each.fixed_in)


def in_words(build: int | None, found: Sequence[Advisory]) -> str:
    names = [each.id + " (critical)" * (each.severity == "critical") for each in found]
    return f"llama.cpp b{build} has known security holes: {', '.join(names)}."


FIX = f"The default, {DEFAULT_LLAMA_REF}, has none: `llamadeploy upgrade` moves to it."
