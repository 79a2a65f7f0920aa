"""A rollout that ends with every new replica proven, or with the old ones back."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llamadeploy.deploy.cluster import objects
from llamadeploy.deploy.cluster.rollout import Rollout
from llamadeploy.deploy.cluster.state import ClusterState, Home, Proven, Setback, Spec
from llamadeploy.errors import Failure, as_failure
from llamadeploy.report import Reporter


@contextmanager
def locked(home: Home, reporter: Reporter) -> Iterator[None]:
    """First ends a rollout that was cut off, by `kill -9` or a lost connection."""
    with home.deployment.locked():
        if pending := home.read().pending:
            home.require_same_place()
            reporter.warn(f"The rollout of {pending.plan.profile} was cut off; undoing it.")
            if problem := _undo(home, reporter).get("restore_error"):
                reporter.warn(f"What served before did not come back: {problem}")
        yield


def replace(spec: Spec, home: Home, reporter: Reporter) -> None:
    """The caller holds the lock."""
    objects.check(spec, home)
    before, place = home.read(), home.kubectl.place
    old = before.current
    same = old if old and old.spec.manifests.revision == spec.manifests.revision else None
    rollout = Rollout(spec, home, reporter, same)
    count = spec.fleet.replicas
    reporter.step(
        f"Rolling out {spec.plan.profile} on {spec.plan.device}: "
        f"{count} {'replica' if count == 1 else 'replicas'} in {place}"
    )
    home.update(place=place, owner=home.owner, pending=spec)
    try:
        proof = rollout.run()
    except (Exception, KeyboardInterrupt) as error:
        failure = as_failure(error)
        with suppress(OSError):  # a full disk here must not keep the old pods from coming back
            home.update(setback=Setback.model_validate(failure, from_attributes=True))
        failure.details |= rollout.keep_log() | _undo(home, reporter)
        if failure is error:
            raise
        raise failure from error
    same_plan = old and old.spec.plan.digest == spec.plan.digest
    afresh = old and same_plan and old.spec.fleet.restarts != spec.fleet.restarts
    previous = before.previous if same or afresh else old
    current = Proven(spec=spec, proof=proof, latest_proof=proof)
    home.write(ClusterState(place=place, owner=home.owner, current=current, previous=previous))
    # Of a server that once ran on this machine, and is down: `switch` must not go back there.
    (home.deployment.folder / "state.json").unlink(missing_ok=True)
    with suppress(Failure):
        objects.remove_unused([each.spec for each in (current, previous) if each], home)


def _undo(home: Home, reporter: Reporter) -> dict[str, object]:
    """Returns what a report of the failure should add. Only a second Ctrl-C escapes it."""
    state = home.read()
    old = state.serving
    details: dict[str, object] = {"restored": old.spec.plan.profile if old else None}
    try:
        if old:
            reporter.step(f"Restoring {old.spec.plan.profile}")
            proof = Rollout(old.spec, home, reporter, old).run()
            with suppress(Failure, OSError):  # it serves, whatever becomes of these
                home.update(current=old.model_copy(update={"latest_proof": proof}))
                objects.remove_unused([each.spec for each in (old, state.previous) if each], home)
        elif state.pending:
            objects.remove_all(home, state.pending.fleet.grace_seconds + 30)
    except Failure as failure:
        details = {"restored": None, "restore_error": failure.in_words}
        if failure.cause in ("cluster-unreachable", "cluster-refused", "kubectl-missing"):
            return details  # left pending, so that the next command tries again
    with suppress(OSError):
        home.update(pending=None)
    return details
