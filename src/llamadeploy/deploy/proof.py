"""Step three of `up`: proving a server, while watching for it to die."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import partial
from typing import Any

from llamadeploy.deploy import liveness
from llamadeploy.deploy.records import Proof, Release
from llamadeploy.deploy.state import Deployment
from llamadeploy.diagnose.matcher import explain, recognise
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host.facts import Host
from llamadeploy.plan import attention
from llamadeploy.plan.plan import Plan
from llamadeploy.report import Reporter
from llamadeploy.server import activity, fill, probes, samples
from llamadeploy.server import log as server_log
from llamadeploy.server.client import Client
from llamadeploy.settings import Settings

_LOG_LINES = 5000
# What the client reports when all that it knows is that a request failed.
_SYMPTOMS = ("server-unreachable", "server-hung", "request-refused")
WRONG_ANSWERS = ("gibberish-output", "wrong-answer")  # worse for a client than no answer


class Prover:
    """Proves one plan's instance, which must be the same instance from first to last."""

    def __init__(
        self, plan: Plan, deployment: Deployment, settings: Settings, reporter: Reporter
    ) -> None:
        self._plan = plan
        self._served = plan  # what answers, which in a router is one of its models
        self._deployment = deployment
        self._settings = settings
        self._reporter = reporter
        self._runtime = deployment.runtime_of(plan)
        self.client = deployment.client(plan, settings.probe_timeout)
        self._restarts = 0
        self._has_answered = False  # until then, silence is only a slow start

    def log(self, tail: int | None = None) -> Iterable[str]:
        return self._runtime.log(tail=tail)

    def prove_new(self, host: Host) -> Proof:
        self._wait()
        log = "\n".join(self.log())
        gpu_mib = self._require_gpu(log) if self._served.device.is_gpu else 0
        if unused := server_log.unused_vector_instructions(log, host.cpu_flags):
            in_image = self._plan.server.runtime == "docker" and self._served.device.is_gpu
            command = "llamadeploy build --native" + ("" if in_image else " --runtime native")
            self._reporter.warn(
                f"This llama-server leaves the CPU's {' and '.join(unused)} unused, which slows "
                f"all that runs on the CPU. `{command}` makes one that uses them."
            )
        return self._ask(gpu_mib).with_caches(log.splitlines)

    def prove_again(self, release: Release, *, brief: bool = False, deep: bool = False) -> Proof:
        """The GPU needs no new proof: `--device` lets the server run on nothing else."""
        self.wait_until_ready()
        if not brief:  # the watchdog's restart would not mend it
            attention.require_kernels_of(release.build, self._served)
        self._require_progress()
        filled = [self.fill_context()] if deep else []
        proof = self._ask(release.proof.gpu_weights_mib, brief=brief)
        self.require_speed(proof, release)
        return proof.model_copy(update={"answers": (*filled, *proof.answers)})

    def wait_until_ready(self) -> None:
        """For a server that was started earlier, and whose restarts so far are no news."""
        instance = self._deployment.instance_of(self._plan)
        self._restarts = instance.restarts if instance else 0
        liveness.require_not_suspended(self._runtime)
        self._has_answered = True
        self._wait()

    def fill_context(self) -> probes.Answer:
        if self._served.expectations.embeddings:
            message = "An embedding model keeps no context to fill."
            raise InvalidInput("invalid-usage", message, "Leave out --deep.")
        self._reporter.step("Filling the context, which may take minutes")
        with self._watching():
            return fill.fill_context(self.client, shared=self._served.shares_cache)

    def spot_check(self, release: Release, slot: int | None) -> None:
        """With short prompts, and in one slot if one is given."""
        self.client.slot = slot
        self.prove_again(release, brief=True)

    def require_speed(self, proof: Proof, release: Release) -> None:
        # A busy server is slow for a good reason, and one slow sample may be chance.
        if proof.collapse_from(release.proof) and not self.client.requests_in_flight():
            speed = probes.measure_speed(self.client, "Once upon a time")
            if slower := proof.model_copy(update={"tok_s": speed}).collapse_from(release.proof):
                fix = "See what else is using the machine. `llamadeploy up` starts it afresh."
                raise Failure("speed-collapse", slower, fix)

    def _wait(self) -> None:
        deadline = time.monotonic() + self._settings.start_timeout
        silence = liveness.Silence(self._settings.hang_timeout, self._reporter)
        while True:
            self._require_alive()
            if (health := self.client.health()) == "ready":
                return
            if health == "loading":
                self._has_answered = True
                silence.broken()
            elif self._has_answered:
                silence.bear(list(self._runtime.log(tail=1)))
            if time.monotonic() > deadline:
                raise self._from_log(
                    "start-timeout",
                    f"The server was not ready after {self._settings.start_timeout:.0f} s.",
                    "If the disk is only slow, raise LLAMADEPLOY_START_TIMEOUT.",
                )
            time.sleep(0.05)

    def _require_progress(self) -> None:
        """/health answers even when the loop that does the work is stuck."""
        patience = self._settings.hang_timeout
        if self._served.may_sleep:  # asking would wake it, which may take any time
            return
        say = partial(liveness.say_waiting, patience, self._reporter)
        with self._watching():
            if activity.watch(self.client, lambda: self.log(tail=200), patience, say) == "stuck":
                raise liveness.hung(patience)

    def _require_alive(self) -> None:
        instance = self._deployment.instance_of(self._plan)
        if instance and instance.running and instance.restarts == self._restarts:
            return
        code = instance.exit_code if instance else None
        message = "llama-server died." if code is None else f"llama-server exited with code {code}."
        fix = "Its log is the best lead."
        if code == 137:
            fix = "It was killed; `sudo dmesg` shows whether for lack of RAM."
        raise self._from_log(
            "server-crashed", message, fix, *(instance.last_words if instance else ())
        )

    def _require_gpu(self, log: str) -> float:
        mib = server_log.gpu_weights_mib(log)
        fix = "Check `gpu_layers`, the GPU's free memory, and any -lv in `extra_args`."
        on_gpu, layers = server_log.offloaded_layers(log) or (1, 1)
        if not (mib and on_gpu):  # the buffers alone might be a draft's
            raise self._from_log("cpu-fallback", "The log shows no weights on the GPU.", fix)
        if server_log.projector_on_cpu(log) and "--no-mmproj-offload" not in self._served.args:
            raise self._from_log("cpu-fallback", "The mmproj was loaded on the CPU.", fix)
        current = self._deployment.read().current  # what served so before may come back so
        if not (current and current.plan.digest == self._plan.digest):
            old_kind = server_log.lacks_attention_kernels(log)
            attention.require_kernels(self._served, converts=not old_kind)
        if (left := layers - on_gpu) and not self._served.expectations.partial_offload:
            self._reporter.warn(f"{left} layers did not fit on the GPU, and run on the CPU.")
        return mib

    def _ask(self, gpu_mib: float, *, brief: bool = False) -> Proof:
        self._reporter.step("Asking questions with known answers")
        with self._watching():
            return _run_probes(self._served, self.client, self._props(), gpu_mib, brief)

    def _props(self) -> Any:
        return self.client.get("/props")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Turns a request's failure into its cause, where the server's end or its log has one."""
        try:
            yield
        except Failure as failure:
            if failure.cause == "server-unreachable":
                time.sleep(1)  # for its exit to show
            self._require_alive()
            known = recognise(failure.evidence) if failure.cause != "gibberish-output" else None
            if not known and failure.cause in _SYMPTOMS:
                known = recognise(self.log(tail=200))
            if known:
                raise known from failure
            raise
        self._require_alive()

    def _from_log(self, cause: str, message: str, fix: str, *facts: str) -> Failure:
        log = "\n".join([*self.log(tail=_LOG_LINES), *facts])
        return explain(log, cause, message, fix)


def _run_probes(plan: Plan, client: Client, props: Any, gpu_mib: float, brief: bool) -> Proof:
    expected = plan.expectations
    # How much room a long prompt may take.
    context = 0 if brief else props["default_generation_settings"]["n_ctx"]
    custom = expected.probes or (probes.EMBEDDING_PROBES if expected.embeddings else None)
    if custom:
        answers = [probes.prove_custom(client, probe) for probe in custom]
    else:
        answers = probes.prove_text(client, context)
        # An image takes a CPU many seconds, too long for a check that comes every 2 minutes.
        if props.get("modalities", {}).get("vision") and (plan.device.is_gpu or not brief):
            answers += probes.prove_vision(client)
    speed = None
    if not expected.embeddings:
        # The standard probes have sent a long prompt already; a profile's own may not have.
        prompt = f"{samples.long_preamble(context) if custom else ''} Once upon a time"
        speed = probes.measure_speed(client, prompt)
        floor = expected.min_tok_s or 0
        # One slow sample may be chance.
        if speed < floor and (speed := probes.measure_speed(client, prompt)) < floor:
            raise Failure(
                "too-slow",
                f"It runs at {speed:.1f} tok/s; the profile asks for {expected.min_tok_s:g}.",
                "See what else is using the machine, or lower `min_tok_s`.",
            )
    return Proof(
        at=datetime.now(timezone.utc),
        answers=tuple(answers),
        tok_s=speed and round(speed, 1),
        gpu_weights_mib=round(gpu_mib, 1),
        llama_build=props.get("build_info", "unknown"),
    )
