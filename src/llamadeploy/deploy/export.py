"""The Plan that `up` would run, made with no download and no server started."""

from contextlib import suppress

from llamadeploy.deploy import device as devices
from llamadeploy.deploy import fitting, network, preflight
from llamadeploy.deploy.choices import endpoint_for, resolve, say_if_address_stays
from llamadeploy.deploy.prepare import Survey, survey
from llamadeploy.deploy.state import Deployment
from llamadeploy.deploy.supplier import Supplier
from llamadeploy.errors import Failure
from llamadeploy.host.detect import detect
from llamadeploy.host.facts import Host
from llamadeploy.image import targets
from llamadeploy.plan import dialect
from llamadeploy.plan.make import make_plan
from llamadeploy.plan.plan import Device, Plan, RuntimeName, Server
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.runtime.compose import hand_over
from llamadeploy.settings import Settings
from llamadeploy.weights import store


def export(
    loaded: Loaded,
    settings: Settings,
    runtime: RuntimeName,
    reporter: Reporter = SILENT,
    host: Host | None = None,
) -> Plan:
    """Also makes the key and the slots folder that it mounts.

    With a `target`, this needs no GPU, engine or network.
    """
    deployment = Deployment(settings.name)
    found = foresee_survey(loaded, settings, reporter, runtime=runtime, host=host)
    if found.device.count is None:
        reporter.warn("With no list of GPUs, a missing one is not fatal. Prefer --gpus 0,1.")
    if found.supplier.choices.gateway:
        reporter.warn("This is the server alone, on the public port. Only `up` runs a gateway.")
    plan = foresee(loaded, found, deployment, reporter, look_around=not settings.target)
    # The server refuses to start without these, and nobody else would make them.
    if any(mount.kind in ("key", "slots") for mount in plan.mounts):
        with suppress(OSError):
            deployment.provide_for(plan)
            hand_over(plan)
    for weight in plan.weights:
        if weight.source.startswith("hf://") and not weight.commit:
            reporter.warn(f"The path of {weight.source} is a guess until `llamadeploy pull`.")
    if not all(weight.path.exists() for weight in plan.weights):
        reporter.step("Not all of its weights are here yet; `llamadeploy pull` fetches them")
    return plan


def foresee_survey(
    loaded: Loaded,
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    runtime: RuntimeName = "docker",
    host: Host | None = None,
) -> Survey:
    """Like `survey`, but it checks nothing, and a `target` may be another machine's."""
    deployment, host = Deployment(settings.name), host or detect()
    if settings.runtime == "kubernetes":  # the caller has said which one it means
        settings = settings.model_copy(update={"runtime": None})
    last = None if settings.target else deployment.read().serving
    choices = resolve(settings, loaded.profile, last, switch=False).choices
    if not devices.wants_gpu(choices, loaded.profile, host):
        device, target = Device(), targets.cpu_target(host.cpu_arch)
    elif settings.target and choices.target:
        target = targets.named(choices.target)
        device = devices.described(choices, target, settings.gpu_groups, loaded.profile)
        if not host.gpus or targets.for_host(host, host.gpus) != target:
            host = Host(cores=0)  # another machine, whose cores the server must count itself
    else:
        device, target = devices.on_this_host(choices, host, native=runtime == "native")
    if runtime == "docker":
        choices = network.foresee(choices, target, deployment.engine, host, reporter)
    supplier = Supplier(
        choices, target, host, deployment.engine, settings.registry, github=settings.github_url
    )
    return Survey(runtime, device, endpoint_for(choices, deployment), supplier)


def dry_run(
    loaded: Loaded, settings: Settings, reporter: Reporter = SILENT, *, switch: bool = False
) -> Plan:
    """Also checks the device, the runtime and the port, as `up` would."""
    deployment = Deployment(settings.name)
    last = deployment.read().last(switch=switch)
    chosen = resolve(settings, loaded.profile, last, switch=switch)
    found = survey(
        loaded.profile,
        chosen.choices,
        settings,
        deployment,
        detect(),
        reporter,
        chosen.gateway,
        switch=switch,
    )
    if switch and last:
        say_if_address_stays(loaded.profile, settings, found.endpoint, reporter)
    store.locate(loaded.profile.local_sources(), reporter)
    if serving := deployment.read().serving:
        reporter.step(f"Would replace {serving.plan.profile}, unless nothing differs")
    server = found.supplier.preview(found.runtime, reporter)
    return foresee(loaded, found, deployment, reporter, look_around=True, server=server)


def foresee(
    loaded: Loaded,
    found: Survey,
    deployment: Deployment,
    reporter: Reporter,
    *,
    look_around: bool,
    server: Server | None = None,
) -> Plan:
    weights = [
        store.expected(role, source)
        for role, source in loaded.profile.sources().items()
        if not (role == loaded.optional and store.known_gone(role, source))
    ]
    server = server or found.supplier.foresee(found.runtime, look_around=look_around)
    profile = _placed(loaded, found, deployment, reporter, look_around=look_around)
    site = found.site(server, weights, deployment, reporter)
    sketch = make_plan(loaded.name, profile, weights, site, dialect.ANY)
    runtime = deployment.runtime(server.runtime)
    flags = preflight.foresee_dialect(runtime, sketch, found.supplier.ref, reporter)
    return make_plan(loaded.name, profile, weights, site, flags)


def _placed(
    loaded: Loaded, found: Survey, deployment: Deployment, reporter: Reporter, *, look_around: bool
) -> Profile:
    """With `experts: auto` placed as `up` would, if the card and the model's header can be seen."""
    profile, device, host = loaded.profile, found.device, found.supplier.host
    if profile.experts != "auto" or not device.is_gpu:
        return profile
    why = "The card's size is not known."
    if look_around:
        try:
            sources = profile.sources()
            located = store.locate(sources, SILENT, optional=loaded.optional, record=False)
            fitted = fitting.fit(profile, located, device, host, deployment, reporter, force=True)
            return fitted.profile
        except Failure as failure:
            why = failure.message
    reporter.warn(
        f"{why} Every expert is left on the CPU; `llamadeploy plan --vram SIZE` gives a number for "
        "--set experts=N."
    )
    return fitting.at_floor(profile, device)
