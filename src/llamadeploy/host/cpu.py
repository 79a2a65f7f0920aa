"""The cores that this process may really use."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from llamadeploy.host.sysfs import field, read


def usable_cores(root: Path, allowed: Collection[int] | None = None) -> int:
    """Physical cores within the affinity mask and the cgroup's quota.

    llama.cpp's threads spin at barriers, so one too many costs more than one too few.
    """
    cpus = os.sched_getaffinity(0) if allowed is None else allowed
    folder = root / "sys/devices/system/cpu"
    cores = {read(folder / f"cpu{n}/topology/thread_siblings_list") or str(n) for n in cpus}
    return max(1, int(min([len(cores), *_quotas(root)])))


def performance_cores(root: Path, allowed: Collection[int] | None = None) -> int:
    """The same, less Intel's efficiency cores, for which the other threads would wait."""
    cpus = set(os.sched_getaffinity(0) if allowed is None else allowed)
    ranges = re.findall(r"(\d+)(?:-(\d+))?", read(root / "sys/devices/cpu_atom/cpus"))
    slow = {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}
    return usable_cores(root, cpus - slow or cpus)


def cpu_flags(root: Path = Path("/")) -> frozenset[str]:
    cpuinfo = root / "proc/cpuinfo"
    return frozenset((field(cpuinfo, "flags") or field(cpuinfo, "Features")).split())


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of our cgroup and of each one above it."""
    mount = root / "sys/fs/cgroup"
    groups = read(root / "proc/self/cgroup")
    for controllers, name in re.findall(r"(?m)^\d+:([^:\n]*):(.*)", groups):
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                quota, _, period = read(mount / folder / "cpu.max").partition(" ")
            elif "cpu" in controllers.split(","):
                quota = read(mount / "cpu" / folder / "cpu.cfs_quota_us")
                period = read(mount / "cpu" / folder / "cpu.cfs_period_us")
            else:
                continue
            if quota.isdecimal() and period.isdecimal() and int(period):
                yield int(quota) / int(period)
