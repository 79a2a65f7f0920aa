"""The GPUs for which a running program holds machine code. Any other must compile its PTX.

NVIDIA's own reader, cuobjdump, comes only with the toolkit. A test holds this one to it.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamadeploy.host.sysfs import read

_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # a fat binary's magic, version and header size
_SIZE = struct.Struct("<8xQ")
_ENTRY = struct.Struct("<H2xIQ12xI")  # its kind, its header's size, its code's size, its arch
_MACHINE_CODE = 2


def machine_code_of(pid: int) -> set[int] | None:
    """The archs in a llama-server's CUDA code, in a container too. None if that can't be read."""
    process = Path(f"/proc/{pid}")
    mapped = (line.split(maxsplit=5)[-1] for line in read(process / "maps").splitlines())
    library = next((path for path in mapped if "/libggml-cuda" in path), None)
    with suppress(OSError, ValueError, struct.error):
        return machine_code_in(Path(f"{process}/root{library}") if library else process / "exe")
    return None


def machine_code_in(path: Path) -> set[int] | None:
    """The archs, such as 86 for sm_86. None if the file holds no CUDA code of either kind."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        entries = set(_entries(data))
    return {arch for kind, arch in entries if kind == _MACHINE_CODE} if entries else None


def _entries(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    end = 0
    while (start := data.find(_START, end)) >= 0:
        at = start + _SIZE.size
        end = at + _SIZE.unpack_from(data, start)[0]
        while at < end <= len(data):
            kind, header, code, arch = _ENTRY.unpack_from(data, at)
            yield kind, arch
            at += max(header + code, _ENTRY.size)
        end = end if end <= len(data) else at  # those bytes only looked like a start
