"""The first step of commands that only look."""

from contextlib import AbstractContextManager

from llamadeploy.deploy.state import Deployment
from llamadeploy.errors import Failure, as_failure
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings


def settle(settings: Settings, reporter: Reporter = SILENT) -> Deployment:
    """End a switch that was cut off, and mend the state, but don't wait for another command."""
    deployment = Deployment(settings.name)
    state = deployment.read()
    if state.pending or state.retiring or deployment.state_file.is_damaged():
        from llamadeploy.deploy.lifecycle import open_transaction  # slow, and rarely needed

        try:
            recover_unless_busy(open_transaction(settings, reporter))
        except (Failure, OSError) as error:  # a look is most wanted when something is wrong
            reporter.warn(f"The last switch is not tidied up yet: {as_failure(error).message}")
    return deployment


def recover_unless_busy(lock: AbstractContextManager[object]) -> None:
    """Whoever takes a deployment's lock first ends what was cut off, so taking it is enough."""
    try:
        with lock:
            pass
    except Failure as failure:
        if failure.cause != "deployment-busy":
            raise
