"""Whether the server that runs could be started again as it was proven, once it is stopped."""

from pathlib import Path

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare.memory import fits_beside
from llamadeploy.deploy.local.prepare.preflight import require_weights
from llamadeploy.deploy.local.start_stop import LocalServer
from llamadeploy.deploy.local.state import SwitchStage
from llamadeploy.errors import Failure
from llamadeploy.host.detect import detect
from llamadeploy.host.ports import private_port
from llamadeploy.plan.plan import Lane, Plan
from llamadeploy.report import Reporter
from llamadeploy.settings import LOOPBACK


def protect_old_server(new: LocalServer, *, force: bool, may_fit: bool = True) -> None:
    """See to it that a good server which can't be restored gives way only to a proven plan."""
    context, plan = new.context, new.plan
    deployment, reporter = context.deployment, context.reporter
    serving = deployment.read().serving
    if not serving or not deployment.is_running(serving.plan):
        return
    try:
        require_restorable(serving.plan, deployment, reporter)
        return
    except Failure as obstacle:
        why = f"{obstacle.message} {serving.plan.profile} can't be restored once it is stopped"
    if LocalServer(context, serving.plan).models.answers_wrongly(serving):
        return
    if may_fit and fits_beside(plan, detect()):
        reporter.warn(f"{why}, so {plan.profile} is first proven beside it.")
        trial = LocalServer(context, set_aside(plan), new.earlier)
        deployment.record(trial.plan, SwitchStage.OLD_RUNNING)
        trial.start()
        trial.stop()
    elif force:
        reporter.warn(f"{why}.")
    else:
        message = f"{why}, and there may be no room to try {plan.profile} beside it."
        fix = f"To risk it, run `{deployment.command('down')}` first, or give `up` --force."
        raise Failure("no-way-back", message, fix)


def require_restorable(plan: Plan, deployment: LocalDeployment, reporter: Reporter) -> None:
    require_startable(plan, deployment, reporter)
    # A file from the Hub has just been found to have its hash, however often it was fetched.
    hashed = {file.path for weight in plan.weights for file in weight.files if file.sha256}
    for path in deployment.changed_files(plan):
        if path not in hashed and path != plan.endpoint.key_file:
            raise deployment.file_changed(plan, path)


def require_startable(plan: Plan, deployment: LocalDeployment, reporter: Reporter) -> None:
    """Check that a plan's files are still there. A running server does not miss them."""
    require_weights(plan, reporter)
    server, fix = plan.server, f"`{deployment.command('up PROFILE')}` makes a new plan."
    for path in (mount.source for mount in plan.files if mount.kind in ("template", "preset")):
        if not path.is_file():
            raise Failure("state-damaged", f"{path} is gone.", fix)
    for path in (mount.source for mount in plan.files if mount.is_users):
        if not path.exists():
            raise Failure("model-missing", f"{path} is gone.", f"Put it back, or {fix}")
    if server.binary and not Path(server.binary).is_file():
        raise Failure("server-missing", f"{server.location} is gone.", fix)
    if not server.binary and not deployment.engine.image(server.id):
        raise Failure("image-not-found", f"The image that was {server.location} is gone.", fix)


def set_aside(plan: Plan) -> Plan:
    """The same server, where no client finds it."""
    port = private_port(plan.endpoint.port)
    endpoint = plan.endpoint.model_copy(update={"bind": LOOPBACK, "port": port, "gateway": None})
    return plan.at(endpoint).model_copy(update={"lane": Lane(name="aside", port=None)})
