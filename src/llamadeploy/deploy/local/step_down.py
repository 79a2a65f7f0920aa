"""Starting again with smaller settings, after a start ran out of memory on those that we chose."""

from collections.abc import Callable
from typing import Protocol

from llamadeploy import causes
from llamadeploy.deploy.local.start_stop import LocalServer
from llamadeploy.deploy.local.state import SwitchStage
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Plan
from llamadeploy.report import SILENT, Reporter


class Checked(Protocol):
    """What a plan was made from: one profile, or a router's."""

    def smaller(self, cause: str, share: float) -> "Checked": ...

    def fetch(self, reporter: Reporter) -> Plan: ...


# Of the memory that the first plan was to take. The planner's own margin comes off each of them.
_SHARES = (1, 0.9, 0.75)


def start_or_step_down(
    server: LocalServer, start: Callable[[], Proof], checked: Checked | None
) -> tuple[LocalServer, Proof]:
    """Call `start`, and then try each smaller plan in the same place. The last failure stands."""
    context, shares = server.context, iter(_SHARES)
    while True:
        try:
            return server, start()
        except Failure as failure:
            # While the old server runs, the new one is short only of the memory that it holds.
            alone = not context.deployment.read().old_untouched
            if not (checked and alone and failure.cause in causes.OUT_OF_MEMORY):
                raise
            cause, failed = failure.cause, server.plan
            plans = (checked.smaller(cause, share).fetch(SILENT) for share in shares)
            plan = next((each for each in plans if _flags(each) != _flags(failed)), None)
            if not plan:
                raise
        context.reporter.warn(f"It ran out of memory. Trying again with {_changes(failed, plan)}.")
        server.stop()
        server = LocalServer(context, plan.model_copy(update={"lane": failed.lane}))
        context.deployment.record(server.plan, SwitchStage.OLD_STOPPED)
        start = server.start


def _flags(plan: Plan) -> list[tuple[str, ...]]:
    return [part.flags for part in plan.parts]


def _changes(old: Plan, new: Plan) -> str:
    words = []
    for was, now in zip(old.parts, new.parts, strict=True):
        before, after = was.chosen, now.chosen
        keys = [key for key in before | after if before.get(key, "") != after.get(key, "")]
        words += [f"{key} {after.get(key, 'at its default')}" for key in keys]
    return ", ".join(words).replace("None", "off") or "another placement"
