"""From samples to the figures that are reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from statistics import median

from pydantic import BaseModel

from llamadeploy.errors import Failure
from llamadeploy.ops.bench.chat import Sample
from llamadeploy.ops.bench.slow.finding import Finding


@dataclass(frozen=True)
class TimedRun:
    """One request from each client, sent at once."""

    samples: Sequence[Sample]
    seconds: float


class Spread(BaseModel):
    min: float
    max: float


class Cycle(BaseModel):
    p50: float
    p95: float


class Memory(BaseModel):
    ram_mib: int
    gpu_mib: int | None


class Figures(BaseModel):
    """What `bench` reports: medians over the requests."""

    url: str
    model: str | None
    generation_tok_s: float
    prompt_tok_s: float
    ttft_ms: float
    total_tok_s: float  # all clients' tokens over a run's whole time, prompts included
    spread: dict[str, Spread]
    cycle_ms: Cycle | None
    draft_acceptance: float | None
    peak_memory: Memory | None = None
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    tokens_estimated: bool
    runs: int
    clients: int
    findings: tuple[Finding, ...] = ()  # why it is slow


def summarise(
    runs: Sequence[TimedRun], url: str, model: str | None, *, assumed_prompt: int, cycles: bool
) -> Figures:
    """The figures of some runs. `assumed_prompt` stands in if the server counts no tokens."""
    samples = [sample for run in runs for sample in run.samples]
    read = [(s.prompt_tokens or assumed_prompt) - s.cached_tokens for s in samples]
    series = {
        "generation_tok_s": [speed for s in samples if (speed := s.generation_tok_s)],
        "prompt_tok_s": [count / s.first_s for count, s in zip(read, samples, strict=True)],
        "ttft_ms": [s.first_s * 1000 for s in samples],
        "total_tok_s": [sum(s.tokens for s in run.samples) / run.seconds for run in runs],
    }
    if not series["generation_tok_s"]:
        message = "Every answer came in one piece or none, so its pace can't be timed."
        fix = "Ask for more --tokens, and go past any proxy that buffers streams."
        raise Failure("unmeasurable", message, fix)
    whole = [s.last_s * 1000 for s in samples]
    cycle = Cycle(p50=round(median(whole), 1), p95=round(_percentile(whole, 95), 1))
    drafted = sum(s.drafted for s in samples)
    return Figures(
        url=url,
        model=model,
        **{name: round(median(values), 2) for name, values in series.items()},
        spread={n: Spread(min=round(min(v), 2), max=round(max(v), 2)) for n, v in series.items()},
        cycle_ms=cycle if cycles else None,
        draft_acceptance=round(sum(s.accepted for s in samples) / drafted, 3) if drafted else None,
        prompt_tokens=round(median(s.prompt_tokens or assumed_prompt for s in samples)),
        cached_tokens=round(median(s.cached_tokens for s in samples)),
        tokens=round(median(s.tokens for s in samples)),
        tokens_estimated=not all(s.prompt_tokens for s in samples),
        runs=len(runs),
        clients=len(runs[0].samples),
    )


def _percentile(values: Sequence[float], percent: int) -> float:
    """A percentile by nearest rank, so that it is a value that was seen."""
    return sorted(values)[ceil(len(values) * percent / 100) - 1]
