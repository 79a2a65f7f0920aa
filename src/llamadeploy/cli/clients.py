"""connect and launch."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import InvalidInput

if TYPE_CHECKING:
    from llamadeploy.ops.clients.connection import Connection

app = typer.Typer()


def _client_names(incomplete: str) -> list[str]:
    from llamadeploy.ops.clients.templates import available

    return [name for name in available() if name.startswith(incomplete)]


def _client(help: str) -> typer.models.ArgumentInfo:
    argument: typer.models.ArgumentInfo = typer.Argument(
        metavar="CLIENT", help=help, autocompletion=_client_names
    )
    return argument


Model = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="NAME", help="A router's model. Default: the first that suits."
    ),
]
# Options that only `connection_from` reads.
CONNECTION = {
    **options.DEPLOYMENT,
    "url": Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The address at which the client reaches it."),
    ],
    "key_name": Annotated[
        str | None,
        typer.Option("--key-name", metavar="NAME", help="Which API key. Default: the first."),
    ],
}
_AGENTS = "claude, codex, opencode, cline, continue"


@app.command()
@options.with_settings(CONNECTION)
def connect(
    context: typer.Context,
    client: Annotated[str, _client(f"{_AGENTS}, aider, open-webui, litellm, openai or anthropic.")],
    model: Model = None,
    *,
    as_json: options.Json = False,
) -> None:
    """Print a client's settings for what runs."""
    from llamadeploy.ops.clients import models, templates

    template, found = templates.find(client), connection_from(context)
    chosen = models.choose(found, model, output.reporter, "agent", "tools")
    here, tunnel = found, None
    if found.tunnel:
        port = urlsplit(found.url).port
        assert port
        here, tunnel = found.through(port), shlex.join(found.tunnel.command(found.url, port))
        output.reporter.step(f"Keep this running, or give another address with --url: {tunnel}")
    else:
        found.check(output.reporter)
    setup = templates.set_up(template, here, chosen, output.reporter)
    if as_json:
        about = {"model": chosen.name, "context": chosen.context, "tunnel": tunnel}
        said = setup.model_dump(include={"base_url", "text", "where"})
        output.json_result({"client": client, **about, **said, "connection": found.model_dump()})
        return
    if setup.where:
        output.reporter.step(setup.where)
    output.verbatim(setup.text)


@app.command()
@options.with_settings(CONNECTION)
def launch(
    context: typer.Context,
    client: Annotated[str, _client(f"{_AGENTS} or aider.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="-- ARGS", help="The client's own arguments.")
    ] = None,
    model: Model = None,
) -> None:
    """Run a coding agent on what runs, and leave its own settings as they are."""
    from llamadeploy.ops.clients import models, templates
    from llamadeploy.ops.clients.launch import launch

    template, found = templates.find(client), connection_from(context)
    chosen = models.choose(found, model, output.reporter, "agent", "tools")
    sys.exit(launch(template, args or (), found, chosen, output.reporter))


def connection_from(context: typer.Context) -> "Connection":
    """The deployment that a command's options name. With --host, the client still runs here."""
    from llamadeploy.ops.clients import connection
    from llamadeploy.ops.remote import groups
    from llamadeploy.ops.remote.runner import Remote

    settings, given = options.settings_from(context), context.params
    hosts = groups.expand(context.meta["hosts"], settings.host_groups)
    if len(hosts) > 1:
        message = f"A client talks to one machine, and --host names {len(hosts)}."
        raise InvalidInput("invalid-usage", message, f"Name one of {', '.join(hosts)}.")
    if hosts:
        passed_on = [
            f"{param.opts[0]}={given[param.name]}"
            for param in context.command.params
            if param.name in CONNECTION and param.name != "url" and given[param.name] is not None
        ]
        remote = Remote(hosts[0], output.reporter, may_ask=sys.stderr.isatty())
        found = connection.find_on(remote, passed_on)
    else:
        found = connection.find(settings, output.reporter, given["key_name"])
    if found.problem:
        output.reporter.warn(found.problem)
    return found if given["url"] is None else found.at(given["url"])
