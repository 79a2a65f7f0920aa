"""How much more than their estimate servers have taken on each GPU, for the next estimate."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from llamadeploy.host.facts import Gpu
from llamadeploy.plan.plan import Footprint
from llamadeploy.support import files, paths

_FILE = TypeAdapter(dict[str, list[int]])
_KEPT = 3  # starts for each GPU, of which the worst counts
# Beyond this, in MiB, the fault is in one model's estimate, or another program moved meanwhile.
_LARGEST = 1536
_MOST_TAKEN_OFF = 256


def error_mib(gpu: Gpu) -> int:
    return max([-_MOST_TAKEN_OFF, *_read().get(_name(gpu), [0])])


def remember(gpus: Sequence[Gpu], predicted: Footprint, real_mib: int, *, whole: bool) -> None:
    """Note one start. Unless the server has taken its `whole` memory, only an excess counts."""
    error = (real_mib - predicted.gpu_mib + predicted.correction_mib) // len(gpus)
    if abs(error) > _LARGEST or (error < 0 and not whole):
        return
    known = _read()
    known |= {_name(gpu): [*known.get(_name(gpu), []), error][-_KEPT:] for gpu in gpus}
    with suppress(OSError):  # the server is proven, and must not fail for this
        _path().parent.mkdir(parents=True, exist_ok=True)
        files.write_atomic(_path(), _FILE.dump_json(known), 0o644)


def _read() -> dict[str, list[int]]:
    try:
        return _FILE.validate_json(_path().read_bytes())
    except (OSError, ValidationError):
        return {}


def _path() -> Path:
    return paths.cache_dir() / "gpu-memory.json"


def _name(gpu: Gpu) -> str:
    return gpu.uuid or gpu.name
