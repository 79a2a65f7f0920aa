"""`router`, with its `load`, `unload` and `list`. Only this machine runs routers."""

from collections.abc import Sequence

from llamadeploy.deploy import transaction
from llamadeploy.deploy.choose_backend import require_local
from llamadeploy.deploy.local.backend import locked, recovered
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prepare.steps import resolve_setup
from llamadeploy.deploy.local.router import switch
from llamadeploy.deploy.local.router.models import Models
from llamadeploy.deploy.local.router.prepare import Preparation
from llamadeploy.deploy.local.router.shared_keys import common_profile
from llamadeploy.deploy.results import Status
from llamadeploy.deploy.state.records import Proof
from llamadeploy.plan.plan import Frozen, Plan, RoutedModel
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings


class Listed(Frozen):
    name: str
    aliases: tuple[str, ...]
    state: str  # unloaded, loading, loaded, sleeping, failed or withdrawn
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
    require_local(settings, "router")
    common = common_profile(profiles, settings, reporter)
    with locked(settings, reporter) as backend:
        resolved, setup = backend.set_up(common, switch=False)
        checked = Preparation(backend.context, profiles, setup, models_max, force).check()
        transaction.serve(backend, backend.change_to(checked, resolved, force=force))
        return backend.status()


def dry_run(
    profiles: Sequence[Loaded],
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    models_max: int | None = None,
    force: bool = False,
) -> tuple[Plan, str]:
    """The plan that `up` would run, and its preset."""
    require_local(settings, "router")
    context = Context(LocalDeployment(settings.name), settings, reporter)
    _, setup = resolve_setup(context, common_profile(profiles, settings, reporter), switch=False)
    return Preparation(context, profiles, setup, models_max, force).dry_run()


def find_model(
    wanted: str, overrides: Sequence[str], settings: Settings, reporter: Reporter = SILENT
) -> tuple[Plan, RoutedModel] | None:
    """The router that serves, and the model that `switch` would load. None if there is none."""
    deployment = LocalDeployment(settings.name)
    serving = deployment.read().serving
    if not (serving and serving.plan.models):
        return None
    if overrides:
        raise switch.unchangeable("--set", deployment)
    context = Context(deployment, settings, reporter)
    return serving.plan, switch.find_model(context, wanted, serving.plan)


def load(name: str, settings: Settings, reporter: Reporter = SILENT) -> Listing:
    """Load a model and prove it."""
    require_local(settings, "router")
    with locked(settings, reporter) as backend:
        switch.switch_to(backend.context, name)
    return listing(settings, reporter)


def unload(name: str, settings: Settings, reporter: Reporter = SILENT) -> Listing:
    require_local(settings, "router")
    with locked(settings, reporter) as backend:
        switch.unload(backend.context, name)
    return listing(settings, reporter)


def listing(settings: Settings, reporter: Reporter = SILENT) -> Listing:
    require_local(settings, "router")
    deployment = recovered(settings, reporter)
    release = switch.require_router(deployment)
    models = Models(Context(deployment, settings, reporter), release.plan)
    listed = []
    for model, state in zip(release.plan.models, models.states().values(), strict=True):
        fault = models.death(model.name, "Its process died.") if models.is_dead(state) else None
        proof = release.latest_proof.models[model.name]
        why = fault or proof.fault
        listed.append(
            Listed(
                name=model.name,
                aliases=model.aliases,
                state="failed" if why and state.value != "withdrawn" else state.value,
                device=model.device.kind,
                proof=None if proof.fault else proof,
                cause=why.cause if why else None,
                problem=fault.in_words if fault else why.message if why else None,
            )
        )
    return Listing(models_max=release.plan.models_max, models=tuple(listed))
