"""Which of a deployment's logs to judge, and what it shows."""

from itertools import chain

from llamadeploy.deploy.state import Deployment
from llamadeploy.deploy.status import logs_of
from llamadeploy.diagnose.matcher import Diagnosis, diagnose


def diagnosis_of(deployment: Deployment) -> tuple[str, Diagnosis]:
    state = deployment.read()
    plan = state.latest
    if not plan or _failed_start_comes_first(deployment):
        return str(deployment.failed_log), diagnose(logs_of(deployment, failed=True), failed=True)
    instance = deployment.instance_of(plan)
    dead = bool(state.serving and not state.pending and not (instance and instance.running))
    log = chain(logs_of(deployment), instance.last_words if dead and instance else ())
    return deployment.command("logs"), diagnose(log, on_cpu=not plan.device.is_gpu, failed=dead)


def _failed_start_comes_first(deployment: Deployment) -> bool:
    """An old failure must not hide why a server that was proven since has died."""
    state = deployment.read()
    if state.pending or not deployment.failed_log.exists():
        return False
    serving = state.serving
    return not serving or deployment.failed_log.stat().st_mtime > serving.proof.at.timestamp()
