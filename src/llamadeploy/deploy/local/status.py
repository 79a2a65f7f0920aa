"""What a deployment is doing, as the runtime and the server say rather than as we last wrote."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from llamadeploy.deploy.local import certificate
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.results import Status, names_of, seconds_since, status_fields
from llamadeploy.deploy.state.watchdog_events import latest_events
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Plan
from llamadeploy.server.client import Client, slot_context
from llamadeploy.server.load import Load, is_asleep, read_load, reading_keeps_awake, total
from llamadeploy.server.router import read_states
from llamadeploy.settings import DEFAULT_LLAMA_REF

_PHASES = {"ready": "serving", "loading": "loading", "unreachable": "unresponsive"}


def status_of(deployment: LocalDeployment, *, repeated: bool = False) -> Status:
    """Ask the server. A `repeated` look leaves out figures whose reading keeps a model awake."""
    state = deployment.read()
    fields: dict[str, Any] = {}
    if state.current:
        plan = state.current.plan
        gateway = plan.endpoint.gateway
        fields = {
            "url": plan.endpoint.url,
            "runtime": plan.server.runtime,
            "bind": plan.endpoint.bind,
            "gateway": bool(gateway),
            "ca_file": deployment.caddy.root_certificate if gateway and gateway.tls_names else None,
            "events": latest_events(deployment, 5),
        }
    elif not state.pending and deployment.has_server():
        fields["problem"] = (
            f"A server runs with no record. `{deployment.command('down')}` stops it."
        )
    try:
        if state.serving:
            fields |= _live(deployment, state.serving, state.pending, repeated)
    except Failure as failure:
        fields |= {"phase": "dead", "problem": failure.in_words}
    answers = fields.get("phase") in ("serving", "sleeping")
    contexts = _contexts(deployment, state.serving.plan) if state.serving and answers else {}
    return Status(**status_fields(deployment, state, fields, contexts))


def logs_of(
    deployment: LocalDeployment,
    *,
    tail: int | None = None,
    follow: bool = False,
    failed: bool = False,
) -> Iterator[str]:
    """The server's log; or, with `failed` or if none was ever proven, the last failed start's."""
    if failed:
        return deployment.read_failed_log(tail)
    if plan := deployment.read().latest:
        return deployment.runtime_of(plan).log(tail=tail, follow=follow)
    return deployment.read_failed_log(tail, lacking="no log")


def _live(
    deployment: LocalDeployment, release: LocalRelease, pending: Plan | None, repeated: bool
) -> dict[str, Any]:
    """The fields that the runtime and the server answer for."""
    plan = release.plan
    instance = deployment.instance_of(plan)
    if not (instance and instance.running and instance.started):
        again = deployment.command("up PROFILE")
        gone = f"The server {'has stopped' if instance else 'is gone'}. `{again}` starts it again."
        return {"phase": "dead", "problem": None if pending else gone}
    try:
        if not pending:
            deployment.gateway(plan).require_open()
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
        "uptime_s": seconds_since(instance.started),
        "memory": deployment.usage(plan),
        "load": load,
        "problem": problem,
        "warnings": tuple(_warnings(deployment, plan)) if ready and not pending else (),
    }


def _warnings(deployment: LocalDeployment, plan: Plan) -> Iterator[str]:
    if expiry := certificate.warning_about(plan):
        yield f"{expiry} {certificate.FIX}"
    if deployment.caddy.is_outdated(plan):
        yield (
            "The gateway has the routes of an earlier llamadeploy, and may list the models to "
            "those with no key. `up` or `router` renews it."
        )
    elif plan.models and plan.endpoint.key_file and not plan.endpoint.gateway:
        with suppress(Failure):
            Client(plan.endpoint.url).get("/models", timeout=2)
            yield (
                "This llama.cpp shows each model's arguments at /models to those with no key. "
                f"--gateway ends that, and so does --llama-ref {DEFAULT_LLAMA_REF}."
            )


def _contexts(deployment: LocalDeployment, plan: Plan) -> dict[str, int]:
    """A slot's context for each loaded model. After a restart, --fit may have chosen another."""
    client, contexts = deployment.client(plan), {}
    for name, *_ in names_of(plan):
        client.model = name if plan.models else None
        with suppress(Failure):
            contexts[name] = slot_context(client.get("/props", timeout=2))
    return contexts


def _sleeps(client: Client, plan: Plan) -> bool:
    """Whether the model sleeps, or all the loaded models of a router."""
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
    """The load, summed over a router's loaded models."""
    loads = []
    for model, part in zip_longest(plan.models, plan.parts):
        client.model = model.name if model else None
        careful = part.may_sleep and disturbs
        if not (careful and repeated):
            loads.append(read_load(client, may_sleep=careful))
    return total([load for load in loads if load])
