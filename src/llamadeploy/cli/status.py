"""status and logs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import near_names, options, output, views
from llamadeploy.errors import Interrupted, InvalidInput

if TYPE_CHECKING:
    from llamadeploy.deploy.results import Status

app = typer.Typer()

_WATCH_SECONDS = 1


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
    from llamadeploy.cli.metrics import exposition
    from llamadeploy.deploy import lifecycle

    options.refuse_endless_json("--watch", watch and as_json)
    settings = options.settings_from(context)
    if metrics and (watch or as_json):
        message = "--metrics goes with neither --watch nor --json."
        raise InvalidInput("invalid-usage", message, "Give only one.")
    look = partial(lifecycle.status, settings, output.reporter, repeated=watch or metrics)
    if watch:
        _watch(look)
    elif metrics:
        output.verbatim(exposition(look()))
    else:
        views.show_status(look(), as_json)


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
    from llamadeploy.deploy import lifecycle

    options.refuse_endless_json("--follow", follow and as_json)
    settings = options.settings_from(context)
    lines = lifecycle.logs(settings, output.reporter, tail=tail, follow=follow, failed=failed)
    if as_json:
        output.json_result({"lines": list(lines)})
    with _until_ctrl_c() if follow else nullcontext():
        for line in lines:
            output.result(line)


@contextmanager
def _until_ctrl_c() -> Iterator[None]:
    """End quietly on Ctrl-C, which is how an endless command is meant to end."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(Interrupted.exit_code)


@_until_ctrl_c()
def _watch(look: Callable[[], "Status"]) -> None:
    before = None
    while True:
        found = look()
        if sys.stdout.isatty():
            typer.echo("\x1b[H\x1b[2J", nl=False)  # clear the screen
            near_names.warn(found.name)
        elif before:
            output.result("")
        if found.load and before and before.load:
            found = found.model_copy(update={"load": found.load.since(before.load)})
        views.show_status(found, as_json=False)
        before = found
        time.sleep(_WATCH_SECONDS)
