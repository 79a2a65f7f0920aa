"""From a profile and a capacity to a placement, an estimate and a verdict."""

from collections import Counter
from dataclasses import dataclass, replace

from llamadeploy.plan.memory.arguments import Arguments, read_arguments
from llamadeploy.plan.memory.capacity import VERDICTS, Capacity, Pool, Verdict
from llamadeploy.plan.memory.estimate import MIB, Estimate, ModelSet, estimate
from llamadeploy.plan.memory.layout import RAM, lay_out
from llamadeploy.plan.memory.placement import after_fit, place_experts, placed
from llamadeploy.plan.plan import Footprint
from llamadeploy.profile.schema import Profile

FIT_MARGIN = "margin of --fit"


@dataclass(frozen=True)
class Assessment:
    profile: Profile  # with a concrete `experts`
    cpu_expert_layers: int | None  # what `experts: auto` came to
    arguments: Arguments  # as they will be after llama.cpp's --fit
    estimate: Estimate
    pools: tuple[Pool, ...]
    short: tuple[Pool, ...]  # those to worry about, the worst first
    adapted: tuple[str, ...]  # what we chose, and what llama.cpp will

    @property
    def verdict(self) -> Verdict:
        return self.short[0].verdict if self.short else "fits"

    @property
    def fits(self) -> bool:
        return self.verdict in ("fits", "tight")


def assess(
    profile: Profile,
    models: ModelSet,
    capacity: Capacity,
    earlier: Footprint | None = None,
) -> Assessment:
    """Place and estimate a profile, as `earlier` was if given. Odd `extra_args` raise Unknown."""
    profile, models = loaded_by(profile, models)
    cpu_layers, final = None, profile
    if profile.experts == "auto":
        cpu_layers = (
            earlier.cpu_expert_layers if earlier else place_experts(profile, models, capacity)
        )
        final = placed(
            profile, cpu_layers, models, capacity, earlier.tensor_split if earlier else ()
        )
    given = read_arguments(final)
    arguments = after_fit(models, given, capacity)
    found = _estimate(models, arguments, given, capacity)
    pools = found.pools(capacity)
    # A GPU that we filled with experts is meant to be nearly full, even if less is free by now.
    filled = cpu_layers is not None and cpu_layers < models.most_cpu_layers
    meant = [pool for pool in pools if filled and pool.on_gpu and pool.verdict == "tight"]
    short = [pool for pool in pools if pool.verdict != "fits" and pool not in meant]
    short.sort(key=lambda pool: VERDICTS.index(pool.verdict), reverse=True)
    adapted = _by_us(profile, final, cpu_layers, models, arguments, capacity)
    adapted += _by_llama(given, arguments, models)
    return Assessment(final, cpu_layers, arguments, found, (*pools,), (*short,), (*adapted,))


def loaded_by(profile: Profile, models: ModelSet) -> tuple[Profile, ModelSet]:
    """Leave out the files that the profile does not use, and a draft whose file is gone."""
    if models.draft and not (profile.draft and profile.draft.model):
        models = replace(models, draft=None)
    elif profile.draft and profile.draft.model and not models.draft:
        profile = profile.model_copy(update={"draft": None})
    return profile, models if profile.mmproj else replace(models, projector=None)


def _estimate(
    models: ModelSet, arguments: Arguments, given: Arguments, capacity: Capacity
) -> Estimate:
    if not capacity.cards or arguments.gpu_layers != 0 or given.gpu_layers == 0:
        return estimate(models, arguments, capacity.cards)
    # llama.cpp would leave the GPU unused, which `up` does not accept. Show what that lacks.
    found = estimate(models, replace(arguments, gpu_layers=1), capacity.cards)
    margin = Counter(dict.fromkeys(range(len(capacity.cards)), arguments.fit_target * MIB))
    return replace(found, parts={**found.parts, FIT_MARGIN: margin})


def _by_us(
    profile: Profile,
    final: Profile,
    cpu_layers: int | None,
    models: ModelSet,
    arguments: Arguments,
    capacity: Capacity,
) -> list[str]:
    if profile.experts != "auto" or not (models.most_cpu_layers and capacity.cards):
        return []
    model = models.model
    layout = lay_out(model, arguments, [card.free_mib for card in capacity.cards])
    loaded = [n for n in model.expert_layers if arguments.mtp or n in model.trunk]
    places = [layout.place(f"blk.{n}.ffn_down_exps.weight", layout.layers[n]) for n in loaded]
    chosen = [f"experts: {final.experts}"]
    chosen += ["fit: false"] if profile.fit is None and cpu_layers is not None else []
    chosen += [" ".join(final.extra_args[-2:])] if final.extra_args != profile.extra_args else []
    on_gpu = len(places) - places.count(RAM)
    return [f"The experts of {on_gpu} of {len(places)} layers go on the GPU ({', '.join(chosen)})"]


def _by_llama(given: Arguments, fitted: Arguments, models: ModelSet) -> list[str]:
    changes, layers = [], len(models.model.layers) + 1
    if given.context is None and 0 < (fitted.context or 0) < models.model.trained_context:
        changes.append(f"shorten the context to about {fitted.context} tokens")
    if fitted.overrides != given.overrides:
        changes.append("keep experts on the CPU")
    if given.gpu_layers is None and fitted.gpu_layers not in (None, layers):
        some = f"only about {fitted.gpu_layers}" if fitted.gpu_layers else "none"
        changes.append(f"put {some} of {layers} layers on the GPU")
    return [f"To fit, llama.cpp will {', and '.join(changes)}"] if changes else []
