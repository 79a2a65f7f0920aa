"""Keeping the running server, when it is just what `up` would start."""

from llamadeploy.deploy.local.deployment import Context
from llamadeploy.deploy.local.start_stop import LocalServer
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Plan
from llamadeploy.report import SILENT


def prove_if_same(context: Context, wanted: Plan, serving: LocalRelease) -> LocalRelease | None:
    """Prove the running server again. None if it differs from `wanted`, or fails."""
    deployment, reporter, plan = context.deployment, context.reporter, serving.plan
    instance = deployment.instance_of(plan) if plan.digest == wanted.spelt_as(plan).digest else None
    if not (instance and instance.running):
        return None
    if plan.endpoint.key_file and plan.server.runtime == "docker" and not instance.opened:
        reporter.step("Starting it afresh, so that an empty key file can't open it")
        return None
    try:
        if fault := serving.latest_proof.fault:
            raise Failure(fault.cause, f"Its last proof failed: {fault.message}", "")
        deployment.require_key(plan)
        deployment.require_same_files(plan)
        reporter.step(f"{plan.profile} already runs as planned")
        return serving.proven_again(LocalServer(context, plan).prove_again(serving))
    except Failure as failure:
        reporter.warn(f"{failure.message} Starting it afresh [{failure.cause}].")
        return None


def renew_gateway(context: Context, wanted: Plan, serving: LocalRelease) -> None:
    """Restart a gateway that `wanted` would keep, if it has an earlier version's routes."""
    caddy, server = context.deployment.caddy, LocalServer(context, serving.plan)
    if not caddy.is_outdated(wanted):
        return
    if not (caddy.passes_to(server.plan) and server.is_running()):
        server.gateway.stop()  # it serves nobody, and the next start brings a new one
        return
    context.reporter.warn("The gateway restarts to get new routes, so clients see a gap this once.")
    with server.gateway.crash_guard():
        try:
            server.gateway.close()
            LocalServer(context.reporting_to(SILENT), server.plan).drain()
            server.gateway.stop()
        finally:
            server.readmit()
