"""Changing which of a running router's models are loaded. The router itself stays as it is."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llamadeploy.deploy.preflight import require_weights
from llamadeploy.deploy.proof import WRONG_ANSWERS
from llamadeploy.deploy.records import Release
from llamadeploy.deploy.router.models import Crowded, Models, PushedOut
from llamadeploy.deploy.router.proof import ModelProver, combined
from llamadeploy.deploy.state import Deployment
from llamadeploy.deploy.transaction import Transaction
from llamadeploy.deploy.whereabouts import option
from llamadeploy.errors import Failure, InvalidInput, as_failure, suggest
from llamadeploy.plan.plan import Plan, RoutedModel
from llamadeploy.plan.router import naming
from llamadeploy.profile.loader import Loaded
from llamadeploy.settings import Choices


def require_router(deployment: Deployment) -> Release:
    release = deployment.require_running()
    if not release.plan.models:
        message = f"The deployment `{deployment.name}` serves {release.plan.profile} alone."
        fix = f"Make it a router with `{deployment.command('router PROFILE...')}`."
        raise Failure("not-a-router", message, fix)
    return release


def model_for(wanted: str | Loaded, plan: Plan, deployment: Deployment) -> RoutedModel:
    """By any of its names, or by the profile that it was made from."""
    if isinstance(wanted, str):
        name = wanted
        found = [model for model in plan.models if name in (model.name, *model.aliases)]
        found += [model for model in plan.models if name == model.profile]
    else:
        name, source = wanted.name, str(wanted.profile.sources()["model"])
        found = [m for m in plan.models if (m.profile, m.weights[0].source) == (name, source)]
    if found:
        return found[0]
    names = [model.name for model in plan.models]
    fix = (
        f"To add it, run `{deployment.command('router PROFILE...')}` again with it among the "
        f"profiles. To leave router mode and serve it alone: `{deployment.command('up PROFILE')}`."
    )
    if name in names:
        message = f"The router's `{name}` has other weights than this profile."
        raise InvalidInput("model-not-routed", message, fix)
    message = f"`{name}` is not one of this router's models: {', '.join(names)}."
    raise InvalidInput("model-not-routed", message, suggest(name, names, fix))


def switch_to(wanted: str | Loaded, transaction: Transaction) -> None:
    """Load a model and prove it."""
    deployment, settings = transaction.deployment, transaction.settings
    release = require_router(deployment)
    plan, name = release.plan, model_for(wanted, release.plan, deployment).name
    _refuse_new_options(release, transaction)
    if plan.lane:
        deployment.caddy.require_open(plan)
    deployment.require_key(plan)
    with _restoring(plan, name, transaction) as models:
        _require_its_files(plan, name, transaction)
        with suppress(PushedOut):  # our questions then take their turn among the clients'
            models.load(name)
        prover = ModelProver(plan, name, deployment, settings, transaction.reporter)
        proofs = release.latest_proof.models | {name: prover.prove_loaded(release)}
    deployment.update(current=release.model_copy(update={"latest_proof": combined(plan, proofs)}))


def load(wanted: str, transaction: Transaction) -> None:
    switch_to(wanted, transaction)


def unload(wanted: str, transaction: Transaction) -> None:
    plan = require_router(transaction.deployment).plan
    name = model_for(wanted, plan, transaction.deployment).name
    with naming(name):
        _models(plan, transaction).unload(name)


def _require_its_files(plan: Plan, name: str, transaction: Transaction) -> None:
    """A local file has no hash to hold it to, so the proof judges one that has changed."""
    part = plan.part(name)
    own = {file.path for weight in part.weights for file in weight.files if file.sha256}
    if own & set(transaction.deployment.changed_files(plan)):
        require_weights(part, transaction.reporter)


def _models(plan: Plan, transaction: Transaction) -> Models:
    transaction.servers.prover(plan).wait_until_ready()
    return Models(plan, transaction.deployment, transaction.settings, transaction.reporter)


@contextmanager
def _restoring(plan: Plan, name: str, transaction: Transaction) -> Iterator[Models]:
    """On a failure, the models that were loaded before are loaded again."""
    models = _models(plan, transaction)
    before = models.running()
    try:
        with naming(name):
            try:
                yield models
            except KeyboardInterrupt as interrupt:
                raise as_failure(interrupt) from None
    except Crowded:
        raise
    except Failure as failure:
        failure.details |= transaction.servers.keep_log(plan, failure)
        transaction.deployment.note_failed_proof(failure)
        others = [other for other in before if other != name]
        try:
            if name not in before or failure.cause in WRONG_ANSWERS:
                models.unload(name)
            for other in others:
                with naming(other), suppress(Crowded):
                    if other not in models.running():
                        models.load(other)
            failure.details["restored"] = ", ".join(others) or None
        except Failure as second:
            failure.details |= {"restored": None, "restore_error": second.in_words}
        raise


def _refuse_new_options(release: Release, transaction: Transaction) -> None:
    settings = transaction.settings
    for key in sorted(settings.explicit & Choices.model_fields.keys()):
        if getattr(settings, key) != getattr(release.options, key):
            raise unchangeable(option(key), transaction.deployment)


def unchangeable(given: str, deployment: Deployment) -> InvalidInput:
    message = f"On a router, `switch` only loads a model, so {given} would do nothing."
    fix = f"Give it to `{deployment.command('router PROFILE...')}`."
    return InvalidInput("invalid-usage", message, fix)
