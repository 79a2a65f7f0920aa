"""The proof: weights on the GPU, questions with known answers, and speed."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import partial
from typing import Any, Protocol

from llamadeploy import causes
from llamadeploy.deploy.proof import liveness, questions
from llamadeploy.deploy.state.records import Proof, Release
from llamadeploy.diagnose.matcher import explain, recognise
from llamadeploy.errors import Failure
from llamadeploy.plan import attention
from llamadeploy.plan.plan import Plan
from llamadeploy.report import Reporter
from llamadeploy.server import activity, probes
from llamadeploy.server import log as server_log
from llamadeploy.server.client import Client, slot_context
from llamadeploy.settings import Settings

_LOG_LINES = 5000


class ProofTarget(Protocol):
    """A ready server that a proof is put to: a process, a container, a router's model or a pod."""

    plan: Plan
    client: Client

    def log(self, tail: int | None = None) -> Iterable[str]: ...

    def props(self) -> Any:
        """Its answer to /props."""

    def require_alive(self) -> None:
        """Fail if it has died, or been restarted, since the proof began."""

    def has_served(self) -> bool:
        """Whether this very plan is the one on record, and so may be restored as it was."""


class Prover:
    def __init__(self, target: ProofTarget, settings: Settings, reporter: Reporter) -> None:
        self.target = target
        self._plan = target.plan
        self._client = target.client
        self._client.has_grammar = target.plan.has_grammar
        self._settings = settings
        self._reporter = reporter

    def prove_new(
        self, cpu_flags: frozenset[str] = frozenset(), *, restoring: bool = False
    ) -> Proof:
        """Prove a server that has just started, and warn if it leaves `cpu_flags` unused."""
        log = "\n".join(self.target.log())
        gpu_mib = self.require_gpu(log) if self._plan.device.is_gpu else 0
        if unused := server_log.unused_vector_instructions(log, cpu_flags):
            in_image = self._plan.server.runtime == "docker" and self._plan.device.is_gpu
            command = "llamadeploy build --native" + ("" if in_image else " --runtime native")
            self._reporter.warn(
                f"This llama-server leaves the CPU's {' and '.join(unused)} unused, which slows "
                f"all that runs on the CPU. `{command}` makes one that uses them."
            )
        if ubatch := self._plan.expectations.ubatch:
            self._reporter.step(f"Filling a batch of {ubatch:,} tokens")
            with self.finding_the_cause():
                probes.fill_batch(self._client, ubatch, slot_context(self.target.props()))
        return self.ask(gpu_mib, restoring=restoring).with_caches(log.splitlines)

    def prove_again(self, release: Release, *, brief: bool = False, deep: bool = False) -> Proof:
        """Prove a server that has been running. `--device` has kept it on its GPU since.

        `brief` sends only short prompts, and `deep` fills the context first.
        """
        if not brief:  # the watchdog's restart would not mend it
            attention.require_kernels_of(release.build, self._plan)
        self._require_progress()
        # A model that embeds or reranks is given a full input in every proof.
        filled = [self.fill_context()] if deep and not self._plan.expectations.embeddings else []
        proof = self.ask(release.proof.gpu_weights_mib, brief=brief)
        self.require_speed(proof, release)
        return proof.model_copy(update={"answers": (*filled, *proof.answers)})

    def require_gpu(self, log: str) -> float:
        """Find the weights on the GPU in the log of a start, and return their MiB."""
        mib = server_log.gpu_weights_mib(log)
        on_gpu, layers = server_log.offloaded_layers(log) or (1, 1)
        if not (mib and on_gpu):  # the buffers alone might be a draft's
            raise self._on_the_cpu("The log shows no weights on the GPU.")
        if server_log.projector_on_cpu(log) and "--no-mmproj-offload" not in self._plan.args:
            raise self._on_the_cpu("The mmproj was loaded on the CPU.")
        if not self.target.has_served():
            old_kind = server_log.lacks_attention_kernels(log)
            attention.require_kernels(self._plan, converts=not old_kind)
        if (left := layers - on_gpu) and not self._plan.expectations.partial_offload:
            self._reporter.warn(f"{left} layers did not fit on the GPU, and run on the CPU.")
        return mib

    def ask(self, gpu_mib: float, *, brief: bool = False, restoring: bool = False) -> Proof:
        plan, client = self._plan, self._client
        with self.finding_the_cause():
            props = self.target.props()
            answers = questions.ask(
                plan, client, props, self._reporter, brief=brief, restoring=restoring
            )
            speed = questions.speed(plan, client, 0 if brief else slot_context(props))
        return Proof(
            at=datetime.now(timezone.utc),
            answers=tuple(answers),
            tok_s=speed,
            gpu_weights_mib=round(gpu_mib, 1),
            llama_build=props.get("build_info", "unknown"),
            context=slot_context(props),
            web_ui=client.has_web_ui(),
        )

    def fill_context(self) -> probes.Answer:
        self._reporter.step("Filling the context, which may take minutes")
        with self.finding_the_cause():
            return probes.fill_context(self._client, shared=self._plan.shares_cache)

    def require_speed(self, proof: Proof, release: Release) -> None:
        # A busy server is slow for a good reason, and one slow sample may be chance.
        if proof.slowdown(release) and not self._client.requests_in_flight():
            speed = probes.measure_speed(self._client, "Once upon a time")
            if slower := proof.model_copy(update={"tok_s": speed}).slowdown(release):
                fix = "See what else is using the machine. `llamadeploy up` starts it afresh."
                raise Failure("speed-collapse", slower, fix)

    @contextmanager
    def finding_the_cause(self) -> Iterator[None]:
        """Turn a request's failure into its cause, where the server's end or its log has one."""
        try:
            yield
        except Failure as failure:
            if failure.cause == causes.SERVER_UNREACHABLE:
                time.sleep(1)  # for its exit to show
            self.target.require_alive()
            known = None if failure.cause in causes.VERDICTS else recognise(failure.evidence)
            if not known and failure.cause in causes.REQUEST_FAILED:
                known = recognise(self.target.log(tail=200))
            if known:
                raise known from failure
            raise
        self.target.require_alive()

    def _require_progress(self) -> None:
        """Watch it work, since /health answers even when the loop that does the work is stuck."""
        patience = self._settings.hang_timeout
        if self._plan.may_sleep:  # asking would wake it, which may take any time
            return
        say = partial(liveness.say_waiting, patience, self._reporter)
        with self.finding_the_cause():
            log = partial(self.target.log, tail=200)
            if activity.watch(self._client, log, patience, say) == "stuck":
                raise liveness.hung(patience)

    def _on_the_cpu(self, message: str) -> Failure:
        fix = "Check `gpu_layers`, the GPU's free memory, and any -lv in `extra_args`."
        return from_log(self.target, "cpu-fallback", message, fix)


def from_log(target: ProofTarget, cause: str, message: str, fix: str, *facts: str) -> Failure:
    """The failure that the target's log shows, or else the one that is given."""
    return explain("\n".join([*target.log(tail=_LOG_LINES), *facts]), cause, message, fix)
