"""A round of the watchdog: examine each deployment, and heal it within limits."""

import time
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from pydantic import BaseModel

from llamadeploy import causes
from llamadeploy.deploy import transaction
from llamadeploy.deploy.choose_backend import require_local
from llamadeploy.deploy.local import restore
from llamadeploy.deploy.local.backend import LocalBackend
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.diagnosis import keep_log
from llamadeploy.deploy.local.start_stop import LocalServer
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.state.watchdog_events import Action, Event, read_journal, write_journal
from llamadeploy.errors import Failure, as_failure
from llamadeploy.host import sysfs
from llamadeploy.host.detect import detect
from llamadeploy.ops.watchdog import router, webhook
from llamadeploy.ops.watchdog.examine import examine, require_startable
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings
from llamadeploy.support import process

MAX_ATTEMPTS = 2
COOLDOWN = timedelta(minutes=30)
_NOT_TRIED = ("cooling-down", "needs-a-person")


class Outcome(BaseModel):
    name: str
    verdict: str  # a condition, `switching`, or an event's action
    cause: str | None = None
    message: str | None = None
    fix: str | None = None

    @property
    def ok(self) -> bool:
        return self.cause is None or self.verdict == "healed"


def run_round(
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    restart_docker: bool = False,
    wait: bool = False,
) -> list[Outcome]:
    """Look after every deployment, unless one is named. A failure of one ends only its turn.

    `wait` is for a machine that has just booted, whose engine and servers may still be starting.
    """
    if named := "name" in settings.explicit:
        require_local(settings, "watchdog")
    outcomes = []
    for name in [settings.name] if named else [each.name for each in LocalDeployment.all()]:
        try:
            backend = LocalBackend(settings.model_copy(update={"name": name}), reporter)
            healer = _Healer(backend, restart_docker)
            outcomes.append(healer.run_once_started() if wait else healer.run())
        except (Failure, OSError) as error:
            words = _in_words(as_failure(error))
            outcomes.append(Outcome(name=name, verdict="needs-a-person", **words))
    return outcomes


class _Healer:
    """Examines and heals one deployment, once."""

    def __init__(self, backend: LocalBackend, restart_docker: bool) -> None:
        self._backend = backend
        self._context = backend.context
        self._deployment = backend.deployment
        self._may_restart_docker = restart_docker
        self._journal = read_journal(backend.deployment)

    def run(self) -> Outcome:
        try:
            outcome = self._look()
        except Failure as failure:
            if failure.cause != causes.DEPLOYMENT_BUSY:
                raise
            return self._outcome("switching")
        if self._deployment.folder.exists():
            self._journal.checked_at, self._journal.verdict = _now(), outcome.verdict
            self._write_journal()
        return outcome

    def _write_journal(self) -> None:
        """Write it if possible: a full disk must not keep a server from being healed."""
        with suppress(OSError):
            write_journal(self._deployment, self._journal)

    def run_once_started(self) -> Outcome:
        patience, state = self._context.settings.start_timeout, self._deployment.read()
        deadline = time.monotonic() + patience
        plan = state.pending or (state.serving and state.serving.plan)
        if plan and plan.server.runtime == "docker":
            self._deployment.engine.comes_back(patience)
        while (outcome := self.run()).verdict == "loading" and time.monotonic() < deadline:
            time.sleep(1)
        return outcome

    def _look(self) -> Outcome:
        deployment, journal = self._deployment, self._journal
        if pending := deployment.read().pending:
            return self._undo_switch(pending.profile)
        if deployment.needs_recovery():
            with deployment.locked():
                transaction.recover(self._backend)
        release = deployment.read().serving
        if not release:
            return self._outcome("stopped")
        boot = sysfs.read(Path("/proc/sys/kernel/random/boot_id"))
        epoch = f"{boot} {release.proof.at}"
        if journal.epoch != epoch:
            journal.epoch, journal.restarts_seen = epoch, 0
            journal.attempts, journal.cooldown_until = 0, None
        # With no lock, so that a slow look never turns a user's command away.
        try:
            condition = examine(self._context.reporting_to(SILENT), release, journal.restarts_seen)
        except Failure as fault:
            with deployment.locked():
                return self._handle(release, fault)
        # Its short questions say nothing of what only a full proof tries, such as a tool call.
        outlived = (last := release.latest_proof.fault) and last.cause not in causes.VERDICTS
        if condition == "healthy" and outlived and not release.plan.models:
            self._forget_fault(release)
        unmended = router.withdrawal(self._context, release)
        if last and last.cause in causes.UNFIT_FOR_AGENTS and not unmended:
            fix = f"Mend that, and run `{deployment.command('verify')}`."
            unmended = Failure(last.cause, last.message, fix)
        if condition in ("healthy", "unprobed", "unproven", "busy"):
            self._note_well(release, wholly=not unmended)
        if unmended and condition != "stopped":
            return self._record("needs-a-person", unmended)
        return self._outcome(condition)

    def _handle(self, release: LocalRelease, fault: Failure) -> Outcome:
        """Act on the fault that a look has found. The caller holds the lock."""
        deployment, state = self._deployment, self._deployment.read()
        if state.pending or state.serving != release:  # what we saw was a switch
            return self._outcome("switching")
        if fault.cause == causes.GATEWAY_DOWN:
            return self._reopen(release, fault)
        outcome = self._heal(release, fault)
        if outcome.verdict in _NOT_TRIED:
            self._take_out_of_service(release, fault)
        with suppress(Failure):  # with no engine, there is no gateway either
            if not deployment.is_running(release.plan):
                deployment.gateway(release.plan).close()  # better a clear 503 than a long wait
        return outcome

    def _note_well(self, release: LocalRelease, *, wholly: bool) -> None:
        journal, instance = self._journal, self._deployment.instance_of(release.plan)
        journal.restarts_seen = instance.restarts if instance else 0
        journal.attempts, journal.cooldown_until = 0, None
        with suppress(OSError):
            self._deployment.reserve.claim()
        if wholly and journal.events and journal.events[-1].action not in ("healed", "recovered"):
            self._announce("recovered", cause="none", message="It is well again.")

    def _forget_fault(self, release: LocalRelease) -> None:
        latest = release.latest_proof.model_copy(update={"fault": None})
        with self._deployment.locked(), suppress(OSError):
            if self._deployment.read().serving == release:
                self._deployment.update(current=release.model_copy(update={"latest_proof": latest}))

    def _undo_switch(self, profile: str) -> Outcome:
        with self._deployment.locked():
            details = transaction.recover(self._backend)
        if details is None:  # it was under way after all, and has just ended
            return self._outcome("switching")
        message = f"The switch to {profile} was cut off."
        if problem := details.get("restore_error"):
            return self._record("heal-failed", Failure("switch-cut-off", message, str(problem)))
        return self._record("healed", Failure("switch-cut-off", message, "Run the switch again."))

    def _heal(self, release: LocalRelease, fault: Failure) -> Outcome:
        journal = self._journal
        restart_docker = self._may_restart_docker and release.plan.server.runtime == "docker"
        engine_down = fault.cause == causes.DOCKER_NOT_RUNNING
        self._deployment.reserve.release()
        try:
            require_startable(self._deployment, release.plan, detect())
        except Failure as obstacle:
            return self._record("needs-a-person", obstacle)
        if fault.cause in causes.NEEDS_A_PERSON or (engine_down and not restart_docker):
            return self._record("needs-a-person", fault)
        if journal.cooldown_until:
            if _now() < journal.cooldown_until:
                return self._record("cooling-down", fault)
            journal.attempts, journal.cooldown_until = 0, None
        journal.attempts += 1
        journal.restarts_seen = 0
        if journal.attempts >= MAX_ATTEMPTS:
            journal.cooldown_until = _now() + COOLDOWN
        self._write_journal()  # first: an attempt that hangs the machine counts too
        self._context.reporter.warn(f"{self._deployment.name}: {fault.message}")
        try:
            if restart_docker and (journal.attempts > 1 or engine_down):
                self._restart_docker()
            if release.plan.models and fault.cause != causes.SERVER_HUNG:
                LocalServer(self._context, release.plan).drain()  # its other models may be well
            proofs = restore.restart(self._context, release).latest_proof.models
            if (own := proofs.get(str(fault.details.get("model")))) and own.fault:
                raise Failure(own.fault.cause, f"{own.fault.message} It is withdrawn.", fault.fix)
        except Failure as failure:
            message = f"{fault.message} A restart did not mend it: {failure.message}"
            return self._record("heal-failed", Failure(failure.cause, message, failure.fix))
        return self._record("healed", fault)

    def _take_out_of_service(self, release: LocalRelease, fault: Failure) -> None:
        """Keep clients from what was not healed, if that is worse for them than no answer."""
        server = LocalServer(self._context, release.plan)
        withdrawn = server.models.withdraw(fault)
        if withdrawn or fault.cause in causes.WORSE_THAN_NO_SERVER:
            self._deployment.note_failed_proof(fault)
            keep_log(self._deployment, release.plan, fault)
            if not withdrawn:
                server.give_up(fault)

    def _reopen(self, release: LocalRelease, fault: Failure) -> Outcome:
        """Heal the gateway alone. That costs nobody anything, so attempts are not counted."""
        try:
            LocalServer(self._context, release.plan).readmit()
        except Failure as failure:
            return self._record("needs-a-person", failure)
        return self._record("healed", fault)

    def _restart_docker(self) -> None:
        self._context.reporter.step("Restarting Docker")
        result = process.run(process.as_root(["systemctl", "restart", "docker"], ask=False))
        if not result.ok:
            message = f"Could not restart Docker: {result.output.strip()}"
            raise Failure("engine-error", message, "Run `llamadeploy watchdog install` again.")
        self._deployment.engine.comes_back()

    def _record(self, action: Action, fault: Failure) -> Outcome:
        latest = [(event.action, event.cause) for event in self._journal.events[-1:]]
        # A fault that is not acted on is news once, not every 2 minutes.
        if action not in _NOT_TRIED or latest != [(action, fault.cause)]:
            self._announce(action, **_in_words(fault))
        return self._outcome(action, **_in_words(fault))

    def _announce(self, action: Action, **words: str) -> None:
        event = Event(at=_now(), action=action, **words)
        self._journal.events.append(event)
        webhook.send(self._deployment.name, event, self._context.settings, self._context.reporter)

    def _outcome(self, verdict: str, **words: str) -> Outcome:
        return Outcome(name=self._deployment.name, verdict=verdict, **words)


def _in_words(fault: Failure) -> dict[str, str]:
    return {"cause": fault.cause, "message": fault.message, "fix": fault.fix}


def _now() -> datetime:
    return datetime.now(timezone.utc)
