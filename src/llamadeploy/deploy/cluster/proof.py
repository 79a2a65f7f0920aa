"""The one-box proof, put to one pod through a tunnel."""

import time
from collections.abc import Iterable
from functools import partial

from llamadeploy.deploy import access
from llamadeploy.deploy.cluster.state import Home, Proven
from llamadeploy.deploy.cluster.trouble import Lookout
from llamadeploy.deploy.proof import Prover
from llamadeploy.deploy.records import Proof
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.plan.plan import CONTAINER_PORT, Plan
from llamadeploy.report import Reporter
from llamadeploy.runtime.pods import Pod
from llamadeploy.server.client import Client

_TUNNELS = 3  # kubectl drops one at the first broken connection


class PodProver(Prover):
    def __init__(self, plan: Plan, pod: Pod, home: Home, reporter: Reporter) -> None:
        super().__init__(plan, home.deployment, home.settings, reporter)
        self._pod = pod
        self._home = home

    def prove(
        self, known: Proven | None, *, speed: bool = False, deep: bool = False
    ) -> Proof | None:
        """None if it is still loading. A `known` pod's log may since have lost its GPU lines."""
        key = self._deployment.key_for(self._plan)
        for left in reversed(range(_TUNNELS)):
            try:
                with self._home.kubectl.tunnel(self._pod.name, CONTAINER_PORT) as url:
                    self.client = Client(url, key, self._settings.probe_timeout)
                    if self.client.health() != "ready":
                        return None
                    if self._plan.endpoint.key_file:
                        access.require_keys(self._deployment.keys, partial(Client, url))
                    if not known:
                        return self.prove_new(Host())
                    if speed:
                        return self.prove_again(known.release, deep=deep)
                    return self._ask(known.proof.gpu_weights_mib)
            except Failure as failure:
                if not (left and failure.cause.endswith("-unreachable")):
                    self._require_alive()
                    raise
                time.sleep(2)  # for the kubelet to report an exit, if that is what it was
                self._require_alive()
        return None

    def log(self, tail: int | None = None) -> Iterable[str]:
        return self._home.kubectl.log(self._pod.name, "server", f"--tail={tail or -1}")

    def wait_until_ready(self) -> None:
        self._wait()

    def _wait(self) -> None:
        """The rollout does the waiting, with an eye on every pod."""

    def _require_alive(self) -> None:
        for found in self._home.kubectl.get(f"pod/{self._pod.name}"):
            Lookout(self._home.kubectl).check(Pod(found), self._pod.server.restarts)
