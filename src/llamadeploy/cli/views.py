"""How a deployment's status and the preview of a change are printed."""

import json
import shlex
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from llamadeploy.cli import output

if TYPE_CHECKING:
    from llamadeploy.deploy.results import Preview, ServedModel, Status
    from llamadeploy.plan.plan import RoutedModel

_QUESTION = "What is the capital of France?"
_CHAT = "chat/completions", {"messages": [{"role": "user", "content": _QUESTION}]}
# A request to try, by what was proven.
_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(("chat", "vision", "tools"), _CHAT),
    "completion": ("completions", {"prompt": "The capital of France is", "max_tokens": 16}),
    "embeddings": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": _QUESTION, "documents": ["Bread rises.", "It is Paris."]}),
}


def show_preview(preview: "Preview", as_json: bool) -> None:
    changes = preview.differences
    if as_json:
        plan = preview.plan
        as_in_status = {"profile": plan.profile, "url": preview.url, "device": plan.device.kind}
        compared = {} if changes is None else {"changes": [each.model_dump() for each in changes]}
        output.json_result({"running": False, **as_in_status, **compared, **preview.details})
        return
    rows = [("Would change", str(change)) for change in changes or ()]
    same = [("Would change", "nothing that was asked for")] * (changes is not None and not rows)
    output.table([*preview.rows, *rows, *same])


def show_proven(found: "Status", as_json: bool, model: "RoutedModel | None" = None) -> None:
    """Show a status, and a request to try."""
    show_status(found, as_json)
    if as_json or not (request := _request_for(found, model)):
        return
    output.result("")
    if tunnel := found.tunnel():
        output.result(f"{tunnel[0]} &")
    output.result(_curl_line(found, tunnel[1] if tunnel else f"{found.url}", *request))


def show_status(found: "Status", as_json: bool) -> None:
    if found.advisories and found.phase != "stopped":
        from llamadeploy.image.advisories import FIX, in_words

        output.reporter.warn(f"{in_words(found.llama_build, found.advisories)} {FIX}")
    for warning in found.warnings:
        output.reporter.warn(warning)
    if as_json:
        output.json_result(found.model_dump(mode="json"))
        return
    if not found.proof:
        starting = found.switching_to
        nothing = found.problem or f"Nothing is deployed under the name `{found.name}`."
        output.result(f"{starting} is starting." if starting else nothing)
        return
    proof = found.proof
    answers = f"{len(proof.answers)} answer{'s' * (len(proof.answers) != 1)}"
    speed = f" at {proof.tok_s:g} tok/s" if proof.tok_s else ""
    weights = f", holding {proof.gpu_weights_mib:.0f} MiB of weights"
    local = found.bind in (None, "127.0.0.1") or f"{found.bind}" in f"{found.url}"
    build = f"b{found.llama_build}" if found.llama_build else "of an unknown build"
    rows = {
        "Profile": f"{found.profile} ({found.phase} {found.switching_to or ''}".strip() + ")",
        "URL": f"{found.url}"
        + ("" if local else f" (on {found.bind})")
        + (", through the gateway" if found.gateway else ""),
        "Base URL": found.base_url,
        "Web UI": found.web_ui,
        "Device": ", ".join(found.gpus) + weights if found.gpus else "CPU",
        "Server": f"{found.server} ({found.runtime}, llama.cpp {build})",
    }
    activity = {
        "Uptime": None if found.uptime_s is None else str(timedelta(seconds=found.uptime_s)),
        "Requests": _requests(found),
        "Memory": _memory(found),
        "Proven": not (proof.fault or found.unproven)
        and f"{output.when(proof.at)}, {answers}{speed}",
        "Failed": proof.fault
        and f"its proof at {output.when(proof.fault.at)} [{proof.fault.cause}]",
        "API key": found.key_file and f"in {found.key_file}",
        "CA": found.ca_file and f"in {found.ca_file}",
        "Rollback": found.previous and f"to {found.previous}",
        "Problem": found.problem,
    }
    events = [
        ("Watchdog", f"{output.when(e.at)} {e.action} [{e.cause}] {e.message}")
        for e in found.events
    ]
    models = [("Model", _in_words(model)) for model in found.served]
    known = [(label, text) for label, text in (*rows.items(), *models, *activity.items()) if text]
    output.table([*known, *found.backend_rows(), *events])


def _in_words(model: "ServedModel") -> str:
    names = " or ".join((model.name, *model.aliases))
    context = f"{model.context:,} tokens of context a slot; " if model.context else ""
    proven = f"proven for {', '.join(model.capabilities)}" if model.capabilities else "unproven"
    return f"{names} ({context}{proven})"


def _requests(found: "Status") -> str | None:
    if not (load := found.load):
        return None
    queued = f", {load.requests_queued} queued" if load.requests_queued else ""
    speed = f"; answers come at {load.tok_s:g} tok/s" if load.tok_s else ""
    return f"{load.requests_in_flight} in flight{queued}{speed}"


def _memory(found: "Status") -> str | None:
    if not (memory := found.memory):
        return None
    on_gpu = f", {memory.gpu_mib} MiB on the GPU" if memory.gpu_mib else ""
    return f"{memory.ram_mib} MiB of RAM{on_gpu}"


def _request_for(found: "Status", wanted: "RoutedModel | None") -> tuple[str, object] | None:
    """A path and a body that the model is proven to answer; on a router, `wanted` or the first."""
    model = next(each for each in found.served if not wanted or each.name == wanted.name)
    path, body = next((_REQUESTS[c] for c in model.capabilities if c in _REQUESTS), ("", {}))
    named = {"model": model.name} if found.models else {}
    return (path, named | body) if path else None


def _curl_line(found: "Status", url: str, path: str, body: object) -> str:
    words = ["curl", shlex.quote(f"{url}/v1/{path}"), "-H 'Content-Type: application/json'"]
    if found.ca_file:
        words.append(f"--cacert {shlex.quote(str(found.ca_file))}")
    if found.key_file:
        words.append(f'-H "Authorization: Bearer $(head -n1 {shlex.quote(str(found.key_file))})"')
    return " ".join([*words, "-d", shlex.quote(json.dumps(body))])
