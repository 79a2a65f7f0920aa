"""What the lifecycle returns: the status of a deployment, or the preview of a change to it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue

from llamadeploy.deploy.state.folder import Deployment
from llamadeploy.deploy.state.records import AnyState, Proof, Release
from llamadeploy.deploy.state.watchdog_events import Event
from llamadeploy.host.usage import Usage
from llamadeploy.image.advisories import Advisory, affecting
from llamadeploy.plan.plan import Frozen, Plan
from llamadeploy.server.load import Load
from llamadeploy.server.probes import Capability
from llamadeploy.server.router import value_in
from llamadeploy.weights.weight import Weight

Phase = Literal[
    "absent", "stopped", "switching", "loading", "serving", "sleeping", "unresponsive", "dead",
    "unknown",  # in a listing, where `status` itself would fail
]  # fmt: skip
Row = tuple[str, str]  # a label and its text

_AGENTS_CONTEXT = 64_000


class ServedModel(Frozen):
    """One model, as a client needs to know it."""

    name: str  # in the API
    aliases: tuple[str, ...] = ()
    context: int | None = None  # of one slot
    capabilities: tuple[Capability, ...] = ()  # what its last proof showed
    unproven: bool = False  # its profile has `probes: []`, so it was asked nothing
    generates: bool = True  # else it embeds or reranks


class Status(Frozen):
    """What a deployment is doing. `status --json` prints these fields."""

    name: str
    phase: Phase
    running: bool = False
    profile: str | None = None
    url: str | None = None
    base_url: str | None = None  # of the OpenAI API
    web_ui: str | None = None  # its address, if the build has one
    model: str | None = None  # its name in the API; on a router, the first model's
    context: int | None = None  # of one slot; on a router, the smallest
    capabilities: tuple[Capability, ...] = ()  # what was proven; on a router, of any model
    unproven: bool = False  # no model was asked anything, as with `probes: []`
    served: tuple[ServedModel, ...] = ()  # the same for each model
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

    def backend_rows(self) -> list[Row]:
        """What a backend's own fields add to the table that is shown."""
        return []

    def tunnel(self) -> tuple[str, str] | None:
        """A command that opens a way to `url`, and the URL to use then, if one is needed."""
        return None


class Difference(Frozen):
    """One key that a change would give another value. None is unset."""

    key: str
    old: JsonValue
    new: JsonValue

    def __str__(self) -> str:
        return f"{self.key}: {in_words(self.old)} -> {in_words(self.new)}"


def in_words(value: JsonValue, unset: str = "unset") -> str:
    if value is None:
        return unset
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Preview:
    """What a change would do."""

    plan: Plan
    url: str
    rows: Sequence[Row]
    details: Mapping[str, object]  # for --json
    differences: Sequence[Difference] | None = None  # None: nothing serves to differ from


def status_fields(
    deployment: Deployment[Any],
    state: AnyState,
    live: Mapping[str, Any],
    contexts: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """The fields of a Status: what the servers say, `live`, over what any backend has on record.

    `contexts` are those that the servers give now, by the model's name.
    """
    fields: dict[str, Any] = {"name": deployment.name, "phase": "absent"}
    if current := state.current:
        plan, url = current.plan, live.get("url")
        served = served_models(plan, current.latest_proof, contexts or {})
        fields |= {
            "base_url": url and f"{url}/v1",
            "web_ui": url if current.latest_proof.web_ui else None,
            "model": served[0].name,
            "context": min((model.context for model in served if model.context), default=None),
            "capabilities": tuple(dict.fromkeys(c for model in served for c in model.capabilities)),
            "unproven": all(model.unproven for model in served),
            "served": served,
            "phase": "stopped",
            "profile": plan.profile,
            "device": plan.device.kind,
            "gpus": plan.device.names,
            "target": plan.device.target,
            "server": plan.server.location,
            "llama_build": current.build,
            "advisories": affecting(current.build),
            "key_file": plan.endpoint.key_file,
            "embeddings": plan.parts[0].expectations.embeddings,
            "models": tuple(model.name for model in plan.models),
            "weights": plan.weights,
            "proof": current.latest_proof,
            "previous": state.previous.plan.profile if state.previous else None,
        }
    fields |= live
    if state.serving:
        fields["warnings"] = (*live.get("warnings", ()), *_warnings(state.serving, served))
    if state.serving and (fault := state.serving.latest_proof.fault) and not live.get("problem"):
        again = f"`{deployment.command('verify')}` tries again, and `up` starts it afresh."
        fields["problem"] = f"Its last proof failed. {fault.message} {again}"
    if state.pending:
        fields |= {"phase": "switching", "switching_to": state.pending.profile}
    return fields


def names_of(plan: Plan) -> list[tuple[str, ...]]:
    """What each of a plan's models is called in the API: its name, and then any others."""
    aliases = value_in(plan.flags, "--alias", "-a") or plan.profile
    alone = tuple(name.strip() for name in aliases.split(","))
    return [(model.name, *model.aliases) for model in plan.models] or [alone]


def served_models(plan: Plan, proof: Proof, contexts: Mapping[str, int]) -> tuple[ServedModel, ...]:
    served = []
    for (name, *aliases), part in zip(names_of(plan), plan.parts, strict=True):
        own = proof.models.get(name, proof)
        served.append(
            ServedModel(
                name=name,
                aliases=tuple(aliases),
                context=contexts.get(name, own.context),
                capabilities=() if own.fault else _capabilities(part, own),
                unproven=part.expectations.probes == (),
                generates=not part.expectations.embeddings,
            )
        )
    return tuple(served)


def _warnings(release: Release, served: Sequence[ServedModel]) -> Iterator[str]:
    if inputs := release.inputs:
        again = "apply" if inputs.file else "router" if release.plan.models else "up"
        for path in inputs.changed_profiles():
            yield f"{path} has changed since it was deployed. Run `{again}` again to take that up."
    for model, part in zip(served, release.plan.parts, strict=True):
        if model.unproven:
            yield f"{model.name} is unproven: with `probes: []`, nothing checks its answers."
        if part.expectations.use == "agent" and model.context and model.context < _AGENTS_CONTEXT:
            yield (
                f"A slot of {model.name} holds {model.context} tokens, and coding agents want 64k: "
                "their instructions alone take up to 20k. Raise `context`, or lower `parallel`."
            )


def _capabilities(plan: Plan, proof: Proof) -> tuple[Capability, ...]:
    if proof.answers and proof.context is None:  # an earlier version's, whose answers don't say
        return ("embeddings",) if plan.expectations.embeddings else ("chat",)
    return tuple(dict.fromkeys(answer.proves for answer in proof.answers if answer.proves))


def seconds_since(moment: datetime) -> int:
    return max(0, int((datetime.now(timezone.utc) - moment).total_seconds()))
