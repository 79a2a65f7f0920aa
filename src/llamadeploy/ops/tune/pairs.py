"""Telling a difference from noise, by measuring two things in pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from math import exp, log, sqrt
from statistics import mean, stdev
from typing import TypeVar

_Side = TypeVar("_Side")

# Student's t at 95%, by the number of pairs.
_T = {3: 2.920, 4: 2.353, 5: 2.132, 6: 2.015, 7: 1.943, 8: 1.895}
FEWEST_PAIRS, MOST_PAIRS = min(_T), max(_T)
WORTHWHILE = 1.02  # a smaller gain may be real, and is still not worth a profile


@dataclass(frozen=True)
class Ratio:
    typical: float  # the geometric mean
    at_least: float  # each bound with 95% confidence
    at_most: float

    @property
    def wins(self) -> bool:
        return self.at_least > 1 and self.typical >= WORTHWHILE


def compare(before: Sequence[float], after: Sequence[float]) -> Ratio:
    """`after` over `before`, by a paired t-test on the logarithms.

    Each pair was measured back to back, so a drift of the whole machine cancels out.
    """
    logs = [log(new / old) for old, new in zip(before, after, strict=True)]
    middle, doubt = mean(logs), _T[len(logs)] * stdev(logs) / sqrt(len(logs))
    return Ratio(exp(middle), exp(middle - doubt), exp(middle + doubt))


def by_turns(old: _Side, new: _Side) -> Iterator[tuple[_Side, _Side]]:
    """Pairs without end. Each goes first by turns, in case the second place is the better one."""
    return cycle([(old, new), (new, old)])
