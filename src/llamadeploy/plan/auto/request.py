"""What the planner is asked, and which keys are its to choose."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llamadeploy.plan.memory.arguments import read_arguments, set_by_arguments
from llamadeploy.plan.memory.capacity import Capacity
from llamadeploy.plan.memory.estimate import ModelSet
from llamadeploy.plan.memory.model import EXPERTS, Unknown
from llamadeploy.profile.schema import Draft, Profile
from llamadeploy.weights.header import Header
from llamadeploy.weights.source import Role

Values = dict[str, Any]  # by profile key, as JSON would hold them

KEYS = (  # those that the planner can choose
    *("use", "context", "parallel", "shared_context", "batch", "ubatch", "cache_type_k"),
    *("cache_type_v", "gpu_layers", "experts", "fit", "fit_context", "load_mode", "threads"),
    *("cache_ram", "context_checkpoints", "draft", "gpu_sampling"),
)
# The fields of Arguments that mean that `extra_args` has decided a key, where the names differ.
_FIELDS = {
    "context": {"context", "slot_limit"},
    "shared_context": {"unified", "parallel"},
    "parallel": {"unified", "parallel", "slot_limit"},
    "draft": {"mtp", "draft_tokens"},
    "use": {"embeddings"},
}


@dataclass(frozen=True)
class Request:
    profile: Profile
    capacity: Capacity
    headers: Mapping[Role, Sequence[Header]] = field(default_factory=dict)  # none, if unseen
    adapters: tuple[Header, ...] = ()
    wishes: frozenset[str] = frozenset()  # keys whose values may give way
    share: float = 1  # of the spare memory, that this model may grow into
    basis: str = ""  # for its Footprint

    @cached_property
    def models(self) -> ModelSet:
        """Raises Unknown."""
        if not self.headers:
            raise Unknown("the model's header was not read")
        return replace(ModelSet.from_headers(self.headers), adapters=self.adapters)

    @property
    def header(self) -> Header | None:
        return self.headers["model"][0] if self.headers else None

    @cached_property
    def _by_arguments(self) -> set[str]:
        fields = set_by_arguments(self.profile)
        return fields | {"experts"} if "overrides" in fields and self.overrides_experts else fields

    @cached_property
    def overrides_experts(self) -> bool:
        """Whether one of the profile's own patterns gives some experts their place."""
        with suppress(Unknown):
            overrides = read_arguments(self.applied({"experts": None})).overrides
            layers = self.models.model.layers
            names = [name for layer in layers for name in layer.tensors if re.search(EXPERTS, name)]
            return any(re.search(pattern, name) for pattern, _ in overrides for name in names)
        return True

    def in_arguments(self, key: str) -> bool:
        """Whether `extra_args` or `env` decides it."""
        return bool(_FIELDS.get(key, {key}) & self._by_arguments)

    @property
    def names_its_use(self) -> bool:
        return bool({"use", "embeddings", "pooling"} & self.profile.model_fields_set)

    def is_unset(self, key: str) -> bool:
        profile = self.profile
        absent = getattr(profile, key) == Profile.model_fields[key].default
        declined = key == "draft" and profile.declines(key)
        return absent and not declined and not self.in_arguments(key)

    def is_wish(self, key: str) -> bool:
        wished = key in self.wishes and getattr(self.profile, key) is not None
        return wished and not self.in_arguments(key)

    def is_open(self, key: str) -> bool:
        return self.is_unset(key) or self.is_wish(key)

    def inputs(self) -> tuple[object, ...]:
        """All of the profile that a choice follows from. A new alias or probe is none of it."""
        profile = self.profile
        keys = [(getattr(profile, key), self.is_unset(key), self.is_wish(key)) for key in KEYS]
        with suppress(Unknown):
            return (
                keys,
                profile.auto,
                profile.experts_margin,
                profile.purpose,
                read_arguments(profile),
            )
        return ()

    def applied(self, values: Values) -> Profile:
        draft = {"draft": Draft(**values["draft"])} if values.get("draft") else {}
        return self.profile.model_copy(update=values | draft)
