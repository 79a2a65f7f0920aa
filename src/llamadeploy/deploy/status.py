"""What a deployment is doing, as the runtime and the server say rather than as we last wrote."""

from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from llamadeploy.deploy.events import Event, latest_events
from llamadeploy.deploy.records import Proof
from llamadeploy.deploy.state import Deployment
from llamadeploy.errors import Failure
from llamadeploy.host.usage import Usage
from llamadeploy.image.advisories import Advisory, affecting
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.server.client import Client
from llamadeploy.server.load import Load, read_load, total
from llamadeploy.weights.weight import Weight

Phase = Literal["absent", "stopped", "switching", "loading", "serving", "unresponsive", "dead"]
_PHASES = {"ready": "serving", "loading": "loading", "unreachable": "unresponsive"}


class Status(Frozen):
    name: str
    phase: Phase
    running: bool = False
    profile: str | None = None
    url: str | None = None
    device: str | None = None  # cpu or cuda
    gpus: tuple[str, ...] = ()
    target: str | None = None
    runtime: str | None = None
    server: str | None = None
    llama_build: int | None = None  # its number, where that is known
    advisories: tuple[Advisory, ...] = ()
    bind: str | None = None
    key_file: Path | None = None
    gateway: bool = False
    ca_file: Path | None = None  # for clients to trust, if the gateway is its own CA
    uptime_s: int | None = None
    load: Load | None = None
    memory: Usage | None = None
    embeddings: bool = False
    models: tuple[str, ...] = ()  # a router's
    weights: tuple[Weight, ...] = ()
    proof: Proof | None = None
    previous: str | None = None
    switching_to: str | None = None
    problem: str | None = None
    events: tuple[Event, ...] = ()  # the watchdog's latest


def status_of(deployment: Deployment) -> Status:
    state = deployment.read()
    switching_to = state.pending.profile if state.pending else None
    if not state.current:
        phase: Phase = "switching" if state.pending else "absent"
        return Status(name=deployment.name, phase=phase, switching_to=switching_to)
    plan = state.current.plan
    gateway = plan.endpoint.gateway
    try:
        live = {"phase": "stopped"} if state.stopped else _live(deployment, plan, state.pending)
    except Failure as failure:
        live = {"phase": "dead", "problem": failure.in_words}
    on_record = Status(
        name=deployment.name,
        phase="switching",
        profile=plan.profile,
        url=plan.endpoint.url,
        device=plan.device.kind,
        gpus=plan.device.names,
        target=plan.device.target,
        runtime=plan.server.runtime,
        server=plan.server.location,
        llama_build=state.current.build,
        advisories=affecting(state.current.build),
        bind=plan.endpoint.bind,
        key_file=plan.endpoint.key_file,
        gateway=bool(gateway),
        ca_file=deployment.caddy.root_certificate if gateway and gateway.tls_names else None,
        embeddings=plan.parts[0].expectations.embeddings,
        models=tuple(model.name for model in plan.models),
        weights=plan.weights,
        proof=state.current.latest_proof,
        previous=state.previous.plan.profile if state.previous else None,
        switching_to=switching_to,
        events=latest_events(deployment, 5),
    )
    return on_record.model_copy(update=live | ({"phase": "switching"} if state.pending else {}))


def logs_of(
    deployment: Deployment, *, tail: int | None = None, follow: bool = False, failed: bool = False
) -> Iterator[str]:
    """The server's log; or, with `failed` or if none was ever proven, the last failed start's."""
    plan = deployment.read().latest
    if plan and not failed:
        return deployment.runtime_of(plan).log(tail=tail, follow=follow)
    if not deployment.failed_log.exists():
        what = "no failed start" if failed else "no log"
        fix = f"See `{deployment.command('status')}`."
        raise Failure("not-running", f"The deployment `{deployment.name}` has {what}.", fix)
    lines = deployment.failed_log.read_text(errors="replace").splitlines()
    return iter(lines if tail is None else lines[max(0, len(lines) - tail) :])


def _live(deployment: Deployment, plan: Plan, pending: Plan | None) -> dict[str, Any]:
    """The fields that the runtime and the server answer for."""
    instance = deployment.instance_of(plan)
    if not (instance and instance.running and instance.started):
        again = deployment.command("up PROFILE")
        gone = f"The server {'has stopped' if instance else 'is gone'}. `{again}` starts it again."
        return {"phase": "dead", "problem": None if pending else gone}
    try:
        if plan.lane and not pending:
            deployment.caddy.require_open(plan)
    except Failure as failure:
        return {"phase": "unresponsive", "problem": failure.in_words}  # no client gets an answer
    client = deployment.client(plan)
    phase = _PHASES[client.health()]
    load = _load(client, plan) if phase == "serving" else None
    problem = None
    try:
        if phase == "serving" and not (load or pending):
            deployment.require_key(plan)
    except Failure as failure:
        problem = failure.in_words
    return {
        "phase": phase,
        "running": True,
        "uptime_s": max(0, int((datetime.now(timezone.utc) - instance.started).total_seconds())),
        "memory": deployment.usage(plan),
        "load": load,
        "problem": problem,
    }


def _load(client: Client, plan: Plan) -> Load | None:
    """Summed over a router's models. Those that are not loaded have none."""
    loads = []
    for model, part in zip_longest(plan.models, plan.parts):
        client.model = model.name if model else None
        loads.append(read_load(client, may_sleep=part.may_sleep))
    return total([load for load in loads if load])
