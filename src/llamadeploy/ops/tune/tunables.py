"""The settings that are searched. None changes the weights, the KV cache's type or the context."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.profile.schema import Draft, Profile

Values = Mapping[str, Any]  # by key, written as for --set

_SMALLEST_UBATCH = 64
_CACHE_STEP_MIB = 256  # so that free memory that differs a little gives the same candidates
# Each mode's counterpart, mapped or not, which locks the weights if it did.
_UNMAPPED = {"mmap": "none", "mmap+mlock": "mlock"}
_MAPPED = {"none": "mmap", "dio": "mmap", "mlock": "mmap+mlock"}


@dataclass(frozen=True)
class TuneFacts:
    """What decides which settings are worth a try."""

    profile: Profile
    cores: int
    hardware_threads: int
    on_gpu: bool
    has_experts: bool
    prompt_tokens: int
    gpus: int = 1
    has_mtp_head: bool = False
    ram_to_spare: bool = True  # beside all of the weights that are in RAM

    @property
    def values(self) -> Values:
        """The values that the profile comes to."""
        profile = self.profile
        return {
            "threads": self.cores if profile.threads == "auto" else profile.threads,
            "threads_batch": profile.threads_batch,
            "batch": profile.batch or Arguments.batch,
            "ubatch": profile.ubatch or Arguments.ubatch,
            "flash_attention": profile.flash_attention or "auto",
            "experts": profile.experts,
            "expert_cache": profile.expert_cache or 0,
            "load_mode": profile.load_mode or "mmap",
            "split_mode": profile.split_mode or "layer",
            "gpu_sampling": profile.gpu_sampling,
            "draft": profile.draft and profile.draft.model_dump(exclude_none=True),
            "draft.n_max": profile.draft and profile.draft.n_max,
        }


@dataclass(frozen=True)
class Placement:
    """Where a trial's weights went."""

    cpu_expert_layers: int | None = None  # what `experts: auto` came to
    all_on_gpu: bool = False  # but for about as much as the embeddings, which always stay in RAM
    expert_room_mib: int = 0  # the GPU memory that all else leaves for experts, or for their cache


@dataclass(frozen=True)
class Best:
    """The settings that are the best so far."""

    values: Values
    placement: Placement

    @property
    def experts(self) -> int | str | None:
        """The value of `experts`, or what `auto` came to."""
        experts: int | str | None = self.values["experts"]
        placed = self.placement.cpu_expert_layers
        return placed if experts == "auto" and placed is not None else experts


@dataclass(frozen=True)
class Tunable:
    name: str
    flags: str  # any of these in `extra_args` has the last word, and leaves nothing to tune
    steps: Callable[[TuneFacts, Best], Iterable[Values]]
    # What it replaces adapts to the card, and is not given up on one reading.
    needs_reruns: bool = False
    depends_on_text: bool = False  # it gains more, the more the answers repeat themselves


def _threads(facts: TuneFacts, at: Best) -> Iterable[Values]:
    cores = facts.cores
    # Generation is bound by memory, and often peaks before all cores are used.
    for count in (cores, cores // 2, cores * 3 // 4, cores - 1, facts.hardware_threads):
        if count:
            yield {"threads": count}


def _prompt_threads(facts: TuneFacts, at: Best) -> Iterable[Values]:
    now = at.values["threads_batch"]
    for count in (facts.cores, facts.hardware_threads):
        if count != (at.values["threads"] if now == "auto" else now):
            yield {"threads_batch": count}


def _ubatch(facts: TuneFacts, at: Best) -> Iterable[Values]:
    now = min(at.values["ubatch"], at.values["batch"])
    for size in (now * 2, now * 4, now // 2):
        # An image must fit in one ubatch, so a smaller one may fail on a larger image than ours.
        too_small = size < (now if facts.profile.mmproj else _SMALLEST_UBATCH)
        if not too_small and _prompt_fills(size, now, facts):
            yield {"ubatch": size, "batch": max(size, at.values["batch"])}


def _batch(facts: TuneFacts, at: Best) -> Iterable[Values]:
    now = at.values["batch"]
    for size in (now * 2, now // 2):
        too_small = size < (now if facts.profile.mmproj else at.values["ubatch"])
        if not too_small and _prompt_fills(size, now, facts):
            yield {"batch": size}


def _prompt_fills(size: int, now: int, facts: TuneFacts) -> bool:
    """Whether our prompt is long enough to fill the larger of the two sizes more than half."""
    return max(size, now) < 2 * facts.prompt_tokens * 0.9


def _flash_attention(facts: TuneFacts, at: Best) -> Iterable[Values]:
    if at.values["flash_attention"] == "off":
        yield {"flash_attention": "on"}
    elif facts.profile.cache_type_v in (None, "f32", "f16", "bf16"):
        yield {"flash_attention": "off"}


def _speculation(facts: TuneFacts, at: Best) -> Iterable[Values]:
    own = facts.profile.draft
    # With experts in RAM each drafted token is dear, so a short draft may win if a long loses.
    by_head = [{"type": "mtp", "n_max": n} for n in (1, 3) if facts.has_mtp_head]
    for draft in (None, *by_head, {"type": "ngram"}):
        if not (own and draft and own.type == draft["type"]):
            # A length that was found for the profile's own draft goes with it.
            length = facts.values["draft.n_max"]
            # A draft is checked by the CPU's sampler.
            sampling = None if draft else facts.values["gpu_sampling"]
            yield {"draft": draft, "draft.n_max": length, "gpu_sampling": sampling}


def _draft_length(facts: TuneFacts, at: Best) -> Iterable[Values]:
    keys = at.values["draft"]
    if not keys or (draft := Draft(**keys)).type == "ngram":  # whose length has other flags
        return
    own = keys == facts.values["draft"]
    now = (at.values["draft.n_max"] if own else draft.n_max) or Arguments.draft_tokens
    for length in (now + 1, now - 1, now * 2, now // 2):
        if length >= (draft.n_min or 1):
            yield {"draft.n_max": length} if own else {"draft": keys | {"n_max": length}}


def _load_mode(facts: TuneFacts, at: Best) -> Iterable[Values]:
    """Weights that are not mapped are pinned, and a GPU then borrows them faster."""
    now = at.values["load_mode"]
    if _in_ram(facts, at) and (now in _MAPPED or facts.ram_to_spare):
        yield {"load_mode": (_MAPPED | _UNMAPPED)[now]}


def _expert_cache(facts: TuneFacts, at: Best) -> Iterable[Values]:
    """It takes the room of whole layers of experts, which `auto` then moves to RAM."""
    if facts.has_experts and _in_ram(facts, at):
        steps = at.placement.expert_room_mib // _CACHE_STEP_MIB
        sizes = [n * _CACHE_STEP_MIB for n in (steps, steps // 2) if n > 0]
        for size in (*sizes, 0) if at.values["expert_cache"] else sizes:
            yield {"expert_cache": size, "experts": "auto"}


def _split_mode(facts: TuneFacts, at: Best) -> Iterable[Values]:
    """`row` is left out, as recent builds can't run it on CUDA."""
    if facts.gpus < 2:
        return
    yield {"split_mode": "layer"}
    if not _in_ram(facts, at):
        # There is no estimate for `tensor`, with which `auto` would leave every expert in RAM.
        whole = {"experts": "gpu"} if at.values["experts"] == "auto" else {}
        yield from ({"split_mode": mode, **whole} for mode in ("tensor", "none"))


def _in_ram(facts: TuneFacts, at: Best) -> bool:
    """Whether some of the layers' weights are in RAM."""
    experts = facts.has_experts and at.experts not in (None, "gpu", 0)
    return experts or not at.placement.all_on_gpu


def _automatic_experts(facts: TuneFacts, at: Best) -> Iterable[Values]:
    if facts.on_gpu and facts.has_experts:
        yield {"experts": "auto"}


def _expert_layers(facts: TuneFacts, at: Best) -> Iterable[Values]:
    if facts.on_gpu and facts.has_experts and isinstance(now := at.experts, int):
        yield from ({"experts": count} for count in (now - 1, now - 2) if count >= 0)


_THREADS = (
    Tunable("threads", "-t --threads", _threads),
    Tunable("threads for prompts", "-tb --threads-batch", _prompt_threads),
)
_BATCHES = (
    Tunable("ubatch", "-b --batch-size -ub --ubatch-size", _ubatch),
    Tunable("batch", "-b --batch-size -ub --ubatch-size", _batch),
)
_FLASH = Tunable("flash attention", "-fa --flash-attn -ctv --cache-type-v", _flash_attention)
_DRAFTS = (
    Tunable("speculation", "--spec-type --spec-default", _speculation, depends_on_text=True),
    Tunable("draft length", "--spec-draft-n-max --draft-max", _draft_length, depends_on_text=True),
)
_LOADING = "-lm --load-mode --mmap --no-mmap --mlock -dio --direct-io"
_LOAD_MODE = Tunable("load mode", _LOADING, _load_mode)
_PLACING = "-ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe"
# The likeliest gains first, since the budget may end the search. A fixed number of expert layers
# comes last: it would not make room for a larger ubatch.
_ON_CPU = (*_THREADS, *_DRAFTS, _FLASH, *_BATCHES, _LOAD_MODE)
_ON_GPU = (
    Tunable("expert placement", _PLACING, _automatic_experts),
    _LOAD_MODE,
    *_DRAFTS,
    *_BATCHES,
    Tunable("expert cache", f"--moe-cache-mib {_PLACING}", _expert_cache, depends_on_text=True),
    Tunable("split mode", "-sm --split-mode -ts --tensor-split -mg --main-gpu", _split_mode),
    *_THREADS,
    _FLASH,
    Tunable("expert layers", _PLACING, _expert_layers, needs_reruns=True),
)


def tunables_for(facts: TuneFacts) -> tuple[list[Tunable], list[Tunable]]:
    """The settings to search, in order, and those that `extra_args` fixes."""
    given = {arg.replace("_", "-") for arg in facts.profile.extra_args}
    tunables = _ON_GPU if facts.on_gpu else _ON_CPU
    held = [tunable for tunable in tunables if given & set(tunable.flags.split())]
    return [tunable for tunable in tunables if tunable not in held], held


def as_overrides(changes: Values) -> list[str]:
    return [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in changes.items()]
