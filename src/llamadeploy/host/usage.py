"""The memory that running processes hold."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.host.nvml import gpu_mib_by_process
from llamadeploy.host.sysfs import field, read


@dataclass(frozen=True)
class Usage:
    ram_mib: int  # resident, mapped files included
    pinned_ram_mib: int  # the part of it that the kernel can't drop and read again
    gpu_mib: int | None  # None where the driver won't say, as on Jetson and WSL2, or in an LXC


@dataclass(frozen=True)
class Paging:
    swapped_mib: int
    major_faults: int  # since their start: each is a wait for the swap, or for a mapped file


def usage_of(pids: Collection[int], *, gpu: bool) -> Usage:
    resident = _mib(pids, "VmRSS")
    pinned = max(resident - _mib(pids, "RssFile"), min(resident, _mib(pids, "VmLck")))
    on_gpu = [mib for pid, mib in gpu_mib_by_process().items() if pid in pids] if gpu else [0]
    return Usage(resident, pinned, sum(on_gpu) if on_gpu else None)


def paging_of(pids: Collection[int]) -> Paging:
    # A program's name, in brackets, may hold spaces. The count is the tenth field after it.
    stats = (read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split() for pid in pids)
    return Paging(_mib(pids, "VmSwap"), sum(int(fields[9]) for fields in stats if fields))


def _mib(pids: Collection[int], name: str) -> int:
    found = (field(Path(f"/proc/{pid}/status"), name) for pid in pids)
    return sum(int(text.partition(" ")[0] or 0) for text in found) // 1024
