"""Starting, draining and stopping a deployment's servers, and steering its gateway."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial

from llamadeploy import files
from llamadeploy.deploy import liveness
from llamadeploy.deploy.access import CommentsAreKeys
from llamadeploy.deploy.diagnosis import verdict_lines
from llamadeploy.deploy.proof import WRONG_ANSWERS, Prover
from llamadeploy.deploy.records import Proof, Release
from llamadeploy.deploy.router.models import Models
from llamadeploy.deploy.router.proof import RouterProver
from llamadeploy.deploy.state import Deployment
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.plan.plan import Plan
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings

_DIAL_SECONDS = 0.1  # for a request that read the gateway's old address to arrive there
_LISTENS_WITHIN = 60  # seconds of its start
_ONLY_SLOW = ("speed-collapse", "too-slow")  # it has answered correctly, and is better than none
_FROM_THE_LOG = ("cpu-fallback", "server-crashed")  # verdicts that an empty log would also give


@dataclass(frozen=True)
class Servers:
    """Single steps, which write no state. A transaction puts them in order."""

    deployment: Deployment
    settings: Settings
    host: Host
    reporter: Reporter

    def prover(self, plan: Plan) -> Prover:
        kind = RouterProver if plan.models else Prover
        return kind(plan, self.deployment, self.settings, self.reporter)

    def start(self, plan: Plan) -> Proof:
        """Start and prove a server. Behind a gateway it sees no client until `admit`."""
        self.reporter.step(f"Starting {plan.profile} on {plan.device} ({plan.server.runtime})")
        self.deployment.provide_for(plan)
        self.start_gateway(plan)
        self.deployment.runtime_of(plan).start(plan)
        try:
            proof = self.prover(plan).prove_new(self.host)
            self.deployment.require_key(plan)
            return proof
        except CommentsAreKeys as failure:
            copy = self.deployment.keys.drop_comments()
            self.reporter.warn(f"{failure.message} They are taken out; {copy} still has them.")
            self.stop(plan)
            return self.start(plan)
        except Failure as failure:
            folder = self.deployment.folder
            logs_here = plan.server.runtime == "native"
            if failure.cause in _FROM_THE_LOG and logs_here and not files.free_bytes(folder):
                message = f"{failure.message} Its log is cut short, as {folder} is on a full disk."
                raise Failure("disk-full", message, "Free some space.") from failure
            raise

    def start_gateway(self, plan: Plan) -> None:
        caddy = self.deployment.caddy
        if plan.endpoint.gateway and not (caddy.stands_before(plan) and caddy.answers(plan)):
            caddy.start(plan, plan.endpoint.gateway)

    def admit(self, plan: Plan) -> None:
        """Send the gateway's requests, new and waiting, to this server."""
        if plan.lane:
            self.deployment.caddy.send_to(plan.lane)
            self.deployment.caddy.require_open(plan)

    def reopen(self, plan: Plan) -> None:
        """Put the gateway back before a server that was proven earlier."""
        self.start_gateway(plan)
        if self._is_starting(plan):  # a reboot or a restart of the engine came between
            self.prover(plan).wait_until_ready()
        self.admit(plan)

    def drain(self, plan: Plan) -> None:
        """Let requests in flight finish: SIGTERM would freeze their streams."""
        if not self.deployment.is_running(plan):
            return
        self.reporter.step(f"Stopping {plan.profile}")
        if self._is_frozen(plan):
            return
        patience = self.settings.drain_timeout
        if plan.lane and "drain_timeout" not in self.settings.model_fields_set:
            patience = self.settings.hold_timeout / 3  # no new request can prolong this wait
        if not _calm_within(patience, self._in_flight(plan)):
            self.reporter.warn(f"Requests still running after {patience:.0f} s are cut off.")

    def stop(self, plan: Plan) -> None:
        self.deployment.runtime_of(plan).stop()

    def answers_wrongly(self, release: Release) -> bool:
        """Of a running server. A router's other models are no worse for one that does."""
        plan, fault = release.plan, release.latest_proof.fault
        if plan.models:
            return False
        try:
            if self.deployment.changed_files(plan):
                replace(self, reporter=SILENT).prover(plan).prove_again(release, brief=True)
        except Failure as failure:
            return failure.cause in WRONG_ANSWERS
        return bool(fault and fault.cause in WRONG_ANSWERS)

    def give_up(self, plan: Plan, why: Failure) -> None:
        """Turn a gateway's clients away, and leave no server answering that failed its proof."""
        if why.cause in _ONLY_SLOW and not plan.lane:
            return
        if plan.lane:
            with suppress(Failure, OSError):
                self.deployment.caddy.close()
        with suppress(Failure, OSError):
            self.stop(plan)

    def stop_gateway(self, plan: Plan) -> None:
        if plan.endpoint.gateway:
            self.deployment.caddy.service(plan.server.runtime).stop()

    def keep_log(self, plan: Plan, failure: Failure | None = None) -> dict[str, object]:
        """Returns what a report of the failure should add."""
        with suppress(Failure, OSError):
            if self.deployment.instance_of(plan):
                lines = [*self.deployment.runtime_of(plan).log(), *verdict_lines(failure)]
                files.write_atomic(self.deployment.failed_log, "".join(f"{x}\n" for x in lines))
                return {"log": str(self.deployment.failed_log)}
        return {}

    def _is_frozen(self, plan: Plan) -> bool:
        """Its requests will never finish."""
        silent = self.deployment.client(plan).health() == "unreachable"
        return silent and liveness.uses_no_cpu(self.deployment.runtime_of(plan))

    def _is_starting(self, plan: Plan) -> bool:
        health = self.deployment.client(plan).health()
        if health != "unreachable":
            return health == "loading"
        instance = self.deployment.instance_of(plan)
        age = instance and instance.started and datetime.now(timezone.utc) - instance.started
        return bool(age and age.total_seconds() < _LISTENS_WITHIN)

    def _in_flight(self, plan: Plan) -> Callable[[], int]:
        if plan.models and not plan.lane:
            return Models(plan, self.deployment, self.settings, self.reporter).in_flight
        if not plan.lane:
            return self.deployment.client(plan).requests_in_flight
        # Connections also show what /slots can't: requests being uploaded, queued or sent back.
        time.sleep(_DIAL_SECONDS)
        return partial(self.deployment.runtime_of(plan).connections, plan)


def _calm_within(seconds: float, in_flight: Callable[[], int]) -> bool:
    deadline = time.monotonic() + seconds
    calm = 0
    # Twice in a row, since a slot is idle for a moment before it takes a queued request.
    while (calm := 0 if in_flight() else calm + 1) < 2:
        if not calm and time.monotonic() >= deadline:
            return False
        time.sleep(0.03)
    return True
