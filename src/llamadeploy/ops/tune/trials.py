"""Measuring candidates on the real server, each within its time and with memory to spare."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NoReturn

from llamadeploy import causes
from llamadeploy.deploy.local.prepare.memory import capacity
from llamadeploy.deploy.local.prove import OneModel
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure, Interrupted
from llamadeploy.host.detect import detect
from llamadeploy.ops.bench.chat import Chat
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.ops.tune.search import OutOfTime, Reading, Rejected
from llamadeploy.ops.tune.timing import Goal, Requests, size_requests, time_requests
from llamadeploy.ops.tune.trial_servers import TrialServers, without_agent_proof
from llamadeploy.ops.tune.tunables import Placement, TuneFacts, Values
from llamadeploy.plan.memory.arguments import read_arguments
from llamadeploy.plan.memory.estimate import MIB, ModelSet, estimate
from llamadeploy.plan.plan import Footprint, Plan
from llamadeploy.profile.loader import Loaded
from llamadeploy.server.client import slot_context
from llamadeploy.support.threads import in_background
from llamadeploy.weights.check import check_file

_LEAST_GPU_MIB, _LEAST_RAM_MIB = 256, 512
_JITTER_MIB = 32
_ALL_BUT_EMBEDDINGS = 0.85  # of a model's weights


@dataclass(frozen=True)
class FreeMemory:
    """The memory that is free while a server runs."""

    gpu_mib: int | None  # on the fullest card; None with no card, or one that shares the RAM
    ram_mib: int

    def after(self, old: Footprint, new: Footprint, cards: int) -> "FreeMemory":
        """What `new` would leave, by its difference from `old`, in which errors mostly cancel."""
        on_gpu, in_ram = new.gpu_mib - old.gpu_mib, new.ram_mib - old.ram_mib
        if self.gpu_mib is None:
            return FreeMemory(None, self.ram_mib - in_ram - on_gpu)
        return FreeMemory(self.gpu_mib - on_gpu // max(cards, 1), self.ram_mib - in_ram)

    def shortage(self, original: "FreeMemory") -> str | None:
        """What is too scarce, if anything. As much as the original leaves will always do."""
        for what, left, had, least in (
            ("GPU memory", self.gpu_mib, original.gpu_mib, _LEAST_GPU_MIB),
            ("RAM", self.ram_mib, original.ram_mib, _LEAST_RAM_MIB),
        ):
            if left is not None and had is not None and left < min(least, had - _JITTER_MIB):
                return f"only {max(left, 0)} MiB of {what}"
        return None


@dataclass(frozen=True)
class _Original:
    plan: Plan
    requests: Requests
    context: int
    spare: FreeMemory


@dataclass
class TrialRunner:
    servers: TrialServers
    load: Callable[[Values], Loaded]
    workload: Workload
    goal: Goal
    start_seconds: float = 0  # to start and prove the original
    _original: _Original = field(init=False, repr=False)  # set by `begin`

    def begin(self, seconds: float) -> tuple[TuneFacts, Reading]:
        """Measure the original. Its failure is the user's to see, and is not a rejection."""
        start = time.monotonic()
        with self._trial({}, seconds) as (plan, proof):
            self.start_seconds = time.monotonic() - start
            chat, context = self._chat(plan), self._context_size(plan)
            agent, on_gpu = self.load({}).profile.purpose == "agent", plan.device.is_gpu
            requests = size_requests(chat, self.workload, context, agent=agent, on_gpu=on_gpu)
            reading = time_requests(chat, requests, self.goal)
            self._original = _Original(plan, requests, context, self._spare(plan))
        placement = self._placement({}, plan, proof, self._original.spare)
        seconds = time.monotonic() - start
        return self._facts(), replace(reading, seconds=seconds, placement=placement)

    def measure(self, changes: Values, seconds: float) -> Reading:
        start = time.monotonic()
        with _rejecting(), self._trial(changes, seconds) as (plan, proof):
            # Left to itself, llama.cpp makes room by shortening the context.
            if (context := self._context_size(plan)) < self._original.context:
                raise Rejected(f"It leaves room for only {context:,} tokens of context.")
            reading = time_requests(self._chat(plan), self._original.requests, self.goal)
            spare = self._spare(plan)
            if changes:
                self._require_headroom(spare, "It leaves")
        placement = self._placement(changes, plan, proof, spare)
        return replace(reading, seconds=time.monotonic() - start, placement=placement)

    def fill_seconds(self, changes: Values, reading: Reading) -> float | None:
        """About how long `fill` takes. None if the changes take no more of the GPU's memory."""
        harmless = changes.keys() <= {"threads", "threads_batch"}
        if harmless or not self._original.plan.device.is_gpu:
            return None
        streams = 1 if self._original.plan.shares_cache else self.load({}).profile.parallel or 1
        tokens = self._original.context * streams
        return self.start_seconds + 2 * tokens / reading.prompt_tok_s  # it slows as it fills

    def fill(self, changes: Values, seconds: float) -> None:
        """Fill the context, whose last tokens take memory that start-up did not reserve."""
        with _rejecting(), self._trial(changes, seconds) as (plan, _):
            in_background(OneModel(self.servers.context, plan).prover().fill_context).result()

    @contextmanager
    def _trial(self, changes: Values, seconds: float) -> Iterator[tuple[Plan, Proof]]:
        try:
            # In this order, the server is stopped after the alarm is off.
            with ExitStack() as running, _alarm(seconds):
                plan = without_agent_proof(self.servers.prepare(self.load(changes)))
                if changes:
                    self._require_planned_headroom(plan)
                yield plan, running.enter_context(self.servers.run(plan))
        except _Alarm:
            self.servers.stop_leftover()
            raise OutOfTime(f"It was not done after {max(seconds, 0):.0f} s.") from None

    def _placement(self, changes: Values, plan: Plan, proof: Proof, spare: FreeMemory) -> Placement:
        weights = sum(weight.size for weight in plan.weights if weight.role != "mmproj") / MIB
        all_on_gpu = proof.gpu_weights_mib >= weights * _ALL_BUT_EMBEDDINGS
        if not plan.footprint:
            return Placement(all_on_gpu=all_on_gpu)
        room = 0
        if spare.gpu_mib is not None:
            no_experts = self.load({**changes, "experts": "cpu", "expert_cache": 0}).profile
            files = {w.role: [check_file(file.path) for file in w.files] for w in plan.weights}
            cards = capacity(plan.device, detect()).cards
            rest = estimate(ModelSet.from_headers(files), read_arguments(no_experts), cards).gpu_mib
            # One card's, since the estimate counts all of the cache on the first.
            experts = (plan.footprint.gpu_mib - rest) // len(cards)
            room = experts + spare.gpu_mib - 2 * _LEAST_GPU_MIB
        return Placement(plan.footprint.cpu_expert_layers, all_on_gpu, room)

    def _require_planned_headroom(self, plan: Plan) -> None:
        original = self._original
        if original.plan.footprint and plan.footprint:
            cards = plan.device.count or 1
            spare = original.spare.after(original.plan.footprint, plan.footprint, cards)
            self._require_headroom(spare, "It would leave")

    def _require_headroom(self, spare: FreeMemory, verb: str) -> None:
        if shortage := spare.shortage(self._original.spare):
            raise Rejected(f"{verb} {shortage}.")

    def _spare(self, plan: Plan) -> FreeMemory:
        host, usage = detect(), self.servers.context.deployment.usage(plan)
        memory = capacity(plan.device, host)
        # The kernel counts mapped weights as available, but the server can't do without them.
        mapped = usage.ram_mib - usage.pinned_ram_mib if usage else 0
        cards = [card.free_mib for card in memory.cards if card.total_mib and not memory.shared]
        return FreeMemory(min(cards, default=None), memory.free_ram_mib - mapped)

    def _chat(self, plan: Plan) -> Chat:
        context = self.servers.context
        # Greedy answers are easier to draft than those that clients get.
        return Chat(context.deployment.client(plan, context.settings.probe_timeout), greedy=False)

    def _context_size(self, plan: Plan) -> int:
        return slot_context(self.servers.context.deployment.client(plan).get("/props"))

    def _facts(self) -> TuneFacts:
        plan = self._original.plan
        header = check_file(next(w.path for w in plan.weights if w.role == "model"))
        cores, threads = detect().cores, len(os.sched_getaffinity(0))
        return TuneFacts(
            profile=self.load({}).profile,
            cores=cores,
            # Any more than two to a core means that a quota, not the hardware, limits the cores.
            hardware_threads=threads if threads <= 2 * cores else cores,
            on_gpu=plan.device.is_gpu,
            has_experts=bool(header.parameter("expert_count")),
            prompt_tokens=self._original.requests.prompt_tokens,
            gpus=plan.device.count or 0,
            has_mtp_head=bool(header.parameter("nextn_predict_layers")),
            ram_to_spare=self._original.spare.ram_mib >= _LEAST_RAM_MIB,
        )


@contextmanager
def _rejecting() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        if isinstance(failure, Interrupted) or failure.cause in causes.ENDS_EVERY_TRIAL:
            raise
        raise Rejected(f"[{failure.cause}] {failure.message}") from failure


class _Alarm(BaseException):
    """Time is up. It is no Exception, so that nothing on the way takes it for its own error."""


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Cut the work off wherever it is, by the path that Ctrl-C takes.

    Only the main thread gets signals. In another, what has begun runs to its end.
    """
    if seconds <= 0:
        raise _Alarm
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGALRM, _ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _ring(*_: object) -> NoReturn:
    raise _Alarm
