"""Where on a cluster a deployment lives, what was proven there, and any rollout under way."""

import platform
from functools import cached_property

from llamadeploy import files
from llamadeploy.deploy.records import Proof, Release
from llamadeploy.deploy.state import Deployment
from llamadeploy.deploy.whereabouts import CLUSTER_STATE, option
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.plan.fleet import OWNER, Fleet, Names
from llamadeploy.plan.kubernetes import Manifests, digest
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.runtime.kubectl import Kubectl, Place, find_place
from llamadeploy.runtime.pods import Pod
from llamadeploy.settings import Choices, ClusterChoices, Settings


class Trial(Frozen):
    """What an image said of itself, on a node that suits the plan."""

    pod: str  # a digest: the trial stands for as long as this does
    flags: frozenset[str]


class Spec(Frozen):
    """All that a rollout needs."""

    plan: Plan
    fleet: Fleet
    manifests: Manifests  # kept, so that a later llamadeploy restores the very same pods
    options: Choices  # these two are from the command line, kept for the next `up` or `switch`
    cluster_options: ClusterChoices
    registry: str | None = None
    trial: Trial | None = None


class Proven(Frozen):
    spec: Spec
    proof: Proof  # the slowest replica's, from its start
    latest_proof: Proof

    @property
    def release(self) -> Release:
        spec, proof = self.spec, self.proof
        return Release(plan=spec.plan, proof=proof, latest_proof=proof, options=spec.options)


class Setback(Frozen):
    """Why a rollout failed. Its log alone would not show a wrong answer, or a lack of nodes."""

    cause: str
    message: str
    fix: str
    evidence: tuple[str, ...]


class ClusterState(Frozen):
    format: int = 1
    place: Place | None = None
    owner: str | None = None  # the label on all that we make
    current: Proven | None = None
    previous: Proven | None = None
    pending: Spec | None = None  # written before the cluster is touched
    stopped: bool = False
    setback: Setback | None = None  # since the last rollout that succeeded

    @property
    def serving(self) -> Proven | None:
        return None if self.stopped else self.current


class Home:
    """One deployment's saved state, and the way to its objects."""

    def __init__(self, settings: Settings, *, fresh: bool = False) -> None:
        """With `fresh`, a deployment that is down may move to another cluster or namespace."""
        self.deployment = Deployment(settings.name)
        self.names = Names(settings.name)
        self.file = self.deployment.folder / CLUSTER_STATE
        self.settings = settings
        self._fresh = fresh

    def read(self) -> ClusterState:
        remedy = f"Run `{self.deployment.command('down')}`, which sets it aside, then `up` again."
        return files.read_stored(self.file, ClusterState, remedy)

    def write(self, state: ClusterState) -> None:
        files.write_atomic(self.file, state.model_dump_json(indent=2))

    def update(self, **changes: object) -> None:
        self.write(self.read().model_copy(update=changes))

    @property
    def owner(self) -> str:
        return self.read().owner or self.new_owner

    @property
    def new_owner(self) -> str:
        """The same again if the state is lost, and another for a colleague's `default`."""
        return digest([platform.node(), str(self.deployment.folder)])

    @cached_property
    def ours(self) -> str:
        return f"--selector={OWNER}={self.owner}"

    @cached_property
    def kubectl(self) -> Kubectl:
        state, settings = self.read(), self.settings
        if not state.place or (self._fresh and not (state.serving or state.pending)):
            return Kubectl(find_place(settings.kube_context, settings.namespace))
        self.require_same_place()
        now = find_place(state.place.context, state.place.namespace)
        if now != state.place:
            raise Failure(
                "cluster-unreachable",
                f"The context {now.context} now means {now.server}, not {state.place.server}.",
                "Check KUBECONFIG. If the cluster has only moved, "
                f"`{self.deployment.command('down --force')}` and `up` find its objects again.",
            )
        return Kubectl(now)

    def require_same_place(self) -> None:
        if not (place := self.read().place):
            return
        for key, held in {"kube_context": place.context, "namespace": place.namespace}.items():
            if key in self.settings.explicit and getattr(self.settings, key) != held:
                raise InvalidInput(
                    "invalid-usage",
                    f"The deployment `{self.deployment.name}` lives in {place}.",
                    f"Leave out {option(key)}. To move it, run `down` and then `up`.",
                )

    def pods(self) -> list[Pod]:
        """The servers', of any revision."""
        return [pod for pod in map(Pod, self.kubectl.get("pods", self.ours)) if pod.revision]
