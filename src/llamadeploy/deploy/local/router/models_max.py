"""How many of a router's models may be loaded at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare import memory
from llamadeploy.host.facts import Host
from llamadeploy.plan.dialect import Dialect
from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.plan.memory.capacity import most_at_once
from llamadeploy.plan.plan import Device, Plan
from llamadeploy.report import Reporter

# No build number tells which routers queue requests for a model that has to wait for room, and
# many builds report none. This flag belongs to the scheduler that does.
_COMES_WITH_A_QUEUE = "--models-memory-margin"


@dataclass(frozen=True)
class RouterMemory:
    device: Device
    host: Host
    deployment: LocalDeployment

    def models_max(self, parts: Sequence[Plan], wanted: int | None, reporter: Reporter) -> int:
        most, old = self._most_at_once(parts), self.deployment.running_plan()
        same = old and old.models and _models_of(old.parts) == _models_of(parts)
        if wanted:
            count, why = min(wanted, len(parts)), "as asked"
            if most and count > most:
                reporter.warn(f"Only {most} of these models are sure to fit in memory together.")
        elif old and same and not self.host.allowance:
            # Free memory varies from minute to minute, and that is no reason for a restart.
            count, why = old.models_max, "as before"
        elif most:
            count, why = most, "the most that always fit together"
        else:
            count, why = 1, "since the memory that they need is unknown"
        reporter.step(f"Up to {count} of {len(parts)} models loaded at once: {why} (--models-max)")
        return count

    def _most_at_once(self, parts: Sequence[Plan]) -> int | None:
        footprints = [part.footprint for part in parts if part.footprint]
        if len(footprints) < len(parts):
            return None
        room = memory.capacity(self.device, self.host, self.deployment)
        # With less than its margin left, llama.cpp's --fit would shrink the last one to load.
        if any(part.fits_itself for part in parts):
            margin = Arguments.fit_target
            cards = tuple(replace(c, free_mib=max(0, c.free_mib - margin)) for c in room.cards)
            ram = room.free_ram_mib - margin * room.shared
            room = replace(room, cards=cards, free_ram_mib=ram)
        return max(1, most_at_once(footprints, room))


def warn_if_unqueued(plan: Plan, dialect: Dialect, reporter: Reporter) -> None:
    if plan.models_max < len(plan.models) and not dialect.knows(_COMES_WITH_A_QUEUE):
        reporter.warn(
            f"The router of {dialect.name} looks like those that unload a model in mid-answer to "
            "make room: clients that want different models at once will mostly get errors. Use a "
            f"llama.cpp whose --help has {_COMES_WITH_A_QUEUE}, or models that all fit together."
        )


def _models_of(parts: Sequence[Plan]) -> list[tuple[object, ...]]:
    return [(part.flags, [weight.path for weight in part.weights]) for part in parts]
