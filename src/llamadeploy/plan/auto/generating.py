"""The sizes for a model that generates: context, slots, batch, cache types and draft.

It finds the best settings that fit with a useful context, then gives the context what is left.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from llamadeploy.plan.auto import rules, speed
from llamadeploy.plan.auto.fitting import Fitting, lengths_between
from llamadeploy.plan.auto.request import Values
from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.plan.memory.model import Model
from llamadeploy.plan.memory.placement import first_good


@dataclass(frozen=True)
class Generating(Fitting):
    def search(self) -> Values:
        for start in self._starts():
            if found := self._best(start):
                return self.base | self._grown(*found)
        return self.base | self.with_fewer_layers(start | self._ladder()[-1])

    @property
    def _model(self) -> Model:
        return self.request.models.model

    # The context to fit first.

    def _starts(self) -> list[Values]:
        """One slot, or the profile's, with ever shorter contexts."""
        slots = {"parallel": 1} if self.may_set("parallel") else {}
        streams = self.arguments(slots).streams
        least = rules.CONTEXT[self.request.profile.purpose][1]
        lengths = [self._floor, max(least // streams, rules.SHORTEST_SLOT)]
        if not self.request.capacity.dedicated:
            lengths.append(max(rules.SHORTEST_IN_RAM // streams, rules.SHORTEST_SLOT))
        totals = dict.fromkeys(min(n * streams, self._longest(streams)) for n in lengths)
        return [slots | {"context": n} for n in totals] if self.may_set("context") else [slots]

    @cached_property
    def _floor(self) -> int:
        return min(rules.CONTEXT[self.request.profile.purpose][0], self._model.trained_context)

    def _longest(self, streams: int) -> int:
        if self.request.is_wish("context") and self.given.context:
            return self.given.context
        longest = min(rules.LONGEST_CONTEXT, self._model.trained_context)
        if not self.request.capacity.dedicated:
            longest = min(longest, rules.LONGEST_IN_RAM * self._floor)
        return longest * streams

    # What gives way for it.

    def _best(self, start: Values) -> tuple[Values, int] | None:
        """The best values that fit, and how many layers' experts that leaves in RAM."""
        ladder, movable = [start | rung for rung in self._ladder()], self.movable_layers
        in_ram = self.request.capacity.dedicated and bool(self.arguments({}).overrides)
        if not (movable or in_ram) or self._keeps_wishes:
            return next(((rung, movable) for rung in ladder if self.fits(rung, movable)), None)
        for rung in ladder[: 1 + len(self._drafts)]:
            if not in_ram and self.fits(rung):
                return rung, 0
        candidates = [start | each for each in self._with_experts_in_ram()]
        found = [(c, self.fewest_cpu_layers(c)) for c in candidates if self.fits(c, movable)]
        return min(found, key=lambda each: self._seconds(*each), default=None)

    @property
    def _keeps_wishes(self) -> bool:
        """A profile that had to give way gets back all it can, before experts get any room."""
        return self.yielding and self.request.is_wish("context")

    def _ladder(self) -> list[Values]:
        """From the best settings to the smallest. Each rung gives up one more thing."""
        large = self.request.capacity.dedicated
        batches = self._batches(rules.UBATCHES if large else (rules.UBATCH_IN_RAM,))
        return [
            *(batches[0] | draft for draft in self._drafts),
            *(batch | self._no_draft for batch in batches),
            *(batches[-1] | self._no_draft | cache for cache in self._small_caches),
        ]

    def _with_experts_in_ram(self) -> Iterator[Values]:
        for cache in ({}, *self._small_caches):
            for batch in self._batches(rules.UBATCHES_WITH_EXPERTS_IN_RAM):
                yield batch | cache | self._no_draft

    def _batches(self, sizes: tuple[int, ...]) -> list[Values]:
        request, given = self.request, self.given
        if not self.may_set("ubatch"):
            # llama.cpp would cut it to the batch's size.
            wanted = self.arguments({"batch": 2**30}).ubatch
            return [{"batch": wanted} if wanted > given.batch and request.is_open("batch") else {}]
        most = max(sizes) if request.is_unset("batch") else given.batch
        most = given.ubatch if request.is_wish("ubatch") else min(most, max(sizes))
        return [
            {"ubatch": n} | ({"batch": n} if n > given.batch else {})
            for n in (most, *(size for size in sizes if size < most))
        ]

    @property
    def _no_draft(self) -> Values:
        return self.only_open(draft=None) if self.request.profile.draft else {}

    @cached_property
    def _drafts(self) -> list[Values]:
        """The values that draft, if that is ours to give up."""
        request, model = self.request, self._model
        if request.profile.draft or not self.may_set("draft"):
            return [{}] if self.may_set("draft") else []
        has_head = model.head and all(model.layers[n].tensors for n in model.head)
        size = sum(sum(layer.tensors.values()) for layer in model.layers) >> 20
        worth_it = model.architecture in rules.MTP_ARCHITECTURES and size >= rules.MTP_SMALLEST_MIB
        whole = request.capacity.cards and not self._partly_in_ram(self.arguments({}))
        draft = {"type": "mtp", "n_max": rules.MTP_TOKENS}
        return [{"draft": draft}] if has_head and worth_it and whole else []

    def _partly_in_ram(self, arguments: Arguments) -> bool:
        return bool(arguments.overrides) or (arguments.gpu_layers or 2**31) <= len(
            self._model.layers
        )

    @cached_property
    def _small_caches(self) -> list[Values]:
        keys, model = ("cache_type_k", "cache_type_v"), self._model
        heads = {layer.query // layer.heads for layer in model.layers if layer.heads}
        possible = (
            self.given.flash_attention
            and model.cuda_flash_attention
            and not model.latent_attention
            and heads <= set(rules.SMALL_CACHE_HEAD_SIZES)
        )
        unset = all(map(self.request.is_unset, keys))
        return [dict.fromkeys(keys, rules.SMALL_CACHE)] if possible and unset else []

    def _seconds(self, values: Values, cpu_layers: int) -> float:
        arguments = self.arguments(values, cpu_layers)
        return speed.typical_seconds(self._model, arguments, self.request.capacity)

    # What the spare memory goes to.

    def _grown(self, values: Values, cpu_layers: int) -> Values:
        if many := self._many_slots(values, cpu_layers):
            return values | many
        longer = self._longer(values, {}, cpu_layers)
        if not self.may_set("parallel"):
            return values | longer
        context = longer.get("context", 0)
        whole = context in (0, self._model.trained_context) or self.request.is_wish("context")
        count = rules.SLOTS if whole else min(max(context // self._floor, 1), rules.SLOTS)
        slots: Values = {"parallel": count, "shared_context": True}
        if self.request.is_wish("parallel"):
            slots = {"parallel": self.request.profile.parallel}
        if slots["parallel"] == 1 or not self.fits(values | slots, cpu_layers):
            return values | longer
        return values | slots | self._longer(values, slots, cpu_layers)

    def _longer(self, values: Values, slots: Values, cpu_layers: int) -> Values:
        if "context" not in values:
            return {}
        streams = self.arguments(values | slots).streams
        affordable = self.growing_from(values | slots, cpu_layers)
        step = rules.CONTEXT_STEP * streams
        lengths = lengths_between(self._longest(streams), values["context"], step)
        return {"context": first_good(lengths, lambda n: affordable({"context": n}))}

    def _many_slots(self, values: Values, cpu_layers: int) -> Values:
        request, arguments = self.request, self.arguments(values, cpu_layers)
        large = request.capacity.dedicated and request.capacity.free_gpu_mib >= rules.LARGE_CARD_MIB
        unset = all(map(request.is_unset, ("context", "parallel", "shared_context")))
        drafts = arguments.mtp or request.profile.draft
        if not (large and unset) or drafts or request.share < 1 or self._partly_in_ram(arguments):
            return {}
        affordable = self.growing_from(values, share=rules.LARGE_CARD_GROWTH)
        lengths = (min(2 * self._floor, self._model.trained_context), self._floor)
        options = (
            {"parallel": count, "context": count * length}
            for count in rules.LARGE_CARD_SLOTS
            for length in lengths
        )
        return next(filter(affordable, options), {})
