"""Making sure that a deployment has its port to itself."""

import errno
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import Failure
from llamadeploy.host import ports
from llamadeploy.plan.plan import Endpoint


def require_port(
    endpoint: Endpoint, deployment: LocalDeployment, leaving: Collection[str] = ()
) -> None:
    """Check that the port is free, or held by this very deployment or by one that is `leaving`."""
    ours = False
    for other in {
        deployment.name: deployment,
        **{d.name: d for d in LocalDeployment.all()},
    }.values():
        try:
            serving, pending = (state := other.read()).serving, state.pending
            # A dry run leaves a switch that was cut off as it is. A real one ends it first.
            if pending and pending.endpoint.port == endpoint.port:
                ours |= other.name in (deployment.name, *leaving)
            holds = serving and serving.plan.endpoint.port == endpoint.port
            if not (serving and holds and other.holds_port(serving.plan)):
                continue
        except Failure:
            continue
        if ports.overlap(serving.plan.endpoint.bind, endpoint.bind):
            if other.name not in (deployment.name, *leaving):
                raise ports.port_in_use(endpoint.port, f"the deployment `{other.name}`")
            ours = True
    ports.require_free(endpoint.bind, 0 if ours else endpoint.port)  # 0 checks the address alone


@contextmanager
def port_claimed(endpoint: Endpoint, deployment: LocalDeployment) -> Iterator[None]:
    """Keep a deployment that starts at the same time off the port.

    Two Caddys would share it, and a slow server would be proven by the other's answers. The lock
    is an abstract socket, which every user sees and which dies with its holder.
    """
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0llamadeploy {endpoint.bind} {endpoint.port}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                holder = "another deployment, which is starting"
                raise ports.port_in_use(endpoint.port, holder) from error
        require_port(endpoint, deployment)  # again, as a download may have come between
        yield
