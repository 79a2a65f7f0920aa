"""Printing a plan that has not been run."""

import shlex
from typing import TYPE_CHECKING, Any

from llamadeploy.cli import output
from llamadeploy.report import human_size

if TYPE_CHECKING:
    from llamadeploy.plan.plan import Plan, Supply


def foreseen(plan: "Plan") -> dict[str, Any]:
    """The keys that it shares with a status."""
    facts = {"profile": plan.profile, "url": plan.endpoint.url, "device": plan.device.kind}
    return {"running": False, **facts}


def show_plan(plan: "Plan", as_json: bool, **more: object) -> None:
    supply = plan.server.supply
    if as_json:
        more["supply"] = supply and supply.model_dump()
        output.json_result({**foreseen(plan), **more, "plan": plan.model_dump(mode="json")})
        return
    what = f"a {plan.profile}" if plan.models else plan.profile
    endpoint = plan.endpoint
    where = endpoint.url + ("" if endpoint.bind in endpoint.url else f" (on {endpoint.bind})")
    output.table(
        [
            ("Would serve", f"{what} on {plan.device} at {where}"),
            *(("Would fetch", w.source) for w in plan.weights if not w.path.exists()),
            *([_supply_row(supply)] if supply else []),
            ("Would run", f"{plan.server.location} ({plan.server.runtime})"),
            ("With", shlex.join(plan.args)),
        ]
    )


def _supply_row(supply: "Supply") -> tuple[str, str]:
    what = f"llama.cpp {supply.version or 'of an unknown build'} from {supply.source}"
    if supply.compile_time:
        return "Would compile", f"{what}: {supply.compile_time}"
    if not supply.size:
        return "Would use", f"{what}, which is here"
    return "Would get", f"{what} ({human_size(supply.size)})"
