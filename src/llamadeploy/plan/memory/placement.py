"""Filling the GPUs: as we do for `experts: auto`, and as llama.cpp does under `--fit`."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from llamadeploy.plan.memory.arguments import Arguments, first_on_cpu, read_arguments
from llamadeploy.plan.memory.capacity import EXPERTS_MARGIN_MIB, Capacity, Card, Pool
from llamadeploy.plan.memory.estimate import ModelSet, estimate, layer_mib
from llamadeploy.profile.schema import Profile


def place_experts(profile: Profile, models: ModelSet, capacity: Capacity) -> int | None:
    """The fewest layers whose experts must stay on the CPU.

    None: there is no choice to make, or llama.cpp's --fit has to shorten an unset context first.
    """
    if not (models.most_cpu_layers and capacity.cards):
        return None
    margin = experts_margin(profile)

    def fits(cpu_layers: int) -> bool:
        arguments = read_arguments(placed(profile, cpu_layers, models, capacity))
        return all(pool.leaves(margin) for pool in running_in(models, arguments, capacity))

    if capacity.shared:  # the CPU's memory is the same, so moving experts there frees nothing
        count, enough = 0, fits(0)
    else:
        count = 0 if fits(0) else first_good(range(1, models.most_cpu_layers + 1), fits)
        enough = fits(count)
    return count if enough or read_arguments(profile).context is not None else None


def experts_margin(profile: Profile) -> int | None:
    if profile.experts_margin is None and profile.auto:
        return EXPERTS_MARGIN_MIB
    return profile.experts_margin


def running_in(models: ModelSet, arguments: Arguments, capacity: Capacity) -> list[Pool]:
    """The pools that the model runs in: each GPU's own memory, or else the RAM."""
    pools = estimate(models, arguments, capacity.cards).pools(capacity)
    return pools[:-1] or pools


def placed(
    profile: Profile,
    cpu_layers: int | None,
    models: ModelSet,
    capacity: Capacity,
    split: Sequence[int] = (),
) -> Profile:
    """The profile with a concrete `experts`. `split` is an earlier one, to be kept."""
    if cpu_layers is None:
        on_cpu = models.most_cpu_layers and not capacity.shared
        return profile.model_copy(update={"experts": "cpu" if on_cpu else "gpu"})
    experts = {0: "gpu", models.most_cpu_layers: "cpu"}.get(cpu_layers, cpu_layers)
    profile = profile.model_copy(update={"experts": experts, "fit": bool(profile.fit)})
    arguments = read_arguments(profile)
    if len(capacity.cards) < 2 or isinstance(experts, str) or _split_by_user(arguments):
        return profile
    # llama.cpp shares out layers by their number, which would give all the heavy ones to one GPU.
    shares = ",".join(map(str, split or _balanced(models, arguments, capacity.cards)))
    return profile.model_copy(
        update={"extra_args": (*profile.extra_args, "--tensor-split", shares)}
    )


def after_fit(models: ModelSet, arguments: Arguments, capacity: Capacity) -> Arguments:
    """About what `--fit` makes of unset values: a shorter context, then fewer weights on a GPU."""
    if not arguments.fit:
        return arguments

    def leaves_margin(candidate: Arguments) -> bool:
        pools = running_in(models, candidate, capacity)
        if not capacity.cards:  # it looks at all the RAM that there is
            pools = [replace(pools[0], free_mib=capacity.total_ram_mib or None)]
        return all(p.spare_mib is None or p.spare_mib >= arguments.fit_target for p in pools)

    if arguments.context is None:
        most, step = models.model.trained_context * arguments.streams, 256 * arguments.streams
        least = min(arguments.fit_context * arguments.streams, most)
        lengths = [*range(most, least, -step)[: 2**16], least]
        length = first_good(lengths, lambda n: leaves_margin(replace(arguments, context=n)))
        arguments = replace(arguments, context=length)
    set_by_user = arguments.gpu_layers is not None or arguments.overrides or arguments.tensor_split
    if set_by_user or not capacity.cards or capacity.shared or leaves_margin(arguments):
        return arguments

    def after_steps(steps: int) -> Arguments:
        """Each step moves a layer's experts to the CPU, or, with none left, a whole layer."""
        layers = len(models.model.layers) + 1 - max(steps - models.most_cpu_layers, 0)
        overrides = first_on_cpu(min(steps, models.most_cpu_layers))
        lighter = replace(arguments, overrides=overrides, gpu_layers=layers)
        if len(capacity.cards) < 2 or _split_by_user(arguments):
            return lighter
        return replace(lighter, tensor_split=_balanced(models, lighter, capacity.cards))

    steps = range(models.most_cpu_layers + len(models.model.layers) + 2)
    return after_steps(first_good(steps, lambda n: leaves_margin(after_steps(n))))


def first_good(steps: Sequence[int], good: Callable[[int], bool]) -> int:
    """The first good step, or else the last. Every step after a good one is taken to be good."""
    return steps[0 if good(steps[0]) else min(bisect_left(steps, True, key=good), len(steps) - 1)]


def _split_by_user(arguments: Arguments) -> bool:
    return bool(arguments.tensor_split) or arguments.split_mode != "layer"


def _balanced(models: ModelSet, arguments: Arguments, cards: Sequence[Card]) -> tuple[int, ...]:
    """The number of layers for each GPU, so that all come out about equally full."""
    sizes = layer_mib(models, arguments, cards[0])
    if arguments.gpu_layers is not None:
        sizes = sizes[max(len(sizes) - arguments.gpu_layers, 0) :]
    even = estimate(models, arguments, cards)
    layered = [even.parts[name] for name in ("weights", "KV cache") if name in even.parts]
    free = [
        max(card.free_mib - even.mib(n) + (sum(part[n] for part in layered) >> 20), 1)
        for n, card in enumerate(cards)
    ]
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    cuts = [bisect_left(middles, sum(sizes) * end / sum(free)) for end in accumulate(free[:-1])]
    return tuple(b - a for a, b in zip([0, *cuts], [*cuts, len(sizes)], strict=True))
