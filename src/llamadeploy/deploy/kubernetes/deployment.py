"""A deployment on Kubernetes: which cluster it is in, and the way to its objects."""

import platform
from functools import cached_property

from llamadeploy.deploy.kubernetes import INFO
from llamadeploy.deploy.kubernetes.state import ClusterState, Spec
from llamadeploy.deploy.options import as_option
from llamadeploy.deploy.state.folder import Deployment
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.plan.kubernetes import OWNER, Names, digest
from llamadeploy.runtime.kubectl import Kubectl, Place, find_place
from llamadeploy.runtime.pods import Pod
from llamadeploy.settings import Settings


class ClusterDeployment(Deployment[ClusterState]):
    def __init__(self, settings: Settings, *, fresh: bool = False) -> None:
        """With `fresh`, a deployment that is down may move to another cluster or namespace."""
        super().__init__(settings.name, INFO.state_file, ClusterState)
        self.names = Names(settings.name)
        self.settings = settings
        self._fresh = fresh

    def not_running(self, start: str = "up PROFILE --runtime kubernetes") -> Failure:
        return super().not_running(start)

    def last_spec(self, *, switch: bool) -> Spec | None:
        last = self.read().last(switch=switch)
        return last.spec if last else None

    def url_of(self, spec: Spec) -> str:
        """The Service's address inside the cluster."""
        return f"http://{self.names.main}.{spec.fleet.namespace}.svc:{spec.plan.endpoint.port}"

    @property
    def owner(self) -> str:
        return self.read().owner or self.new_owner

    @property
    def new_owner(self) -> str:
        """A label that is the same if the state is lost, and differs from a colleague's."""
        return digest([platform.node(), str(self.folder)])

    @cached_property
    def ours(self) -> str:
        return f"--selector={OWNER}={self.owner}"

    @cached_property
    def kubectl(self) -> Kubectl:
        state, settings = self.read(), self.settings
        if not state.place or (self._fresh and not (state.serving or state.pending)):
            return Kubectl(find_place(settings.kube_context, settings.namespace))
        self.require_same_place()
        if settings.declared and state.serving:
            self._require_default_place(state.place, state.serving.spec)
        now = find_place(state.place.context, state.place.namespace)
        if now != state.place:
            raise Failure(
                "cluster-unreachable",
                f"The context {now.context} now means {now.server}, not {state.place.server}.",
                "Check KUBECONFIG. If the cluster has only moved, "
                f"`{self.command('down --force')}` and `up` find its objects again.",
            )
        return Kubectl(now)

    def require_same_place(self) -> None:
        if not (place := self.read().place):
            return
        for key, held in {"kube_context": place.context, "namespace": place.namespace}.items():
            if key in self.settings.explicit and getattr(self.settings, key) != held:
                raise self._cannot_move(place, key)

    def _require_default_place(self, place: Place, serving: Spec) -> None:
        """A key that is taken out of a file goes back to its default, which may be elsewhere."""
        settings = self.settings
        for key, part in (("kube_context", "context"), ("namespace", "namespace")):
            if getattr(serving.cluster_options, key) and key not in settings.explicit:
                default = find_place(settings.kube_context, settings.namespace)
                if getattr(default, part) != getattr(place, part):
                    raise self._cannot_move(place, key)

    def _cannot_move(self, place: Place, key: str) -> InvalidInput:
        fix = f"Leave out {as_option(key)}. To move it, run `down` and then `up`."
        if self.settings.declared:
            fix = f"Put its `{key}` back. To move it, run `{self.command('down')}` first."
        return InvalidInput("invalid-usage", f"The deployment `{self.name}` lives in {place}.", fix)

    def pods(self) -> list[Pod]:
        """The servers' pods, of any revision."""
        return [pod for pod in map(Pod, self.kubectl.get("pods", self.ours)) if pod.revision]
