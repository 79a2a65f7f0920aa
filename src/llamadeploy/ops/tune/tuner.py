"""`tune`: stop the deployment, search, save a winner, and restore the deployment."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from math import ceil
from pathlib import Path
from statistics import median
from typing import Any, Literal

from pydantic import BaseModel

from llamadeploy.errors import InvalidInput
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.ops.tune.profiles import Origin, destination, pinned, require_same, save
from llamadeploy.ops.tune.search import (
    OutOfTime,
    Rejected,
    Reruns,
    Search,
    Tried,
    seconds_wanted,
    speeds,
)
from llamadeploy.ops.tune.timing import Goal
from llamadeploy.ops.tune.trial_servers import trial_servers
from llamadeploy.ops.tune.trials import TrialRunner
from llamadeploy.ops.tune.tunables import Values, as_overrides
from llamadeploy.plan.plan import Plan
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter
from llamadeploy.runtime.base import STOP_SECONDS
from llamadeploy.settings import Settings

Verdict = Literal["faster", "nothing-faster", "within-noise", "rejected", "out-of-time"]

_FIGURES = {
    "generation_tok_s": "Generation, tok/s",
    "prompt_tok_s": "Prompt, tok/s",
    "ttft_ms": "First token, ms",
    "turn_ms": "Whole turn, ms",
}

_RESTORE_SLACK = 1.5
_VERIFY = "Its context was not filled for lack of time. Run `llamadeploy verify --deep` on it."


class Gain(BaseModel):
    before: float  # medians
    after: float
    ratio: float


class TuneResult(BaseModel):
    """What `tune` found."""

    verdict: Verdict
    message: str
    changes: dict[str, Any] = {}  # the best candidate's, whether or not it was kept
    gains: dict[str, Gain] = {}
    tried: list[Tried] = []
    cut_short: bool = False  # the budget ended the search
    profile: str | None = None  # the saved one
    path: Path | None = None
    seconds: float = 0

    def table(self) -> list[tuple[str, ...]]:
        rows = [
            (_FIGURES[name], f"{gain.before:.1f}", f"{gain.after:.1f}", f"{gain.ratio - 1:+.0%}")
            for name, gain in self.gains.items()
        ]
        return [("", "Before", "After", "Change"), *rows] if rows else []


def tune(
    origin: Origin,
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    budget: float = 600,  # seconds
    goal: Goal = "both",
    workload: Workload | None = None,
    save_as: str | None = None,
    guessed_from: Plan | None = None,
) -> TuneResult:
    """Search for faster settings. The budget runs from when all is fetched to the restore."""
    destination(origin, save_as)  # a bad name must not cost a search
    with trial_servers(settings, reporter) as servers:
        checked = servers.check(origin.load())
        if not checked.choice.profile.generates:
            message = "A model that embeds or reranks generates nothing to measure."
            raise InvalidInput("invalid-usage", message, "Tune a text or vision model.")
        plan, pins = checked.fetch(reporter), pinned(checked.choice, checked.dialect)
        if (found := checked.choice.profile.mmproj) != origin.load().profile.mmproj:
            pins = {**pins, "mmproj": found}  # with `auto: false`, it would not be found again
        if guessed_from:
            require_same(plan, guessed_from)
        start = time.monotonic()

        def load(changes: Values) -> Loaded:
            return origin.load({**pins, **changes})

        trials = TrialRunner(servers.quietly(), load, workload or Workload(), goal)
        restores = bool(servers.context.deployment.read().serving)

        def left() -> float:
            restoring = trials.start_seconds * _RESTORE_SLACK * restores
            return start + budget - time.monotonic() - restoring - STOP_SECONDS

        result = _search(trials, left, reporter)
        # Before the old server is restored, so that a failure there does not lose it.
        if result.verdict == "faster":
            path = _save(result, origin, pins, plan, save_as)
            result = result.model_copy(update={"profile": path.stem, "path": path})
            reporter.step(f"Saved {path}")
    return result.model_copy(update={"seconds": round(time.monotonic() - start, 1)})


def _search(trials: TrialRunner, left: Callable[[], float], reporter: Reporter) -> TuneResult:
    reporter.step("Measuring the profile as it is")
    try:
        # If it takes half of the time there can be no search, and the rest is for restoring.
        facts, original = trials.begin(left() / 2)
    except OutOfTime:
        message = "The budget is too small to measure even the original. Raise --budget."
        return TuneResult(verdict="out-of-time", message=message, cut_short=True)
    reporter.step(f"the original: {speeds(original)}")
    search = Search(facts, original, trials.measure, left, reporter)
    search.explore()
    filling = trials.fill_seconds(search.best, search.best_reading)
    reruns = search.confirm(sparing=filling or 0) if search.best else None
    verdict, message = _judge(search, reruns)
    if verdict == "out-of-time":
        enough = ceil(seconds_wanted(original) / 60)
        message += f" A trial takes {original.seconds:.0f} s; try --budget {enough}m."
    if verdict == "faster" and filling:
        try:
            _fill(trials, search.best, filling, left(), reporter)
        except Rejected as problem:
            verdict = "rejected"
            message = f"The best candidate failed with a full context. {problem}"
    return TuneResult(
        verdict=verdict,
        message=message,
        changes=dict(search.best),
        gains=_gains_of(reruns) if reruns else {},
        tried=search.tried,
        cut_short=search.cut_short,
    )


def _judge(search: Search, reruns: Reruns | None) -> tuple[Verdict, str]:
    best, last = " ".join(as_overrides(search.best)), search.tried[-1]
    if reruns:
        ratio, pairs = reruns.ratio, len(reruns.before)
        found = f"{ratio.typical - 1:+.1%} over {pairs} pairs of reruns"
        if ratio.wins:
            return "faster", f"{best} is faster: {found}, and {ratio.at_least - 1:+.1%} at least."
        return "within-noise", f"The best candidate, {best}, did not beat the noise: {found}."
    if search.best and last.rejected and last.changes in ({}, search.best):
        return "rejected", f"The reruns of {best} failed. {last.rejected}"
    if search.best:
        return "out-of-time", f"{best} looked faster, but the budget left no time for reruns."
    if search.cut_short and len(search.tried) == 1:
        return "out-of-time", "The budget left no time to try anything."
    return "nothing-faster", f"No candidate beat the noise, of {len(search.tried) - 1} tried."


def _gains_of(reruns: Reruns) -> dict[str, Gain]:
    def gain(name: str) -> Gain:
        sides = reruns.before, reruns.after
        before, after = (median(getattr(reading, name) for reading in side) for side in sides)
        return Gain(before=before, after=after, ratio=round(after / before, 3))

    return {name: gain(name) for name in _FIGURES if getattr(reruns.before[0], name)}


def _fill(
    trials: TrialRunner, best: Values, needed: float, left: float, reporter: Reporter
) -> None:
    """Try the winner with a full context, or warn that there was no time to."""
    if needed < left:
        reporter.step("Filling the winner's context")
        with suppress(OutOfTime):
            trials.fill(best, left)
            return
    reporter.warn(_VERIFY)


def _save(result: TuneResult, origin: Origin, pins: Values, plan: Plan, name: str | None) -> Path:
    table = ["{:<18}{:>9}{:>9}{:>8}".format(*row) for row in result.table()]
    heading = f"By `llamadeploy tune` on {date.today()}, on {plan.device}."
    path = destination(origin, name)
    save(path, origin, {**pins, **result.changes}, [heading, result.message, "", *table])
    return path
