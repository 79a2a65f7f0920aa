"""What a deployment is doing, as the runtime and the server say rather than as we last wrote."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from llamadeploy.deploy import certificate
from llamadeploy.deploy.events import Event, latest_events
from llamadeploy.deploy.records import Proof, Release
from llamadeploy.deploy.state import Deployment
from llamadeploy.errors import Failure
from llamadeploy.host.usage import Usage
from llamadeploy.image.advisories import Advisory, affecting
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.server.client import Client
from llamadeploy.server.load import Load, is_asleep, read_load, reading_keeps_awake, total
from llamadeploy.server.router import read_states
from llamadeploy.settings import DEFAULT_LLAMA_REF
from llamadeploy.weights.weight import Weight

Phase = Literal[
    "absent", "stopped", "switching", "loading", "serving", "sleeping", "unresponsive", "dead"
]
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
    warnings: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()  # the watchdog's latest


def status_of(deployment: Deployment, *, repeated: bool = False) -> Status:
    """A `repeated` look leaves out the load, where reading it would keep a model from sleeping."""
    state = deployment.read()
    switching_to = state.pending.profile if state.pending else None
    if not state.current:
        phase: Phase = "switching" if state.pending else "absent"
        lost = not state.pending and deployment.has_server()
        problem = f"A server runs with no record. `{deployment.command('down')}` stops it." * lost
        return Status(
            name=deployment.name, phase=phase, switching_to=switching_to, problem=problem or None
        )
    plan = state.current.plan
    gateway = plan.endpoint.gateway
    try:
        live = (
            {"phase": "stopped"}
            if state.stopped
            else _live(deployment, state.current, state.pending, repeated)
        )
    except Failure as failure:
        live = {"phase": "dead", "problem": failure.in_words}
    if (fault := state.current.latest_proof.fault) and not state.stopped:
        again = f"`{deployment.command('verify')}` tries again, and `up` starts it afresh."
        live["problem"] = live.get("problem") or f"Its last proof failed. {fault.message} {again}"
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


def _live(
    deployment: Deployment, release: Release, pending: Plan | None, repeated: bool
) -> dict[str, Any]:
    """The fields that the runtime and the server answer for."""
    plan = release.plan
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
    ready = phase == "serving"
    if ready and _sleeps(client, plan):
        phase = "sleeping"
    disturbs = reading_keeps_awake(release.build)
    load = _load(client, plan, disturbs, repeated) if ready else None
    problem = None
    try:
        if ready and not pending:
            deployment.require_key(plan)
            deployment.require_same_files(plan)
        certificate.require_served_valid(plan)
    except Failure as failure:
        problem = failure.in_words
    return {
        "phase": phase,
        "running": True,
        "uptime_s": max(0, int((datetime.now(timezone.utc) - instance.started).total_seconds())),
        "memory": deployment.usage(plan),
        "load": load,
        "problem": problem,
        "warnings": tuple(_warnings(deployment, plan)) if ready and not pending else (),
    }


def _warnings(deployment: Deployment, plan: Plan) -> Iterator[str]:
    if expiry := certificate.warning_about(plan):
        yield f"{expiry} {certificate.FIX}"
    if deployment.caddy.is_outdated(plan):
        yield (
            "The gateway has the routes of an earlier llamadeploy, and may list the models to "
            "those with no key. `up` or `router` renews it."
        )
    elif plan.models and plan.endpoint.key_file and not plan.lane:
        with suppress(Failure):
            Client(plan.endpoint.url).get("/models", timeout=2)
            yield (
                "This llama.cpp shows each model's arguments at /models to those with no key. "
                f"--gateway ends that, and so does --llama-ref {DEFAULT_LLAMA_REF}."
            )


def _sleeps(client: Client, plan: Plan) -> bool:
    """A router does when all of its loaded models do."""
    if not any(part.may_sleep for part in plan.parts):
        return False
    if not plan.models:
        return is_asleep(client)
    try:
        states = read_states(client, timeout=2).values()
    except Failure:
        return False
    return {state.value for state in states if state.running} == {"sleeping"}


def _load(client: Client, plan: Plan, disturbs: bool, repeated: bool) -> Load | None:
    """Summed over a router's models. Those that are not loaded have none."""
    loads = []
    for model, part in zip_longest(plan.models, plan.parts):
        client.model = model.name if model else None
        careful = part.may_sleep and disturbs
        if not (careful and repeated):
            loads.append(read_load(client, may_sleep=careful))
    return total([load for load in loads if load])
