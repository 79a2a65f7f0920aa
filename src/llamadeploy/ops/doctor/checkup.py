"""All the checks, in the order in which each depends on the last."""

from collections.abc import Iterator
from contextlib import suppress

from llamadeploy.deploy.local import certificate
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prepare.dry_run import assume_plan, assume_setup
from llamadeploy.deploy.local.prepare.options import endpoint_for
from llamadeploy.deploy.local.prepare.preflight import read_build
from llamadeploy.deploy.local.state import LocalState
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.ops.doctor import containers, gpu, machine, speed
from llamadeploy.ops.doctor.check import Check, failed, passed, skipped, warned
from llamadeploy.ops.watchdog.install import installation
from llamadeploy.plan.plan import Plan, RuntimeName
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.settings import Settings
from llamadeploy.weights import cache, hub_variables

_GPU_CHECKS_IN_DOCKER = ("toolkit", "image", "GPU in a container", "daemon-reload")


def run_checks(settings: Settings, host: Host) -> Iterator[Check]:
    deployment = LocalDeployment(settings.name)
    context = Context(deployment, settings)
    try:
        state = deployment.read()
    except Failure as failure:
        yield failed("state", failure)
        state = LocalState()
    serving = state.serving.plan if state.serving else None
    yield from _host_gpu(host)

    problem = deployment.engine.problem(gpu=serving.device.is_gpu if serving else bool(host.gpus))
    runtime = settings.runtime or (serving.server.runtime if serving else None)
    native = runtime == "native"
    plan = None if problem or native else _docker_plan(context, serving, host)
    if problem:
        needed = runtime == "docker" or (host.has_nvidia_hardware and not native)
        yield containers.no_engine(problem, needed)
    else:
        yield containers.engine_version(deployment.engine)
        yield containers.compose_version()
        yield containers.bridge(deployment.engine, host, settings.network)
    if problem or native or not host.gpus:
        why = "no engine" if problem else "the runtime is native" if native else "no usable GPU"
        yield from (skipped(name, why) for name in _GPU_CHECKS_IN_DOCKER)
    else:
        yield from _container_gpu(deployment, host, plan, serving)

    if state.serving:
        yield machine.security(state.serving.build)
    else:
        idle = _assumed_plan(context, "native", host) if problem or native else plan
        yield machine.security(read_build(deployment.runtime_of(idle), idle) if idle else None)
    if serving and certificate.served_by(serving):
        yield machine.tls(serving)
    yield from _downloads()
    if not problem:
        with suppress(PermissionError):
            yield machine.disk("disk for images", deployment.engine.image_folder)
    yield machine.ram(host)
    yield machine.memlock(host, deployment, plan)
    kept = not settings.explicit & {"port", "bind"}
    endpoint = serving.endpoint if serving and kept else endpoint_for(settings, deployment)
    yield machine.port(endpoint, deployment)
    yield from speed.checks(deployment, serving, host)
    if installation().active:
        yield passed("watchdog", "its timer is active")
    else:
        fix = "Run `llamadeploy watchdog install`."
        yield warned("watchdog", "nothing heals a failed server", fix)


def _downloads() -> Iterator[Check]:
    try:
        hub_variables.require_endpoint()
    except Failure as failure:
        yield failed("variables", failure)
        return
    if fault := hub_variables.fault():
        yield warned("variables", fault.message, fault.fix)
    yield machine.disk("disk for weights", cache.root())


def _host_gpu(host: Host) -> Iterator[Check]:
    if not host.has_nvidia_hardware:
        yield from (skipped(name, "no NVIDIA GPU") for name in ("driver", "CUDA", "GPU holders"))
        return
    yield gpu.driver(host)
    yield gpu.cuda() if host.gpus else skipped("CUDA", "no usable GPU")
    yield gpu.holders([str(deployment.folder) for deployment in LocalDeployment.all()])


def _container_gpu(
    deployment: LocalDeployment, host: Host, plan: Plan | None, serving: Plan | None
) -> Iterator[Check]:
    yield containers.toolkit(deployment.engine, host)
    image = deployment.engine.image(plan.server.location) if plan else None
    if plan and image and plan.device.is_gpu:
        yield containers.driver_against_image(image, host)
        yield containers.gpu_inside(deployment, plan)
    else:
        why = "no image here yet; `up` or `build` gets one"
        yield from (skipped(name, why) for name in ("image", "GPU in a container"))
    has_gpu = serving and serving.server.runtime == "docker" and serving.device.is_gpu
    yield containers.daemon_reload(deployment, serving if has_gpu else None)


def _docker_plan(context: Context, serving: Plan | None, host: Host) -> Plan | None:
    """The running plan, or the one that `up` would make, if its image is already here."""
    if serving and serving.server.runtime == "docker" and not context.settings.image:
        return serving if context.deployment.engine.image(serving.server.location) else None
    return _assumed_plan(context, "docker", host)


def _assumed_plan(context: Context, runtime: RuntimeName, host: Host) -> Plan | None:
    loaded = Loaded("doctor", Profile(model="/none.gguf"))
    try:
        plan = assume_plan(context, loaded, assume_setup(context, loaded.profile, runtime, host))
    except Failure:
        return None  # the checks before these have said why
    return plan if plan.server.id else None
