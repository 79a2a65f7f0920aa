"""Deployments: their servers, networks, boot units and folders."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from llamadeploy import causes
from llamadeploy.deploy import lifecycle, listing
from llamadeploy.deploy.choose_backend import LOCAL, backends, running_on
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import Failure
from llamadeploy.ops.uninstall.parts import Found, Removal, delete, size_of
from llamadeploy.report import Reporter
from llamadeploy.settings import Settings

_ON_THIS_MACHINE = {"runtime": "native", "explicit": frozenset({"runtime"})}  # in Docker too


def find(settings: Settings, reporter: Reporter, *, keys: bool) -> Iterator[Found]:
    running = listing.with_a_server()
    stored = {each.name for each in LocalDeployment.all() if each.folder.is_dir()}
    for name in sorted(running | stored):
        deployment = LocalDeployment(name)
        if (backend := running_on(name)) and backend != LOCAL:
            place = backends()[backend].place
            yield f"The deployment `{name}` on {place}; `{deployment.command('down')}` ends it."
            continue
        secrets = _secrets(deployment)
        if (rest := _all_but(secrets, deployment.folder)) or name in running:
            own = settings.model_copy(update={"name": name, **_ON_THIS_MACHINE})
            yield Removal("deployment", name, size_of(rest), partial(_remove, own, reporter))
        if secrets and keys:
            yield Removal("keys", name, size_of(secrets), partial(delete, [deployment.folder]))
        elif secrets:
            yield f"The keys in {deployment.folder}, unless you pass --keys."


def require_stoppable(name: str) -> None:
    """Check that it can be stopped. All are asked first, so a refusal leaves everything running."""
    deployment = LocalDeployment(name)
    with deployment.locked():
        serving = None if deployment.state_file.is_damaged() else deployment.read().serving
    try:
        if serving:
            deployment.instance_of(serving.plan)
    except Failure as failure:
        if failure.cause == causes.DOCKER_NOT_RUNNING:
            failure.fix = f"Start it, or give `{name}` up: {deployment.command('down --force')}"
        raise


def _secrets(deployment: LocalDeployment) -> list[Path]:
    """What clients hold the other half of: the API keys, and the gateway's authority."""
    authority = deployment.caddy.root_certificate.parent
    found = (deployment.key_file, deployment.folder / "keys.json", authority)
    return [path for path in found if path.exists()]


def _all_but(kept: list[Path], folder: Path) -> list[Path]:
    rest = []
    for path in folder.glob("*"):
        if any(path in each.parents for each in kept):
            rest += _all_but(kept, path)
        elif path not in kept:
            rest.append(path)
    return rest


def _remove(settings: Settings, reporter: Reporter) -> None:
    deployment = LocalDeployment(settings.name)
    lifecycle.down(settings, reporter)
    with deployment.locked():
        if deployment.read().serving:
            message = f"Another command has just started the deployment `{settings.name}`."
            raise Failure("deployment-busy", message, "Run the same command again.")
        secrets = _secrets(deployment)
        delete(_all_but(secrets, deployment.folder) if secrets else [deployment.folder])
