"""The Plan that `up` would run, made with no download and no server started."""

import shlex
from contextlib import suppress
from dataclasses import replace

from llamadeploy import causes
from llamadeploy.deploy import device as devices
from llamadeploy.deploy import model_choice
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prepare import memory, network, preflight
from llamadeploy.deploy.local.prepare.obtain_server import ServerFinder
from llamadeploy.deploy.local.prepare.options import endpoint_for, resolve
from llamadeploy.deploy.local.prepare.steps import (
    CheckedProfile,
    Setup,
    host_for,
    mended_template,
    resolve_setup,
)
from llamadeploy.deploy.results import Preview, Row
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.image import targets
from llamadeploy.plan import dialect
from llamadeploy.plan.auto.choose import Choice, choose_unseen
from llamadeploy.plan.plan import Device, Plan, RuntimeName, Server, ServerOrigin
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter, human_size
from llamadeploy.runtime.compose import chown_mounts
from llamadeploy.settings import Settings
from llamadeploy.support import paths
from llamadeploy.weights import store


def export(
    loaded: Loaded,
    settings: Settings,
    runtime: RuntimeName,
    reporter: Reporter = SILENT,
    host: Host | None = None,
) -> Plan:
    """Make the plan for `render`, with the key and the slots folder that it mounts.

    With a `target`, this needs no GPU, engine or network.
    """
    context = Context(LocalDeployment(settings.name), settings, reporter)
    plan = assume_plan(context, loaded, export_setup(context, loaded.profile, runtime, host))
    provide_for_export(context, plan)
    return plan


def export_setup(
    context: Context, profile: Profile, runtime: RuntimeName, host: Host | None = None
) -> Setup:
    """`assume_setup`, with a warning of each way in which an export falls short of `up`."""
    setup, reporter = assume_setup(context, profile, runtime, host), context.reporter
    if setup.device.count is None:
        reporter.warn("With no list of GPUs, a missing one is not fatal. Prefer --gpus 0,1.")
    if setup.finder.choices.gateway:
        reporter.warn("This is the server alone, on the public port. Only `up` runs a gateway.")
    return setup


def provide_for_export(context: Context, plan: Plan) -> None:
    """Make what the plan mounts, and say which weights are missing."""
    deployment, reporter = context.deployment, context.reporter
    # The server refuses to start without these, and nobody else would make them.
    if any(mount.kind in ("key", "slots") for mount in plan.mounts):
        with suppress(OSError):
            deployment.provide_for(plan)
            chown_mounts(plan)
    for weight in plan.weights:
        if weight.source.startswith("hf://") and not weight.commit:
            reporter.warn(f"The path of {weight.source} is a guess until `llamadeploy pull`.")
    if not all(weight.path.exists() for weight in plan.weights):
        reporter.step("Not all of its weights are here yet; `llamadeploy pull` fetches them")


def assume_setup(
    context: Context, profile: Profile, runtime: RuntimeName, host: Host | None = None
) -> Setup:
    """Like `choose_setup`, but it checks nothing, and a `target` may be another machine's."""
    deployment, settings, reporter = context.deployment, context.settings, context.reporter
    host = host or host_for(settings)
    if settings.runtime in paths.other_backends():  # the caller has said which runtime it means
        settings = settings.model_copy(update={"runtime": None})
    last = None if settings.target else deployment.read().serving
    choices = resolve(settings, profile, last, switch=False).choices
    if not devices.wants_gpu(choices, profile, host):
        device, target = Device(), targets.cpu_target(host.cpu_arch)
    elif settings.target and choices.target:
        target = targets.named(choices.target)
        device = devices.described(choices, target, settings.gpu_groups, profile)
        if not host.gpus or targets.for_host(host, host.gpus) != target:
            host = Host(cores=0)  # another machine, whose cores the server must count itself
    else:
        device, target = devices.on_this_host(choices, host, native=runtime == "native")
    if runtime == "docker":
        choices = network.assume(choices, target, deployment.engine, host, reporter)
    finder = ServerFinder(
        choices, target, host, deployment.engine, settings.registry, github=settings.github_url
    )
    return Setup(runtime, device, endpoint_for(choices, deployment), finder)


def dry_run(
    loaded: Loaded, settings: Settings, reporter: Reporter = SILENT, *, switch: bool = False
) -> Plan:
    """Make the plan for --dry-run. The device, the runtime and the port are checked as by `up`."""
    context = Context(LocalDeployment(settings.name), settings, reporter)
    _, setup = resolve_setup(context, loaded.profile, switch=switch)
    store.locate(loaded.profile.local_sources(), reporter)
    return assume_plan(context, loaded, setup, setup.finder.preview(setup.runtime, reporter))


def describe(plan: Plan) -> Preview:
    origin, endpoint = plan.server.origin, plan.endpoint
    what = f"a {plan.profile}" if plan.models else plan.profile
    where = endpoint.url + ("" if endpoint.bind in endpoint.url else f" (on {endpoint.bind})")
    rows = [
        ("Would serve", f"{what} on {plan.device} at {where}"),
        *(("Would fetch", weight.source) for weight in plan.weights if not weight.path.exists()),
        *([_origin_row(origin)] if origin else []),
        ("Would run", f"{plan.server.location} ({plan.server.runtime})"),
        ("With", shlex.join(plan.args)),
    ]
    details = {"supply": origin and origin.model_dump(), "plan": plan.model_dump(mode="json")}
    return Preview(plan, endpoint.url, rows, details)


def assume_plan(
    context: Context, loaded: Loaded, setup: Setup, server: Server | None = None
) -> Plan:
    """Like `prepare`, with the weights and the server as they are expected to be."""
    deployment, reporter = context.deployment, context.reporter
    write = not server  # an export's files must exist, and a dry run makes none
    look_around = bool(server) or not context.settings.target
    choice, located = assume_model(context, loaded, setup, refuse=bool(server))
    weights = [item.weight for item in located]
    server = server or setup.finder.assume(setup.runtime, look_around=look_around)
    site = setup.site(context, server, weights)
    template = mended_template(context, choice, write=write)
    checked = CheckedProfile(loaded.name, choice, located, site, dialect.ANY, template)
    runtime = deployment.runtime(server.runtime)
    flags = preflight.assume_dialect(runtime, checked.sketch(), setup.finder.ref, reporter)
    return replace(checked, dialect=flags).sketch()


def assume_model(
    context: Context, loaded: Loaded, setup: Setup, *, refuse: bool = False, share: float = 1
) -> tuple[Choice, list[store.Located]]:
    """A model's settings, and its weights as they are expected to be.

    With `refuse`, a model that `up` could never serve is an error.
    """
    choice = _choose(context, loaded, setup, refuse=refuse, share=share)
    return choice, [
        store.Located(store.expected(role, source), source)
        for role, source in choice.request.profile.sources().items()
        if not (role == loaded.optional and store.known_gone(role, source))
    ]


def _choose(
    context: Context, loaded: Loaded, setup: Setup, *, refuse: bool, share: float
) -> Choice:
    """Choose as `up` would, if the machine and the model's header can be seen."""
    deployment, reporter = context.deployment, context.reporter
    profile, device, host = loaded.profile, setup.device, setup.finder.host
    places_experts = profile.experts == "auto" and device.is_gpu
    why = "The card's size is not known."
    picks_quant = model_choice.open_repo(loaded)
    if context.settings.target and not refuse:
        model_choice.refuse_local_choice(loaded)
        loaded = model_choice.settle_offline(loaded, reporter)
    elif profile.auto or places_experts or picks_quant or refuse:
        try:
            loaded = memory.settle(loaded, device, host, deployment, reporter, record=False)
            sources = loaded.profile.sources()
            located = store.locate(
                sources, SILENT, optional=loaded.optional, record=False, check_disk=False
            )
            here = (device, host, deployment, reporter)
            return memory.fit(loaded, located, *here, force=True, share=share)
        except Failure as failure:
            no_model = picks_quant and failure.cause not in causes.HUB_NOT_ASKED
            mistyped = context.settings.declared and failure.cause in causes.IN_THE_FILE
            if refuse and (mistyped or no_model or failure.cause in causes.NEEDS_A_PERSON):
                raise
            why = failure.message
            if profile.auto and not places_experts:
                reporter.warn(f"{why} So the settings are not fitted to the model.")
    if places_experts:
        reporter.warn(
            f"{why} Every expert is left on the CPU; `llamadeploy plan --vram SIZE` gives a number "
            "for --set experts=N."
        )
    headers = {}
    with suppress(Failure):
        if model := profile.local_sources().get("model"):
            headers = store.headers(store.locate({"model": model}, SILENT))
    return choose_unseen(loaded, device, headers)


def _origin_row(origin: ServerOrigin) -> Row:
    what = f"llama.cpp {origin.version or 'of an unknown build'} from {origin.source}"
    if origin.compile_time:
        return "Would compile", f"{what}: {origin.compile_time}"
    if not origin.size:
        return "Would use", f"{what}, which is here"
    return "Would get", f"{what} ({human_size(origin.size)})"
