"""Which flags a given llama-server understands."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_NEWEST = 10**9

# The flags that we write and that some builds lack, with the first and last build known to work.
# `flag=value` stands for a value that came later than its flag.
_LIFETIMES: dict[str, tuple[int, int]] = {
    "--mlock": (0, 10212),
    "--no-mmap": (0, 10212),
    "--draft-max": (0, 9221),
    "--draft-min": (0, 9221),
    "--direct-io": (9222, 10212),
    "--reasoning": (9222, _NEWEST),
    "--spec-draft-n-max": (9222, _NEWEST),
    "--spec-draft-n-min": (9222, _NEWEST),
    "--spec-type=draft-mtp": (9222, _NEWEST),
    "--spec-type=draft-simple": (9222, _NEWEST),
    "--spec-type=ngram-mod": (9222, _NEWEST),
    "--mtmd-batch-max-tokens": (10068, _NEWEST),
    # For its first days, this flag's `mlock` also meant mmap. `mmap+mlock` came with the mend.
    "--load-mode=mmap+mlock": (10213, _NEWEST),
    "--cors-origins": (12651, _NEWEST),
    "--moe-cache-mib": (12651, _NEWEST),
    "--spec-draft-backend-sampling": (12651, _NEWEST),
}


@dataclass(frozen=True)
class Option:
    name: str  # the same for all of its spellings, the negated ones included
    takes_value: bool


@dataclass(frozen=True)
class Dialect:
    """Either the flags in a binary's own help, or a build number to look up in the table."""

    name: str
    flags: frozenset[str] | None = None
    build: int = _NEWEST
    options: Mapping[str, Option] = field(default_factory=dict, compare=False)  # from the help

    def knows(self, flag: str) -> bool:
        if self.flags is not None:
            return flag in self.flags
        first, last = _LIFETIMES.get(flag, (0, _NEWEST))
        return first <= self.build <= last


ANY = Dialect("the newest llama.cpp")  # can spell every profile


def for_ref(ref: str) -> Dialect:
    """A ref's dialect. A version tag or a commit is taken to be newer than the whole table."""
    number = re.fullmatch(r"b(\d+)", ref)
    return Dialect(f"llama.cpp {ref}", build=int(number[1]) if number else _NEWEST)


def from_help(name: str, text: str) -> Dialect:
    flags: set[str] = set()
    options: dict[str, Option] = {}
    for entry in re.split(r"^(?=-)", text, flags=re.MULTILINE):
        head = re.match(r"(--?\w[\w.-]*,\s+)*--?\w[\w.-]*", entry)
        if not head or "argument has been removed" in " ".join(entry.split()):
            continue
        names = head[0].replace(",", " ").split()
        flags.update(names)
        # A value's name follows after one space; the description, after several.
        option = Option(names[-1], takes_value=bool(re.match(r" \S", entry[head.end() :])))
        options |= dict.fromkeys(names, option)
        for flag, _, value in (key.partition("=") for key in _LIFETIMES):
            if value and flag in names and value in entry:
                flags.add(f"{flag}={value}")
    return Dialect(name, frozenset(flags), options=options)


def first_build_with(flag: str) -> str | None:
    first, _ = _LIFETIMES.get(flag, (0, 0))
    return f"b{first}" if first else None
