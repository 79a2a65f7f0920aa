"""What can be done to a deployment, on any backend. The command line and Python both start here.

Settings that are left out are read from the environment and the config file.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llamadeploy import causes, old_paths
from llamadeploy.deploy import asked, compare, transaction
from llamadeploy.deploy.backend import AnyBackend, Backend, ChangeT
from llamadeploy.deploy.choose_backend import backend_for, forget_others
from llamadeploy.deploy.results import Preview, Status
from llamadeploy.deploy.state.inputs import Inputs
from llamadeploy.deploy.state.records import ReleaseT
from llamadeploy.errors import Failure
from llamadeploy.profile.loader import Loaded, load_and_report
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings

if TYPE_CHECKING:
    from llamadeploy.diagnose.matcher import Diagnosis
else:
    __getattr__ = old_paths.getattr_for(__name__)


def up(
    loaded: Loaded | str,
    settings: Settings | None = None,
    reporter: Reporter = SILENT,
    *,
    switch: bool = False,
    force: bool = False,
) -> Status:
    """Serve a profile and prove it. On any failure, what served before serves again.

    `force` starts it even if it may not fit, or if the old server could not be restored.
    """
    backend = backend_for(settings, reporter, fresh=not switch)
    with transaction.locked(backend):
        if not (switch and backend.switch_in_place(loaded)):
            loaded = load_and_report(loaded, backend.settings, reporter)
            inputs = asked.record([loaded], backend.settings, backend.deployment.read().serving)
            serve(backend, backend.prepare(loaded, switch=switch, force=force), inputs)
            forget_others(backend.deployment)
        return backend.status()


def switch(
    loaded: Loaded | str,
    settings: Settings | None = None,
    reporter: Reporter = SILENT,
    *,
    force: bool = False,
) -> Status:
    """Like `up`, but keep the port, the address, the keys and the runtime of what serves."""
    return up(loaded, settings, reporter, switch=True, force=force)


def restart(settings: Settings | None = None, reporter: Reporter = SILENT) -> Status:
    """Start the deployment again just as it was, even after `down`, and prove it."""
    backend = backend_for(settings, reporter)
    _last_release(backend)  # first, so that a mistyped name leaves no folder behind
    with transaction.locked(backend):
        current = _last_release(backend)
        weights = {str(weight.path) for weight in current.plan.weights}
        inputs = current.inputs and current.inputs.restamped(weights)
        transaction.replace(backend, backend.go_back(current, current), inputs)
        transaction.start_at_boot(backend, inputs)
        return backend.status()


def rollback(settings: Settings | None = None, reporter: Reporter = SILENT) -> Status:
    """Go back to what served before the last change, and prove it."""
    backend = backend_for(settings, reporter)
    with transaction.locked(backend):
        change, state = change_back(backend), backend.deployment.read()
        inputs = state.previous.inputs
        # The file that it belongs to stays, as its address does.
        if inputs and state.current.inputs:
            inputs = inputs.model_copy(update={"file": state.current.inputs.file})
        transaction.replace(backend, change, inputs)
        transaction.start_at_boot(backend, inputs)
        return backend.status()


def verify(
    settings: Settings | None = None, reporter: Reporter = SILENT, *, deep: bool = False
) -> Status:
    """Prove what serves again. `deep` fills the whole context first."""
    backend = backend_for(settings, reporter)
    with transaction.locked(backend):
        serving = backend.deployment.require_running()
        backend.deployment.update(current=serving.proven_again(backend.verify(serving, deep=deep)))
        return backend.status()


def down(
    settings: Settings | None = None, reporter: Reporter = SILENT, *, force: bool = False
) -> Status:
    """Stop the deployment once its requests have finished.

    `force` gives up on servers whose engine or cluster does not answer.
    """
    backend = backend_for(settings, reporter)
    if backend.deployment.exists():
        with backend.deployment.locked():
            _stop(backend, force)
            backend.start_at_boot(False)
    else:
        backend.start_at_boot(False)  # a boot unit outlives a folder that was deleted by hand
    return backend.status()


def status(
    settings: Settings | None = None, reporter: Reporter = SILENT, *, repeated: bool = False
) -> Status:
    """Ask the deployment's servers what they are doing.

    Pass `repeated` when polling. It leaves out figures whose reading would keep a model awake.
    """
    return _recovered(settings, reporter).status(repeated=repeated)


def logs(
    settings: Settings | None = None,
    reporter: Reporter = SILENT,
    *,
    tail: int | None = None,
    follow: bool = False,
    failed: bool = False,
) -> Iterator[str]:
    """Read the servers' log or, with `failed`, that of the last failed start."""
    backend = _recovered(settings, reporter)
    if failed:
        return backend.deployment.read_failed_log(tail)
    return backend.logs(tail=tail, follow=follow)


def diagnose(
    settings: Settings | None = None, reporter: Reporter = SILENT
) -> tuple[str, "Diagnosis"]:
    """Name the cause of the deployment's latest trouble, and the log that shows it."""
    return _recovered(settings, reporter).diagnose()


def preview_up(
    loaded: Loaded, settings: Settings, reporter: Reporter = SILENT, *, switch: bool = False
) -> Preview:
    """Say what `up` would do."""
    backend = backend_for(settings, reporter, fresh=not switch)
    preview = backend.describe(backend.dry_run(loaded, switch=switch))
    inputs = asked.record([loaded], settings, backend.deployment.read().serving)
    return compared(backend, preview, inputs)


def preview_restart(settings: Settings) -> Preview:
    """Say what `restart` would do."""
    backend = backend_for(settings)
    current = _last_release(backend)
    return backend.describe(backend.go_back(current, current))


def preview_rollback(settings: Settings) -> Preview:
    """Say what `rollback` would do."""
    backend = backend_for(settings)
    return backend.describe(change_back(backend))


def preview_down(settings: Settings) -> Status:
    """Say what `down` would stop. Unlike `status`, this does not undo a switch that was cut off."""
    return backend_for(settings).status()


def serve(backend: Backend[Any, ChangeT], change: ChangeT, inputs: Inputs) -> None:
    """The end of `up`, for one model or for a router."""
    plan = backend.describe(change).plan
    compare.warn_of_losses(backend.deployment, inputs, plan, backend.settings, backend.reporter)
    transaction.serve(backend, change, inputs)


def compared(backend: AnyBackend, preview: Preview, inputs: Inputs) -> Preview:
    """The end of its dry run."""
    plan, settings = preview.plan, backend.settings
    compare.warn_of_losses(backend.deployment, inputs, plan, settings, backend.reporter)
    if not (serving := backend.deployment.read().serving):
        return preview
    return replace(preview, differences=compare.differences(serving, inputs, plan, settings))


def change_back(backend: Backend[Any, ChangeT]) -> ChangeT:
    """The change that a rollback makes."""
    state = backend.deployment.read()
    if not (state.current and state.previous):
        message = f"The deployment `{backend.deployment.name}` has nothing earlier to go back to."
        raise Failure("nothing-to-roll-back", message, "Use `llamadeploy switch PROFILE`.")
    return backend.go_back(state.previous, state.current)


def _last_release(backend: Backend[ReleaseT, Any]) -> ReleaseT:
    """The one that serves, or that did before a `down`."""
    current: ReleaseT | None = backend.deployment.read().current
    if not current:
        raise backend.deployment.not_running()
    return current


def _stop(backend: AnyBackend, force: bool) -> None:
    deployment = backend.deployment
    deployment.reserve.release()  # so that a full disk can't keep the stop off the record
    try:
        deployment.mend_state(backend.reporter)
    except Failure as failure:
        if failure.cause != causes.STATE_DAMAGED:
            raise
        backend.stop_unrecorded()
        backend.reporter.warn(f"The damaged state is kept as {deployment.state_file.set_aside()}")
    else:
        backend.stop(force=force)
        deployment.write(deployment.read().taken_down())


def _recovered(settings: Settings | None, reporter: Reporter) -> AnyBackend:
    backend = backend_for(settings, reporter)
    transaction.recover_if_idle(backend)
    return backend
