"""Proving a router, which is proving each of its models in turn."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from llamadeploy import causes
from llamadeploy.deploy.local.deployment import Context
from llamadeploy.deploy.local.prove import ServerTarget, when_ready
from llamadeploy.deploy.local.router.models import Models, RouterBusy
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.proof.prover import Prover
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure, as_failure
from llamadeploy.host.cpu import cpu_flags
from llamadeploy.plan.plan import Plan
from llamadeploy.plan.router import naming
from llamadeploy.report import Prefixed
from llamadeploy.server import log as server_log


class ModelTarget:
    """One of a router's models. Its log is that of its own process alone."""

    def __init__(
        self, context: Context, router: ServerTarget, name: str, *, may_load: bool = True
    ) -> None:
        self._models = Models(context, router.plan)
        self._router = router
        self._name = name
        self._load_timeout = context.settings.start_timeout
        self.plan = router.plan.part(name)
        self.client = self._models.client(name)
        # Clients may have it unloaded between two questions. The next one then takes its turn.
        self.client.autoload = may_load

    def log(self, tail: int | None = None) -> list[str]:
        return self._models.log(self._name, tail)

    def props(self) -> Any:
        return self.client.get("/props", self._load_timeout, self.client.autoload)

    def require_alive(self) -> None:
        self._router.require_alive()
        if self._models.states()[self._name].value == "failed":
            raise self._models.death(self._name, "Its process died.")

    def has_served(self) -> bool:
        return self._router.has_served()


class Router:
    """The proofs of a router. A model that answers wrongly is withdrawn, and the rest go on."""

    def __init__(self, context: Context, plan: Plan) -> None:
        self._context = context
        self._plan = plan

    def prove_start(self, earlier: LocalRelease | None) -> Proof:
        """Prove every model. A router that served `earlier` comes back without an unfit one."""
        router, flags = self.ready(just_started=True), cpu_flags()
        proofs: dict[str, Proof] = {}
        for model in reversed(self._plan.models):  # so that the first stays loaded
            try:
                with self.proving(router, model.name) as prover:
                    self._load_in_turn(model.name, prover)
                    proofs[model.name] = prover.prove_new(flags, restoring=bool(earlier))
            except Failure as failure:
                last = earlier.latest_proof.models[model.name] if earlier else None
                others_failed = sum(bool(proof.fault) for proof in proofs.values())
                if not last or others_failed == len(self._plan.models) - 1:
                    raise
                if not (last.fault or failure.cause in causes.UNFIT_MODEL):
                    raise
                self.models.withdraw(model.name)
                self._context.reporter.warn(f"{failure.message} It is withdrawn.")
                proofs[model.name] = last.failed(failure)
            flags = frozenset()  # what they leave unused is said once
        return combined(self._plan, proofs)

    def prove_again(self, release: LocalRelease, *, deep: bool = False) -> Proof:
        """Prove every model. Those that are loaded come last, and so stay loaded."""
        router = self.ready()
        running, proofs = self.models.running(), dict(release.latest_proof.models)
        loaded_first = sorted(self._plan.models, key=lambda each: each.name not in running)
        for model in reversed(loaded_first):
            try:
                with self.proving(router, model.name) as prover:
                    self.models.load(model.name)
                    proofs[model.name] = prove_loaded(prover, release, model.name, deep=deep)
            except RouterBusy as busy:
                if proofs[model.name].fault:
                    raise
                self._context.reporter.warn(f"{busy.message} Its last proof stands.")
        return combined(self._plan, proofs)

    def require_speed(self, proof: Proof, release: LocalRelease) -> None:
        for name, own in proof.models.items():
            if not own.fault and own.slowdown(alone := release_of(release, name)):
                with self.proving(self.ready(), name) as prover:
                    prover.require_speed(own, alone)

    def answers_wrongly(self, release: LocalRelease) -> bool:
        return False  # its other models are no worse for one that does

    def withdraw(self, why: Failure) -> bool:
        if why.cause not in causes.UNFIT_MODEL or "model" not in why.details:
            return False
        self.models.withdraw(str(why.details["model"]))
        return True

    def in_flight(self) -> int:
        try:
            return len(self.models.busy())
        except Failure:
            return 0  # dead or hung: nothing to wait for

    @property
    def models(self) -> Models:
        return Models(self._context, self._plan)

    def ready(self, *, just_started: bool = False) -> ServerTarget:
        return when_ready(self._context, self._plan, just_started=just_started)

    @contextmanager
    def proving(self, router: ServerTarget, name: str) -> Iterator[Prover]:
        """Offer a model for its proof. One that was withdrawn stays on offer only if it passes."""
        context = self._context
        prover = Prover(
            ModelTarget(context, router, name), context.settings, Prefixed(name, context.reporter)
        )
        was_withdrawn = name in self.models.withdrawn()
        with naming(name):
            try:
                if was_withdrawn:
                    self.models.offer(name)
                yield prover
            except (Failure, KeyboardInterrupt) as error:
                if was_withdrawn or as_failure(error).cause in causes.UNFIT_MODEL:
                    with suppress(Failure, OSError):
                        self.models.withdraw(name)
                if isinstance(error, Failure):
                    router.require_alive()  # if the router itself has died, that is the news
                raise

    def _load_in_turn(self, name: str, prover: Prover) -> None:
        """Load a model even among busy clients, since only then has it a log to prove the GPU."""
        try:
            self.models.load(name)
        except RouterBusy:
            with prover.finding_the_cause():
                prover.target.props()  # waits in the router's queue, as a client would


def prove_loaded(prover: Prover, release: LocalRelease, name: str, *, deep: bool = False) -> Proof:
    """Prove a model again. Each load is a new process, and so needs a new proof of the GPU."""
    log = "\n".join(prover.target.log()) if prover.target.plan.device.is_gpu else ""
    if server_log.model_buffers(log):  # a long life may have rotated them out
        prover.require_gpu(log)
    return prover.prove_again(release_of(release, name), deep=deep)


def release_of(release: LocalRelease, name: str) -> LocalRelease:
    """One model's share of a router's release, as if it were served alone."""
    return LocalRelease(
        plan=release.plan.part(name),
        proof=release.proof.models[name],
        latest_proof=release.latest_proof.models[name],
        options=release.options,
    )


def combined(plan: Plan, proofs: Mapping[str, Proof]) -> Proof:
    """A router's proof: all its models' answers, with the first one's figures."""
    ordered = {model.name: proofs[model.name] for model in plan.models}
    answers = tuple(answer for proof in ordered.values() for answer in proof.answers)
    at = max(proof.at for proof in ordered.values())
    first = ordered[plan.models[0].name]
    fault = next((proof.fault for proof in ordered.values() if proof.fault), None)
    return first.model_copy(
        update={"at": at, "answers": answers, "models": ordered, "fault": fault}
    )
