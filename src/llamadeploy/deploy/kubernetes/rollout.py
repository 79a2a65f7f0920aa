"""Watching a rollout until every replica is proven, or one of them plainly fails."""

import time
from collections.abc import Callable
from contextlib import suppress

from llamadeploy.deploy.kubernetes import objects
from llamadeploy.deploy.kubernetes.deployment import ClusterDeployment
from llamadeploy.deploy.kubernetes.pod_faults import PodMonitor
from llamadeploy.deploy.kubernetes.prove import prove_pod
from llamadeploy.deploy.kubernetes.state import ClusterRelease, Spec
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure
from llamadeploy.plan.kubernetes import REVISION
from llamadeploy.report import Reporter
from llamadeploy.runtime.kubectl import Object
from llamadeploy.runtime.pods import Pod

_POLL_SECONDS = 1
_DOING = {"fetching": "is fetching its weights", "starting": "is loading", "ready": "is ready"}


class Rollout:
    def __init__(
        self,
        spec: Spec,
        cluster: ClusterDeployment,
        reporter: Reporter,
        known: ClusterRelease | None = None,
    ) -> None:
        """`known` is the record of this very revision, if it has pods that serve already."""
        self._spec = spec
        self._cluster = cluster
        self._reporter = reporter
        self._known = known
        self._monitor = PodMonitor(cluster.kubectl)
        self._before = {pod.uid: pod for pod in cluster.pods()}
        self._proofs: dict[str, Proof] = {}
        self._stages: dict[str, str] = {}
        self._moved = time.monotonic()
        self._suspect: Pod | None = None

    def run(self, *, speed: bool = False) -> Proof:
        """Roll out, and return the slowest pod's proof. With `speed`, none may have slowed."""
        spec, cluster = self._spec, self._cluster
        # An evicted pod stays listed long after its revision has gone.
        revisions = {pod.revision for pod in self._before.values() if pod.stage != "failed"}
        # No further old pod goes until a new one has passed the whole proof.
        hold = bool(revisions) and spec.manifests.revision not in revisions
        objects.apply(spec, cluster, hold=hold)
        if hold:
            self._watch(lambda mine, others: any(pod.uid in self._proofs for pod in mine), speed)
            objects.apply(spec, cluster)
        return self._slowest(self._watch(self._complete, speed))

    def verify(self, *, deep: bool) -> Proof:
        """Prove the pods that exist, changing nothing."""
        mine, _ = self._look()
        if (wanted := self._spec.fleet.replicas) > len(mine):
            fix = f"`{self._cluster.command('up PROFILE')}` puts them back."
            raise Failure("not-running", f"{len(mine)} of {wanted} replicas exist.", fix)

        def done(mine: list[Pod], others: list[Pod]) -> bool:
            return bool(mine) and all(map(self._serves, mine))

        return self._slowest(self._watch(done, speed=True, deep=deep, any_number=True))

    def keep_log(self) -> dict[str, object]:
        """Save the log of the pod last looked at, and return what a report should add."""
        with suppress(Failure, OSError):
            if pod := self._suspect:
                pod = next((now for now in self._cluster.pods() if now.uid == pod.uid), pod)
                lines = [*self._monitor.log(pod), *self._monitor.warnings(pod)]
                return self._cluster.write_failed_log(lines)
        return {}

    def _watch(
        self,
        done: Callable[[list[Pod], list[Pod]], bool],
        speed: bool,
        *,
        deep: bool = False,
        any_number: bool = False,
    ) -> list[Pod]:
        while True:
            mine, others = self._look()
            if len(mine) > self._spec.fleet.replicas and not any_number:
                self._require_progress([])  # some are about to be stopped
                time.sleep(_POLL_SECONDS)
                continue
            room_coming = any(pod.stage == "stopping" for pod in others)
            for pod in mine:
                self._suspect = pod
                self._note(pod)
                restarts = self._before[pod.uid].server.restarts if pod.uid in self._before else 0
                self._monitor.check(pod, restarts, room_coming=room_coming)
            if done(mine, others):
                return mine
            waiting = [pod for pod in mine if pod.server.started and pod.uid not in self._proofs]
            if not any(self._prove(pod, speed, deep) for pod in waiting):
                self._require_progress(mine)
                time.sleep(_POLL_SECONDS)

    def _look(self) -> tuple[list[Pod], list[Pod]]:
        """This revision's pods, and the rest that still hold anything."""
        found = self._cluster.kubectl.get("pods,replicasets", self._cluster.ours)
        revision = self._spec.manifests.revision
        mine, others = [], []
        for pod in (Pod(each) for each in found if each["kind"] == "Pod"):
            earlier = self._before.get(pod.uid)
            if pod.revision == revision and pod.stage != "stopping":
                if not (earlier and earlier.stage == "failed"):  # long since replaced
                    mine.append(pod)
            elif pod.revision and pod.stage != "failed":
                others.append(pod)
        if not any(pod.stage == "stopping" for pod in others):  # which count against a quota
            for each in found:
                if each["kind"] != "Pod" and each["metadata"]["labels"].get(REVISION) == revision:
                    _require_admitted(each)
        return mine, others

    def _complete(self, mine: list[Pod], others: list[Pod]) -> bool:
        if len(mine) != self._spec.fleet.replicas or not all(map(self._serves, mine)):
            return False
        # A pod on a node that is down stays "stopping" for ever.
        overdue = time.monotonic() - self._moved > self._spec.fleet.grace_seconds + 30
        return all(overdue and pod.stage == "stopping" for pod in others)

    def _serves(self, pod: Pod) -> bool:
        return pod.stage == "ready" and pod.uid in self._proofs

    def _prove(self, pod: Pod, speed: bool, deep: bool) -> bool:
        self._suspect = pod
        earlier = self._before.get(pod.uid)
        known = self._known if earlier and earlier.stage == "ready" else None
        try:
            proof = prove_pod(
                self._cluster, pod, self._spec.plan, self._reporter, known, speed=speed, deep=deep
            )
        except Failure as failure:
            if any(now.uid == pod.uid and now.stage != "stopping" for now in self._cluster.pods()):
                failure.details["pod"] = pod.name
                raise
            return False  # evicted meanwhile; its successor will be asked
        if proof:
            self._proofs[pod.uid], self._moved = proof, time.monotonic()
            self._reporter.step(
                f"{pod.name} is {'proven' if proof.answers else 'up, and unproven'}"
            )
        return bool(proof)

    def _note(self, pod: Pod) -> None:
        if self._stages.get(pod.uid) != pod.stage:
            self._stages[pod.uid], self._moved = pod.stage, time.monotonic()
            if pod.stage in _DOING and pod.uid not in self._before:
                self._reporter.step(f"{pod.name} on {pod.node} {_DOING[pod.stage]}")
        elif pod.stage == "fetching":  # takes what it takes, and gives up by itself if it stalls
            self._moved = time.monotonic()

    def _require_progress(self, mine: list[Pod]) -> None:
        patience = self._cluster.settings.start_timeout + self._spec.fleet.grace_seconds + 30
        if time.monotonic() - self._moved <= patience:
            return
        for pod in (pod for pod in mine if not self._serves(pod)):
            self._suspect = pod
            raise self._monitor.timed_out(pod, patience)
        see = self._cluster.kubectl.place.command(f"describe deployment {self._cluster.names.main}")
        message = f"The rollout has not moved for {patience:.0f} s."
        raise Failure("start-timeout", message, f"See `{see}`.")

    def _slowest(self, pods: list[Pod]) -> Proof:
        return min((self._proofs[pod.uid] for pod in pods), key=lambda proof: proof.tok_s or 0)


def _require_admitted(replica_set: Object) -> None:
    status = replica_set.get("status", {})
    if status.get("observedGeneration") != replica_set["metadata"]["generation"]:
        return
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            fix = "Check the namespace's quotas and policies. With no room for one more pod, "
            fix += "pass --no-overlap."
            said = [condition.get("message", "")]
            raise Failure("cluster-refused", "The cluster refuses to make a pod.", fix, said)
