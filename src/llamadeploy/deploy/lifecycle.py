"""`up`, `switch`, `rollback`, `verify` and `down`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llamadeploy.deploy import boot, certificate, gateway, notices
from llamadeploy.deploy.choices import ADDRESS, Resolved, resolve, say_if_address_stays
from llamadeploy.deploy.prepare import Survey, prepare, require_port, survey
from llamadeploy.deploy.router.choose import switch_to
from llamadeploy.deploy.state import PLACES, Deployment
from llamadeploy.deploy.status import Status, status_of
from llamadeploy.deploy.transaction import Transaction
from llamadeploy.deploy.way_back import require_startable
from llamadeploy.deploy.whereabouts import option
from llamadeploy.errors import Failure
from llamadeploy.host.detect import detect
from llamadeploy.plan import origins
from llamadeploy.plan.plan import Plan, RuntimeName
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Choices, Settings


def up(
    loaded: Loaded,
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    switch: bool = False,
    force: bool = False,
) -> Status:
    """Serve a profile and prove it. On any failure, what served before serves again.

    `force` starts it even if the memory plan says that it won't fit, or if there is no way back.
    """
    with open_transaction(settings, reporter) as transaction:
        transaction.force = force
        serving = transaction.deployment.read().serving
        if switch and serving and serving.plan.models:
            switch_to(loaded, transaction)
            return status_of(transaction.deployment)
        resolved, found = look_ahead(loaded.profile, transaction, switch=switch)
        plan = prepare(loaded, found, transaction.deployment, reporter, force=force)
        return serve(plan, resolved, transaction)


def look_ahead(
    profile: Profile, transaction: Transaction, *, switch: bool
) -> tuple[Resolved, Survey]:
    deployment, settings = transaction.deployment, transaction.settings
    state = deployment.read()
    if state.serving:
        _require_reachable(deployment, state.serving.plan)
        if state.serving.plan.endpoint.key_file and not deployment.keys.read():
            lost = f"{deployment.key_file} holds no key. Clients will need the new one made there."
            transaction.reporter.warn(lost)
    resolved = resolve(settings, profile, state.last(switch=switch), switch=switch)
    if resolved.kept and not switch:
        kept = " ".join(_as_typed(key, value) for key, value in resolved.kept.items())
        transaction.reporter.step(f"Keeping this deployment's options until `down`: {kept}")
    host, reporter = transaction.host, transaction.reporter
    found = survey(
        profile,
        resolved.choices,
        settings,
        deployment,
        host,
        reporter,
        resolved.gateway,
        switch=switch,
    )
    if switch and state.current:
        say_if_address_stays(profile, settings, found.endpoint, reporter)
    return resolved, found


def serve(plan: Plan, resolved: Resolved, transaction: Transaction) -> Status:
    notices.say_who_may_enter(plan, transaction.reporter)
    notices.say_if_build_moves(plan, resolved.choices, transaction.deployment, transaction.reporter)
    # A switch leaves the gateway alone, unless the new server can't do without its new routes.
    if not resolved.gateway or origins.FLAG in plan.flags:
        gateway.renew(plan, transaction.servers)
    if not _already_serves(plan, resolved.options, transaction):
        transaction.replace(plan, resolved.options)
    _set_boot(transaction)
    return status_of(transaction.deployment)


def rollback(settings: Settings, reporter: Reporter = SILENT) -> Status:
    with open_transaction(settings, reporter) as transaction:
        plan, options = earlier(transaction.deployment, reporter)
        serving = transaction.deployment.read().serving
        if serving and serving.plan.server.runtime != plan.server.runtime:
            reporter.warn(f"{plan.profile} goes back to the {plan.server.runtime} runtime.")
        transaction.replace(plan, options)
        _set_boot(transaction)
        return status_of(transaction.deployment)


def earlier(deployment: Deployment, reporter: Reporter = SILENT) -> tuple[Plan, Choices]:
    """The plan before this one, checked, and moved to the address where clients are now."""
    state = deployment.read()
    if not (state.current and state.previous):
        message = f"The deployment `{deployment.name}` has nothing earlier to go back to."
        raise Failure("nothing-to-roll-back", message, "Use `llamadeploy switch PROFILE`.")
    plan = state.previous.plan.at(state.current.plan.endpoint)
    require_startable(plan, deployment, reporter)
    require_port(plan.endpoint, deployment)
    address = state.current.options.model_dump(include=ADDRESS)
    return plan, state.previous.options.model_copy(update=address)


def verify(settings: Settings, reporter: Reporter = SILENT, *, deep: bool = False) -> Status:
    """`deep` fills the context first. If that kills the server, it is started again."""
    with open_transaction(settings, reporter) as transaction:
        deployment = transaction.deployment
        serving = deployment.require_running()
        before = deployment.instance_of(serving.plan)
        try:
            transaction.prove_again(serving, deep=deep)
        except Failure as failure:
            if deep and deployment.instance_of(serving.plan) != before:
                transaction.restart(serving)
                failure.details |= {"log": deployment.failed_log, "restored": serving.plan.profile}
            raise
        certificate.require_served_valid(serving.plan)
        return status_of(deployment)


def down(settings: Settings, reporter: Reporter = SILENT, *, force: bool = False) -> Status:
    """`force` gives up on a container whose engine does not answer."""
    deployment = Deployment(settings.name)
    if not (deployment.folder.exists() or deployment.has_server()):
        boot.disable(deployment)
        return status_of(deployment)
    with deployment.locked():
        deployment.reserve.release()  # so that a full disk can't keep the stop off the record
        try:
            deployment.mend_state(reporter)
        except Failure as failure:
            if failure.cause != "state-damaged":
                raise
            _stop_unrecorded(deployment)
            reporter.warn(f"The damaged state is kept as {deployment.set_state_aside()}")
            return status_of(deployment)
        state = deployment.read()
        if not state.plans:
            if deployment.has_server():
                reporter.step("Stopping a server that has this deployment's label, and no record")
            _stop_unrecorded(deployment)
        transaction = Transaction(deployment, settings, detect(), reporter)
        # Also one that is marked as stopped: a container that was given up on may have come back.
        current = state.current.plan if state.current else None
        for plan in filter(None, [state.pending, state.retiring, current]):
            try:
                _require_reachable(deployment, plan)
            except Failure as failure:
                if not (force or (state.stopped and not state.pending)):
                    raise
                reporter.warn(f"{failure.message} If its container comes back, run `down` again.")
            else:
                transaction.stop(plan)
                if plan.lane:
                    _stop_all(deployment, plan.server.runtime)
        if state.pending:
            deployment.keys.revert()
        deployment.update(stopped=True, pending=None, old_untouched=False, retiring=None)
        boot.disable(deployment)
        return status_of(deployment)


@contextmanager
def open_transaction(settings: Settings, reporter: Reporter) -> Iterator[Transaction]:
    deployment = Deployment(settings.name)
    with deployment.locked():
        transaction = Transaction(deployment, settings, detect(), reporter)
        transaction.recover()
        yield transaction


def _as_typed(setting: str, value: object) -> str:
    flag = option(setting)
    if isinstance(value, bool):
        return flag if value else f"--no-{flag[2:]}"
    return " ".join(f"{flag} {each}" for each in (value if isinstance(value, tuple) else [value]))


def _stop_unrecorded(deployment: Deployment) -> None:
    """With the state lost, our servers are still known by their labels."""
    _stop_all(deployment, "native")
    with suppress(Failure):  # there may never have been an engine
        _stop_all(deployment, "docker")
    boot.disable(deployment)


def _stop_all(deployment: Deployment, runtime: RuntimeName) -> None:
    for lane in PLACES:
        deployment.runtime(runtime, lane).stop()
    deployment.caddy.service(runtime).stop()


def _require_reachable(deployment: Deployment, plan: Plan) -> None:
    try:
        deployment.instance_of(plan)
    except Failure as failure:
        if failure.cause == "docker-not-running":
            give_up = deployment.command("down --force")
            failure.fix = f"Start it: this deployment runs in it. If it is gone for good: {give_up}"
        raise


def _set_boot(transaction: Transaction) -> None:
    # Under Docker too, which after a power cut in mid-switch would start the unproven server.
    if transaction.settings.start_at_boot:
        boot.enable(transaction.deployment, transaction.reporter)
    else:
        boot.disable(transaction.deployment)


def _already_serves(plan: Plan, options: Choices, transaction: Transaction) -> bool:
    serving = transaction.deployment.read().serving
    if not (serving and serving.plan.digest == plan.digest):
        return False
    instance = transaction.deployment.instance_of(serving.plan)
    if not (instance and instance.running):
        return False
    if plan.endpoint.key_file and plan.server.runtime == "docker" and not instance.opened:
        transaction.reporter.step("Starting it afresh, so that an empty key file can't open it")
        return False
    try:
        if fault := serving.latest_proof.fault:
            raise Failure(fault.cause, f"Its last proof failed: {fault.message}", "")
        transaction.deployment.require_key(serving.plan)
        transaction.deployment.require_same_files(serving.plan)
        transaction.reporter.step(f"{plan.profile} already runs as planned")
        transaction.prove_again(serving.model_copy(update={"options": options}))
    except Failure as failure:
        transaction.reporter.warn(f"{failure.message} Starting it afresh [{failure.cause}].")
        return False
    return True
