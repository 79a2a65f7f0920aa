"""The memory that there is, and how a need compares with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Literal

from llamadeploy.plan.plan import Footprint

UNCERTAINTY = 0.1  # this near to the capacity, on either side, an estimate decides nothing
# Left free on a GPU that we fill, for the estimate's error and for what other programs take later.
_MARGIN_MIB, _MARGIN_SHARE = 512, 0.05
# Experts may fill it further, as each layer that they leave in RAM costs 3% of a request's time.
EXPERTS_MARGIN_MIB = 300

# From best to worst. What is `over` is still tried; what is `refused` is not.
Verdict = Literal["fits", "tight", "over", "refused"]
VERDICTS: tuple[Verdict, ...] = ("fits", "tight", "over", "refused")


@dataclass(frozen=True)
class Card:
    name: str
    total_mib: int  # 0 where it is not known
    free_mib: int
    error_mib: int = 0  # what earlier servers took on it beyond their estimate


@dataclass(frozen=True)
class Capacity:
    cards: tuple[Card, ...]  # none, to run on the CPU
    total_ram_mib: int  # 0 where it is not known
    free_ram_mib: int
    shared: bool = False  # the GPU takes its memory from the RAM
    cores: int = 0  # those worth a thread; 0 where it is not known

    @property
    def dedicated(self) -> bool:
        """Whether there is a GPU with memory of its own, so that the RAM adds to it."""
        return bool(self.cards) and not self.shared

    @property
    def known(self) -> bool:
        """Whether we know the size of the memory that the model would run in."""
        sizes = [card.total_mib for card in self.cards] if self.dedicated else [self.total_ram_mib]
        return all(sizes)

    @property
    def free_gpu_mib(self) -> int:
        return sum(card.free_mib for card in self.cards)


@dataclass(frozen=True)
class Pool:
    """One GPU's memory, or the RAM, and what is wanted of it."""

    name: str
    on_gpu: bool
    needed_mib: int
    free_mib: int | None
    droppable_mib: int = 0  # mapped weights: without room they are read again, slowly

    @property
    def spare_mib(self) -> int | None:
        return None if self.free_mib is None else self.free_mib - self.needed_mib

    @property
    def leaves_margin(self) -> bool:
        """Whether it is no fuller than we would choose to make it."""
        if self.free_mib is None:
            return not self.on_gpu
        return with_margin(self.needed_mib, on_gpu=self.on_gpu) <= self.free_mib

    def leaves(self, mib: int | None) -> bool:
        """Whether that much of a GPU stays free. None, and the RAM, go by the usual margin."""
        if mib is None or not self.on_gpu:
            return self.leaves_margin
        return self.spare_mib is not None and self.spare_mib >= mib

    @property
    def verdict(self) -> Verdict:
        if self.free_mib is None or self.needed_mib <= self.free_mib * (1 - UNCERTAINTY):
            return "fits"
        if self.needed_mib <= self.free_mib:
            return "fits" if self.on_gpu and self.leaves_margin else "tight"
        certain = self.needed_mib - self.droppable_mib > self.free_mib * (1 + UNCERTAINTY)
        return "refused" if certain else "over"


def with_margin(needed_mib: int, *, on_gpu: bool) -> int:
    """The least free memory that we would choose to put that much in."""
    if not on_gpu:
        return ceil(needed_mib / (1 - UNCERTAINTY))
    return max(needed_mib + _MARGIN_MIB, ceil(needed_mib / (1 - _MARGIN_SHARE)))


@dataclass(frozen=True)
class Headroom:
    """What would be left, or, below zero, be lacking. With shared memory the two are the same."""

    gpu_mib: int
    ram_mib: int


def headroom(footprints: Sequence[Footprint], capacity: Capacity) -> Headroom:
    """What is left with all of these loaded at once. Several GPUs count as one."""
    gpu = sum(footprint.gpu_mib for footprint in footprints)
    ram = capacity.free_ram_mib - sum(footprint.ram_mib for footprint in footprints)
    if capacity.shared:
        return Headroom(ram - gpu, ram - gpu)
    return Headroom(capacity.free_gpu_mib - gpu, ram)


def fit_together(footprints: Sequence[Footprint], capacity: Capacity) -> bool:
    """Whether these fit at once, with a tenth of the capacity to spare."""
    left, empty = headroom(footprints, capacity), headroom((), capacity)
    return (
        left.gpu_mib >= empty.gpu_mib * UNCERTAINTY and left.ram_mib >= empty.ram_mib * UNCERTAINTY
    )


def most_at_once(footprints: Sequence[Footprint], capacity: Capacity) -> int:
    """How many of these may be loaded at once, even if they are the largest."""
    rankings = [
        sorted(footprints, key=lambda each: each.gpu_mib, reverse=True),
        sorted(footprints, key=lambda each: each.ram_mib, reverse=True),
        sorted(footprints, key=lambda each: each.gpu_mib + each.ram_mib, reverse=True),
    ]
    counts = range(1, len(footprints) + 1)
    return sum(all(fit_together(r[:count], capacity) for r in rankings) for count in counts)
