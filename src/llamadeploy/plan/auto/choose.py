"""From a request to the profile that will run, with its assessment."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from llamadeploy.plan.auto import rules
from llamadeploy.plan.auto.embedding import Embedding
from llamadeploy.plan.auto.generating import Generating
from llamadeploy.plan.auto.request import Request, Values
from llamadeploy.plan.dialect import Dialect
from llamadeploy.plan.flags import PLAIN_FLAGS
from llamadeploy.plan.memory.advice import Suggestion, advise, cache_limits
from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.plan.memory.assess import Assessment, assess
from llamadeploy.plan.memory.capacity import Capacity, Card
from llamadeploy.plan.memory.layout import RAM
from llamadeploy.plan.memory.model import EXPERTS, Unknown
from llamadeploy.plan.plan import Device, Footprint
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.weights.header import Header
from llamadeploy.weights.source import Role

# What a build must know for us to choose a key. Where the profile sets one, a lack is an error.
_NEEDS = PLAIN_FLAGS | {
    "fit": "--fit",
    "shared_context": "--kv-unified",
    "draft": "--spec-type=draft-mtp",
    # Older builds have --backend-sampling too, but only those with this flag were measured.
    "gpu_sampling": "--spec-draft-backend-sampling",
}
_POOLED = {1: "embeddings", 2: "embeddings", 3: "embeddings", 4: "rerank"}  # by `pooling_type`


@dataclass(frozen=True)
class Choice:
    request: Request
    values: Values  # those that differ from the request's profile
    assessment: Assessment | None
    unknown: str | None = None  # why there is no assessment

    @property
    def profile(self) -> Profile:
        """The profile to run, with a concrete `experts`."""
        if self.assessment:
            return self.assessment.profile
        profile = self.request.applied(self.values)
        if profile.experts != "auto":
            return profile
        # An unset context is left for llama.cpp to cut.
        unfit = self.request.capacity.cards and profile.fit is None and profile.context is not None
        return profile.model_copy(update={"experts": "cpu", "fit": False if unfit else profile.fit})

    def profile_for(self, dialect: Dialect) -> Profile:
        """The same, less what we chose and that build lacks."""
        lacking = [key for key in self.values if not dialect.knows(_NEEDS.get(key, "--model"))]
        unset = [key for key in lacking if self.request.is_unset(key)]
        return self.profile.model_copy(update=dict.fromkeys(unset))

    def suggestions(self) -> list[Suggestion]:
        """Changes to the profile that would each give it more room."""
        request, found = self.request, self.assessment
        chosen = request.applied(self.values)
        return advise(chosen, request.models, request.capacity, found) if found else []

    @property
    def growth_mib(self) -> int | None:
        """The RAM that its caches may come to take. None if unknown, or without limit."""
        found = self.assessment.estimate if self.assessment else None
        if not found or found.prompt_cache_mib is None:
            return None
        return found.prompt_cache_mib + found.checkpoints_mib

    @property
    def footprint(self) -> Footprint | None:
        if not self.assessment:
            return None
        split_by_us = self.profile.extra_args != self.request.profile.extra_args
        split = self.assessment.arguments.tensor_split if split_by_us else ()
        return Footprint(
            tensor_split=tuple(map(int, split)),
            gpu_mib=self.assessment.estimate.gpu_mib,
            ram_mib=self.assessment.estimate.ram_mib,
            cpu_expert_layers=self.assessment.cpu_expert_layers,
            chosen=self.values,
            refused=self.assessment.verdict == "refused",
            movable_mib=self._movable_mib(self.assessment.cpu_expert_layers),
            basis=self.request.basis,
            correction_mib=sum(card.error_mib for card in self.request.capacity.cards),
        )

    def _movable_mib(self, cpu_layers: int | None) -> int:
        if cpu_layers is None or not self.request.capacity.dedicated:
            return 0
        model = self.request.models.model
        on_gpu = [model.layers[n].tensors for n in model.trunk if n >= cpu_layers]
        return sum(t[name] for t in on_gpu for name in t if re.search(EXPERTS, name)) >> 20


def choose(request: Request) -> Choice:
    """Choose what the profile leaves unset, and let its wishes give way where they don't fit."""
    if not request.profile.auto:
        return _assessed(request, {})
    values = _by_kind(request) | _too_small_for_agents(request)
    for_use = replace(request, profile=request.applied(values))
    try:
        values |= _unestimated(for_use) if left_to_llama(for_use) else _searched(for_use)
    except Unknown:
        values |= _unestimated(for_use)
    if request.capacity.cores and request.is_unset("threads"):
        values["threads"] = request.capacity.cores
    return _assessed(request, _without_defaults(request, values))


def choose_unseen(
    loaded: Loaded, device: Device, headers: Mapping[Role, Sequence[Header]]
) -> Choice:
    """Choose for a machine whose memory we can't see, with such headers as there are."""
    cards = (Card("the GPU", 0, 0),) * (device.count or 1) if device.is_gpu else ()
    return choose(Request(loaded.profile, Capacity(cards, 0, 0), headers, wishes=loaded.wishes))


def recall(request: Request, earlier: Footprint) -> Choice:
    """The choice that was made before, for the same request."""
    return _assessed(request, dict(earlier.chosen), earlier)


def smaller(choice: Choice, *, on_gpu: bool, share: float) -> Choice:
    """Choose again, as if only that share of the memory that it was to take were free."""
    if not choice.assessment:
        return choice
    room, (*on_cards, in_ram) = choice.request.capacity, choice.assessment.pools
    if on_gpu and room.dedicated:
        cards = [
            replace(card, free_mib=min(card.free_mib, int(pool.needed_mib * share)))
            for card, pool in zip(room.cards, on_cards, strict=True)
        ]
        room = replace(room, cards=tuple(cards))
    else:
        room = replace(room, free_ram_mib=min(room.free_ram_mib, int(in_ram.needed_mib * share)))
    return choose(replace(choice.request, capacity=room))


def _assessed(request: Request, values: Values, earlier: Footprint | None = None) -> Choice:
    try:
        found = assess(request.applied(values), request.models, request.capacity, earlier)
    except Unknown as unknown:
        return Choice(request, values, None, str(unknown))
    return Choice(request, values, found)


def _by_kind(request: Request) -> Values:
    """`use`, if the header shows that the model embeds or reranks."""
    header = request.header
    if not header or request.names_its_use or request.in_arguments("use"):
        return {}
    pooling = header.parameter("pooling_type")
    use = _POOLED.get(pooling) if isinstance(pooling, int) else None
    if any(tensor.name in ("cls.weight", "cls.output.weight") for tensor in header.tensors):
        use = "rerank"
    elif header.parameter("attention.causal") is False and "bert" in header.architecture:
        use = use or "embeddings"
    return {"use": use} if use else {}


def _too_small_for_agents(request: Request) -> Values:
    """Unset a built-in's context and slots, where they were meant for chat."""
    profile = request.profile
    slot = (profile.context or 2**31) // (profile.parallel or 1)
    if profile.purpose != "agent" or slot >= rules.CONTEXT["agent"][0]:
        return {}
    keys = ("context",) if profile.parallel == 1 else ("context", "parallel")
    return {key: None for key in keys if request.is_wish(key)}


def left_to_llama(request: Request) -> bool:
    """Whether llama.cpp's --fit is to size it. Odd `extra_args` raise Unknown."""
    profile = request.profile
    asked = profile.fit or profile.fit_context or profile.gpu_layers == "auto"
    in_flags = any(map(request.in_arguments, ("fit", "fit_target", "fit_context")))
    return bool(asked) or (in_flags and Generating(request).given.fit) or not request.capacity.known


def _unestimated(request: Request) -> Values:
    """What can be chosen with no estimate. llama.cpp's --fit does the rest, down to a floor."""
    profile, room = request.profile, request.capacity
    if not profile.generates or request.in_arguments("use"):
        with suppress(Unknown):
            return Embedding(request).sized(rules.EMBEDDING_LENGTH_UNESTIMATED)
        return {}
    values: Values = {}
    aim = rules.CONTEXT[profile.purpose][0]
    # With no --fit, an unset context is the model's whole length.
    if profile.split_mode == "tensor" or (profile.fit is False and "context" in request.wishes):
        values["context"] = aim * (profile.parallel or 1)
    elif request.is_unset("context") and profile.fit is not False:
        values["fit_context"] = aim
    size = sum(header.file_size for header in request.headers.get("model", ())) >> 20
    has_experts = request.header and request.header.parameter("expert_count")
    if has_experts and room.dedicated and 0 < sum(card.total_mib for card in room.cards) < size:
        values["ubatch"] = rules.UBATCHES[0]
        if profile.split_mode in ("row", "tensor"):  # in which --fit moves no weights
            values["experts"] = "cpu"
        if size < room.total_ram_mib * 0.75:
            values["load_mode"] = rules.LOAD_MODE_BESIDE_CARD
    return {key: value for key, value in values.items() if request.is_unset(key)}


def _searched(request: Request) -> Values:
    generates = request.profile.generates and not Generating(request).given.embeddings
    kind = Generating if generates else Embedding
    values = kind(request).search()
    found = _assessed(request, values).assessment
    if found and request.wishes and _falls_short(found, values):
        values = kind(request, yielding=True).search()
        found = _assessed(request, values).assessment
    if not found:
        return values
    values |= _load_mode(request, found)
    if generates:
        values |= _gpu_sampling(request, found) | _caches(request, values, found)
    return values


def _falls_short(found: Assessment, values: Values) -> bool:
    """Whether the memory that it runs in is too small. The RAM beside a card gains nothing."""
    pools = found.pools[:-1] or found.pools
    over = any(pool.verdict in ("over", "refused") for pool in pools)
    return over or isinstance(values.get("gpu_layers"), int)


def _load_mode(request: Request, found: Assessment) -> Values:
    in_ram = _weights_in_ram(request, found)
    wanted = request.capacity.dedicated and in_ram and found.pools[-1].leaves_margin
    open_ = request.is_unset("load_mode")
    return {"load_mode": rules.LOAD_MODE_BESIDE_CARD} if wanted and open_ else {}


def _gpu_sampling(request: Request, found: Assessment) -> Values:
    """For chat alone: an agent's requests bring grammars, for which llama.cpp turns it off."""
    room, profile = request.capacity, found.profile
    wanted = profile.purpose == "chat" and room.dedicated and len(room.cards) == 1
    plain = not (profile.draft or request.in_arguments("draft"))
    return {"gpu_sampling": True} if wanted and plain and request.is_unset("gpu_sampling") else {}


def _caches(request: Request, values: Values, found: Assessment) -> Values:
    """The prompt cache and the checkpoints: what the use needs, within the spare RAM."""
    wanted: Values = {}
    if request.is_unset("cache_ram") and found.profile.purpose == "agent":
        cache = found.estimate.parts.get("KV cache")
        slot = (cache.total() >> 20) // found.arguments.streams if cache else 0
        wanted["cache_ram"] = max(Arguments.cache_ram, rules.AGENT_CACHED_SLOTS * slot)
    elif request.is_unset("cache_ram") and _slots_hold_chats(request, values, found):
        wanted["cache_ram"] = 0
    if wanted:
        found = _assessed(request, values | wanted).assessment or found
    limits = cache_limits(found, request.share)
    if "context_checkpoints" in limits:
        fewest = min(rules.FEWEST_CHECKPOINTS, found.arguments.context_checkpoints)
        limits["context_checkpoints"] = max(limits["context_checkpoints"], fewest)
    return wanted | {key: value for key, value in limits.items() if request.is_open(key)}


def _slots_hold_chats(request: Request, values: Values, found: Assessment) -> bool:
    slots = values.get("parallel") or 1
    on_gpu = request.capacity.dedicated and not _weights_in_ram(request, found)
    return slots in rules.LARGE_CARD_SLOTS or (slots > 1 and on_gpu and request.models.model.hybrid)


def _weights_in_ram(request: Request, found: Assessment) -> bool:
    return found.estimate.parts["weights"][RAM] > sum(request.models.model.inputs.values())


def _without_defaults(request: Request, values: Mapping[str, object]) -> Values:
    """Leave out what the profile says already, and what llama.cpp does unasked."""
    profile, values = request.profile, dict(values)
    if (values.get("parallel"), values.get("shared_context")) == (rules.SLOTS, True):
        values |= {"parallel": None, "shared_context": None}
    for key in ("batch", "ubatch", "cache_ram", "context_checkpoints"):
        if getattr(profile, key) is None and values.get(key) == getattr(Arguments, key):
            del values[key]
    return {key: value for key, value in values.items() if value != getattr(profile, key)}
