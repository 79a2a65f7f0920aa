"""Whether a new build is worse than the old one, figure by figure."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Literal

from pydantic import BaseModel

from llamadeploy.ops.tune.pairs import FEWEST_PAIRS, MOST_PAIRS, by_turns, compare

Side = Literal["old", "new"]
Verdict = Literal["no-worse", "unclear", "worse"]
# What one start of a server gave, by the model and the figure's name.
Readings = Mapping[tuple[str, str], float]

TOLERANCE = 0.05
_TOO_LOW_TO_RISK = 0.75  # of a speed, which the last pair has still left unclear


@dataclass(frozen=True)
class Figure:
    label: str
    less_is_better: bool = False
    trifle: float = 0  # a loss of up to this much is none, whatever its share


FIGURES = {
    "prompt_tok_s": Figure("Prompt, tok/s"),
    "generation_tok_s": Figure("Generation, tok/s"),
    "cache_reuse_percent": Figure("Cache reuse, %"),
    "gpu_mib": Figure("GPU memory, MiB", less_is_better=True),
    # Builds load different libraries, which would outweigh a model that has little in RAM.
    "ram_mib": Figure("RAM, MiB", less_is_better=True, trifle=64),
    "context": Figure("Context of a slot"),  # which llama.cpp shortens to fit, if it is unset
}


class Compared(BaseModel):
    """One figure of one model, on both builds."""

    model: str
    figure: str
    old: float  # medians
    new: float
    ratio: float  # of new to old, and its bounds
    at_least: float
    at_most: float
    verdict: Verdict

    @property
    def label(self) -> str:
        return FIGURES[self.figure].label


def compare_builds(
    measure: Callable[[Side], Readings], budget: float, clock: Callable[[], float] = time.monotonic
) -> tuple[tuple[Compared, ...], int]:
    """Measure pairs until the answer is clear, or another would not fit in `budget` seconds.

    Returns the figures, and the number of pairs.
    """
    start = clock()
    readings: dict[Side, list[Readings]] = {"old": [], "new": []}
    for pairs, order in enumerate(islice(by_turns(*readings), MOST_PAIRS), 1):
        for side in order:
            readings[side].append(measure(side))
        if pairs < FEWEST_PAIRS:
            continue
        rows = _rows(readings["old"], readings["new"])
        verdicts = {row.verdict for row in rows}
        clear = "worse" in verdicts or "unclear" not in verdicts
        if clear or (clock() - start) * (pairs + 1) / pairs > budget:
            break
    return tuple(map(_settled, rows)), pairs


def _settled(row: Compared) -> Compared:
    """On a very noisy machine, even half the speed may not be told from the noise."""
    figure = FIGURES[row.figure]
    merit = 1 / row.ratio if figure.less_is_better and row.ratio else row.ratio
    risky = row.verdict == "unclear" and merit < _TOO_LOW_TO_RISK
    risky &= abs(row.new - row.old) > figure.trifle
    return row.model_copy(update={"verdict": "worse"}) if risky else row


def _rows(old: Sequence[Readings], new: Sequence[Readings]) -> list[Compared]:
    return [
        _row(*key, [each[key] for each in old], [each[key] for each in new])
        for key in old[0]
        if all(key in each for each in (*old, *new))
    ]


def _row(model: str, name: str, old: Sequence[float], new: Sequence[float]) -> Compared:
    figure, before, after = FIGURES[name], median(old), median(new)
    # A cache may be of no use at all, and nothing has a ratio to zero.
    ratio = compare(*([value or 1 for value in side] for side in (old, new)))
    if figure.less_is_better:
        least_loss, most_loss = ratio.at_least - 1, ratio.at_most - 1
    else:
        least_loss, most_loss = 1 - ratio.at_most, 1 - ratio.at_least
    allowed = max(TOLERANCE, figure.trifle / (before or 1))
    return Compared(
        model=model,
        figure=name,
        old=round(before, 1),
        new=round(after, 1),
        ratio=round(ratio.typical, 3),
        at_least=round(ratio.at_least, 3),
        at_most=round(ratio.at_most, 3),
        verdict="worse"
        if least_loss > allowed
        else "unclear"
        if most_loss > allowed
        else "no-worse",
    )
