"""Printing a plan that has not been run."""

import shlex
from typing import TYPE_CHECKING, Any

from llamadeploy.cli import output

if TYPE_CHECKING:
    from llamadeploy.plan.plan import Plan


def foreseen(plan: "Plan") -> dict[str, Any]:
    """The keys that it shares with a status."""
    facts = {"profile": plan.profile, "url": plan.endpoint.url, "device": plan.device.kind}
    return {"running": False, **facts}


def show_plan(plan: "Plan", as_json: bool, **more: object) -> None:
    if as_json:
        output.json_result({**foreseen(plan), **more, "plan": plan.model_dump(mode="json")})
        return
    what = f"a {plan.profile}" if plan.models else plan.profile
    endpoint = plan.endpoint
    where = endpoint.url + ("" if endpoint.bind in endpoint.url else f" (on {endpoint.bind})")
    output.table(
        [
            ("Would serve", f"{what} on {plan.device} at {where}"),
            *(("Would fetch", w.source) for w in plan.weights if not w.path.exists()),
            ("Would run", f"{plan.server.location} ({plan.server.runtime})"),
            ("With", shlex.join(plan.args)),
        ]
    )
