"""An assessment in words."""

from collections.abc import Sequence

from llamadeploy.plan.memory.advice import Suggestion, cache_limits
from llamadeploy.plan.memory.assess import FIT_MARGIN, Assessment


def shortfall(assessment: Assessment) -> str:
    """What is lacking, for an assessment whose verdict is not `fits`."""
    pool = assessment.short[0]
    what = f"on {pool.name}" if pool.on_gpu else f"of {pool.name}"
    text = f"It needs about {pool.needed_mib:,} MiB {what}, and {pool.free_mib:,} MiB is free."
    if pool.on_gpu and FIT_MARGIN in assessment.estimate.parts:
        margin = assessment.arguments.fit_target
        text += (
            f" That counts {margin:,} MiB that llama.cpp keeps free while `gpu_layers` is unset."
        )
    if pool.verdict == "over" and pool.droppable_mib:
        text += " Short of RAM, it reads its weights from disk as it runs, or is killed."
    return text


def remedy(assessment: Assessment, suggestions: Sequence[Suggestion]) -> str:
    if not suggestions:
        return "Take a smaller quant or model, or stop what else holds memory."
    gain = "have more room" if assessment.fits else "fit"
    return f"It would {gain} with {', or with '.join(map(str, suggestions))}."


def growth(assessment: Assessment) -> str | None:
    """A warning, if what fills up over time can outgrow the RAM."""
    found, spare = assessment.estimate, assessment.pools[-1].spare_mib
    prompts, checkpoints = found.prompt_cache_mib, found.checkpoints_mib
    limits = [f"--set {key}={value}" for key, value in cache_limits(assessment).items()]
    if not limits or spare is None or spare < 0:
        return None
    names = ["prompt cache"] * (prompts != 0) + ["context checkpoints"] * bool(checkpoints)
    most = "without limit" if prompts is None else f"to {prompts + checkpoints:,} MiB"
    return (
        f"In use, the {' and '.join(names)} can grow {most}, and {spare:,} MiB of RAM is spare. "
        f"To bound that, pass {' '.join(limits)}."
    )
