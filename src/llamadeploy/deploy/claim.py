"""Keeping two deployments that start at the same time off one port."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from llamadeploy.deploy.prepare import require_port
from llamadeploy.deploy.state import Deployment
from llamadeploy.host import ports
from llamadeploy.plan.plan import Endpoint


@contextmanager
def port_claimed(endpoint: Endpoint, deployment: Deployment) -> Iterator[None]:
    """Two Caddys would share the port, and a slow server would be proven by the other's answers.

    The lock is an abstract socket, which every user sees and which dies with its holder.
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
