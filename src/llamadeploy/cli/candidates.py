"""How `plan` shows a ranking of built-in profiles or of quants."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamadeploy.cli import output
from llamadeploy.report import human_size

if TYPE_CHECKING:
    from llamadeploy.deploy.candidates import Candidate

_PLACES = {"gpu": "GPU", "cpu": "CPU", "split": "GPU, layers in RAM"}


def facts(candidate: "Candidate") -> dict[str, object]:
    outlook, problem = candidate.outlook, candidate.problem
    return {
        "profile": candidate.profile,
        "fits": outlook and outlook.fits,
        "model_bytes": outlook and outlook.size,
        "bits_per_weight": outlook and round(outlook.bits, 1),
        "placement": outlook and outlook.placement,
        "context": outlook and outlook.context,
        "estimated_tok_s": outlook and outlook.tok_s and _rough(outlook.tok_s),
        "header_read": bool(outlook) and not candidate.by_size,
        "cause": problem and problem.cause,
        "problem": problem and problem.message,
    }


def show(candidates: Sequence["Candidate"]) -> None:
    headings = ("PROFILE", "MODEL", "BITS", "FITS", "RUNS ON", "CONTEXT", "TOK/S (ESTIMATE)")
    output.table([headings, *map(_row, candidates)])
    output.result("")


def _row(candidate: "Candidate") -> tuple[str, ...]:
    if not (outlook := candidate.outlook):
        return candidate.profile, "-", "-", "unknown", "-", "-", "-"
    fits = {True: "only just" if outlook.tight else "yes", False: "no", None: "unknown"}
    return (
        candidate.profile,
        human_size(outlook.size),
        f"{outlook.bits:.1f}",
        fits[outlook.fits],
        _PLACES.get(outlook.placement, f"GPU, {outlook.placement}") if outlook.placement else "-",
        f"{outlook.context:,}" if outlook.context else "-",
        f"~{_rough(outlook.tok_s):,g}" if outlook.tok_s else "-",
    )


def _rough(tok_s: float) -> float:
    """Two digits, which is more than the estimate knows."""
    return float(f"{tok_s:.2g}")
