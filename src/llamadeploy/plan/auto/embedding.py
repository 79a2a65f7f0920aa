"""The sizes for a model that embeds or reranks. A slot's whole context must fit in one batch."""

from dataclasses import dataclass

from llamadeploy.plan.auto import rules
from llamadeploy.plan.auto.fitting import Fitting
from llamadeploy.plan.auto.request import Values

_SLOT_PADDING = 256  # llama.cpp rounds a slot's context up to a multiple of this


@dataclass(frozen=True)
class Embedding(Fitting):
    def search(self) -> Values:
        # Slots that shared a KV cache could fill it between them. An encoder has none.
        cached = not self.request.models.model.encoder and self.may_set("context")
        counts = (rules.SLOTS, 1) if cached and self.may_set("parallel") else (None,)
        options = [self.sized(n, slots) for n in rules.EMBEDDING_LENGTHS for slots in counts]
        if not self.fits(smallest := options[-1], self.movable_layers):
            return self.base | self.with_fewer_layers(smallest)
        affordable = self.growing_from(smallest, self.movable_layers, rules.EMBEDDING_GROWTH)
        return self.base | next(filter(affordable, options))

    def sized(self, length: int, slots: int | None = None) -> Values:
        """The values for inputs of that length, or of the one that the profile has decided."""
        request, given = self.request, self.given
        streams, header = slots or given.streams, request.header
        trained = header.parameter("context_length") if header else None
        trained = trained if isinstance(trained, int) and trained > 0 else 2**31
        if not self.may_set("context"):
            length = (given.context or 0) // streams or (trained if header else length)
            length += -length % _SLOT_PADDING
        else:
            if not self.may_set("ubatch"):
                length = request.profile.ubatch or given.ubatch
            if not self.may_set("batch"):
                length = min(length, given.batch)
            length = max(length - length % _SLOT_PADDING, _SLOT_PADDING)
        length = min(length, trained)
        values = self.only_open(context=length * streams, batch=length, ubatch=length)
        return values | ({"parallel": slots} if slots else {})
