"""Finding the changes to a profile that would make it fit, by trying them on the estimator."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llamadeploy.plan.memory.arguments import CACHE_BYTES
from llamadeploy.plan.memory.assess import Assessment, assess
from llamadeploy.plan.memory.capacity import VERDICTS, Capacity
from llamadeploy.plan.memory.estimate import ModelSet
from llamadeploy.profile.schema import Profile

Change = dict[str, object]
Steps = list[Change]  # ever larger steps of one kind

_CONTEXTS = sorted((size << n for n in range(10) for size in (2048, 3072)), reverse=True)
_UBATCHES = (4096, 2048, 1024, 512, 256, 128)


@dataclass(frozen=True)
class Suggestion:
    change: Change
    outcome: Assessment

    @property
    def options(self) -> list[str]:
        words = {key: "null" if value is None else value for key, value in self.change.items()}
        return [arg for key, word in words.items() for arg in ("--set", f"{key}={word}".lower())]

    def __str__(self) -> str:
        return " ".join(self.options)


def advise(
    profile: Profile, models: ModelSet, capacity: Capacity, now: Assessment
) -> list[Suggestion]:
    """Changes that are each enough alone. Those that cost only speed come first."""
    if now.verdict == "fits":
        return []

    def outcome_of(change: Change) -> Assessment:
        return assess(profile.model_copy(update=change), models, capacity)

    def nearly_full(steps: Steps, below: Change) -> Steps:
        """Of steps that empty the GPUs, those from a tight fit to an easy one."""

        def first(verdicts: Sequence[str]) -> int:
            def reached(step: Change) -> bool:
                pools = outcome_of(below | step).short
                return all(pool.verdict in verdicts for pool in pools if pool.on_gpu)

            return bisect_left(steps, True, key=reached)

        return steps[first(["tight"]) : first([]) + 1]

    def mildest(changes: Iterable[Change]) -> Suggestion | None:
        """The first that leaves room to spare, or else the first that is better than now."""
        barely = None
        for change in changes:
            outcome = outcome_of(change)
            if outcome.verdict == "fits":
                return Suggestion(change, outcome)
            if outcome.fits and VERDICTS.index(outcome.verdict) < VERDICTS.index(now.verdict):
                barely = barely or Suggestion(change, outcome)
        return barely

    experts, ubatch, cache, context, layers = _steps(profile, models, capacity, now)
    found = [mildest(each) for each in (experts, ubatch, *_switches(profile), cache, context)]
    if not any(found):
        found.append(mildest(_together([experts, ubatch[:-2], cache[:1]], context)))
    found.append(mildest(nearly_full(layers, {})))
    if not any(found):
        short = [step for step in context if step["context"] == 8192]
        lighter = [experts, ubatch[:-2], cache[:1], short, *_switches(profile)]
        layers = nearly_full(layers, [{}, *_together(lighter, [])][-1])
        found.append(mildest(_together(lighter, [*context[-4:], *layers])))
    return [suggestion for suggestion in found if suggestion]


def cache_limits(assessment: Assessment, share: float = 1) -> dict[str, int]:
    """The keys that keep what fills up over time within that share of the spare RAM."""
    found, spare = assessment.estimate, assessment.pools[-1].spare_mib
    prompts, checkpoints = found.prompt_cache_mib, found.checkpoints_mib
    if spare is None or (prompts is not None and prompts + checkpoints <= spare * share):
        return {}
    budget, limits = int(max(spare, 0) * share * 3 // 4), {}
    if checkpoints > budget // 2:
        count = assessment.arguments.context_checkpoints
        limits["context_checkpoints"] = count * (budget // 2) // checkpoints
    left = (budget - min(checkpoints, budget // 2)) // 128 * 128
    if prompts is None or prompts > left:
        limits["cache_ram"] = left
    return limits


def _steps(
    profile: Profile, models: ModelSet, capacity: Capacity, now: Assessment
) -> tuple[Steps, Steps, Steps, Steps, Steps]:
    model, arguments = models.model, now.arguments
    separate = capacity.dedicated  # else RAM is no way out
    movable = separate and model.expert_layers and profile.experts != "auto"
    experts: Steps = [{"experts": "auto"}] if movable else []
    # An embedding model's input must fit in one batch.
    sizes = [n for n in _UBATCHES if n < arguments.ubatch and not arguments.embeddings]
    bytes_now = CACHE_BYTES[arguments.cache_type_k] + CACHE_BYTES[arguments.cache_type_v]
    needed: Change = {} if arguments.flash_attention else {"flash_attention": "on"}
    cache: Steps = [
        {"cache_type_k": kind, "cache_type_v": kind, **needed}
        for kind in ("q8_0", "q4_0")
        if 2 * CACHE_BYTES[kind] < bytes_now
    ]
    lengths = [n for n in _CONTEXTS if n < (arguments.context or model.trained_context)]
    counts = range(len(model.layers), 0, -1) if separate else ()
    return (
        experts,
        [{"ubatch": n} for n in sizes],
        cache,
        [{"context": n} for n in lengths],
        [{"gpu_layers": n} for n in ("all", *counts) if separate],
    )


def _switches(profile: Profile) -> list[Steps]:
    offered: list[tuple[object, Change]] = [
        (profile.flash_attention == "off", {"flash_attention": "on"}),
        (profile.draft, {"draft": None}),
        (profile.parallel != 1, {"parallel": 1}),
    ]
    return [[change] for applies, change in offered if applies]


def _together(first: Sequence[Steps], then: Steps) -> Iterable[Change]:
    """The last step of each of `first`, combined, and on top of them all each step of `then`."""
    combined: Change = {}
    for steps in filter(None, first):
        combined = combined | steps[-1]
        yield combined
    for step in then:
        yield combined | step
