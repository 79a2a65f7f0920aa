"""Asking NVIDIA's management library about the GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import pynvml

from llamadeploy.host.facts import Gpu


@dataclass(frozen=True)
class NvmlReading:
    gpus: tuple[Gpu, ...] = ()  # `memory_mib` is 0 where NVML can't say
    driver: str | None = None
    error: str | None = None  # NVML's own words, as nvidia-smi would print them


Limit = Literal["heat", "power brake", "power limit"]


@dataclass(frozen=True)
class Clock:
    """A GPU's clock at one moment."""

    mhz: int
    max_mhz: int
    held_by: Limit | None  # None also for what is normal: idling, and the card's own power limit


def read_nvml() -> NvmlReading:
    try:
        with _session():
            gpus = tuple(_gpu(*each) for each in _handles().items())
            return NvmlReading(gpus, _optional(pynvml.nvmlSystemGetDriverVersion))
    except pynvml.NVMLError as error:
        return NvmlReading(error=str(error))


def gpu_mib_by_process() -> dict[int, int]:
    """Each process's memory on all GPUs together, where the driver gives it."""
    held: dict[int, int] = {}
    with suppress(pynvml.NVMLError), _session():
        for handle in _handles().values():
            for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if each.usedGpuMemory:
                    held[each.pid] = held.get(each.pid, 0) + (each.usedGpuMemory >> 20)
    return held


def read_clocks() -> dict[int, Clock]:
    """Each GPU's clock by its index, where the driver gives it: from 535 on, and not on Jetson."""
    clocks = {}
    with suppress(pynvml.NVMLError), _session():
        for index, handle in _handles().items():
            with suppress(pynvml.NVMLError):
                clocks[index] = Clock(
                    pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
                    pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM),
                    _limit(handle),
                )
    return clocks


def _limit(handle: Any) -> Limit | None:
    reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    # Not HwSlowdown, which sums two of these up, and may also be set while the clock changes.
    if reasons & pynvml.nvmlClocksEventReasonGpuIdle:
        return None
    hot = pynvml.nvmlClocksEventReasonSwThermalSlowdown
    if reasons & (hot | pynvml.nvmlClocksEventReasonHwThermalSlowdown):
        return "heat"
    if reasons & pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown:
        return "power brake"
    if reasons & pynvml.nvmlClocksEventReasonSwPowerCap:
        default = pynvml.nvmlDeviceGetPowerManagementDefaultLimit(handle)
        if pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) < default:
            return "power limit"
    return None


@contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _handles() -> dict[int, Any]:
    """The cards that this user may open, by index. NVML also counts the others."""
    handles, refusal = {}, None
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission as error:
            refusal = error
    if refusal and not handles:
        raise refusal
    return handles


def _gpu(index: int, handle: Any) -> Gpu:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    mig, _pending = _optional(pynvml.nvmlDeviceGetMigMode, handle) or (0, 0)
    memory = None if mig else _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        arch=major * 10 + minor,
        memory_mib=memory.total >> 20 if memory else 0,
        free_mib=memory.free >> 20 if memory else None,
        minor=_optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        uuid=_optional(pynvml.nvmlDeviceGetUUID, handle),
        mig=bool(mig),
    )


def _optional(call: Any, *args: object) -> Any:
    """A call's result, or None: integrated GPUs answer "not supported" to several."""
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None
