"""The settings that bear on memory, as llama-server ends up with them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from llamadeploy.plan.flags import PLAIN_FLAGS, SPEC_TYPES
from llamadeploy.plan.memory.model import EXPERTS, MOST_LAYERS, Unknown
from llamadeploy.profile.schema import Profile

Overrides = tuple[tuple[str, str], ...]  # patterns and their buffers; the first match wins

ALL = 10**6  # layers
_DENSE = r"\.ffn_(up|down|gate)\."
_SENSELESS = (ValueError, re.error, OverflowError, RecursionError)
CACHE_BYTES = {  # for each number
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "f8_e4m3": 1,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}


@dataclass(frozen=True)
class Arguments:
    """The flags that bear on memory, with llama-server's defaults."""

    context: int | None = None
    parallel: int | None = None
    unified: bool = False
    slot_limit: int | None = None
    batch: int = 2048
    ubatch: int = 512
    flash_attention: bool = True
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    swa_full: bool = False
    embeddings: bool = False
    gpu_layers: int | None = None
    overrides: Overrides = ()
    tensor_split: tuple[float, ...] = ()
    split_mode: str = "layer"
    main_gpu: int = 0
    kv_offload: bool = True
    op_offload: bool = True
    mmproj_offload: bool = True
    moe_cache_mib: int = 0
    fit: bool = True
    fit_target: int = 1024
    fit_context: int = 4096
    load_mode: str = "mmap"
    cache_ram: int = 8192
    context_checkpoints: int = 32
    image_max_tokens: int | None = None
    mtp: bool = False
    draft_tokens: int = 3
    draft_gpu_layers: int | None = None
    draft_ubatch: int | None = None
    draft_cache_type_k: str = "f16"
    draft_cache_type_v: str = "f16"
    gpu_sampling: bool = False
    rpc: str = ""

    @property
    def slots(self) -> int:
        return self.parallel or 4

    @property
    def streams(self) -> int:
        """The parts that the KV cache is cut into. Left to itself, the server keeps it whole."""
        return 1 if self.unified or not self.parallel else self.parallel

    @property
    def mapped(self) -> bool:
        """Whether the weights in RAM are pages of their file, which the kernel may drop."""
        return self.load_mode in ("mmap", "auto")


def _count(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise ValueError(text)
    return int(text)


def _layers(text: object) -> int | None:
    return None if text in (None, "auto", "-1") else ALL if text == "all" else _count(str(text))


def _on(text: str) -> bool:
    return text not in ("off", "false", "disabled", "0")


def _cache_type(text: str) -> str:
    if text not in CACHE_BYTES:
        raise ValueError(text)
    return text


def _overrides(text: str) -> Overrides:
    pairs = [part.partition("=")[::2] for part in text.split(",")]
    if "[:" in text:  # Python would read [[:digit:]] otherwise than the server does
        raise Unknown("a tensor's pattern has a POSIX class")
    return tuple((re.compile(pattern).pattern, buffer) for pattern, buffer in pairs)


def _shares(text: str) -> tuple[float, ...]:
    shares = tuple(map(float, re.split("[,/]", text)))
    if not all(0 <= share < 2**31 for share in shares):
        raise ValueError(text)
    return shares


def first_on_cpu(count: int, pattern: str = EXPERTS) -> Overrides:
    layers = "|".join(map(str, range(min(count, MOST_LAYERS))))
    return ((rf"blk\.({layers}){pattern}", "CPU"),) if layers else ()


_VALUES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "-c --ctx-size": ("context", _count),
    "-np --parallel": ("parallel", lambda text: _count(str(max(int(text), 0))) or None),
    "--kv-unified-per-slot": ("slot_limit", _count),
    "-b --batch-size": ("batch", _count),
    "-ub --ubatch-size": ("ubatch", _count),
    "-fa --flash-attn": ("flash_attention", _on),
    "-ctk --cache-type-k": ("cache_type_k", _cache_type),
    "-ctv --cache-type-v": ("cache_type_v", _cache_type),
    "-ngl --gpu-layers --n-gpu-layers": ("gpu_layers", _layers),
    "-ot --override-tensor": ("overrides", _overrides),
    "-ncmoe --n-cpu-moe": ("overrides", lambda text: first_on_cpu(_count(text))),
    "-ncffn --n-cpu-ffn": ("overrides", lambda text: first_on_cpu(_count(text), _DENSE)),
    "-ts --tensor-split": ("tensor_split", _shares),
    "-sm --split-mode": ("split_mode", str),
    "-mg --main-gpu": ("main_gpu", _count),
    "--moe-cache-mib": ("moe_cache_mib", _count),
    "-fit --fit": ("fit", _on),
    "-fitt --fit-target": ("fit_target", lambda text: max(map(_count, re.split("[,/]", text)))),
    "-fitc --fit-ctx": ("fit_context", _count),
    "-lm --load-mode": ("load_mode", str),
    "-cram --cache-ram": ("cache_ram", lambda text: int(text) if int(text) < 0 else _count(text)),
    "-ctxcp --ctx-checkpoints --swa-checkpoints": ("context_checkpoints", _count),
    "--image-max-tokens": ("image_max_tokens", _count),
    "--spec-type": ("mtp", lambda text: "draft-mtp" in text),
    "--spec-draft-n-max": ("draft_tokens", _count),
    "--spec-draft-n-ubatch": ("draft_ubatch", _count),
    "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft": ("draft_gpu_layers", _layers),
    "-ctkd --spec-draft-type-k --cache-type-k-draft": ("draft_cache_type_k", _cache_type),
    "-ctvd --spec-draft-type-v --cache-type-v-draft": ("draft_cache_type_v", _cache_type),
    "--rpc": ("rpc", str),
}
_SWITCHES: dict[str, tuple[str, object]] = {
    "-kvu --kv-unified": ("unified", True),
    "-no-kvu --no-kv-unified": ("unified", False),
    "-bs --backend-sampling": ("gpu_sampling", True),
    "--no-backend-sampling": ("gpu_sampling", False),
    "--swa-full": ("swa_full", True),
    "--embedding --embeddings --rerank --reranking": ("embeddings", True),
    "-cmoe --cpu-moe": ("overrides", ((EXPERTS, "CPU"),)),
    "-nkvo --no-kv-offload": ("kv_offload", False),
    "--no-op-offload": ("op_offload", False),
    "--no-mmproj-offload": ("mmproj_offload", False),
    "--mmap": ("load_mode", "mmap"),
    "-dio --direct-io": ("load_mode", "dio"),
    "--no-mmap": ("load_mode", "none"),
    "--mlock": ("load_mode", "mlock"),
}
_BY_FLAG = {flag: entry for flags, entry in _VALUES.items() for flag in flags.split()}
_BY_SWITCH = {flag: entry for flags, entry in _SWITCHES.items() for flag in flags.split()}
# Variables that are not named after their flag.
_VARIABLES = {"--n-parallel": "--parallel", "--batch": "--batch-size", "--ubatch": "--ubatch-size"}
# Flags that decide a profile's key which is no field of Arguments.
_KEYS = {
    "threads": {"-t", "--threads"},
    "experts": {"-ncmoe", "--n-cpu-moe", "-cmoe", "--cpu-moe"},
}


def set_by_arguments(profile: Profile) -> set[str]:
    """What a profile's `extra_args` or variables set: fields of Arguments, and two keys."""
    flags = {*map(_flag_of, profile.env), *(arg.replace("_", "-") for arg in profile.extra_args)}
    fields = {field for flag, (field, _) in (_BY_FLAG | _BY_SWITCH).items() if flag in flags}
    return fields | {key for key, spellings in _KEYS.items() if spellings & flags}


def threads_by_variable(profile: Profile) -> str | None:
    """Its variable's number, where that counts. Under `auto: false`, our own flag beats it."""
    left_open = profile.auto and profile.threads == "auto"
    return profile.env.get("LLAMA_ARG_THREADS") if left_open else None


def read_arguments(profile: Profile) -> Arguments:
    """Read a profile's variables, then its keys, then its `extra_args`: the last word wins."""
    values: dict[str, Any] = {"overrides": ()}
    for field, value in _settings([*_variables(profile), *_keys(profile), *profile.extra_args]):
        values[field] = values[field] + value if field == "overrides" else value
    found = Arguments(**values)
    if found.rpc or found.split_mode not in ("layer", "none"):
        flag = "--rpc" if found.rpc else f"--split-mode {found.split_mode}"
        raise Unknown(f"there is no estimate for {flag}")
    if found.slot_limit and not found.context:
        found = replace(found, context=min(found.slot_limit * found.slots, 2**31 - 1))
    return replace(found, ubatch=max(min(found.ubatch or found.batch, found.batch), 1))


def _flag_of(variable: str) -> str:
    flag = variable.replace("LLAMA_ARG_", "--").lower().replace("_", "-")
    return _VARIABLES.get(flag, flag)


def _variables(profile: Profile) -> Iterator[str]:
    for name, value in profile.env.items():
        flag = _flag_of(name)
        if flag in _BY_FLAG:
            yield from (flag, value)
        elif flag in _BY_SWITCH:
            yield flag if _on(value) else flag.replace("--", "--no-")


def _keys(profile: Profile) -> Iterator[str]:
    draft = profile.draft
    flags = {flag: getattr(profile, key) for key, flag in PLAIN_FLAGS.items()} | {
        "--gpu-layers": profile.gpu_layers,
        "--override-tensor": ",".join(profile.override_tensors) or None,
        "--n-cpu-moe": profile.experts if isinstance(profile.experts, int) else None,
        "--moe-cache-mib": profile.expert_cache,
        "--split-mode": profile.split_mode,
        "--fit": profile.fit,
        "--load-mode": profile.load_mode,
        "--image-max-tokens": profile.image_max_tokens,
        "--spec-type": draft and SPEC_TYPES[draft.type],
        "--spec-draft-n-max": draft and draft.n_max,
        "--gpu-layers-draft": draft and draft.gpu_layers,
    }
    for flag, value in flags.items():
        if value is not None:
            yield from (flag, str(value).lower() if isinstance(value, bool) else str(value))
    if profile.experts in ("cpu", "auto"):
        yield "--cpu-moe"
    if not profile.generates:
        yield "--embeddings"
    if profile.shared_context:
        yield "--kv-unified"
    if profile.gpu_sampling:
        yield "--backend-sampling"


def _settings(args: list[str]) -> Iterator[tuple[str, Any]]:
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        flag = arg.replace("_", "-")  # as llama.cpp reads it
        if flag in _BY_SWITCH:
            yield _BY_SWITCH[flag]
        elif flag in _BY_FLAG:
            field, parse = _BY_FLAG[flag]
            try:
                yield field, parse(following)
            except _SENSELESS:  # the server's own check will word it
                raise Unknown(f"`{flag} {following}` makes no sense") from None
