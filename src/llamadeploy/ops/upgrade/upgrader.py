"""`upgrade`: prove the new build, compare it with the old, and keep it if it is no worse.

To the deployment's state it is all one switch, which is committed or undone like any other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from llamadeploy.deploy import transaction
from llamadeploy.deploy.choose_backend import require_local
from llamadeploy.deploy.local.backend import Change, LocalBackend, locked
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare.obtain_server import ServerFinder
from llamadeploy.deploy.local.restorable import set_aside
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.results import Status
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure, Interrupted, InvalidInput
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.ops.tune.trial_servers import paused, without_agent_proof
from llamadeploy.ops.upgrade import candidate
from llamadeploy.ops.upgrade.comparison import Compared, Readings, Side, Verdict, compare_builds
from llamadeploy.ops.upgrade.readings import Meter
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings

_ON_KUBERNETES = "Compare the builds on one machine with the same GPU, and `switch` with --image."


class Build(BaseModel):
    server: str  # an image's name, or a binary's path
    llama_build: int | None

    def __str__(self) -> str:
        return f"b{self.llama_build} ({self.server})" if self.llama_build else self.server


class Upgrade(BaseModel):
    """What `upgrade` found and did."""

    kept: bool = False  # the deployment now runs `new`
    old: Build
    new: Build
    comparison: tuple[Compared, ...] = ()  # empty if it ran `new` already
    pairs: int = 0

    def having(self, verdict: Verdict) -> list[Compared]:
        return [row for row in self.comparison if row.verdict == verdict]


class Worse(Failure):
    """The new build works, but is not kept."""

    def __init__(self, result: Upgrade) -> None:
        losses = "; ".join(
            f"{row.model}: {row.label} {row.old:g} to {row.new:g}" for row in result.having("worse")
        )
        fix = "Stay on the old build, or pass --force to move all the same."
        super().__init__("upgrade-worse", f"llama.cpp {result.new} is worse. {losses}.", fix)
        self.result = result


def upgrade(
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    force: bool = False,
    budget: float = 300,  # seconds
    workload: Workload | None = None,
    before_pause: Callable[[], None] = lambda: None,
) -> tuple[Upgrade, Status]:
    """Move to the build that the settings name, or else the default. `force` accepts a worse one.

    On any failure, `Worse` included, the old build serves again.
    """
    require_local(settings, "upgrade", _ON_KUBERNETES)
    with locked(settings, reporter) as backend:
        serving = _proven(backend.deployment)
        found = candidate.find(backend.context, serving)
        result = _between(serving, found)
        with _reporting(result):
            change = candidate.change_to(backend.context, serving.plan, found)
            if found.server == serving.plan.server:
                transaction.serve(backend, change, serving.inputs)
            else:
                before_pause()
                _move(backend, change, result, workload or Workload(), budget, force=force)
        return result.model_copy(update={"kept": True}), backend.status()


def preview(settings: Settings, reporter: Reporter = SILENT) -> Upgrade:
    """Say which build `upgrade` would try, with nothing fetched."""
    require_local(settings, "upgrade", _ON_KUBERNETES)
    context = LocalBackend(settings, reporter).context
    serving = _proven(context.deployment)
    found = candidate.find(context, serving, ServerFinder.preview)
    if origin := found.server.origin:
        compiled = f", and be compiled: {origin.compile_time}" if origin.compile_time else ""
        reporter.step(f"It would come from {origin.source}{compiled}")
    return _between(serving, found)


def _proven(deployment: LocalDeployment) -> LocalRelease:
    serving = deployment.require_running()
    if fault := serving.latest_proof.fault:
        message = f"A server that failed its last proof can't be compared with. {fault.message}"
        fix = f"Run `{deployment.command('verify')}`, or `up` to move with no comparison."
        raise Failure(fault.cause, message, fix)
    return serving


def _between(serving: LocalRelease, found: candidate.Candidate) -> Upgrade:
    old = Build(server=serving.plan.server.location, llama_build=serving.build)
    return Upgrade(old=old, new=Build(server=found.server.location, llama_build=found.build))


def _move(
    backend: LocalBackend,
    change: Change,
    result: Upgrade,
    workload: Workload,
    budget: float,
    *,
    force: bool,
) -> None:
    """Prove the new build, and measure fresh starts of both, each alone on the machine."""
    reporter, serving = backend.reporter, backend.deployment.require_running()
    plans = {"old": set_aside(serving.plan), "new": set_aside(change.plan)}
    with paused(backend) as servers:
        reporter.step(f"Proving llama.cpp {result.new}")
        with _naming("new"), servers.run(plans["new"]) as proof:
            _require_as_able(serving.proof, proof, reporter)
        quiet = servers.quietly()
        agents = {part.profile for part in serving.plan.parts if part.expectations.use == "agent"}
        meter = Meter(quiet.context, workload, agents)

        def measure(side: Side) -> Readings:
            reporter.step(f"Measuring the {side} build")
            plan = without_agent_proof(plans[side])
            with _naming(side), quiet.run(plan):
                return meter.read(plan)

        result.comparison, result.pairs = compare_builds(measure, budget)
        if result.having("worse") and not force:
            raise Worse(result)
        if result.having("unclear"):
            reporter.warn("The noise could hide a loss of over 5%. A quiet machine tells more.")
        reporter.step("Keeping the new build")
        transaction.replace(backend, change, serving.inputs)


def _require_as_able(old: Proof, new: Proof, reporter: Reporter) -> None:
    """The proof asks only for what a server says that it can do, such as seeing."""
    had, has = _abilities(old), _abilities(new)
    if lost := sorted(had - has):
        model, capability, question = lost[0]
        message = f"It serves {model or 'the model'} without {capability}: {question!r:.120}."
        raise Failure("model-unsupported", message, "Stay on the old build, or try a later one.")
    if old.web_ui and not new.web_ui:
        reporter.warn("The new build has no web UI.")
    if not new.answers:
        reporter.warn(
            "With `probes: []` nothing is asked, so only memory and context are compared."
        )


def _abilities(proof: Proof) -> set[tuple[str, str, str]]:
    """Each model's questions that showed a capability."""
    return {
        (model, answer.proves, answer.question)
        for model, own in (proof.models or {"": proof}).items()
        for answer in own.answers
        if answer.proves
    }


@contextmanager
def _naming(side: Side) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        if not isinstance(failure, Interrupted | InvalidInput):
            failure.message = f"On the {side} build: {failure.message}"
        raise


@contextmanager
def _reporting(result: Upgrade) -> Iterator[None]:
    """Add what is known so far to the report of a failure."""
    try:
        yield
    except Failure as failure:
        failure.details |= result.model_dump(mode="json")
        raise
