"""What a deployment's gateway is to be, and which lane behind it a server takes."""

import random
import re
import socket
import ssl
from dataclasses import replace
from pathlib import Path

from llamadeploy import process
from llamadeploy.deploy import certificate, guard
from llamadeploy.deploy.servers import Servers
from llamadeploy.deploy.state import Deployment
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host import ports
from llamadeploy.image import conda
from llamadeploy.plan.plan import Gateway, Lane, Plan
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import LOOPBACK, Choices, Settings

_OLDEST_CADDY = (2, 10, 1)  # the first that can be told to ignore HTTP_PROXY, and not panic
# Below the kernel's range for outgoing connections, so that it is still free after a reboot.
_PRIVATE_PORTS = range(20000, 32000)


def describe(
    choices: Choices, settings: Settings, deployment: Deployment, held: Gateway | None
) -> Gateway | None:
    if not choices.gateway:
        return None
    bind = [choices.bind] if choices.bind and choices.bind not in ("0.0.0.0", "::") else []
    if held:
        moved = [name for name in bind if held.tls_names and name not in held.tls_names]
        return held.model_copy(update={"tls_names": (*moved, *held.tls_names)})
    own_ca = (choices.tls or choices.tls_names) and not choices.tls_cert
    names = [*(choices.tls_names or ()), *bind, socket.gethostname().lower(), "localhost", LOOPBACK]
    return Gateway(
        caddy=str(settings.caddy_bin or conda.caddy_path()),
        hold_seconds=settings.hold_timeout,
        certificate=_certificate(choices, deployment),
        tls_names=tuple(dict.fromkeys(names)) if own_ca else (),
    )


def provide(gateway: Gateway, choices: Choices, deployment: Deployment, reporter: Reporter) -> None:
    """Get Caddy, and copy the certificate."""
    for file in filter(None, [choices.tls_cert, choices.tls_key]):
        deployment.keep(file.read_bytes(), ".pem", mode=0o600)
    if Path(gateway.caddy) == conda.caddy_path():
        conda.install_caddy(reporter)
        return
    said = process.run([gateway.caddy, "version"]).output
    version = re.match(r"v?(\d+)\.(\d+)\.(\d+)", said)
    if not version or tuple(map(int, version.groups())) < _OLDEST_CADDY:
        message = f"{gateway.caddy} is not Caddy 2.10.1 or later."
        fix = "Correct `caddy_bin`, or unset it to use conda-forge's."
        raise Failure("gateway-missing", message, fix, said.splitlines()[:1])


def renew(plan: Plan, servers: Servers) -> None:
    """Restart a gateway that `plan` would keep, if it has old routes. The server runs on."""
    deployment, caddy = servers.deployment, servers.deployment.caddy
    serving = deployment.read().serving
    if not (serving and caddy.is_outdated(plan)):
        return
    old = serving.plan
    if not (caddy.passes_to(old) and deployment.is_running(old)):
        servers.stop_gateway(old)  # it serves nobody, and the next start brings a new one
        return
    servers.reporter.warn("The gateway restarts to get new routes, so clients see a gap this once.")
    with guard.standing_by(deployment.name):
        try:
            caddy.close()
            replace(servers, reporter=SILENT).drain(old)
            servers.stop_gateway(old)
        finally:
            servers.reopen(old)


def in_lane(plan: Plan, beside: Plan | None) -> Plan:
    """In the lane that the other server is not in, if there is a gateway."""
    if not plan.endpoint.gateway:
        return plan
    taken = beside.lane if beside else None
    port = None if plan.bridged else private_port(plan.endpoint.port, taken.port if taken else None)
    lane = Lane(name="b" if taken and taken.name == "a" else "a", port=port)
    return plan.model_copy(update={"lane": lane})


def on_free_port(plan: Plan) -> Plan:
    """In its own lane, whose port another program may have taken while it was down."""
    lane = plan.lane
    if not (lane and lane.port) or ports.is_free(LOOPBACK, lane.port):
        return plan
    return plan.model_copy(update={"lane": Lane(name=lane.name, port=private_port())})


def private_port(*taken: int | None) -> int:
    shuffled = random.sample(_PRIVATE_PORTS, 1000)
    return next(port for port in shuffled if port not in taken and ports.is_free(LOOPBACK, port))


def _certificate(choices: Choices, deployment: Deployment) -> tuple[Path, Path] | None:
    if not (choices.tls_cert or choices.tls_key):
        return None
    fix = "Give --tls-cert a PEM certificate with its chain, and --tls-key its unencrypted key."
    if not (choices.tls_cert and choices.tls_key):
        raise InvalidInput("invalid-usage", "--tls-cert and --tls-key go together.", fix)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(choices.tls_cert, choices.tls_key, password="")
    except OSError as error:
        problem = "they are no such pair" if isinstance(error, ssl.SSLError) else error.strerror
        message = f"Could not use {choices.tls_cert} and {choices.tls_key}: {problem}."
        raise InvalidInput("invalid-usage", message, fix) from error
    certificate.require_valid(choices.tls_cert, str(choices.tls_cert))
    return (
        deployment.kept_as(choices.tls_cert.read_bytes(), ".pem"),
        deployment.kept_as(choices.tls_key.read_bytes(), ".pem"),
    )
