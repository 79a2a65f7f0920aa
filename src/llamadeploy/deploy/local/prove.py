"""Putting the proof to a server on this machine, while watching for it to die."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llamadeploy import causes
from llamadeploy.deploy.local.deployment import Context
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.proof import liveness
from llamadeploy.deploy.proof.prover import Prover, from_log
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure
from llamadeploy.host.cpu import cpu_flags
from llamadeploy.plan.plan import Plan
from llamadeploy.report import SILENT


class ServerTarget:
    """A container or a process, which must stay the same one from first question to last."""

    def __init__(self, context: Context, plan: Plan, *, just_started: bool = False) -> None:
        self.plan = plan
        self.client = context.deployment.client(plan, context.settings.probe_timeout)
        self._context = context
        self._runtime = context.deployment.runtime_of(plan)
        self._just_started = just_started
        # Restarts from before we came are no news.
        earlier = None if just_started else context.deployment.instance_of(plan)
        self._restarts = earlier.restarts if earlier else 0

    def wait_until_ready(self) -> None:
        settings = self._context.settings
        deadline = time.monotonic() + settings.start_timeout
        timer = liveness.HangTimer(settings.hang_timeout, self._context.reporter)
        has_answered = not self._just_started  # until then, silence is only a slow start
        if has_answered:
            liveness.require_not_suspended(self._runtime)
        while True:
            self.require_alive()
            if (health := self.client.health()) == "ready":
                return
            if health == "loading":
                has_answered = True
                timer.restart()
            elif has_answered:
                timer.require_progress(list(self.log(tail=1)))
            if time.monotonic() > deadline:
                message = f"The server was not ready after {settings.start_timeout:.0f} s."
                fix = "If the disk is only slow, raise LLAMADEPLOY_START_TIMEOUT."
                raise from_log(self, "start-timeout", message, fix)
            time.sleep(0.05)

    def log(self, tail: int | None = None) -> Iterable[str]:
        return self._runtime.log(tail=tail)

    def props(self) -> Any:
        return self.client.get("/props")

    def require_alive(self) -> None:
        instance = self._context.deployment.instance_of(self.plan)
        if instance and instance.running and instance.restarts == self._restarts:
            return
        code = instance.exit_code if instance else None
        message = "llama-server died." if code is None else f"llama-server exited with code {code}."
        fix = "Its log is the best lead."
        if code == 137:
            fix = "It was killed; `sudo dmesg` shows whether for lack of RAM."
        exit_lines = instance.exit_lines if instance else ()
        raise from_log(self, "server-crashed", message, fix, *exit_lines)

    def has_served(self) -> bool:
        return self._context.deployment.has_served(self.plan)


def when_ready(context: Context, plan: Plan, *, just_started: bool = False) -> ServerTarget:
    """Wait until a plan's server is ready for questions."""
    target = ServerTarget(context, plan, just_started=just_started)
    target.wait_until_ready()
    return target


@dataclass(frozen=True)
class OneModel:
    """The proofs of a server that has one model. `router/prove.py` has the same for a router."""

    context: Context
    plan: Plan

    def prove_start(self, earlier: LocalRelease | None) -> Proof:
        return self.prover(just_started=True).prove_new(cpu_flags(), restoring=bool(earlier))

    def prove_again(self, release: LocalRelease, *, deep: bool = False) -> Proof:
        return self.prover().prove_again(release, deep=deep)

    def require_speed(self, proof: Proof, release: LocalRelease) -> None:
        self.prover().require_speed(proof, release)

    def answers_wrongly(self, release: LocalRelease) -> bool:
        """Whether it failed its last proof that way, or does now that its files have changed."""
        try:
            if self.context.deployment.changed_files(self.plan):
                quiet = OneModel(self.context.reporting_to(SILENT), self.plan)
                quiet.prover().prove_again(release, brief=True)
        except Failure as failure:
            return failure.cause in causes.WRONG_ANSWERS
        fault = release.latest_proof.fault
        return bool(fault and fault.cause in causes.WRONG_ANSWERS)

    def withdraw(self, why: Failure) -> bool:
        """Keep clients from the model that failed, while the server goes on, if that can be."""
        return False

    def in_flight(self) -> int:
        return self.context.deployment.client(self.plan).requests_in_flight()

    def prover(self, *, just_started: bool = False) -> Prover:
        """Wait until the server is ready for questions."""
        target = when_ready(self.context, self.plan, just_started=just_started)
        return Prover(target, self.context.settings, self.context.reporter)
