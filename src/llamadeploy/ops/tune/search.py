"""The search: one setting at a time, and then reruns of the winner against the original."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import median
from typing import Any

from pydantic import BaseModel

from llamadeploy.ops.tune.pairs import (
    FEWEST_PAIRS,
    MOST_PAIRS,
    WORTHWHILE,
    Ratio,
    by_turns,
    compare,
)
from llamadeploy.ops.tune.tunables import (
    Best,
    Placement,
    Tunable,
    TuneFacts,
    Values,
    as_overrides,
    tunables_for,
)
from llamadeploy.report import Reporter

_WANTED_PAIRS = 5
_SLACK = 1.15  # a trial may take this much longer than the last like it
_PATIENCE = 3  # one that takes this many times as long as the best can't be the winner
_LEAST_PATIENCE_SECONDS = 10


class Rejected(Exception):
    """A candidate can't be used. The message says why."""


class OutOfTime(Rejected):
    """A trial was cut off."""


@dataclass(frozen=True)
class Reading:
    """The speeds that were measured in one start of the server."""

    generation_tok_s: float
    prompt_tok_s: float
    ttft_ms: float
    scores: Sequence[float]  # one for each request; higher is better
    seconds: float = 0  # that the whole trial took
    placement: Placement = field(default_factory=Placement)
    turn_ms: float | None = None  # an agent's whole turn
    loops: bool = False  # most answers repeated themselves

    @property
    def score(self) -> float:
        return median(self.scores)


class Tried(BaseModel):
    """A candidate, with its speeds or the reason for its rejection."""

    changes: dict[str, Any]
    generation_tok_s: float | None = None
    prompt_tok_s: float | None = None
    turn_ms: float | None = None
    rejected: str | None = None


@dataclass(frozen=True)
class Reruns:
    before: Sequence[Reading]
    after: Sequence[Reading]

    @property
    def ratio(self) -> Ratio:
        return compare([r.score for r in self.before], [r.score for r in self.after])


@dataclass
class Search:
    facts: TuneFacts
    original: Reading
    measure: Callable[[Values, float], Reading]  # takes the most seconds that it may spend
    left: Callable[[], float]  # of the budget's seconds
    reporter: Reporter

    def __post_init__(self) -> None:
        self.best: Values = {}
        self.best_reading = self.original
        self.tried = [_measured({}, self.original)]
        self.cut_short = False
        # More pairs tell smaller gains from the noise, but the search gets half of the time.
        affordable = int(self.left() / 2 / self._pair_seconds)
        self._pairs = max(min(affordable, _WANTED_PAIRS), FEWEST_PAIRS)

    def explore(self) -> None:
        """Try settings until a round finds nothing, or only the time for the reruns is left."""
        tunables, held = tunables_for(self.facts)
        if held:
            names = ", ".join(tunable.name for tunable in held)
            self.reporter.warn(f"Not searched, since `extra_args` has the last word: {names}.")
        if self.original.loops:
            tunables = [tunable for tunable in tunables if not tunable.depends_on_text]
            self.reporter.warn(
                "The model's answers repeat themselves, which would flatter speculation and the "
                "expert cache. Neither is searched."
            )
        start = None
        while start != self.best and not self.cut_short:
            start = self.best
            for tunable in tunables:
                self._vary(tunable)

    def confirm(self, sparing: float = 0) -> Reruns | None:
        """Rerun the best and the original: the search's readings were picked for being high.

        It leaves `sparing` seconds of the budget, if the reruns can do without them.
        """
        kept = sparing if self.left() - sparing >= FEWEST_PAIRS * self._pair_seconds else 0
        return self._rerun({}, self.original, self.best, self.best_reading, keep=kept)

    @property
    def _pair_seconds(self) -> float:
        return (self.original.seconds + self.best_reading.seconds) * _SLACK

    @property
    def _reserve(self) -> float:
        """The seconds kept for reruns. Until there is a candidate, searching needs them more."""
        return (self._pairs if self.best else FEWEST_PAIRS) * self._pair_seconds

    def _vary(self, tunable: Tunable) -> None:
        base, to_beat = self.facts.values, self.best_reading
        at = Best({**base, **self.best}, to_beat.placement)
        better = []
        for step in tunable.steps(self.facts, at):
            changes = {k: v for k, v in {**self.best, **step}.items() if v != base[k]}
            if (reading := self._try(changes)) and _looks_better(reading, to_beat):
                better.append((changes, reading))
        if not better:
            return
        changes, reading = max(better, key=lambda found: found[1].score)
        if tunable.needs_reruns:
            reruns = self._rerun(self.best, to_beat, changes, reading, keep=self._reserve)
            if not (reruns and reruns.ratio.wins):
                return
        self.best, self.best_reading = changes, reading

    def _try(self, changes: Values) -> Reading | None:
        if any(changes == each.changes for each in self.tried):
            return None
        spare = self.left() - self._reserve
        if spare < self.best_reading.seconds * _SLACK:
            self.cut_short = True
            return None
        patience = max(_PATIENCE * self.best_reading.seconds, _LEAST_PATIENCE_SECONDS)
        try:
            reading = self.measure(changes, min(spare, patience))
        except Rejected as rejection:
            self._reject(changes, rejection)
            return None
        self.tried.append(_measured(changes, reading))
        self.reporter.step(f"{_named(changes)}: {speeds(reading)}")
        return reading

    def _rerun(
        self, old: Values, old_reading: Reading, new: Values, new_reading: Reading, *, keep: float
    ) -> Reruns | None:
        """Measure two settings in pairs, whose number follows from the time, not from results."""
        affordable = (self.left() - keep) / (old_reading.seconds + new_reading.seconds)
        pairs = min(int(affordable), MOST_PAIRS)
        if pairs < FEWEST_PAIRS:
            self.cut_short = True
            return None
        self.reporter.step(f"Rerunning {_named(new)} and {_named(old)}, {pairs} times each")
        before: list[Reading] = []
        after: list[Reading] = []
        turns = islice(by_turns((old, before), (new, after)), pairs)
        for side, readings in chain.from_iterable(turns):
            try:
                readings.append(self.measure(side, self.left() - keep))
            except OutOfTime:
                break
            except Rejected as rejection:
                self._reject(side, rejection)
                return None
            self.reporter.step(f"{_named(side)}: {speeds(readings[-1])}")
        if (done := min(len(before), len(after))) < FEWEST_PAIRS:
            self.cut_short = True
            return None
        return Reruns(before[:done], after[:done])

    def _reject(self, changes: Values, rejection: Rejected) -> None:
        self.tried.append(Tried(changes=dict(changes), rejected=str(rejection)))
        self.reporter.step(f"{_named(changes)}: rejected. {rejection}")


def seconds_wanted(original: Reading) -> float:
    """A budget that would do: for the reruns, and as long again for the search."""
    return original.seconds * _SLACK * 4 * _WANTED_PAIRS


def speeds(reading: Reading) -> str:
    turn = f", takes {reading.turn_ms / 1000:.1f} s a turn" if reading.turn_ms else ""
    return f"generates {reading.generation_tok_s:.1f} tok/s, reads {reading.prompt_tok_s:.0f}{turn}"


def _measured(changes: Values, reading: Reading) -> Tried:
    return Tried(
        changes=dict(changes),
        generation_tok_s=reading.generation_tok_s,
        prompt_tok_s=reading.prompt_tok_s,
        turn_ms=reading.turn_ms,
    )


def _looks_better(reading: Reading, best: Reading) -> bool:
    steady = min(reading.scores) > best.score
    return steady and reading.score >= best.score * WORTHWHILE


def _named(changes: Values) -> str:
    return " ".join(as_overrides(changes)) or "the original"
