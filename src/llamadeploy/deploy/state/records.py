"""A deployment's records: what was proven, what came before it, and any switch under way."""

from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import Field

from llamadeploy.deploy.state.inputs import Inputs
from llamadeploy.errors import Failure
from llamadeploy.image.version import build_number
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.server import log as server_log
from llamadeploy.server.probes import Answer

if TYPE_CHECKING:
    from typing_extensions import Self

_COLLAPSE = 4  # times slower than when it was proven


class Fault(Frozen):
    at: datetime
    cause: str
    message: str


class Proof(Frozen):
    """What a server was asked and answered, and how fast."""

    at: datetime
    answers: tuple[Answer, ...]
    tok_s: float | None  # embedding models generate nothing
    gpu_weights_mib: float
    llama_build: str
    context: int | None = None  # of one slot
    web_ui: bool = False
    kv_mib_per_token: float | None = None
    state_mib: float | None = None  # a hybrid model's, for each prompt; None: not yet read
    window_tokens: int | None = None  # of sliding-window layers
    models: dict[str, "Proof"] = Field(default_factory=dict)  # a router's, each model's own
    fault: Fault | None = None  # of a later try, which this one therefore no longer stands for

    def failed(self, failure: Failure) -> "Proof":
        """Marked as outdated by a failure; for a router, so is that of the model that it names."""
        fault = Fault(at=datetime.now(timezone.utc), cause=failure.cause, message=failure.message)
        models = {
            name: own.failed(failure) if name == failure.details.get("model") else own
            for name, own in self.models.items()
        }
        return self.model_copy(update={"fault": fault, "models": models})

    def with_caches(self, read_log: Callable[[], Iterable[str]]) -> "Proof":
        """Add the caches' sizes, which an earlier version's proof lacks, or has wrong."""
        if self.state_mib is not None:
            return self
        log = "\n".join(read_log())
        sizes = {
            "kv_mib_per_token": server_log.kv_mib_per_token(log) or self.kv_mib_per_token,
            "state_mib": server_log.state_mib(log),
            "window_tokens": server_log.window_tokens(log),
        }
        return self.model_copy(update=sizes)

    def slowdown(self, release: "Release") -> str | None:
        """Say so, if this speed has collapsed from the one that the release started with."""
        earlier = release.proof.tok_s
        if self.tok_s and earlier and self.tok_s < earlier / _COLLAPSE:
            return f"It runs at {self.tok_s:.1f} tok/s, down from {earlier:.1f}."
        return None


class Release(Frozen):
    """A plan that has been proven. A backend's subclass adds `plan`, and all else to restart it."""

    proof: Proof  # from its start: the speed that later ones are held against
    latest_proof: Proof
    inputs: Inputs | None = None  # None: an earlier version made it

    if TYPE_CHECKING:

        @property
        def plan(self) -> Plan: ...

    @property
    def file(self) -> str | None:
        """The file of deployments that it belongs to."""
        return self.inputs.file if self.inputs else None

    @property
    def kept_options(self) -> dict[str, Any]:
        """The settings that stay with the deployment until `down`, as JSON would hold them."""
        return {}

    @property
    def build(self) -> int | None:
        """llama.cpp's build number."""
        return build_number(self.latest_proof.llama_build, self.plan.server.binary)

    def repeats(self, other: "Self") -> bool:
        """Whether this is the other one started afresh, which a rollback should pass over."""
        return self.plan.digest == other.plan.digest

    def proven_again(self, proof: Proof) -> "Self":
        return self.model_copy(update={"latest_proof": proof})

    def failed(self, failure: Failure) -> "Self":
        return self.proven_again(self.latest_proof.failed(failure))


ReleaseT = TypeVar("ReleaseT", bound=Release)
PendingT = TypeVar("PendingT")


class State(Frozen, Generic[ReleaseT, PendingT]):
    """What is stored. A switch ends in one of three ways: `committed`, `undone` or `taken_down`."""

    format: int = 1
    current: ReleaseT | None = None
    previous: ReleaseT | None = None
    pending: PendingT | None = None  # written before what serves is touched; it has a `profile`
    stopped: bool = False

    @property
    def serving(self) -> ReleaseT | None:
        """What should be running."""
        return None if self.stopped else self.current

    @property
    def in_mid_switch(self) -> bool:
        return self.pending is not None

    def last(self, *, switch: bool) -> ReleaseT | None:
        """The release whose options the next starts from. `down` ends them, but for a `switch`."""
        return self.current if switch else self.serving

    def committed(self, release: ReleaseT, previous: ReleaseT | None) -> "Self":
        return self._ended(current=release, previous=previous, stopped=False)

    def undone(self, before: "Self", restored: ReleaseT | None) -> "Self":
        current = restored or before.current
        return self._ended(current=current, previous=before.previous, stopped=before.stopped)

    def taken_down(self) -> "Self":
        return self._ended(stopped=True)

    def _ended(self, **changes: object) -> "Self":
        return self.model_copy(update={"pending": None, **changes})


AnyState = State[Any, Any]
