"""What llama-server's log, at verbosity 4, says about the hardware that it runs on."""

import re
from collections.abc import Collection, Iterable
from typing import Any

# What /proc/cpuinfo calls them, and what ggml's system_info line does.
_VECTOR_INSTRUCTIONS = {"avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD"}

_MIB = r"(\d{1,9}(?:\.\d+)?) MiB"
_CACHE = rf"size =\s*{_MIB} \(\s*(\d{{1,10}}) cells, +\d+ layers, +"
# The lines where the server prints a model's metadata, which can say anything.
_METADATA = re.compile(r"^.*(?:llama_model_loader: - kv|general\.name +=).*", re.MULTILINE)


def model_buffers(log: str) -> dict[str, float]:
    """MiB of weights by buffer, such as CUDA0 or CPU_Mapped. A fitting pass logs zeros first."""
    buffers: dict[str, float] = {}
    for name, size in _find(rf"(?<!\S)(\S+) model buffer size =\s*{_MIB}", log):
        buffers[name] = buffers.get(name, 0) + float(size)
    return buffers


def gpu_weights_mib(log: str) -> float:
    """MiB of weights on the GPUs. CUDA_Host does not count: it is pinned RAM."""
    return sum(mib for name, mib in model_buffers(log).items() if re.match(r"CUDA\d", name))


def offloaded_layers(log: str) -> tuple[int, int] | None:
    """The model's layers on the GPU, and in all. A draft has fewer; fitting passes come first."""
    found = _find(r"offloaded (\d{1,9})/(\d{1,9}) layers to GPU", log)
    counts = [(int(a), int(b)) for a, b in found]
    return max(reversed(counts), key=lambda count: count[1], default=None)


def projector_on_cpu(log: str) -> bool:
    return bool(_find(r"(CLIP|:) using CPU backend", log))


def kv_mib_per_token(log: str) -> float | None:
    """What a token costs in the prompt cache, summed over a model's kinds of KV cache."""
    caches = set(_find(rf"{_CACHE}\d+(?:/(\d{{1,9}}))? seqs\), K \(", log))
    return sum(_share(mib, cells, int(streams or 1)) for mib, cells, streams in caches) or None


def state_mib(log: str) -> float:
    """A hybrid or recurrent model's state, of which a prompt has one whatever its length."""
    states = set(_find(rf"{_CACHE}\d+ seqs(?: +(\d{{1,9}}) rs_seq)?\), R \(", log))
    return sum(_share(mib, cells, 1 + int(copies or 0)) for mib, cells, copies in states)


def window_tokens(log: str) -> int | None:
    """How far back a model's sliding-window layers see, if their cache keeps little more."""
    if _find("using full-size SWA cache", log) or not _find("creating +SWA KV cache", log):
        return None
    return max(map(int, _find(r"n_swa += (\d{1,9})", log)), default=0) or None


def lacks_attention_kernels(log: str) -> bool:
    """Whether a CUDA build can't convert every cache type. Those that can list FA_QUANTS."""
    return any("FA_QUANTS" not in line for line in _find(r"system_info:.*\bCUDA : .*", log))


def converts_cache(log: str) -> bool:
    """Whether attention has had to convert the cache to f16, for lack of a kernel."""
    return bool(_find("no FlashAttention vector kernel compiled", log))


def cache_in_ram(log: str) -> bool:
    """Whether all of the KV cache is in RAM."""
    buffers = _find(r"(?<!\S)(\S+) KV buffer size", log)
    return bool(buffers) and all(re.match("CPU|CUDA_Host", name) for name in buffers)


def graph_splits(log: str) -> int | None:
    """The parts of the model's graph for one token. A new one begins where the device changes."""
    if not (layers := offloaded_layers(log)):
        return None
    loaded = log.rpartition("offloaded {}/{} layers".format(*layers))[2]
    # Of two numbers, the first is for a prompt's batch.
    found = _find(r"(?:graph|,) splits = (?:\d+ / |\d+ \(with bs=\d+\), )?(\d{1,9})", loaded)
    return int(found[0]) if found else None


def cuda_archs(log: str) -> set[int] | None:
    """The archs that the build has code for, be it machine code or PTX."""
    found = _find(r"system_info:.*\bCUDA : ARCHS = ([\d,]+)", log)
    return {int(arch) // 10 for arch in re.findall(r"\d{1,9}", found[-1])} if found else None


def since_latest_start(log: Iterable[str]) -> list[str]:
    """The lines of the last start alone: a container's log spans its restarts."""
    lines: list[str] = []
    for line in log:
        if "system_info:" in line and not _METADATA.match(line):
            lines.clear()
        lines.append(line)
    return lines


def latest_start(log: Iterable[str]) -> str:
    """The buffer lines of the last start."""
    few = (line for line in log if "model buffer size" in line or "system_info:" in line)
    return "\n".join(line for line in since_latest_start(few) if "model buffer size" in line)


def unused_vector_instructions(log: str, cpu_flags: Collection[str]) -> list[str]:
    line = re.search(r"system_info:.*\bCPU : (.*)", log)
    if not line:
        return []
    return [
        name
        for flag, name in _VECTOR_INSTRUCTIONS.items()
        if flag in cpu_flags and f"{name} = 1" not in line[1]
    ]


def _share(mib: str, cells: str, copies: int) -> float:
    return float(mib) / max(1, int(cells) * copies)


def _find(pattern: str, log: str) -> list[Any]:
    return re.findall(pattern, _METADATA.sub("", log))
