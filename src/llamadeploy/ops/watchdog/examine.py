"""One look at a deployment. It changes nothing, and raises the fault that it finds."""

from typing import Literal

import psutil

from llamadeploy import causes
from llamadeploy.deploy.local import certificate, restorable
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prove import ServerTarget
from llamadeploy.deploy.local.router.models import Models
from llamadeploy.deploy.local.router.prove import ModelTarget, release_of
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.proof import liveness
from llamadeploy.deploy.proof.prover import ProofTarget, Prover
from llamadeploy.diagnose.matcher import explain, recognise
from llamadeploy.errors import Failure
from llamadeploy.host import ports
from llamadeploy.host.facts import Host
from llamadeploy.ops.watchdog import router
from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.plan.plan import Plan
from llamadeploy.plan.router import naming
from llamadeploy.report import SILENT
from llamadeploy.runtime.base import Instance
from llamadeploy.server import activity
from llamadeploy.server import log as server_log
from llamadeploy.server.router import value_in
from llamadeploy.settings import Settings

# `unprobed`: it is up and idle, but a probe would have cost a user's cached prompt, or its sleep.
# `unproven`: it is up and idle, and its profile has no probes.
Condition = Literal["healthy", "unprobed", "unproven", "busy", "loading", "asleep", "stopped"]

# The most telling first.
_TELLING: tuple[Condition, ...] = ("busy", "loading", "healthy", "unproven", "unprobed", "asleep")
_TOKENS_A_CHECKPOINT = 64  # at the least: a short turn of a chat


def examine(context: Context, release: LocalRelease, restarts_seen: int) -> Condition:
    deployment, plan = context.deployment, release.plan
    instance = deployment.instance_of(plan)
    if instance and instance.stopped_on_purpose:
        return "stopped"
    before_boot = release.latest_proof.at.timestamp() < psutil.boot_time()
    if plan.server.runtime == "native" and not instance and before_boot:
        # Whatever its log says, that is not why it ended.
        raise Failure("rebooted", "The machine has been restarted.", "`llamadeploy up` starts it.")
    if not (instance and instance.running):
        raise _death(deployment, plan, instance)
    fault = release.latest_proof.fault  # `verify` only reports
    if fault and fault.cause in causes.WRONG_ANSWERS and not plan.models:
        raise Failure(fault.cause, fault.message, "See its log: llamadeploy logs")
    gateway = deployment.gateway(plan)
    gateway.require_running()  # first, since it may be our only way to the server
    condition = _examine_server(context, release, instance, restarts_seen)
    gateway.require_open()  # last, since one that was closed on a sick server should stay so
    certificate.require_served_valid(plan)
    if not router.withdrawal(context, release):  # whose damaged file is no news
        deployment.require_same_files(plan)
    return condition


def _examine_server(
    context: Context, release: LocalRelease, instance: Instance, restarts_seen: int
) -> Condition:
    deployment, plan = context.deployment, release.plan
    liveness.require_not_suspended(deployment.runtime_of(plan))
    health = deployment.client(plan).health()
    # A loop of slow crashes looks like loading at almost any moment.
    if instance.restarts > restarts_seen + 1 and health != "ready":
        raise _death(deployment, plan, instance)
    if health == "loading":
        return "loading"
    if health == "ready":
        deployment.require_key(plan)  # a restart would lock clients out, or let anyone in
    target = ServerTarget(context, plan)
    return (_examine_router if plan.models else _examine_model)(context, release, target)


def _examine_router(context: Context, release: LocalRelease, target: ServerTarget) -> Condition:
    """Examine only the models that are loaded: a look must not load one, or wake one."""
    models = Models(context, release.plan)
    router.require_sound(models, release.plan, context.deployment)
    router.require_unfit_withdrawn(models, release)
    seen: list[Condition] = []
    for name, state in models.states().items():
        if state.value in ("loading", "sleeping"):
            seen.append("loading" if state.value == "loading" else "asleep")
        elif state.running:
            model = ModelTarget(context, target, name, may_load=False)
            try:
                with naming(name):
                    seen.append(_examine_model(context, release_of(release, name), model))
            except Failure:
                if not models.was_swapped_out(state):
                    raise
                seen.append("busy")
    return min(seen, key=_TELLING.index, default="unprobed")


def _examine_model(context: Context, release: LocalRelease, target: ProofTarget) -> Condition:
    plan, client, settings = release.plan, target.client, context.settings
    if plan.may_sleep and client.health() == "ready":
        return "asleep" if client.get("/props").get("is_sleeping") else "unprobed"
    doing = activity.watch(client, lambda: target.log(tail=200), settings.hang_timeout)
    if doing == "stuck":
        raise liveness.hung(settings.hang_timeout)
    if doing == "busy":
        return "busy"
    if client.health() == "loading":  # it had not yet begun to listen
        return "loading"
    if plan.device.is_gpu:
        _require_on_gpu(context.deployment, plan, target)
    if plan.expectations.probes == ():
        return "unproven"
    return _probe(release, settings, target)


def require_startable(deployment: LocalDeployment, plan: Plan, host: Host) -> None:
    """Raise what would stop a new start, in which case a restart could only do harm."""
    if plan.device.is_gpu and not host.gpus:
        message = f"The machine no longer shows {plan.device}."
        raise host.gpu_fault or Failure("gpu-lost", message, "Look in `sudo dmesg`, and reboot.")
    try:
        restorable.require_startable(plan, deployment, SILENT)
    except Failure as failure:
        if failure.cause not in causes.A_RESTART_MAY_MEND:
            raise
    if plan.server.runtime == "native" and not deployment.holds_port(plan):
        ports.require_free(plan.endpoint.bind, plan.endpoint.port)
    # A trial, since the log tells of the last start, and the driver may have come good since.
    trial = deployment.runtime_of(plan).execute(plan, [*plan.flags, "--version"])
    obstacle = None if trial.ok else recognise(trial.output.splitlines())
    if obstacle and obstacle.cause not in causes.A_RESTART_MAY_MEND:
        raise obstacle


def _death(deployment: LocalDeployment, plan: Plan, instance: Instance | None) -> Failure:
    looping = instance and instance.restarts
    cause, message = "server-crashed", "The server is not running."
    if looping:
        cause, message = "crash-loop", "The server keeps crashing."
    lines = [*deployment.runtime_of(plan).log(tail=40)]
    lines += instance.exit_lines if instance else []
    return explain("\n".join(lines), cause, message, "See its log: llamadeploy logs")


def _require_on_gpu(deployment: LocalDeployment, plan: Plan, target: ProofTarget) -> None:
    if deployment.runtime_of(plan).has_lost_gpu():
        raise Failure(
            "gpu-lost",
            "The container may no longer open the GPU.",
            "Recreate it with `llamadeploy up`; `llamadeploy doctor` says how to prevent this.",
        )
    # A restart by the engine, as after a reboot, is a start that nobody has proven.
    start = server_log.latest_start(target.log())
    if server_log.model_buffers(start) and not server_log.gpu_weights_mib(start):
        message = "The server has come back with no weights on the GPU."
        raise Failure("cpu-fallback", message, "Run `llamadeploy doctor`.")


def _probe(release: LocalRelease, settings: Settings, target: ProofTarget) -> Condition:
    client = target.client
    try:
        slots = client.get("/slots")
    except Failure:
        return "unprobed"
    slot = activity.spare_slot(slots)
    if not _prompts_are_safe(release, slots, target):
        return "unprobed"
    try:
        client.slot = slot
        Prover(target, settings, SILENT).prove_again(release, brief=True)
    except Failure as failure:
        # A user's request may have come in, and held the probe up or slowed it down.
        delayed = failure.cause in causes.MAY_COME_OF_LOAD
        if delayed and activity.watch(client, list, settings.hang_timeout) == "busy":
            return "busy"
        raise
    return "healthy"


def _prompts_are_safe(
    release: LocalRelease, slots: list[activity.Slot], target: ProofTarget
) -> bool:
    """Whether a probe would cost nobody a prompt. A displaced one goes to RAM, if it fits."""
    if release.plan.expectations.embeddings:  # which reuses no input
        return True
    flags = release.plan.flags
    limit = int(value_in(flags, "--cache-ram", "-cram") or Arguments.cache_ram)
    prompts = [tokens for slot in slots if (tokens := activity.tokens_worth_keeping([slot]))]
    # With one KV cache for all slots, the default, any request displaces every idle prompt.
    unified = release.plan.shares_cache
    if not prompts or limit == -1 or (len(prompts) < len(slots) and not (unified and limit)):
        return True
    proof = release.proof.with_caches(target.log)
    given = value_in(flags, "--ctx-checkpoints", "-ctxcp", "--swa-checkpoints")
    checkpoints = int(given or Arguments.context_checkpoints)
    # A hybrid model's prompt takes its state along, and a copy for each checkpoint.
    states = sum(1 + min(checkpoints, tokens // _TOKENS_A_CHECKPOINT) for tokens in prompts)
    mib = sum(prompts) * (proof.kv_mib_per_token or 0) + states * (proof.state_mib or 0)
    return 0 < mib < limit / 2
