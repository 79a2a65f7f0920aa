"""What `apply` did to one deployment, or would do."""

from typing import Any, Literal

from llamadeploy.deploy.results import Difference
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Frozen

Action = Literal["created", "changed", "unchanged", "removed", "failed"]


class Outcome(Frozen):
    """`apply --json` prints these fields."""

    name: str
    action: Action
    host: str | None = None  # None: this machine, or a cluster
    profile: str | None = None
    url: str | None = None
    changes: tuple[Difference, ...] = ()
    # Of a failure.
    cause: str | None = None
    message: str | None = None
    fix: str | None = None
    evidence: tuple[str, ...] = ()
    log: str | None = None
    restored: str | None = None
    restore_error: str | None = None

    @classmethod
    def failed(cls, name: str, failure: Failure, **known: Any) -> "Outcome":
        said = {key: getattr(failure, key) for key in ("cause", "message", "fix", "evidence")}
        added = {key: failure.details.get(key) for key in ("log", "restored", "restore_error")}
        added = {key: str(value) for key, value in added.items() if value}
        return cls(name=name, action="failed", **said, **added, **known)

    @property
    def label(self) -> str:
        return f"{self.name} on {self.host}" if self.host else self.name

    @property
    def failure(self) -> Failure:
        failure = Failure(
            self.cause or "", f"{self.label}: {self.message}", self.fix or "", self.evidence
        )
        failure.details |= self.model_dump(
            include={"log", "restored", "restore_error"}, exclude_none=True
        )
        return failure
