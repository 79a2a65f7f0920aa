"""What llama-server's log, at verbosity 4, says about the hardware that it runs on."""

import re
from collections.abc import Collection, Iterable
from typing import Any

# What /proc/cpuinfo calls them, and what ggml's system_info line does.
_VECTOR_INSTRUCTIONS = {"avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD"}

_MIB = r"(\d{1,9}(?:\.\d+)?) MiB"
# The lines where the server prints a model's metadata, which can say anything.
_METADATA = re.compile(r"^.*(?:llama_model_loader: - kv|general\.name +=).*", re.MULTILINE)


def model_buffers(log: str) -> dict[str, float]:
    """MiB of weights by buffer, such as CUDA0 or CPU_Mapped. A fitting pass logs zeros first."""
    buffers: dict[str, float] = {}
    for name, size in _find(rf"(?<!\S)(\S+) model buffer size =\s*{_MIB}", log):
        buffers[name] = buffers.get(name, 0) + float(size)
    return buffers


def gpu_weights_mib(log: str) -> float:
    """CUDA_Host does not count: it is pinned RAM."""
    return sum(mib for name, mib in model_buffers(log).items() if re.match(r"CUDA\d", name))


def offloaded_layers(log: str) -> tuple[int, int] | None:
    """The model's own, on the GPU and in all. A draft has fewer; fitting passes come first."""
    found = _find(r"offloaded (\d{1,9})/(\d{1,9}) layers to GPU", log)
    counts = [(int(a), int(b)) for a, b in found]
    return max(reversed(counts), key=lambda count: count[1], default=None)


def projector_on_cpu(log: str) -> bool:
    return bool(_find(r"(CLIP|:) using CPU backend", log))


def kv_mib_per_token(log: str) -> float | None:
    """What a token costs in the prompt cache, summed over a model's kinds of KV cache."""
    caches = set(_find(rf"size =\s*{_MIB} \(\s*(\d{{1,10}}) cells", log))
    return sum(float(mib) / max(1, int(cells)) for mib, cells in caches) or None


def latest_start(log: Iterable[str]) -> str:
    """The buffer lines of the last start alone: a container's log spans its restarts."""
    lines: list[str] = []
    for line in log:
        if "system_info:" in line and not _METADATA.match(line):
            lines.clear()
        if "model buffer size" in line:
            lines.append(line)
    return "\n".join(lines)


def unused_vector_instructions(log: str, cpu_flags: Collection[str]) -> list[str]:
    line = re.search(r"system_info:.*\bCPU : (.*)", log)
    if not line:
        return []
    return [
        name
        for flag, name in _VECTOR_INSTRUCTIONS.items()
        if flag in cpu_flags and f"{name} = 1" not in line[1]
    ]


def _find(pattern: str, log: str) -> list[Any]:
    return re.findall(pattern, _METADATA.sub("", log))
