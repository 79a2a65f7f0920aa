"""What the machine does to a server: its GPU's clock, its power mode and its paging."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from llamadeploy.host.facts import Gpu
from llamadeploy.host.nvml import Clock, Limit, read_clocks
from llamadeploy.host.power_mode import power_modes
from llamadeploy.host.usage import Paging, Usage, paging_of, usage_of
from llamadeploy.ops.bench.slow.finding import Finding

_SLOWED = 0.75  # of the highest clock, which a healthy card does not hold under load either
_LIMITS: dict[Limit, tuple[str, str]] = {
    "heat": ("it is too hot", "Check its fans, its dust and the airflow."),
    "power brake": ("the power supply is braking it", "Check the supply and the card's cables."),
    "power limit": (
        "its power limit has been lowered",
        "Plug a laptop in, or raise the limit with `sudo nvidia-smi --power-limit`.",
    ),
}
_MUCH_SWAPPED_MIB = 256
_FAULTS_A_SECOND = 50


@dataclass(frozen=True)
class Moment:
    at: float
    usage: Usage
    paging: Paging
    clocks: dict[int, Clock]

    @classmethod
    def of(cls, pids: Collection[int], *, gpu: bool) -> "Moment":
        clocks = read_clocks() if gpu else {}
        return cls(time.monotonic(), usage_of(pids, gpu=gpu), paging_of(pids), clocks)


def throttling(moments: Sequence[Moment], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        clocks = [moment.clocks[gpu.index] for moment in moments if gpu.index in moment.clocks]
        held = [(c.mhz, c.held_by) for c in clocks if c.held_by and c.mhz < _SLOWED * c.max_mhz]
        if len(held) > len(clocks) / 2:
            mhz, limit = sorted(held)[len(held) // 2]
            why, fix = _LIMITS[limit]
            message = f"GPU {gpu.index} runs at {mhz} of {clocks[0].max_mhz} MHz, as {why}."
            yield Finding(kind="gpu-throttled", message=message, fix=fix)


def low_power_mode(root: Path = Path("/")) -> Iterator[Finding]:
    """MAXN is not asked for: NVIDIA calls it experimental, and it throttles under a long load."""
    now, modes = power_modes(root)
    best = max(modes, key=lambda mode: mode.watts or 0, default=None)
    if now and best and now.watts and now.watts < (best.watts or 0):
        yield Finding(
            kind="power-mode",
            message=f"The Jetson is in the power mode {now.name}, which lowers its clocks.",
            fix=f"If its supply and cooling allow {best.watts} W: sudo nvpmodel -m {best.id}",
        )


def swapping(moments: Sequence[Moment]) -> Iterator[Finding]:
    rates = [
        (later.paging.major_faults - earlier.paging.major_faults) / (later.at - earlier.at)
        for earlier, later in pairwise(moments)
    ]
    last = moments[-1]
    if sum(rate > _FAULTS_A_SECOND for rate in rates) > len(rates) / 2:
        message = "The server keeps waiting for memory that comes back from the swap or the disk."
    # A kernel also swaps out what is never used, which costs nothing.
    elif last.paging.swapped_mib > max(_MUCH_SWAPPED_MIB, last.usage.ram_mib / 2):
        message = f"{last.paging.swapped_mib:,} MiB of the server's memory is swapped out."
    else:
        return
    fix = (
        "Free some RAM, lower `cache_ram`, or take a smaller quant. "
        "If the model fits, `load_mode: mlock` keeps it in RAM."
    )
    yield Finding(kind="swapping", message=message, fix=fix)
