"""From a profile to a Plan: every check and download, with the running server left untouched."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llamadeploy import causes
from llamadeploy.deploy import device as devices
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.port import require_port
from llamadeploy.deploy.local.prepare import (
    architectures,
    gateway,
    memory,
    network,
    notices,
    preflight,
)
from llamadeploy.deploy.local.prepare.obtain_server import ServerFinder, choose_runtime
from llamadeploy.deploy.local.prepare.options import ResolvedOptions, endpoint_for, resolve
from llamadeploy.deploy.local.prepare.prefetch import prefetching
from llamadeploy.deploy.options import say_if_address_stays
from llamadeploy.host.detect import detect
from llamadeploy.host.facts import Host
from llamadeploy.image import targets
from llamadeploy.plan import attention, chat_template, cors, dialect
from llamadeploy.plan.auto.choose import Choice, smaller
from llamadeploy.plan.make import Site, make_plan, wants_mlock
from llamadeploy.plan.plan import Device, Endpoint, GatewaySpec, Plan, RuntimeName, Server
from llamadeploy.profile.audit import require_files
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import Reporter
from llamadeploy.settings import Choices, Settings
from llamadeploy.weights import store
from llamadeploy.weights.weight import Weight

_UID_FOR_ROOT = 65532  # "nonroot", by the convention of distroless images


@dataclass(frozen=True)
class Setup:
    """Where a profile will run, as far as that can be decided with nothing fetched."""

    runtime: RuntimeName
    device: Device
    endpoint: Endpoint
    finder: ServerFinder

    def site(self, context: Context, server: Server, weights: Sequence[Weight]) -> Site:
        deployment, reporter = context.deployment, context.reporter
        cores = self.finder.host.cores or None
        serving = deployment.read().serving
        site = Site(
            deployment.name,
            server,
            self.device,
            self.endpoint,
            deployment.slots_dir,
            cores,
            limit_origins=cors.needs_limit(self.endpoint, serving.plan if serving else None),
        )
        if server.runtime == "native":
            return site
        rootless = bool(server.id) and deployment.engine.rootless
        return replace(site, user=_container_user(weights, rootless, reporter))


@dataclass(frozen=True)
class CheckedProfile:
    """A profile that lacks only its weights to become a Plan."""

    name: str
    choice: Choice
    located: Sequence[store.Located]
    site: Site
    dialect: dialect.Dialect
    template: Path | None = None  # our own copy of its chat template

    def sketch(self) -> Plan:
        return self._plan([item.weight for item in self.located])

    def fetch(self, reporter: Reporter) -> Plan:
        return self._plan(store.fetch(self.located, reporter))

    def smaller(self, cause: str, share: float) -> "CheckedProfile":
        """What to try after it ran out of memory, within a share of what it was to take."""
        choice = smaller(self.choice, on_gpu=cause == causes.VRAM_OOM, share=share)
        return replace(self, choice=choice)

    def _plan(self, weights: Sequence[Weight]) -> Plan:
        profile = self.choice.profile_for(self.dialect)
        if self.template:
            profile = profile.model_copy(update={"chat_template_file": self.template})
        plan = make_plan(self.name, profile, weights, self.site, self.dialect)
        return plan.model_copy(update={"footprint": self.choice.footprint})


def resolve_setup(
    context: Context, profile: Profile, *, switch: bool
) -> tuple[ResolvedOptions, Setup]:
    """Combine the options with those that the deployment keeps, and choose by them."""
    last = context.deployment.read().last(switch=switch)
    resolved = resolve(context.settings, profile, last, switch=switch)
    if not switch:
        notices.say_kept_options(resolved.kept, context.reporter)
    setup = choose_setup(context, profile, resolved.choices, resolved.gateway, switch=switch)
    if switch and last:
        say_if_address_stays(profile, context.settings, setup.endpoint, context.reporter)
    return resolved, setup


def choose_setup(
    context: Context,
    profile: Profile,
    choices: Choices,
    held_gateway: GatewaySpec | None = None,
    *,
    switch: bool = False,
) -> Setup:
    """Choose and check the device, the runtime and the address."""
    deployment, settings, reporter = context.deployment, context.settings, context.reporter
    host = host_for(settings)
    require_files(profile)
    serving = deployment.read().serving
    gpu = devices.wants_gpu(choices, profile, host, serving.plan.device if serving else None)
    if gpu:
        if choices.target:
            targets.named(choices.target)
        devices.require_gpus(host)
    runtime = choose_runtime(choices, deployment.engine, gpu, reporter)
    servers = {"docker": choices.image, "native": choices.server_bin}
    if not servers[runtime] and (unused := choices.image or choices.server_bin):
        reporter.warn(f"{unused} is not used, as the runtime is {runtime}. --runtime changes that.")
    if gpu:
        device, target = devices.on_this_host(choices, host, native=runtime == "native")
    else:
        device, target = Device(), targets.cpu_target(host.cpu_arch)
        reporter.step(
            "Using the CPU" + ("" if host.has_nvidia_hardware else ": no NVIDIA GPU here")
        )
    if runtime == "docker":
        choices = network.choose(choices, deployment.engine, host, reporter)
    in_front = gateway.describe(choices, settings, deployment, held_gateway)
    endpoint = endpoint_for(choices, deployment, in_front)
    require_port(endpoint, deployment, settings.declared.leaving if settings.declared else ())
    finder = ServerFinder(
        choices,
        target,
        host,
        deployment.engine,
        settings.registry,
        github=settings.github_url,
        stay=switch and bool(serving),
    )
    return Setup(runtime, device, endpoint, finder)


def host_for(settings: Settings) -> Host:
    """This machine, with the allowance of an entry that shares it."""
    return replace(detect(), allowance=settings.declared.allowance if settings.declared else None)


def fit_and_check(context: Context, loaded: Loaded, setup: Setup, *, force: bool) -> CheckedProfile:
    """All but the download. Cheap checks come first: a wrong flag must not cost one."""
    deployment, reporter, finder = context.deployment, context.reporter, setup.finder
    located = store.locate(loaded.profile.sources(), reporter, optional=loaded.optional)
    choice = memory.fit(
        loaded, located, setup.device, finder.host, deployment, reporter, force=force
    )
    if setup.endpoint.gateway:
        gateway.provide(setup.endpoint.gateway, finder.choices, deployment, reporter)
    server = finder.obtain(setup.runtime, reporter, partial(prefetching, [located], reporter))
    site = setup.site(context, server, [item.weight for item in located])
    return check(context, loaded.name, choice, located, site, finder.host)


def check(
    context: Context,
    name: str,
    choice: Choice,
    located: Sequence[store.Located],
    site: Site,
    host: Host,
) -> CheckedProfile:
    """Spell the flags for the very binary, and try them on it."""
    deployment, reporter = context.deployment, context.reporter
    template = mended_template(context, choice)
    if not template and (own := choice.profile.chat_template_file):
        template = deployment.keep(own.read_bytes(), ".jinja")
    runtime = deployment.runtime(site.server.runtime)
    # Enough of a plan to ask the binary what it can do.
    sketch = CheckedProfile(name, choice, located, site, dialect.ANY, template).sketch()
    flags = preflight.read_dialect(runtime, sketch)
    if attention.needs_more_kernels(sketch):
        attention.require_kernels_of(preflight.read_build(runtime, sketch), sketch)
    serving = deployment.read().serving
    if not (serving and _loads_the_same(serving.plan, sketch)):
        architectures.require_in_server(located, sketch, deployment)
    if wants_mlock(choice.profile) and not _may_lock(sketch, deployment, host):
        reporter.warn(
            "The server may not lock that much memory here (memlock limit), so it runs without "
            "mlock and its weights can be swapped out."
        )
        site = replace(site, may_lock_memory=False)
    checked = CheckedProfile(name, choice, located, site, flags, template)
    sketch = checked.sketch()
    deployment.provide_for(sketch)
    old = deployment.running_plan()
    if not old or _invocation(sketch) not in map(_invocation, old.parts):
        preflight.check_flags(runtime, sketch, old_server_running=bool(old))
    return checked


def mended_template(context: Context, choice: Choice, *, write: bool = True) -> Path | None:
    """Mend the chat template if agents need that, say so, and return where the copy is kept."""
    if not (mended := chat_template.mend_for(choice.profile, choice.request.header)):
        return None
    context.reporter.warn(str(mended))
    keep = context.deployment.keep if write else context.deployment.kept_as
    return keep(mended.text.encode(), ".jinja")


def _container_user(weights: Sequence[Weight], rootless: bool, reporter: Reporter) -> str:
    if rootless:
        return "0:0"  # which is the caller, seen from inside
    if os.geteuid():
        return f"{os.geteuid()}:{os.getegid()}"
    for path in (file.path for weight in weights for file in weight.files):
        if path.exists() and not (owner := path.stat()).st_mode & stat.S_IROTH:
            reporter.warn(
                f"Only its owner may read {path}, so the server runs as uid {owner.st_uid}."
            )
            return f"{owner.st_uid}:{owner.st_gid}"
    return f"{_UID_FOR_ROOT}:{_UID_FOR_ROOT}"


def _loads_the_same(proven: Plan, sketch: Plan) -> bool:
    paths = {weight.path for weight in proven.weights}
    return proven.server == sketch.server and all(w.path in paths for w in sketch.weights)


def _invocation(plan: Plan) -> tuple[object, ...]:
    return plan.server, plan.device, plan.flags, plan.env, plan.user


def _may_lock(plan: Plan, deployment: LocalDeployment, host: Host) -> bool:
    if plan.server.runtime == "docker":
        return preflight.engine_grants_memlock(deployment.runtime("docker"), plan)
    return host.memlock_bytes is None or host.memlock_bytes > sum(w.size for w in plan.weights)
