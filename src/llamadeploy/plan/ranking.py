"""Which of several models or quants is the best for a machine. docs/profiles.md has the rules."""

from dataclasses import dataclass
from math import inf, prod
from typing import Literal

from llamadeploy.plan.auto import explain, rules, speed
from llamadeploy.plan.auto.choose import Choice
from llamadeploy.plan.memory.assess import Assessment
from llamadeploy.plan.memory.capacity import Capacity
from llamadeploy.plan.memory.model import Model

# Where the weights go. `split` leaves whole layers on the CPU, which slows every token the most.
Placement = Literal["gpu", "experts in RAM", "split", "cpu"]

# Bits for each weight, over the whole file. From llama-quantize's table for an 8B model, IQ1_M has
# 2.1, IQ2_XXS 2.4, Q3_K_M 4.0, IQ4_XS 4.5, Q4_K_M 4.9 and Q8_0 8.5.
_USABLE_BITS = 2.2
_SOUND_BITS = 4.2
_THRIFTY_BITS = 4.9
_LOSSLESS_BITS = 8.4
# Tokens a second.
_BEARABLE = 5
_QUICK = 20
_STARTER_PARAMETERS = 10**9  # a smaller model is only for trying a machine out
_WEIGHTS_SHARE = 0.75  # of a memory, that the weights of a model with no estimate may take


@dataclass(frozen=True)
class Outlook:
    """How a model would run on a machine. What can't be estimated is None."""

    size: int  # of the model's own files
    parameters: int
    fits: bool | None
    placement: Placement | None
    wanted_context: int  # for its use
    context: int | None = None  # a slot's
    trained_context: int | None = None
    tok_s: float | None = None
    tight: bool = False
    named_bits: int | None = None  # the 3 of Q3_K_L
    old_kind: bool = False  # of quant, which is worse than another of its size

    @property
    def bits(self) -> float:
        return self.size * 8 / max(self.parameters, 1)

    @property
    def is_sound(self) -> bool:
        """Whether it loses little. A large vocabulary, kept finer, can hide a coarse quant."""
        return self.bits >= _SOUND_BITS and (self.named_bits or 4) >= 4

    def has_context(self, tokens: int) -> bool:
        return self.context is None or self.context >= tokens

    def has_speed(self, tok_s: float) -> bool:
        return self.placement == "gpu" if self.tok_s is None else self.tok_s >= tok_s


def outlook_of(choice: Choice, size: int = 0) -> Outlook:
    """Judge the planner's choice for a model. Its `size` is by default that of its tensors."""
    request, found = choice.request, choice.assessment
    tensors = [tensor for shard in request.headers["model"] for tensor in shard.tensors]
    size = size or sum(tensor.size for tensor in tensors)
    parameters = sum(prod(tensor.shape) for tensor in tensors)
    room, profile = request.capacity, choice.profile
    wanted = rules.CONTEXT[profile.purpose][0] if profile.generates else rules.EMBEDDING_LENGTHS[-1]
    if not room.known:
        return Outlook(size, parameters, None, None, wanted)
    if not found:
        has_experts = bool(request.header and request.header.parameter("expert_count"))
        placement = _placement_by_size(size >> 20, room, has_experts)
        return Outlook(size, parameters, None if placement else False, placement, wanted)
    model = request.models.model
    if not found.fits:
        return Outlook(size, parameters, False, None, wanted)
    return Outlook(
        size,
        parameters,
        True,
        _placement(found, model, room),
        wanted,
        context=explain.slot_context(choice),
        trained_context=model.trained_context,
        tok_s=speed.tokens_per_second(model, found.arguments, room) if profile.generates else None,
        tight=found.verdict == "tight",
    )


def _placement(found: Assessment, model: Model, room: Capacity) -> Placement:
    layers = found.arguments.gpu_layers
    if not room.cards:
        return "cpu"
    if layers is not None and layers <= len(model.layers):
        return "split"
    return "experts in RAM" if model.experts and found.arguments.overrides else "gpu"


def _placement_by_size(mib: int, room: Capacity, has_experts: bool) -> Placement | None:
    needed = mib / _WEIGHTS_SHARE
    if not room.dedicated:
        return None if needed > room.free_ram_mib else "gpu" if room.cards else "cpu"
    if needed <= room.free_gpu_mib:
        return "gpu"
    if room.total_ram_mib and needed > room.free_gpu_mib + room.free_ram_mib:
        return None
    return "experts in RAM" if has_experts else "split"


def _quant_merits(outlook: Outlook) -> dict[str, float]:
    """What counts for a quant, the weightiest first, each named by what it is to lack it."""
    wanted = min(outlook.wanted_context, outlook.trained_context or outlook.wanted_context)
    # More bits are free only while no weight is read from RAM, or the model is small.
    ample = outlook.placement in ("gpu", "cpu") and outlook.has_speed(_QUICK)
    bits = min(outlook.bits, _LOSSLESS_BITS)
    return {
        "does not fit": outlook.fits is not False,
        "has too few bits to be of use": bits >= _USABLE_BITS,
        "would leave layers on the CPU": outlook.placement != "split",
        "would leave too little room for context": outlook.has_context(wanted // 2),
        "has too few bits": inf if outlook.is_sound else bits,
        "would only just fit": not outlook.tight,
        "would leave less room for context": outlook.has_context(wanted),
        "would leave experts in RAM": outlook.placement != "experts in RAM",
        "is of an older kind": not outlook.old_kind,
        "would be slower, for little gain": bits if ample else -abs(bits - _THRIFTY_BITS),
        "is larger, for no real gain": -outlook.size,
    }


def quant_merit(outlook: Outlook) -> tuple[float, ...]:
    """A key that is greatest for the best quant of a model, or else the nearest to fitting."""
    if outlook.fits is False:
        return (False, -outlook.size)
    return tuple(_quant_merits(outlook).values())


def model_merit(outlook: Outlook) -> tuple[float, ...]:
    """The same for different models: the largest that runs well. Size stands in for skill."""
    if outlook.fits is False:
        return quant_merit(outlook)
    return (
        True,
        outlook.parameters >= _STARTER_PARAMETERS,
        outlook.has_speed(_BEARABLE),
        outlook.has_context(outlook.wanted_context // 2),
        outlook.parameters,
        *quant_merit(outlook),
    )


def why_not(worse: Outlook, best: Outlook) -> str:
    """The first thing that a quant lacks beside the best one, as a clause to follow its name."""
    theirs, ours = _quant_merits(worse), _quant_merits(best)
    return next((lack for lack in ours if theirs[lack] < ours[lack]), "is no better")
