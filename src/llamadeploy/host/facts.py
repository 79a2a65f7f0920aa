"""What we know of a machine."""

from dataclasses import dataclass

from llamadeploy.errors import Failure
from llamadeploy.settings import Allowance


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    arch: int  # compute capability 8.6 is 86, as in sm_86
    memory_mib: int
    uuid: str | None = None
    minor: int | None = None  # the N of /dev/nvidiaN, which need not be the index
    shared_memory: bool = False  # Jetson and Spark: `memory_mib` is the machine's RAM
    free_mib: int | None = None  # None where NVML can't say
    mig: bool = False  # it is cut into slices, so a server gets only a part of its memory


@dataclass(frozen=True)
class Jetson:
    model: str
    l4t: tuple[int, int] | None  # (36, 4) for L4T 36.4.x; unknown inside some containers


@dataclass(frozen=True)
class Host:
    cpu_arch: str = "amd64"  # in Docker's spelling
    cores: int = 1
    cpu_flags: frozenset[str] = frozenset()
    ram_mib: int = 0
    available_ram_mib: int = 0
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    # Set where there is NVIDIA hardware that can't be used. That is never "no GPU".
    gpu_fault: Failure | None = None
    gpu_groups: tuple[int, ...] = ()  # own those device nodes that not everyone may open
    jetson: Jetson | None = None
    wsl2: bool = False
    lxc: bool = False
    nvswitch: bool = False
    memlock_bytes: int | None = None  # what a child process may lock; None is no limit
    lacks_raw_table: bool = False  # of iptables, as JetPack 6's kernel does
    efficiency_cores: int = 0  # of `cores`
    allowance: Allowance | None = None  # where deployments are planned together

    @property
    def has_nvidia_hardware(self) -> bool:
        return bool(self.gpus or self.gpu_fault)

    @property
    def driver_major(self) -> int | None:
        """The driver's major version. None on a Jetson too, whose L4T numbers it differently."""
        major = (self.driver or "").partition(".")[0]
        return int(major) if major.isdigit() and not self.jetson else None
