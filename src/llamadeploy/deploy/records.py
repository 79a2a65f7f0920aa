"""What a deployment stores: what was proven, what came before it, and any switch under way."""

from collections.abc import Callable, Iterable
from datetime import datetime, timezone

from pydantic import Field

from llamadeploy.errors import Failure
from llamadeploy.image.version import build_number
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.server import log as server_log
from llamadeploy.server.probes import Answer
from llamadeploy.settings import Choices

_COLLAPSE = 4  # times slower than when it was proven


class Fault(Frozen):
    at: datetime
    cause: str
    message: str


class Proof(Frozen):
    at: datetime
    answers: tuple[Answer, ...]
    tok_s: float | None  # embedding models generate nothing
    gpu_weights_mib: float
    llama_build: str
    kv_mib_per_token: float | None = None
    state_mib: float | None = None  # a hybrid model's, for each prompt; None: not yet read
    window_tokens: int | None = None  # of sliding-window layers
    models: dict[str, "Proof"] = Field(default_factory=dict)  # a router's, each model's own
    fault: Fault | None = None  # of a later try, which this one therefore no longer stands for

    def failed(self, failure: Failure) -> "Proof":
        """For a router, also the model that the failure names."""
        fault = Fault(at=datetime.now(timezone.utc), cause=failure.cause, message=failure.message)
        models = {
            name: own.failed(failure) if name == failure.details.get("model") else own
            for name, own in self.models.items()
        }
        return self.model_copy(update={"fault": fault, "models": models})

    def with_caches(self, read_log: Callable[[], Iterable[str]]) -> "Proof":
        """With its caches' sizes. An earlier version's proof lacks them, or has them wrong."""
        if self.state_mib is not None:
            return self
        log = "\n".join(read_log())
        sizes = {
            "kv_mib_per_token": server_log.kv_mib_per_token(log) or self.kv_mib_per_token,
            "state_mib": server_log.state_mib(log),
            "window_tokens": server_log.window_tokens(log),
        }
        return self.model_copy(update=sizes)

    def collapse_from(self, earlier: "Proof") -> str | None:
        """In words, if this one's speed has collapsed."""
        if self.tok_s and earlier.tok_s and self.tok_s < earlier.tok_s / _COLLAPSE:
            return f"It runs at {self.tok_s:.1f} tok/s, down from {earlier.tok_s:.1f}."
        return None


class Release(Frozen):
    plan: Plan
    proof: Proof  # from its start: the speed that later ones are held against
    latest_proof: Proof
    options: Choices  # from the command line, kept for the next `up` or `switch`

    @property
    def build(self) -> int | None:
        """llama.cpp's build number."""
        return build_number(self.latest_proof.llama_build, self.plan.server.binary)


class State(Frozen):
    format: int = 1
    current: Release | None = None
    previous: Release | None = None
    pending: Plan | None = None  # written before the old server is touched
    stopped: bool = False
    old_untouched: bool = False  # behind a gateway, it still runs beside the pending one
    retiring: Plan | None = None  # replaced, but still finishing its requests

    @property
    def serving(self) -> Release | None:
        """What should be running."""
        return None if self.stopped else self.current

    @property
    def latest(self) -> Plan | None:
        """The one whose server was started last."""
        return self.pending or (self.current.plan if self.current else None)

    def last(self, *, switch: bool) -> Release | None:
        """Whose options the next one starts from. `down` ends them, except for a `switch`."""
        return self.current if switch else self.serving

    @property
    def plans(self) -> list[Plan]:
        proven = [release.plan for release in (self.current, self.previous) if release]
        return proven + [plan for plan in (self.pending, self.retiring) if plan]
