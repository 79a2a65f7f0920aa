"""Every deployment of this user, on any backend."""

from concurrent.futures import Future, wait
from functools import partial

from llamadeploy.deploy import lifecycle
from llamadeploy.deploy.choose_backend import backend_for, is_recorded
from llamadeploy.deploy.local.deployment import server_folders
from llamadeploy.deploy.results import Status, status_fields
from llamadeploy.deploy.state.folder import folder_names
from llamadeploy.errors import as_failure
from llamadeploy.host.docker_engine import Engine
from llamadeploy.report import SILENT, Prefixed, Reporter
from llamadeploy.settings import Settings, load_settings
from llamadeploy.support import paths
from llamadeploy.support.threads import in_background

_PATIENCE_SECONDS = 15  # kubectl takes a minute to give up on a cluster that drops its packets


def names() -> list[str]:
    """The deployments on record, in order, with stopped and damaged ones. No server is asked."""
    return [name for name in folder_names() if is_recorded(name)]


def with_a_server() -> set[str]:
    """The deployments that have a server on this machine, even if their record is gone."""
    owners = server_folders(Engine())
    root = paths.state_dir() / "deployments"
    return {owner.relative_to(root).parts[0] for owner in owners if root in owner.parents}


def ls(settings: Settings | None = None, reporter: Reporter = SILENT) -> list[Status]:
    """Ask all deployments at once what they are doing. What fails for one becomes its `problem`."""
    settings = settings or load_settings()
    asked = []
    for name in sorted({*names(), *with_a_server()}):
        own = settings_for(name, settings)
        look = partial(lifecycle.status, own, Prefixed(name, reporter), repeated=True)
        asked.append((own, in_background(look)))
    wait([answer for _, answer in asked], _PATIENCE_SECONDS)
    return [_status(own, answer) for own, answer in asked]


def settings_for(name: str, settings: Settings | None = None) -> Settings:
    """Settings that find a deployment where its record says, whichever runtime they named."""
    settings = settings or load_settings()
    return settings.model_copy(update={"name": name, "runtime": None, "explicit": frozenset()})


def _status(settings: Settings, answer: Future[Status]) -> Status:
    try:
        deployment = backend_for(settings).deployment
        # The undoing of a switch that was cut off must not be cut off in turn.
        if answer.done() or deployment.needs_recovery():
            return answer.result()
        longer = f"`{deployment.command('status')}` waits longer."
        late = f"It gave no answer in {_PATIENCE_SECONDS} s. {longer}"
        live = {"phase": "unresponsive", "problem": late}
        return Status(**status_fields(deployment, deployment.read(), live))
    except Exception as error:
        return Status(name=settings.name, phase="unknown", problem=as_failure(error).in_words)
