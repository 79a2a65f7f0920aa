"""The entry point, and the one place where an error becomes a message and an exit code."""

import gc
import os
import signal
import sys
from importlib import import_module
from itertools import takewhile
from typing import Annotated, Any, NoReturn

import typer

from llamadeploy import __version__
from llamadeploy.cli import help_pages, near_names, output
from llamadeploy.cli.other_tools import AdvisingGroup
from llamadeploy.errors import CALLER_REPORTS, Interrupted, InvalidInput, as_failure

# The modules of this package that hold commands.
_MODULES = (
    "apply", "bench", "bundle", "chat", "clients", "diagnose", "doctor", "images", "key",
    "lifecycle", "listing", "plan", "profiles", "provision", "render", "router", "slots", "status",
    "storage", "tune", "uninstall", "upgrade", "watchdog",
)  # fmt: skip
# These act on no machine. All others get --host, and need not know of it.
_NO_HOST = ("targets", "schema", "import")
# These run here, and use --host only to find the server.
_CLIENTS = ("connect", "launch", "chat")
_RUN_HERE = (*_CLIENTS, "apply")  # which sends each host its own entries


def make_app() -> typer.Typer:
    """Every command. Their modules import nothing heavy at the top, so that --help is quick."""
    help_options = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(cls=AdvisingGroup, rich_markup_mode=None, context_settings=help_options)
    app.callback(invoke_without_command=True)(_root)
    for module in _MODULES:
        app.add_typer(import_module(f"llamadeploy.cli.{module}").app)
    return app


def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Put llama.cpp's server on NVIDIA machines, and prove that it answers."""
    if version or not context.invoked_subcommand:
        output.result(f"llamadeploy {__version__}" if version else context.get_help())
        raise typer.Exit


def _with_host(app: typer.Typer) -> Any:
    usual = _host_option("Run it on that machine or group, by ssh.")
    of_clients = _host_option("Use that machine's deployment, through ssh.")
    commands: list[Any] = [typer.main.get_command(app)]
    for command in commands:
        if command.name not in _NO_HOST:
            command.params.append(of_clients if command.name in _CLIENTS else usual)
        if name := _name_option(command):
            name.callback = near_names.attach
        help_pages.arrange(command)
        commands += getattr(command, "commands", {}).values()
    return commands[0]


def _name_option(command: Any) -> Any:
    return next((option for option in command.params if "--name" in option.opts), None)


def _host_option(help: str) -> Any:
    holder = typer.Typer(add_completion=False)

    @holder.command()
    def _only_for_its_option(
        hosts: Annotated[list[str] | None, typer.Option("--host", metavar="BOX", help=help)] = None,
    ) -> None: ...

    (option,) = typer.main.get_command(holder).params
    option.expose_value, option.callback = False, _divert
    return option


def _divert(context: Any, _: object, names: list[str] | None) -> None:
    """Run the command elsewhere, if --host is given here or before a subcommand."""
    hosts = context.meta.setdefault("hosts", [])
    hosts += names or ()

    def elsewhere(**_: object) -> None:
        if not context.invoked_subcommand:
            from llamadeploy.cli.remote.run import run

            sys.exit(run(context, hosts))

    if hosts and context.command.name not in _RUN_HERE:
        context.command.callback = elsewhere


def main() -> NoReturn:
    # Imports make many objects and little garbage: this saves a third of a command's start.
    gc.set_threshold(200_000)
    # A closed terminal or a `kill` must undo a switch, as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    output.guard_logging()
    try:
        app = _with_host(make_app())
        code = app(prog_name="llamadeploy", standalone_mode=False)
        if code == Interrupted.exit_code:  # typer's word for Ctrl-C
            raise Interrupted
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("LLAMADEPLOY_DEBUG"):
            raise
        failure = _usage(error) if isinstance(error, typer.TyperException) else as_failure(error)
        own_args = takewhile(lambda arg: arg != "--", sys.argv)  # the rest may be a client's
        if os.environ.get(CALLER_REPORTS):
            output.json_failure(failure)
        else:
            output.failure(failure, as_json="--json" in own_args)
        code = failure.exit_code
    gc.freeze()  # nor is there a point in collecting on the way out
    sys.exit(code)


def _usage(error: typer.TyperException) -> InvalidInput:
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "llamadeploy"
    message, fix = error.format_message(), f"See `{command} --help`."
    if context and _name_option(context.command) and "extra argument" in message:
        fix = f"To choose a deployment, write --name NAME. {fix}"  # Docker takes it bare
    return InvalidInput("invalid-usage", message, fix)
