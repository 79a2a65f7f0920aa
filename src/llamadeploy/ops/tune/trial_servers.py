"""Trying profiles on the real server, with the deployment put back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from llamadeploy.deploy import transaction
from llamadeploy.deploy.choose_backend import require_local
from llamadeploy.deploy.local.backend import LocalBackend, locked
from llamadeploy.deploy.local.deployment import Context
from llamadeploy.deploy.local.engine_restart import EngineWatch
from llamadeploy.deploy.local.prepare import memory
from llamadeploy.deploy.local.prepare.options import ADDRESS, resolve
from llamadeploy.deploy.local.prepare.steps import CheckedProfile, choose_setup, fit_and_check
from llamadeploy.deploy.local.restorable import require_restorable
from llamadeploy.deploy.local.start_stop import LocalServer
from llamadeploy.deploy.local.state import SwitchStage
from llamadeploy.deploy.local.switch_orders import Hold, StopFirst
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure
from llamadeploy.host.ports import private_port
from llamadeploy.plan.plan import Plan, RoutedModel
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings

_Served = TypeVar("_Served", Plan, RoutedModel)


@dataclass(frozen=True)
class TrialServers:
    """Runs the trials. To the deployment's state they are all one switch, which is then undone."""

    context: Context

    def prepare(self, loaded: Loaded) -> Plan:
        return self.check(loaded).fetch(self.context.reporter)

    def check(self, loaded: Loaded) -> CheckedProfile:
        """Choose and check as `up` would, for a port where no client will find it."""
        last = self.context.deployment.read().serving
        choices = resolve(self.context.settings, loaded.profile, last, switch=False).choices
        private = dict.fromkeys(ADDRESS - {"network"}) | {"port": private_port()}
        setup = choose_setup(self.context, loaded.profile, choices.model_copy(update=private))
        here = (setup.device, setup.finder.host, self.context.deployment, self.context.reporter)
        loaded = memory.settle(loaded, *here)
        return fit_and_check(self.context, loaded, setup, force=False)

    @contextmanager
    def run(self, plan: Plan) -> Iterator[Proof]:
        """Start and prove a plan, with the machine to itself, and stop it at the end."""
        state, trial = self.context.deployment.read(), LocalServer(self.context, plan)
        if state.serving and not state.pending:
            old = LocalServer(self.context, state.serving.plan)
            (Hold if old.gateway.is_running() else StopFirst)(old, trial).make_way()
        self.context.deployment.record(plan, SwitchStage.OLD_STOPPED)
        try:
            yield trial.start()
        finally:
            trial.stop()

    def stop_leftover(self) -> None:
        """Stop a trial that was cut off, which may have been while it was being stopped."""
        if pending := self.context.deployment.read().pending:
            LocalServer(self.context, pending).stop()

    def quietly(self) -> "TrialServers":
        """A copy that reports nothing, for many trials in a row that would each say the same."""
        return TrialServers(self.context.reporting_to(SILENT))


def without_agent_proof(plan: Plan) -> Plan:
    """The plan with a chat's proof, for starts that are timed. An agent's outlasts the timing."""

    def quick(served: _Served) -> _Served:
        if served.expectations.use != "agent":
            return served
        chat = served.expectations.model_copy(update={"use": "chat"})
        return served.model_copy(update={"expectations": chat})

    return quick(plan).model_copy(update={"models": tuple(map(quick, plan.models))})


@contextmanager
def trial_servers(settings: Settings, reporter: Reporter = SILENT) -> Iterator[TrialServers]:
    """Lock the deployment, and pause it."""
    require_local(settings, "tune")
    with locked(settings, reporter) as backend, paused(backend) as servers:
        yield servers


@contextmanager
def paused(backend: LocalBackend) -> Iterator[TrialServers]:
    """Stop what serves for the first trial. At the end it is restored, unless it was replaced."""
    deployment, reporter = backend.deployment, backend.reporter
    before = deployment.read()
    old = before.serving.plan if before.serving else None
    if old:
        require_restorable(old, deployment, reporter)
    deployment.reserve.claim()
    engine = EngineWatch(deployment.engine, old, reporter)
    with backend.crash_guard(old):
        with transaction.undone_on_failure(backend, before), engine.blaming_outage():
            yield TrialServers(backend.context)
        undone = transaction.undo(backend, before) if deployment.read().pending else {}
    if problem := undone.get("restore_error"):
        message = f"What served before did not come back: {problem}"
        raise Failure("server-crashed", message, "Run `llamadeploy up` again.")
