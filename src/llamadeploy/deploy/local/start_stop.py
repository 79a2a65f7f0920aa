"""Starting, proving, draining and stopping one server. `switch_orders.py` puts these in order."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import partial

from llamadeploy import causes
from llamadeploy.deploy.local.deployment import Context
from llamadeploy.deploy.local.prepare import memory
from llamadeploy.deploy.local.prove import OneModel, when_ready
from llamadeploy.deploy.local.router.prove import Router
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.proof import liveness
from llamadeploy.deploy.proof.access import CommentsAreKeys
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Plan
from llamadeploy.support import files

_DIAL_SECONDS = 0.1  # for a request that read the gateway's old address to arrive there
_LISTENS_WITHIN = 60  # seconds of its start


class LocalServer:
    """A plan's llama-server on this machine, whether or not it runs."""

    def __init__(self, context: Context, plan: Plan, earlier: LocalRelease | None = None) -> None:
        """`earlier` is its record, if it has served and is only being started again."""
        self.earlier = earlier
        self.context = context
        self.plan = plan
        self.gateway = context.deployment.gateway(plan)
        self.models = Router(context, plan) if plan.models else OneModel(context, plan)
        self._deployment = context.deployment
        self._reporter = context.reporter
        self._runtime = context.deployment.runtime_of(plan)

    def is_running(self) -> bool:
        return self._deployment.is_running(self.plan)

    def start(self) -> Proof:
        """Start and prove it. Behind a gateway it sees no client until `admit`."""
        plan = self.plan
        self._reporter.step(f"Starting {plan.profile} on {plan.device} ({plan.server.runtime})")
        self._deployment.provide_for(plan)
        self.gateway.start()
        with memory.remembering_error(plan, self._deployment):
            self._runtime.start(plan)
            return self._prove_start()

    def prove_again(self, release: LocalRelease, *, deep: bool = False) -> Proof:
        """Prove the running server, its gateway, its keys and its files."""
        self.gateway.require_open()
        with self._noting_failure():
            when_ready(self.context, self.plan)
        self._deployment.require_key(self.plan)
        with self._noting_failure():
            proof = self.models.prove_again(release, deep=deep)
        self._deployment.require_same_files(self.plan)
        return proof

    def admit(self) -> None:
        """Give it the clients."""
        self.gateway.open()
        self.gateway.require_open()

    def readmit(self) -> None:
        """Give the clients back to a server that was proven earlier, and still runs."""
        self.gateway.start()
        if self._is_starting():  # a reboot or a restart of the engine came between
            when_ready(self.context, self.plan)
        self.admit()

    def drain(self) -> None:
        """Let requests in flight finish: SIGTERM would freeze their streams."""
        if not self.is_running():
            return
        self._reporter.step(f"Stopping {self.plan.profile}")
        if self._is_frozen():
            return
        settings, in_flight = self.context.settings, self.models.in_flight
        patience = settings.drain_timeout
        if self.plan.endpoint.gateway:
            if "drain_timeout" not in settings.model_fields_set:
                patience = settings.hold_timeout / 3  # no new request can prolong this wait
            # Connections also show what /slots can't: requests being uploaded, queued or sent back.
            in_flight = partial(self._runtime.connections, self.plan)
            time.sleep(_DIAL_SECONDS)
        if not _drained_within(patience, in_flight):
            self._reporter.warn(f"Requests still running after {patience:.0f} s are cut off.")

    def stop(self) -> None:
        self._runtime.stop()

    def give_up(self, why: Failure) -> None:
        """Turn a gateway's clients away, and leave no server answering that failed its proof."""
        if why.cause in causes.ONLY_SLOW and not self.plan.endpoint.gateway:
            return
        with suppress(Failure, OSError):
            self.gateway.close()
        with suppress(Failure, OSError):
            self.stop()

    def _prove_start(self) -> Proof:
        plan, folder = self.plan, self._deployment.folder
        try:
            proof = self.models.prove_start(self.earlier)
            self._deployment.require_key(plan)
            return proof
        except CommentsAreKeys as failure:
            copy = self._deployment.keys.drop_comments()
            self._reporter.warn(f"{failure.message} They are taken out; {copy} still has them.")
            self.stop()
            return self.start()
        except Failure as failure:
            no_log = plan.server.runtime == "native" and not files.free_bytes(folder)
            if no_log and failure.cause in causes.ALSO_OF_AN_EMPTY_LOG:
                message = f"{failure.message} Its log is cut short, as {folder} is on a full disk."
                raise Failure("disk-full", message, "Free some space.") from failure
            raise

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self._deployment.note_failed_proof(failure)
            raise

    def _is_frozen(self) -> bool:
        silent = self._deployment.client(self.plan).health() == "unreachable"
        return silent and liveness.uses_no_cpu(self._runtime)

    def _is_starting(self) -> bool:
        health = self._deployment.client(self.plan).health()
        if health != "unreachable":
            return health == "loading"
        instance = self._deployment.instance_of(self.plan)
        age = instance and instance.started and datetime.now(timezone.utc) - instance.started
        return bool(age and age.total_seconds() < _LISTENS_WITHIN)


def _drained_within(seconds: float, in_flight: Callable[[], int]) -> bool:
    deadline = time.monotonic() + seconds
    calm = 0
    # Twice in a row, since a slot is idle for a moment before it takes a queued request.
    while (calm := 0 if in_flight() else calm + 1) < 2:
        if not calm and time.monotonic() >= deadline:
            return False
        time.sleep(0.03)
    return True
