"""`router`, with its `load`, `unload` and `list`. Only this machine runs routers."""

from collections.abc import Sequence
from dataclasses import replace

from llamadeploy.deploy import asked, lifecycle
from llamadeploy.deploy.choose_backend import require_local
from llamadeploy.deploy.local.backend import LocalBackend, locked, recovered
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prepare.dry_run import describe
from llamadeploy.deploy.local.prepare.notices import say_kept_options
from llamadeploy.deploy.local.prepare.steps import resolve_setup
from llamadeploy.deploy.local.router import switch
from llamadeploy.deploy.local.router.models import Models
from llamadeploy.deploy.local.router.prepare import Preparation
from llamadeploy.deploy.local.router.shared_keys import common_profile
from llamadeploy.deploy.results import Preview, Status
from llamadeploy.deploy.state.inputs import Inputs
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
    sleep_idle: int | None = None,
    force: bool = False,
) -> Status:
    """Serve the profiles on one port, and prove each. On a failure, what served serves again."""
    require_local(settings, "router")
    common = common_profile(profiles, settings, reporter)
    with locked(settings, reporter) as backend:
        profiles, inputs = _with_options(backend, profiles, models_max, sleep_idle)
        resolved, setup = backend.set_up(common, switch=False)
        checked = Preparation(backend.context, profiles, setup, inputs.models_max, force).check()
        lifecycle.serve(backend, backend.change_to(checked, resolved, force=force), inputs)
        return backend.status()


def preview(
    profiles: Sequence[Loaded],
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    models_max: int | None = None,
    sleep_idle: int | None = None,
    force: bool = False,
) -> Preview:
    """Say what `up` would do. The details have the router's `preset`."""
    require_local(settings, "router")
    backend = LocalBackend(settings, reporter)
    common = common_profile(profiles, settings, reporter)
    profiles, inputs = _with_options(backend, profiles, models_max, sleep_idle)
    _, setup = resolve_setup(backend.context, common, switch=False)
    plan, preset = Preparation(backend.context, profiles, setup, inputs.models_max, force).dry_run()
    found = describe(plan)
    details = {"models_max": plan.models_max, "preset": preset, **found.details}
    return lifecycle.compared(backend, replace(found, details=details), inputs)


def _with_options(
    backend: LocalBackend,
    profiles: Sequence[Loaded],
    models_max: int | None,
    sleep_idle: int | None,
) -> tuple[Sequence[Loaded], Inputs]:
    """Apply the router's own options, which stay until `down` as any other does."""
    serving = backend.deployment.read().serving
    options = {"models_max": models_max, "sleep_idle": sleep_idle}
    if serving and serving.inputs and not backend.settings.declared:
        overridden = {key[0] for each in profiles for key in each.overridden}
        unsaid = {key for key, value in options.items() if not value} - overridden
        kept = serving.inputs.model_dump(include=unsaid, exclude_none=True)
        say_kept_options(kept, backend.reporter)
        options |= kept
    if seconds := options["sleep_idle"]:
        asleep = [each.profile.model_copy(update={"sleep_idle": seconds}) for each in profiles]
        profiles = [replace(each, profile=p) for each, p in zip(profiles, asleep, strict=True)]
    return profiles, asked.record(profiles, backend.settings, serving, **options)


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
