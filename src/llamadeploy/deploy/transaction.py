"""Replacing what serves, so that it ends with the new release proven or with the old one back.

A change is on record as pending before anything is touched. Whoever takes the deployment's lock
first undoes what is pending, so a switch can be cut off anywhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from llamadeploy import causes
from llamadeploy.deploy import crash_guard
from llamadeploy.deploy.backend import AnyBackend, Backend, ChangeT
from llamadeploy.deploy.state.folder import Deployment
from llamadeploy.deploy.state.inputs import Inputs
from llamadeploy.deploy.state.records import AnyState
from llamadeploy.errors import Failure, Interrupted, InvalidInput, as_failure


@contextmanager
def locked(backend: AnyBackend) -> Iterator[None]:
    """Take the deployment's lock, which all that follows needs, and recover."""
    with backend.deployment.locked():
        recover(backend)
        yield


def serve(backend: Backend[Any, ChangeT], change: ChangeT, inputs: Inputs | None) -> None:
    """Put a change into service. If it serves already, it is only proven again."""
    serving = backend.deployment.read().serving
    if serving and (release := backend.reuse(change, serving)):
        backend.deployment.update(current=release.model_copy(update={"inputs": inputs}))
    else:
        replace(backend, change, inputs)
    start_at_boot(backend, inputs)


def start_at_boot(backend: AnyBackend, inputs: Inputs | None) -> None:
    """As its entry in a file said, or else as the settings do."""
    said = inputs.settings if inputs else {}
    backend.start_at_boot(said.get("start_at_boot", backend.settings.start_at_boot))


def replace(
    backend: Backend[Any, ChangeT],
    change: ChangeT,
    inputs: Inputs | None = None,
    *,
    keep_previous: bool = False,
) -> None:
    """Start a change in place of what serves, which becomes the target of a rollback.

    That target stays as it is with `keep_previous`, and if the same plan is only started afresh.
    """
    deployment = backend.deployment
    before: AnyState = deployment.read()
    deployment.reserve.claim()
    with backend.switching(change):
        with undone_on_failure(backend, before):
            release = backend.apply(change).model_copy(update={"inputs": inputs})
            repeats = before.current and release.repeats(before.current)
            if before.current and repeats and (slower := release.proof.slowdown(before.current)):
                backend.reporter.warn(f"{slower} That is now the speed to hold it against.")
            previous = before.previous if repeats or keep_previous else before.current
            _commit(deployment, deployment.read().committed(release, previous))
        backend.finish(release)


def recover(backend: AnyBackend) -> dict[str, object] | None:
    """End a switch that `kill -9` or a power cut left open. Returns how its undoing went."""
    backend.deployment.mend_state(backend.reporter)
    state: AnyState = backend.deployment.read()
    if not state.pending:
        backend.tidy_up()
        return None
    with backend.recovering():
        backend.reporter.warn(f"The switch to {state.pending.profile} was cut off; undoing it.")
        details = backend.keep_log(None) | undo(backend, state)
    if problem := details.get("restore_error"):
        backend.reporter.warn(f"What served before did not come back: {problem}")
    return details


def recover_if_idle(backend: AnyBackend) -> None:
    """Recover for a command that only looks, which must not wait for another command, or fail."""
    if not backend.deployment.needs_recovery():
        return
    try:
        with backend.deployment.locked():
            recover(backend)
    except InvalidInput:
        raise
    except (Failure, OSError) as error:
        if (failure := as_failure(error)).cause != causes.DEPLOYMENT_BUSY:
            backend.reporter.warn(f"The last switch is not tidied up yet: {failure.message}")


@contextmanager
def undone_on_failure(backend: AnyBackend, before: AnyState) -> Iterator[None]:
    """Undo what is pending on any error, Ctrl-C included. A second Ctrl-C does not stop that."""
    deployment = backend.deployment
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        failure = as_failure(error)
        try:
            if deployment.read().pending:
                failure.details |= backend.keep_log(failure) | undo(backend, before)
        except KeyboardInterrupt:
            crash_guard.hand_over(deployment.name, backend.recovery_command)
            status = deployment.command("status")
            raise Interrupted(f"It is being undone in the background; see `{status}`.") from error
        if failure is error:
            raise
        raise failure from error


def undo(backend: AnyBackend, before: AnyState) -> dict[str, object]:
    """Bring back what served `before`. Returns what a report of the failure should add."""
    deployment, old = backend.deployment, before.serving
    deployment.reserve.release()
    details: dict[str, object] = {"restored": old.plan.profile if old else None}
    try:
        if (proof := backend.restore(old)) and old:
            old = old.proven_again(proof)
    except (Failure, OSError) as error:
        failure = as_failure(error)
        details = {"restored": None, "restore_error": failure.in_words}
        if failure.cause in {*backend.causes_of_an_outage, causes.DISK_FULL}:
            return details
        old = old and old.failed(failure)
    with suppress(OSError):
        deployment.write(deployment.read().undone(before, old))
    return details


def _commit(deployment: Deployment[Any], state: AnyState) -> None:
    try:
        deployment.write(state)
    except KeyboardInterrupt:
        if deployment.read().pending:
            raise
        deployment.write(state)  # it is on record, so it is too late to undo
