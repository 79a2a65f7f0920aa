"""status and logs."""

import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import Interrupted, InvalidInput

if TYPE_CHECKING:
    from llamadeploy.deploy.status import Status
    from llamadeploy.plan.plan import RoutedModel

app = typer.Typer()

_WATCH_SECONDS = 1
_Found = TypeVar("_Found", bound="Status")


@app.command()
@options.with_settings(options.DEPLOYMENT)
def status(
    context: typer.Context,
    *,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it live.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="As Prometheus's text.")] = False,
    as_json: options.Json = False,
) -> None:
    """Say what runs, where, and on what."""
    from llamadeploy.deploy.settle import settle
    from llamadeploy.deploy.status import status_of

    options.refuse_endless_json("--watch", watch and as_json)
    settings = options.settings_from(context)
    tell = _watch if watch else _once
    if metrics and (watch or as_json):
        message = "--metrics goes with neither --watch nor --json."
        raise InvalidInput("invalid-usage", message, "Give only one.")
    if options.on_cluster(settings):
        from llamadeploy.cli import cluster
        from llamadeploy.deploy.cluster import status as pods

        on_pods = _show_metrics if metrics else cluster.show
        tell(lambda: pods.status_of(pods.settle(settings, output.reporter)), on_pods, as_json)
    else:
        look = partial(status_of, repeated=watch or metrics)
        show = _show_metrics if metrics else show_status
        tell(lambda: look(settle(settings, output.reporter)), show, as_json)


@app.command()
@options.with_settings(options.DEPLOYMENT)
def logs(
    context: typer.Context,
    *,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on as it grows.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, help="Last lines.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="The last failed start's.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print the server's log."""
    from llamadeploy.deploy.settle import settle
    from llamadeploy.deploy.status import logs_of

    options.refuse_endless_json("--follow", follow and as_json)
    settings = options.settings_from(context)
    if options.on_cluster(settings):
        from llamadeploy.deploy.cluster import status as pods

        home = pods.settle(settings, output.reporter)
        lines = pods.logs_of(home, tail=tail, follow=follow, failed=failed)
    else:
        lines = logs_of(settle(settings, output.reporter), tail=tail, follow=follow, failed=failed)
    if as_json:
        output.json_result({"lines": list(lines)})
    with _until_ctrl_c() if follow else nullcontext():
        for line in lines:
            output.result(line)


def show_proven(found: "Status", as_json: bool, model: "RoutedModel | None" = None) -> None:
    show_status(found, as_json)
    if not as_json:
        output.result(f"\n{curl_line(found, model)}")


def show_status(found: "Status", as_json: bool, more: Sequence[tuple[str, str]] = ()) -> None:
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
        nothing = found.problem or "Nothing is deployed."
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
        "Device": ", ".join(found.gpus) + weights if found.gpus else "CPU",
        "Server": f"{found.server} ({found.runtime}, llama.cpp {build})",
        "Models": ", ".join(found.models),
        "Uptime": None if found.uptime_s is None else str(timedelta(seconds=found.uptime_s)),
        "Requests": _requests(found),
        "Memory": _memory(found),
        "Proven": not proof.fault and f"{output.when(proof.at)}, {answers}{speed}",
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
    output.table([*((label, text) for label, text in rows.items() if text), *more, *events])


def _show_metrics(found: "Status", as_json: bool) -> None:
    from llamadeploy.deploy.metrics import exposition

    output.verbatim(exposition(found))


def _once(look: Callable[[], _Found], show: Callable[[_Found, bool], None], as_json: bool) -> None:
    show(look(), as_json)


@contextmanager
def _until_ctrl_c() -> Iterator[None]:
    """That is how these end, so it is not reported as an error."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(Interrupted.exit_code)


@_until_ctrl_c()
def _watch(look: Callable[[], _Found], show: Callable[[_Found, bool], None], as_json: bool) -> None:
    before = None
    while True:
        found = look()
        if sys.stdout.isatty():
            typer.echo("\x1b[H\x1b[2J", nl=False)  # clear the screen
        elif before:
            output.result("")
        if found.load and before and before.load:
            found = found.model_copy(update={"load": found.load.since(before.load)})
        show(found, as_json)
        before = found
        time.sleep(_WATCH_SECONDS)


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


def curl_line(found: "Status", model: "RoutedModel | None" = None) -> str:
    """On a router it asks `model`, or else the first."""
    name = model.name if model else next(iter(found.models), None)
    embeddings = model.expectations.embeddings if model else found.embeddings
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    path, body = ("embeddings", {"input": "Hello"}) if embeddings else ("chat/completions", chat)
    named = {"model": name} if name else {}
    words = ["curl", shlex.quote(f"{found.url}/v1/{path}"), "-H 'Content-Type: application/json'"]
    if found.ca_file:
        words.append(f"--cacert {shlex.quote(str(found.ca_file))}")
    if found.key_file:
        words.append(f'-H "Authorization: Bearer $(head -n1 {shlex.quote(str(found.key_file))})"')
    return " ".join([*words, "-d", shlex.quote(json.dumps({**named, **body}))])
