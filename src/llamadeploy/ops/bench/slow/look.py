"""Looking at a deployment's running server, for all that is known to slow one."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare.memory import gpus_of
from llamadeploy.host.facts import Host
from llamadeploy.host.fatbin import machine_code_of
from llamadeploy.ops.bench.slow import in_machine, in_requests, in_start
from llamadeploy.ops.bench.slow.finding import Finding
from llamadeploy.ops.bench.slow.in_machine import Moment
from llamadeploy.plan.plan import Plan
from llamadeploy.server import log as server_log
from llamadeploy.server import requests_log, router
from llamadeploy.support.threads import in_background

_START_LINES, _LATEST_LINES = 5000, 10_000  # of a log that may have hundreds of thousands


@dataclass(frozen=True)
class Look:
    deployment: LocalDeployment
    plan: Plan
    host: Host

    def in_log(self) -> list[Finding]:
        """What the build and the log show, for each model that is loaded."""
        log = list(self.deployment.runtime_of(self.plan).log())
        found = list(self._ptx(log))
        if not self.plan.models:
            return [*found, *self._of_model(self.plan, server_log.since_latest_start(log))]
        for name, state in router.read_states(self.deployment.client(self.plan)).items():
            if state.running:
                own = self._of_model(self.plan.part(name), router.child_log(log, state.port))
                found += [each.model_copy(update={"model": name}) for each in own]
        return found

    @contextmanager
    def watching(self, every: float) -> Iterator[list[Moment]]:
        """Sample the server and its GPUs into a list, from the start of the block to its end."""
        # Found once: searching for them again and again would take CPU time from the server.
        pids, gpu = self._pids(), self.plan.device.is_gpu
        moments, done = [Moment.of(pids, gpu=gpu)], threading.Event()

        def sample() -> None:
            last = False
            while not last:
                last = done.wait(every)
                moments.append(Moment.of(pids, gpu=gpu))

        sampling = in_background(sample)
        try:
            yield moments
        finally:
            done.set()
        sampling.result()

    def in_machine(self, moments: Sequence[Moment]) -> list[Finding]:
        return [
            *in_machine.throttling(moments, gpus_of(self.plan.device, self.host)),
            *(in_machine.low_power_mode() if self.host.jetson else ()),
            *in_machine.swapping(moments),
        ]

    def _of_model(self, plan: Plan, lines: Sequence[str]) -> Iterator[Finding]:
        log = "\n".join(lines[:_START_LINES])
        requests = requests_log.answered(lines[-_LATEST_LINES:])
        yield from in_start.placement(plan, log)
        yield from in_start.vector_instructions(plan, log, self.host)
        if not plan.expectations.embeddings:
            yield from in_requests.cache_misses(requests)
            yield from in_requests.rejected_draft(requests)

    def _ptx(self, log: Sequence[str]) -> Iterator[Finding]:
        if gpus := gpus_of(self.plan.device, self.host):
            read = (code for code in map(machine_code_of, self._pids()) if code is not None)
            # The log's list counts PTX too, so it shows only some of the builds that need it.
            archs = next(read, server_log.cuda_archs("\n".join(log[:_START_LINES])))
            yield from in_start.ptx(self.plan, archs, gpus, self.host)

    def _pids(self) -> list[int]:
        return self.deployment.runtime_of(self.plan).pids()
