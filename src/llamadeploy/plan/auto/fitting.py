"""Trying values on the estimator, for the searches that choose them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from llamadeploy.plan.auto import rules
from llamadeploy.plan.auto.request import Request, Values
from llamadeploy.plan.memory.arguments import Arguments, read_arguments
from llamadeploy.plan.memory.assess import loaded_by
from llamadeploy.plan.memory.capacity import Pool
from llamadeploy.plan.memory.placement import first_good, place_experts, placed, running_in


@dataclass(frozen=True)
class Fitting:
    request: Request
    yielding: bool = False  # the profile's wishes may give way

    def may_set(self, key: str) -> bool:
        return self.request.is_open(key) if self.yielding else self.request.is_unset(key)

    def only_open(self, **values: object) -> Values:
        return {key: value for key, value in values.items() if self.may_set(key)}

    @cached_property
    def given(self) -> Arguments:
        return read_arguments(self.request.profile)

    @cached_property
    def base(self) -> Values:
        """What every search starts from: all on the GPU, and placed by us, not by `--fit`."""
        request, capacity = self.request, self.request.capacity
        if not capacity.cards:
            return {}
        keys = {"fit": False, "gpu_layers": "all"}
        if capacity.dedicated and request.models.most_cpu_layers and not request.overrides_experts:
            keys["experts"] = "auto"
        return {key: value for key, value in keys.items() if request.is_unset(key)}

    @cached_property
    def movable_layers(self) -> int:
        """How many layers' experts we may move to the RAM."""
        ours = self.request.applied(self.base).experts == "auto"
        return (
            self.request.models.most_cpu_layers if ours and self.request.capacity.dedicated else 0
        )

    def arguments(self, values: Values, cpu_layers: int = 0) -> Arguments:
        """llama-server's view of these values, with that many layers' experts in RAM."""
        request = self.request
        profile, models = loaded_by(request.applied(self.base | values), request.models)
        if profile.experts == "auto":
            profile = placed(profile, cpu_layers, models, request.capacity)
        return read_arguments(profile)

    def pools(self, values: Values, cpu_layers: int = 0) -> list[Pool]:
        _, models = loaded_by(self.request.applied(values), self.request.models)
        return running_in(models, self.arguments(values, cpu_layers), self.request.capacity)

    def fits(self, values: Values, cpu_layers: int = 0) -> bool:
        return all(pool.leaves_margin for pool in self.pools(values, cpu_layers))

    def fewest_cpu_layers(self, values: Values) -> int:
        profile, models = loaded_by(self.request.applied(self.base | values), self.request.models)
        return self.movable_layers and (place_experts(profile, models, self.request.capacity) or 0)

    def growing_from(
        self, start: Values, cpu_layers: int = 0, share: float = 1
    ) -> Callable[[Values], bool]:
        """A test of whether more values take at most a share of what `start` leaves spare."""
        share *= self.request.share
        share *= 1 if self.request.capacity.dedicated else rules.GROWTH_IN_RAM
        kept = [(pool.spare_mib or 0) * (1 - share) for pool in self.pools(start, cpu_layers)]

        def affordable(more: Values) -> bool:
            pools = zip(self.pools(start | more, cpu_layers), kept, strict=True)
            return all(pool.leaves_margin and (pool.spare_mib or 0) >= mib for pool, mib in pools)

        return affordable

    def with_fewer_layers(self, values: Values) -> Values:
        """The last resort, for values that don't fit: whole layers in RAM."""
        if not (self.request.capacity.dedicated and self.may_set("gpu_layers")):
            return values
        most = min(len(self.request.models.model.layers), self.given.gpu_layers or 2**31)
        count = first_good(
            range(most, 0, -1), lambda n: self.fits(values | {"gpu_layers": n}, self.movable_layers)
        )
        return values | {"gpu_layers": count}


def lengths_between(longest: int, shortest: int, step: int = rules.CONTEXT_STEP) -> Sequence[int]:
    """Both ends, and the round numbers between them, longest first."""
    return [longest, *range((longest - 1) // step * step, shortest, -step), shortest]
