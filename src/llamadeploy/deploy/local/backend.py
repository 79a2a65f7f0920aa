"""The backend for this machine. Each method hands over to the file that has its steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from llamadeploy import causes
from llamadeploy.deploy import crash_guard, transaction
from llamadeploy.deploy.backend import Backend
from llamadeploy.deploy.local import certificate, down, restore, reuse, start_at_boot
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.diagnosis import diagnosis_of, keep_log
from llamadeploy.deploy.local.engine_restart import EngineWatch
from llamadeploy.deploy.local.gateway import in_free_lane
from llamadeploy.deploy.local.port import port_claimed, require_port
from llamadeploy.deploy.local.prepare import dry_run, memory, notices, steps
from llamadeploy.deploy.local.prepare.options import ADDRESS, ResolvedOptions
from llamadeploy.deploy.local.restorable import require_startable
from llamadeploy.deploy.local.router.switch import switch_to
from llamadeploy.deploy.local.start_stop import LocalServer
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.local.status import logs_of, status_of
from llamadeploy.deploy.local.step_down import Checked, start_or_step_down
from llamadeploy.deploy.local.switch_orders import choose_order
from llamadeploy.deploy.results import Preview, Status
from llamadeploy.deploy.state.records import Proof
from llamadeploy.diagnose.matcher import Diagnosis
from llamadeploy.errors import Failure
from llamadeploy.plan import cors
from llamadeploy.plan.plan import Plan
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Choices, Settings


@dataclass(frozen=True)
class Change:
    """A plan to put into service, and how."""

    plan: Plan
    options: Choices
    force: bool = False  # stop the old server even if it could not be brought back
    renews_gateway: bool = False
    keys: Sequence[str] | None = None  # for the new server, in place of today's
    once_proven: Callable[[], None] = lambda: None  # if this fails, the switch is undone
    checked: Checked | None = None  # to make a smaller plan from, if it runs out of memory


class LocalBackend(Backend[LocalRelease, Change]):
    deployment: LocalDeployment
    causes_of_an_outage = causes.NO_ENGINE
    recovery_command = crash_guard.WATCHDOG
    _engine: EngineWatch  # set by `switching`

    def __init__(self, settings: Settings, reporter: Reporter, *, fresh: bool = False) -> None:
        super().__init__(settings, reporter)
        self.deployment = LocalDeployment(settings.name)
        self.context = Context(self.deployment, settings, reporter)

    def prepare(self, loaded: Loaded, *, switch: bool, force: bool) -> Change:
        resolved, setup = self.set_up(loaded.profile, switch=switch)
        host = setup.finder.host
        loaded = memory.settle(loaded, setup.device, host, self.deployment, self.reporter)
        checked = steps.fit_and_check(self.context, loaded, setup, force=force)
        return self.change_to(checked, resolved, force=force)

    def set_up(self, profile: Profile, *, switch: bool) -> tuple[ResolvedOptions, steps.Setup]:
        """The first part of `prepare`, which a router's models share."""
        if serving := self.deployment.read().serving:
            down.require_reachable(self.deployment, serving.plan)
            notices.say_if_keys_are_lost(self.context, serving.plan)
        return steps.resolve_setup(self.context, profile, switch=switch)

    def change_to(self, checked: Checked, resolved: ResolvedOptions, *, force: bool) -> Change:
        """The last part of `prepare`, which fetches the weights."""
        plan = checked.fetch(self.reporter)
        notices.warn_of_open_access(plan, self.reporter)
        notices.say_if_build_moves(plan, resolved.choices, self.deployment, self.reporter)
        # A switch leaves the gateway alone, unless the new server can't do without its new routes.
        renews = not resolved.gateway or cors.FLAG in plan.flags
        return Change(plan, resolved.options, force=force, renews_gateway=renews, checked=checked)

    def dry_run(self, loaded: Loaded, *, switch: bool) -> Change:
        plan = dry_run.dry_run(loaded, self.settings, self.reporter, switch=switch)
        return Change(plan, Choices())

    def go_back(self, previous: LocalRelease, current: LocalRelease) -> Change:
        plan = previous.plan.at(current.plan.endpoint)
        require_startable(plan, self.deployment, self.reporter)
        require_port(plan.endpoint, self.deployment)
        if self.deployment.read().serving and plan.server.runtime != current.plan.server.runtime:
            self.reporter.warn(f"{plan.profile} goes back to the {plan.server.runtime} runtime.")
        address = current.options.model_dump(include=ADDRESS)
        return Change(plan, previous.options.model_copy(update=address))

    def describe(self, change: Change) -> Preview:
        return dry_run.describe(change.plan)

    def switch_in_place(self, wanted: Loaded | str) -> bool:
        serving = self.deployment.read().serving
        if is_router := bool(serving and serving.plan.models):
            switch_to(self.context, wanted)
        return is_router

    def reuse(self, change: Change, serving: LocalRelease) -> LocalRelease | None:
        if change.renews_gateway:
            reuse.renew_gateway(self.context, change.plan, serving)
        release = reuse.prove_if_same(self.context, change.plan, serving)
        return release and release.model_copy(update={"options": change.options})

    @contextmanager
    def switching(self, change: Change) -> Iterator[None]:
        serving = self.deployment.read().serving
        plan, old = change.plan, serving.plan if serving else None
        require_startable(plan, self.deployment, self.reporter)
        self._engine = EngineWatch(self.deployment.engine, old or plan, self.reporter)
        with port_claimed(plan.endpoint, self.deployment), self.crash_guard(plan, old):
            yield

    def apply(self, change: Change) -> LocalRelease:
        serving = self.deployment.read().serving
        old = LocalServer(self.context, serving.plan) if serving else None
        plan = in_free_lane(change.plan, old.plan if old else None)
        new = LocalServer(self.context, plan, earlier=serving if change.keys else None)
        with self._engine.blaming_outage():
            order = choose_order(old, new, force=change.force)
            order.make_way()
            if change.keys:
                self.deployment.keys.change(change.keys)
            new, proof = start_or_step_down(new, order.start, change.checked)
            change.once_proven()
            new.admit()
        return LocalRelease(plan=new.plan, proof=proof, latest_proof=proof, options=change.options)

    def finish(self, release: LocalRelease) -> None:
        try:
            self.tidy_up()
        except KeyboardInterrupt:
            self.reporter.warn("Cutting off the requests that the old server still has.")
            self.tidy_up(drain=False)
        except (Failure, OSError):
            self.deployment.reserve.release()
            outage = self._engine.outage()
            if outage and outage.cause in causes.NO_ENGINE:
                raise
            self.tidy_up(drain=False)
            if outage:  # it restarted the new server too
                server = LocalServer(self.context, release.plan)
                server.readmit()
                self.deployment.update(current=release.proven_again(server.prove_again(release)))

    def recovering(self) -> AbstractContextManager[None]:
        return self.crash_guard(*self.deployment.read().plans)

    def crash_guard(self, *plans: Plan | None) -> AbstractContextManager[None]:
        """Guard the gateway of any of these plans."""
        behind = next((plan for plan in plans if plan and plan.endpoint.gateway), None)
        return self.deployment.gateway(behind).crash_guard() if behind else nullcontext()

    def keep_log(self, failure: Failure | None) -> dict[str, object]:
        pending = self.deployment.read().pending
        return keep_log(self.deployment, pending, failure) if pending else {}

    def restore(self, old: LocalRelease | None) -> Proof | None:
        return restore.undo_switch(self.context, old)

    def tidy_up(self, *, drain: bool = True) -> None:
        self.deployment.keys.commit()
        if retiring := self.deployment.read().retiring:
            server = LocalServer(self.context, retiring)
            if drain:
                server.drain()
            server.stop()
            self.deployment.update(retiring=None)

    def verify(self, release: LocalRelease, *, deep: bool) -> Proof:
        """Prove the server again. If filling its context kills it, it is started again."""
        plan, deployment = release.plan, self.deployment
        before = deployment.instance_of(plan)
        try:
            proof = LocalServer(self.context, plan).prove_again(release, deep=deep)
        except Failure as failure:
            if deep and deployment.instance_of(plan) != before:
                restore.restart(self.context, release)
                failure.details |= {"log": deployment.failed_log, "restored": plan.profile}
            raise
        certificate.require_served_valid(plan)
        return proof

    def stop(self, *, force: bool) -> None:
        down.stop_recorded(self.context, force=force)

    def stop_unrecorded(self) -> None:
        down.stop_by_label(self.deployment)

    def start_at_boot(self, wanted: bool) -> None:
        # Under Docker too, which after a power cut in mid-switch would start the unproven server.
        if wanted:
            start_at_boot.enable(self.deployment, self.reporter)
        else:
            start_at_boot.disable(self.deployment)

    def status(self, *, repeated: bool = False) -> Status:
        return status_of(self.deployment, repeated=repeated)

    def logs(self, *, tail: int | None, follow: bool) -> Iterator[str]:
        return logs_of(self.deployment, tail=tail, follow=follow)

    def diagnose(self) -> tuple[str, Diagnosis]:
        return diagnosis_of(self.deployment)


@contextmanager
def locked(settings: Settings, reporter: Reporter) -> Iterator[LocalBackend]:
    """Begin a command that changes a deployment on this machine."""
    backend = LocalBackend(settings, reporter)
    with transaction.locked(backend):
        yield backend


def recovered(settings: Settings, reporter: Reporter = SILENT) -> LocalDeployment:
    """Begin a command that only looks at one."""
    backend = LocalBackend(settings, reporter)
    transaction.recover_if_idle(backend)
    return backend.deployment
