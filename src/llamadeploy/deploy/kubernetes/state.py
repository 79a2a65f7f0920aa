"""What is stored of a deployment on Kubernetes, in cluster.json."""

from typing import Any

from pydantic import ConfigDict, Field

from llamadeploy.deploy.state.records import Release, State
from llamadeploy.plan.kubernetes import Manifests, ManifestValues
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.runtime.kubectl import Place
from llamadeploy.settings import Choices, ClusterChoices


class ImageCheck(Frozen):
    """What an image said of itself, on a node that suits the plan."""

    pod: str  # a digest: the check stands for as long as this does
    flags: frozenset[str]


class Spec(Frozen):
    """All that a rollout needs."""

    plan: Plan
    fleet: ManifestValues  # under the name that cluster.json has for it
    manifests: Manifests  # kept, so that a later llamadeploy restores the very same pods
    options: Choices  # these two are from the command line, kept for the next `up` or `switch`
    cluster_options: ClusterChoices
    registry: str | None = None
    trial: ImageCheck | None = None

    @property
    def profile(self) -> str:
        return self.plan.profile


class ClusterRelease(Release):
    """A rollout that has been proven. Its proofs are the slowest replica's."""

    spec: Spec

    @property
    def plan(self) -> Plan:
        return self.spec.plan

    @property
    def kept_options(self) -> dict[str, Any]:
        spec = self.spec
        kept = spec.options.model_dump(mode="json") | spec.cluster_options.model_dump(mode="json")
        kept |= {"runtime": "kubernetes", "registry": spec.registry}
        return {key: value for key, value in kept.items() if value is not None}

    def repeats(self, other: "ClusterRelease") -> bool:
        mine, theirs = self.spec, other.spec
        restarted = super().repeats(other) and mine.fleet.restarts != theirs.fleet.restarts
        return restarted or mine.manifests.revision == theirs.manifests.revision


class LastFailure(Frozen):
    """Why a rollout failed. Its log alone would not show a wrong answer, or a lack of nodes."""

    cause: str
    message: str
    fix: str
    evidence: tuple[str, ...]


class ClusterState(State[ClusterRelease, Spec]):
    model_config = ConfigDict(serialize_by_alias=True)

    place: Place | None = None
    owner: str | None = None  # the label on all that we make
    last_failure: LastFailure | None = Field(None, alias="setback")  # since the last success

    def committed(self, release: ClusterRelease, previous: ClusterRelease | None) -> "ClusterState":
        return super().committed(release, previous).model_copy(update={"last_failure": None})
