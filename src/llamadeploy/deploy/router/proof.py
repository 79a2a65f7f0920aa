"""Proving a router, which is proving each of its models in turn."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from llamadeploy.deploy.proof import Prover
from llamadeploy.deploy.records import Proof, Release
from llamadeploy.deploy.router.about import About
from llamadeploy.deploy.router.models import Crowded, Models
from llamadeploy.deploy.state import Deployment
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.plan.plan import Plan
from llamadeploy.plan.router import naming
from llamadeploy.report import Reporter
from llamadeploy.server import log as server_log
from llamadeploy.settings import Settings


class ModelProver(Prover):
    """Speaks to one model, and reads only the log of that model's process."""

    def __init__(
        self,
        plan: Plan,
        name: str,
        deployment: Deployment,
        settings: Settings,
        reporter: Reporter,
        *,
        may_load: bool = True,
    ) -> None:
        super().__init__(plan, deployment, settings, About(name, reporter))
        self._name = name
        self._models = Models(plan, deployment, settings, reporter)
        self._served = plan.part(name)
        self.client.model = name
        # Clients may have it pushed out between two questions. The next one then takes its turn.
        self.client.autoload = may_load

    def log(self, tail: int | None = None) -> list[str]:
        return self._models.log(self._name, tail)

    def prove_loaded(self, release: Release, *, deep: bool = False) -> Proof:
        """Each load is a new process, and so needs a new proof of the GPU."""
        log = "\n".join(self.log()) if self._served.device.is_gpu else ""
        if server_log.model_buffers(log):  # a long life may have rotated them out
            self._require_gpu(log)
        return self.prove_again(release_of(release, self._name), deep=deep)

    def take_a_turn(self) -> None:
        """Has the model loaded as a client would, by waiting in the router's queue."""
        with self._watching():
            self._props()

    def _props(self) -> Any:
        return self.client.get("/props", self._settings.start_timeout, self.client.autoload)

    def _require_alive(self) -> None:
        super()._require_alive()
        if self._models.states()[self._name].value == "failed":
            raise self._models.death(self._name, "Its process died.")


class RouterProver(Prover):
    def prove_new(self, host: Host) -> Proof:
        self._wait()
        proofs = {}
        for model in reversed(self._plan.models):  # so that the first stays loaded
            with self._about(model.name) as prover:
                try:
                    self._models.load(model.name)
                except Crowded:  # until it has loaded, it has no log to prove the GPU from
                    prover.take_a_turn()
                proofs[model.name] = prover.prove_new(host)
            host = replace(host, cpu_flags=frozenset())  # what they leave unused is said once
        return combined(self._plan, proofs)

    def prove_again(self, release: Release, *, brief: bool = False, deep: bool = False) -> Proof:
        """Those that are loaded come last, and so stay loaded."""
        self.wait_until_ready()
        running, proofs = self._models.running(), dict(release.latest_proof.models)
        loaded_first = sorted(self._plan.models, key=lambda each: each.name not in running)
        for model in reversed(loaded_first):
            with self._about(model.name) as prover:
                try:
                    self._models.load(model.name)
                except Crowded as crowded:
                    self._reporter.warn(f"{model.name}: {crowded.message} Its last proof stands.")
                    continue
                fill = deep and not model.expectations.embeddings
                proofs[model.name] = prover.prove_loaded(release, deep=fill)
        return combined(self._plan, proofs)

    def require_speed(self, proof: Proof, release: Release) -> None:
        for name, own in proof.models.items():
            if own.collapse_from(release.proof.models[name]):
                with self._about(name) as prover:
                    prover.require_speed(own, release_of(release, name))

    @property
    def _models(self) -> Models:
        return Models(self._plan, self._deployment, self._settings, self._reporter)

    @contextmanager
    def _about(self, name: str) -> Iterator[ModelProver]:
        prover = ModelProver(self._plan, name, self._deployment, self._settings, self._reporter)
        with naming(name):
            try:
                yield prover
            except Failure:
                self._require_alive()  # if the router itself has died, that is the news
                raise


def release_of(release: Release, name: str) -> Release:
    """As if that model were served alone."""
    return Release(
        plan=release.plan.part(name),
        proof=release.proof.models[name],
        latest_proof=release.latest_proof.models[name],
        options=release.options,
    )


def combined(plan: Plan, proofs: Mapping[str, Proof]) -> Proof:
    """All the answers, with the first model's figures."""
    ordered = {model.name: proofs[model.name] for model in plan.models}
    answers = tuple(answer for proof in ordered.values() for answer in proof.answers)
    at = max(proof.at for proof in ordered.values())
    first = ordered[plan.models[0].name]
    fault = next((proof.fault for proof in ordered.values() if proof.fault), None)
    return first.model_copy(
        update={"at": at, "answers": answers, "models": ordered, "fault": fault}
    )
