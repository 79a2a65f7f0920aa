"""The running plan on another build, checked as far as can be while the old one serves."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from llamadeploy.deploy.local.backend import Change
from llamadeploy.deploy.local.deployment import Context
from llamadeploy.deploy.local.prepare import architectures, preflight
from llamadeploy.deploy.local.prepare.obtain_server import ServerFinder
from llamadeploy.deploy.local.prepare.options import resolve
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.options import NAME_A_BUILD
from llamadeploy.errors import InvalidInput
from llamadeploy.host.detect import detect
from llamadeploy.image import targets
from llamadeploy.image.version import DEFAULT_BUILD, build_number
from llamadeploy.plan import attention, cors
from llamadeploy.plan.plan import Plan, RuntimeName, Server
from llamadeploy.plan.respell import on_server
from llamadeploy.profile.schema import Profile
from llamadeploy.report import Reporter
from llamadeploy.settings import DEFAULT_LLAMA_REF, Choices
from llamadeploy.weights.store import Located

_Get = Callable[[ServerFinder, RuntimeName, Reporter], Server]


@dataclass(frozen=True)
class Candidate:
    server: Server
    build: int | None  # None: it does not say
    options: Choices  # for the deployment to keep


def find(context: Context, serving: LocalRelease, get: _Get = ServerFinder.obtain) -> Candidate:
    """The build that the settings name, or else the default. `get` fetches it, or only looks."""
    plan, runtime = serving.plan, serving.plan.server.runtime
    unpinned = serving.options.model_copy(update=dict.fromkeys(NAME_A_BUILD))
    last = serving.model_copy(update={"options": unpinned})
    resolved = resolve(context.settings, Profile(model="/none.gguf"), last, switch=True)
    choices = resolved.choices
    if choices.runtime != runtime:
        option = "--image" if runtime == "docker" else "--server-bin"
        message = f"An upgrade keeps the deployment's runtime, which is {runtime}."
        fix = f"Give {option} or --llama-ref. `switch` can change the runtime, with no comparison."
        raise InvalidInput("invalid-usage", message, fix)

    def from_finder(finder: ServerFinder) -> Candidate:
        server = get(finder, runtime, context.reporter)
        return Candidate(server, _build_of(context, plan, server), resolved.options)

    finder = _finder(context, plan, choices)
    found = from_finder(finder)
    named = choices.llama_ref or (choices.image if runtime == "docker" else choices.server_bin)
    if named or (found.build or 0) >= DEFAULT_BUILD:
        return found
    # `up` would settle for this one, from PATH or from conda-forge.
    only_default = choices.model_copy(update={"llama_ref": DEFAULT_LLAMA_REF})
    return from_finder(replace(finder, choices=only_default))


def change_to(context: Context, old: Plan, candidate: Candidate) -> Change:
    """Spell the running settings for the candidate, and try them on it."""
    deployment, server = context.deployment, candidate.server
    if server == old.server:
        return Change(old, candidate.options)
    runtime = deployment.runtime(server.runtime)
    dialect = preflight.read_dialect(runtime, old.model_copy(update={"server": server}))
    plan = on_server(old, server, dialect, lambda text: deployment.keep(text.encode(), ".ini"))
    for part in plan.parts:
        attention.require_kernels_of(candidate.build, part)
        located = [Located(weight, weight.path) for weight in part.weights]
        architectures.require_in_server(located, part, deployment)
        preflight.check_flags(runtime, part, old_server_running=True)
    if cors.is_open(plan) and not cors.is_open(old):
        context.reporter.warn("That build can't limit origins, so any web page could call it.")
    return Change(plan, candidate.options)


def _finder(context: Context, plan: Plan, choices: Choices) -> ServerFinder:
    settings, host, device = context.settings, detect(), plan.device
    target = targets.named(device.target) if device.is_gpu else targets.cpu_target(host.cpu_arch)
    engine = context.deployment.engine
    return ServerFinder(
        choices, target, host, engine, settings.registry, github=settings.github_url
    )


def _build_of(context: Context, plan: Plan, server: Server) -> int | None:
    if not server.id:  # it is not here yet
        return build_number((server.origin and server.origin.version) or "")
    runtime = context.deployment.runtime(server.runtime)
    return preflight.read_build(runtime, plan.model_copy(update={"server": server}))
