"""`router`, and its `load`, `unload` and `list`."""

from collections.abc import Sequence

from llamadeploy.deploy.choices import resolve
from llamadeploy.deploy.lifecycle import look_ahead, open_transaction, serve
from llamadeploy.deploy.prepare import survey
from llamadeploy.deploy.records import Proof
from llamadeploy.deploy.router import choose
from llamadeploy.deploy.router.agree import common_profile
from llamadeploy.deploy.router.models import Models
from llamadeploy.deploy.router.prepare import Preparation
from llamadeploy.deploy.settle import settle
from llamadeploy.deploy.state import Deployment
from llamadeploy.deploy.status import Status, status_of
from llamadeploy.host.detect import detect
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings


class Listed(Frozen):
    name: str
    aliases: tuple[str, ...]
    state: str  # unloaded, loading, loaded, sleeping or failed
    device: str
    proof: Proof | None  # None once it has failed a later one
    cause: str | None = None  # of its failure
    problem: str | None = None


class Listing(Frozen):
    models_max: int
    models: tuple[Listed, ...]


def up(
    profiles: Sequence[Loaded],
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    models_max: int | None = None,
    force: bool = False,
) -> Status:
    """Serve the profiles on one port, and prove each. On a failure, what served serves again."""
    common = common_profile(profiles, settings, reporter)
    with open_transaction(settings, reporter) as transaction:
        transaction.force = force
        resolved, found = look_ahead(common, transaction, switch=False)
        work = Preparation(profiles, found, transaction.deployment, reporter, models_max, force)
        return serve(work.prepare(), resolved, transaction)


def dry_run(
    profiles: Sequence[Loaded],
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    models_max: int | None = None,
    force: bool = False,
) -> tuple[Plan, str]:
    """The plan that `up` would run, and its preset."""
    common, deployment = common_profile(profiles, settings, reporter), Deployment(settings.name)
    choices = resolve(settings, common, deployment.read().serving, switch=False).choices
    found = survey(common, choices, settings, deployment, detect(), reporter)
    return Preparation(profiles, found, deployment, reporter, models_max, force).foresee()


def switch(wanted: str | Loaded, settings: Settings, reporter: Reporter = SILENT) -> Status:
    with open_transaction(settings, reporter) as transaction:
        choose.switch_to(wanted, transaction)
        return status_of(transaction.deployment)


def load(name: str, settings: Settings, reporter: Reporter = SILENT) -> Listing:
    with open_transaction(settings, reporter) as transaction:
        choose.load(name, transaction)
    return listing(settings, reporter)


def unload(name: str, settings: Settings, reporter: Reporter = SILENT) -> Listing:
    with open_transaction(settings, reporter) as transaction:
        choose.unload(name, transaction)
    return listing(settings, reporter)


def listing(settings: Settings, reporter: Reporter = SILENT) -> Listing:
    deployment = settle(settings, reporter)
    release = choose.require_router(deployment)
    models = Models(release.plan, deployment, settings, reporter)
    listed = []
    for model, state in zip(release.plan.models, models.states().values(), strict=True):
        fault = models.death(model.name, "Its process died.") if models.is_dead(state) else None
        proof = release.latest_proof.models[model.name]
        why = fault or proof.fault
        listed.append(
            Listed(
                name=model.name,
                aliases=model.aliases,
                state="failed" if why else state.value,
                device=model.device.kind,
                proof=None if proof.fault else proof,
                cause=why.cause if why else None,
                problem=fault.in_words if fault else why.message if why else None,
            )
        )
    return Listing(models_max=release.plan.models_max, models=tuple(listed))
