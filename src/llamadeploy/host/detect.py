"""Gathering the facts about this machine."""

import gzip
import platform
import re
import resource
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from llamadeploy.host import cpu, nvidia
from llamadeploy.host.facts import Host, Jetson
from llamadeploy.host.nvml import NvmlReading, read_nvml
from llamadeploy.host.sysfs import field, read

_CAP_IPC_LOCK = 1 << 14
_GB10 = 121  # it has no memory of its own, whether or not a driver reports some
# What holds the `raw` table for each of iptables' two back ends: the module, and its build option.
_LEGACY, _NFT = ("iptable_raw", "IP_NF_RAW"), ("nf_tables", "NF_TABLES")


def detect(
    root: Path = Path("/"), nvml: Callable[[], NvmlReading] = read_nvml, machine: str | None = None
) -> Host:
    """The facts about this machine. The arguments let a folder of files stand for another."""
    machine = machine or platform.machine()
    ram_mib = _meminfo_mib(root, "MemTotal")
    jetson = nvidia.find_jetson(root)
    lxc = _in_lxc(root)
    wsl2 = "microsoft" in read(root / "proc/sys/kernel/osrelease").lower()
    cores = cpu.usable_cores(root)
    reading = nvml()
    gpus = reading.gpus or (nvidia.jetson_gpus(root, jetson) if jetson else ())
    broken = not gpus and (jetson or nvidia.has_card(root))
    return Host(
        cpu_arch={"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine),
        cores=cores,
        efficiency_cores=cores - cpu.performance_cores(root),
        cpu_flags=cpu.cpu_flags(root),
        ram_mib=ram_mib,
        available_ram_mib=_meminfo_mib(root, "MemAvailable"),
        gpus=tuple(
            replace(gpu, memory_mib=ram_mib, shared_memory=True)
            if jetson or gpu.arch == _GB10 or not (gpu.memory_mib or gpu.mig)
            else gpu
            for gpu in gpus
        ),
        driver=reading.driver,
        gpu_fault=nvidia.driver_fault(root, reading.error, lxc=lxc, wsl2=wsl2) if broken else None,
        gpu_groups=nvidia.device_groups(root, jetson),
        jetson=jetson,
        wsl2=wsl2,
        lxc=lxc,
        nvswitch=any(root.glob("dev/nvidia-nvswitch[0-9]*")),
        memlock_bytes=_memlock_bytes(root),
        lacks_raw_table=_lacks_raw_table(root, jetson),
    )


def _meminfo_mib(root: Path, name: str) -> int:
    return int(field(root / "proc/meminfo", name).partition(" ")[0] or 0) // 1024


def _in_lxc(root: Path) -> bool:
    # The first is what systemd-detect-virt reads; the second needs root but no systemd.
    by_systemd = read(root / "run/systemd/container").startswith("lxc")
    return by_systemd or "container=lxc" in read(root / "proc/1/environ")


def _memlock_bytes(root: Path) -> int | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capable = int(field(root / "proc/self/status", "CapEff") or "0", 16) & _CAP_IPC_LOCK
    # In a user namespace, such as an unprivileged LXC, root has the capability in name only.
    real_root = read(root / "proc/self/uid_map").split()[:2] == ["0", "0"]
    return None if limit == resource.RLIM_INFINITY or (capable and real_root) else limit


def _lacks_raw_table(root: Path, jetson: Jetson | None) -> bool:
    """Whether the kernel can't give iptables a `raw` table. Asking iptables would need root.

    False where it can't be told, as in an LXC, which does not see its host's modules.
    """
    if jetson and jetson.l4t and jetson.l4t < (38, 0):  # there Docker fails with nft's as well
        return not _may_have(root, *_LEGACY)
    program = (root / "usr/sbin/iptables").resolve().name
    needs = [_LEGACY] if "legacy" in program else [_NFT] if "nft" in program else [_LEGACY, _NFT]
    return not any(_may_have(root, *each) for each in needs)


def _may_have(root: Path, module: str, option: str) -> bool:
    if (root / "sys/module" / module).exists():
        return True
    folder = root / "lib/modules" / read(root / "proc/sys/kernel/osrelease")
    # The lists come first: they know of a module that was built after the kernel.
    if (folder / "modules.builtin").exists():
        return any(
            f"/{module}.ko" in read(folder / name) for name in ("modules.builtin", "modules.dep")
        )
    try:
        config = gzip.decompress((root / "proc/config.gz").read_bytes()).decode(errors="replace")
    except OSError:
        return True
    return bool(re.search(rf"(?m)^CONFIG_{option}=[ym]", config))
