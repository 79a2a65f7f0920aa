"""What is stored of a deployment on this machine, in state.json."""

from enum import Enum, auto
from typing import Any

from llamadeploy.deploy.state.records import Release, State
from llamadeploy.plan.plan import Plan
from llamadeploy.settings import Choices


class LocalRelease(Release):
    plan: Plan
    options: Choices  # from the command line, kept for the next `up` or `switch`

    @property
    def kept_options(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json", exclude_none=True)


class SwitchStage(Enum):
    """How far a switch has got, which decides what it takes to undo or to finish it."""

    NONE = auto()
    OLD_RUNNING = auto()  # undo: give the old server its clients again
    OLD_STOPPED = auto()  # or told to stop. Undo: start it again
    OLD_RETIRING = auto()  # the new server is on record. Finish: drain the old one, and stop it


class LocalState(State[LocalRelease, Plan]):
    old_untouched: bool = False  # read it as `stage`
    retiring: Plan | None = None

    @property
    def stage(self) -> SwitchStage:
        if self.pending:
            return SwitchStage.OLD_RUNNING if self.old_untouched else SwitchStage.OLD_STOPPED
        return SwitchStage.OLD_RETIRING if self.retiring else SwitchStage.NONE

    @property
    def in_mid_switch(self) -> bool:
        return self.stage is not SwitchStage.NONE

    @property
    def latest(self) -> Plan | None:
        """The plan whose server was started last."""
        return self.pending or (self.current.plan if self.current else None)

    @property
    def plans(self) -> list[Plan]:
        proven = [release.plan for release in (self.current, self.previous) if release]
        return proven + [plan for plan in (self.pending, self.retiring) if plan]

    def committed(self, release: LocalRelease, previous: LocalRelease | None) -> "LocalState":
        old = self.serving if self.stage is SwitchStage.OLD_RUNNING else None
        state = super().committed(release, previous)
        return state.model_copy(update={"retiring": old.plan if old else None})

    def _ended(self, **changes: object) -> "LocalState":
        return super()._ended(old_untouched=False, retiring=None, **changes)
