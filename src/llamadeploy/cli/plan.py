"""plan."""

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from llamadeploy.cli import candidates, options, output
from llamadeploy.errors import InvalidInput
from llamadeploy.report import human_size

if TYPE_CHECKING:
    from llamadeploy.deploy.candidates import Candidate
    from llamadeploy.deploy.memory_plan import MemoryPlan
    from llamadeploy.plan.memory.assess import Assessment

app = typer.Typer()

_BAR = 30
_UNITS = {"": 1, "m": 1, "g": 1 << 10, "t": 1 << 20}

Vram = Annotated[
    str | None,
    typer.Option("--vram", metavar="SIZE", help="Another machine's GPU: 6G, or 12G,24G for two."),
]
Ram = Annotated[str | None, typer.Option("--ram", metavar="SIZE", help="Another machine's RAM.")]


@app.command()
def plan(
    context: typer.Context,
    profile: Annotated[str | None, get_args(options.ProfileSpec)[1]] = None,
    overrides: options.Overrides = None,
    use: options.Use = None,
    name: options.Name = None,
    target: options.Target = None,
    gpus: options.Gpus = None,
    cpu: options.Cpu = None,
    vram: Vram = None,
    ram: Ram = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a profile will fit, and how. It downloads only headers.

    With no profile, it ranks the built-in ones. With hf://owner/repo, it ranks those quants.
    """
    from llamadeploy.deploy.memory_plan import plan_memory, rank_built_ins

    cards = [] if vram is None else [_mib("--vram", size) for size in vram.split(",")]
    ram_mib = None if ram is None else _mib("--ram", ram)
    settings = options.settings_from(context)
    overrides = options.with_use(overrides, use)
    if profile is None:
        ranked = rank_built_ins(
            settings, overrides, output.reporter, vram_mib=cards, ram_mib=ram_mib
        )
        _show_built_ins(ranked, overrides, as_json=as_json)
        if ranked and cards and not ram_mib:
            output.reporter.warn("That machine's RAM is not checked; give it with --ram.")
        return
    loaded = options.load_profile(profile, overrides, settings)
    found = plan_memory(loaded, settings, output.reporter, vram_mib=cards, ram_mib=ram_mib)
    if as_json:
        output.json_result({"profile": loaded.name, **_facts(found), **_ranking(found)})
        return
    if len(found.candidates) > 1:
        candidates.show(found.candidates)
        output.result(f"{_which_quant(found)}\n")
    if found.assessment:
        _show_pools(found.assessment, shared=found.capacity.shared)
    _show_settings(found)
    for line in _conclusion(found):
        output.result(line)


def _show_built_ins(
    ranked: Sequence["Candidate"], overrides: Sequence[str], *, as_json: bool
) -> None:
    for cause in dict.fromkeys(each.problem.cause for each in ranked if each.problem):
        alike = {c.profile: c.problem for c in ranked if c.problem and c.problem.cause == cause}
        why = next(iter(alike.values())).message
        output.reporter.warn(f"Not ranked: {', '.join(alike)}. {why}")
    message = _advice(ranked, overrides)
    if as_json:
        output.json_result({"candidates": [*map(candidates.facts, ranked)], "message": message})
        return
    if ranked:
        candidates.show(ranked)
    output.result(message)


def _advice(ranked: Sequence["Candidate"], overrides: Sequence[str]) -> str:
    another = "`llamadeploy plan hf://owner/repo` ranks the quants of any model."
    if not ranked:
        return f"No built-in profile is for that use. {another}"
    judged = {each.profile: each.outlook.fits for each in ranked if each.outlook}
    if not judged:
        return "No model's header could be read."
    if all(fits is None for fits in judged.values()):
        return "Give that machine's memory with --vram or --ram, to see which of them fit."
    among = "" if len(judged) == len(ranked) else "Of those that could be ranked, "
    if not (best := next((name for name, fits in judged.items() if fits), None)):
        return f"{among}{'none' if among else 'None'} fits. {another}"
    command = shlex.join(["llamadeploy", "up", best, *(f"--set={each}" for each in overrides)])
    return f"{among}{best} is the largest model that runs well: {command}"


def _ranking(found: "MemoryPlan") -> dict[str, object]:
    if not (found.candidates and found.model):
        return {}
    ranked = [*map(candidates.facts, found.candidates)]
    return {"candidates": ranked, "model": str(found.model.exact_source)}


def _which_quant(found: "MemoryPlan") -> str:
    """Which of the ranked quants the rest of the output is about."""
    from llamadeploy.deploy.model_choice import label, reason

    assert found.model and found.model.pin
    name, best = label(found.model.pin.files[0].name), found.candidates[0].outlook
    if found.recorded:
        again = f"`llamadeploy pull {found.model.source} --update` chooses again"
        return f"`up` keeps {name}, which is on record; {again}. With {name}:"
    if best and best.fits is False:
        return f"None of them fits. With the smallest, {name}:"
    if not found.capacity.known:
        return f"With {name}:"
    return f"`up` would take {name}, {reason(found.candidates)}. With {name}:"


def _mib(option: str, text: str) -> int:
    """Memory is sold in powers of two, so GB is GiB here."""
    size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([mgt])(?:i?b)?)?", text.strip().lower())
    if not size or (mib := int(float(size[1]) * _UNITS[size[2] or ""])) < 1:
        fix = "Write it as 6G, 24GiB or 6144, which is MiB."
        raise InvalidInput("invalid-usage", f"{option} {text!r} is not a size.", fix)
    return mib


def _facts(found: "MemoryPlan") -> dict[str, object]:
    from llamadeploy.plan.memory import wording

    facts: dict[str, object] = {
        "fits": found.fits,
        "verdict": "unknown",
        "message": next(iter(_conclusion(found))),
        "memory": {"gpu_mib": None, "ram_mib": None},
        "weights_bytes": found.weights_bytes,
        "settings": {key: asdict(setting) for key, setting in found.settings.items()},
        "suggestions": [
            {"options": each.options, **_memory(each.outcome)} for each in found.suggestions
        ],
    }
    if not (assessment := found.assessment):
        return facts
    breakdown = _breakdown(assessment, shared=found.capacity.shared)
    return facts | {
        "verdict": "unknown" if found.unknown else assessment.verdict,
        "memory": {
            **_memory(assessment),
            "prompt_cache_mib": assessment.estimate.prompt_cache_mib,
            "checkpoints_mib": assessment.estimate.checkpoints_mib,
        },
        "pools": [
            {"name": p.name, "needed_mib": p.needed_mib, "free_mib": p.free_mib, "parts": parts}
            for p, parts in zip(assessment.pools, breakdown, strict=True)
        ],
        "experts": "gpu" if assessment.profile.experts is None else assessment.profile.experts,
        "adapted": assessment.adapted,
        "warning": wording.growth(assessment),
    }


def _memory(assessment: "Assessment") -> dict[str, int]:
    return {"gpu_mib": assessment.estimate.gpu_mib, "ram_mib": assessment.estimate.ram_mib}


def _breakdown(assessment: "Assessment", *, shared: bool) -> list[dict[str, int]]:
    """For each pool, MiB by part."""
    from llamadeploy.plan.memory.layout import RAM

    found = []
    for n, pool in enumerate(assessment.pools):
        sizes = {
            name: by_place.total() if shared else by_place[n if pool.on_gpu else RAM]
            for name, by_place in assessment.estimate.parts.items()
        }
        found.append({name: max(round(size / 2**20), 1) for name, size in sizes.items() if size})
    return found


def _show_pools(assessment: "Assessment", *, shared: bool) -> None:
    for pool, parts in zip(assessment.pools, _breakdown(assessment, shared=shared), strict=True):
        scale = max(pool.needed_mib, pool.free_mib or 0, 1)
        of = "" if pool.free_mib is None else f" of {pool.free_mib:,}"
        share = f" ({pool.needed_mib / pool.free_mib:.0%})" if pool.free_mib else ""
        title = pool.name.removeprefix("the ")
        output.result(f"{title[:1].upper()}{title[1:]}: {pool.needed_mib:,}{of} MiB{share}")
        for name, mib in parts.items():
            output.result(f"  {name:<16}{mib:>8,}  {_bar(mib / scale)}")
        if not pool.on_gpu:
            _show_later(assessment)
        output.result("")


def _show_settings(found: "MemoryPlan") -> None:
    def words(value: object) -> str:
        value = value["type"] if isinstance(value, dict) else value
        return "-" if value is None else str(value).lower()

    for key, setting in found.settings.items():
        output.result(f"{key:<20}{words(setting.value):>10}  {setting.reason}")
    output.result("")


def _show_later(assessment: "Assessment") -> None:
    found = assessment.estimate
    limits = {"prompt cache": found.prompt_cache_mib, "checkpoints": found.checkpoints_mib}
    for name, mib in limits.items():
        if mib != 0:
            most = "no limit" if mib is None else f"+{mib:,}"
            output.result(f"  {name:<16}{most:>8}  at most; it fills in use")


def _bar(share: float) -> str:
    full, empty = "█·" if "utf" in (sys.stdout.encoding or "").lower() else "#."
    return (full * round(share * _BAR)).ljust(_BAR, empty)


def _conclusion(found: "MemoryPlan") -> list[str]:
    from llamadeploy.plan.auto import explain
    from llamadeploy.plan.memory import wording

    assessment = found.assessment
    if found.unknown or not assessment:
        weights = f"The weights take {human_size(found.weights_bytes)}; `up` will try it."
        lines = [f"Whether it fits is unknown, since {found.unknown}."]
        return lines if assessment else [*lines, weights]
    verdicts = {
        "fits": "It fits.",
        "tight": "It fits, but only just; `up` will warn and try.",
        "over": "It does not fit; `up` will warn and try.",
        "refused": "It does not fit; `up` will refuse it without --force.",
    }
    lines = [verdicts[assessment.verdict]]
    lines += [] if assessment.fits else [wording.shortfall(assessment)]
    if assessment.pools[-1].free_mib is None:
        lines.append("Its RAM is not checked; give that with --ram.")
    if found.choice:
        lines += [f"{line}." for line in explain.summary(found.choice)]
        lines += filter(None, [explain.slowdown(found.choice)])
    lines += filter(None, [wording.growth(assessment)])
    if found.suggestions:
        lines.append(f"Any one of these {'gives it room' if assessment.fits else 'makes it fit'}:")
        width = max(len(str(each)) for each in found.suggestions)
        for each in found.suggestions:
            needs = _memory(each.outcome)
            on_gpu = f"GPU {needs['gpu_mib']:,} MiB, " if needs["gpu_mib"] else ""
            lines.append(f"  {each!s:<{width}}  {on_gpu}RAM {needs['ram_mib']:,} MiB")
    elif not assessment.fits:
        lines.append(wording.remedy(assessment, ()))
    return lines
