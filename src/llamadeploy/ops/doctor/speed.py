"""Why the running server is slow, as far as can be seen without sending it work."""

import time
from collections.abc import Iterator

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.ops.bench.slow.look import Look
from llamadeploy.ops.doctor.check import Check, passed, skipped, warned
from llamadeploy.plan.plan import Plan

_SECONDS, _SAMPLES = 0.5, 5


def checks(deployment: LocalDeployment, serving: Plan | None, host: Host) -> Iterator[Check]:
    try:
        if not (serving and deployment.is_running(serving)):
            yield skipped("speed", "no server runs")
            return
        look = Look(deployment, serving, host)
        with look.watching(_SECONDS / _SAMPLES) as moments:
            time.sleep(_SECONDS)
        found = [*look.in_log(), *look.in_machine(moments)]
    except Failure as failure:
        yield skipped("speed", failure.message)
        return
    for finding in found:
        yield warned(f"speed: {finding.kind}", finding.what, finding.fix)
    if not found:
        yield passed("speed", "nothing is seen to slow the server; `bench` looks under load")
