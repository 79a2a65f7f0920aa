"""profiles, with its list, show, check, import and schema."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import Failure, InvalidInput

if TYPE_CHECKING:
    from llamadeploy.profile.imports.setup import Setup

app = typer.Typer()
profiles = typer.Typer()
app.add_typer(profiles, name="profiles")


@profiles.callback(invoke_without_command=True)
def _profiles(context: typer.Context, as_json: options.Json = False) -> None:
    """List, show, check and import profiles."""
    if not context.invoked_subcommand:
        list_profiles(context, as_json)


@profiles.command("list")
def list_profiles(context: typer.Context, as_json: options.Json = False) -> None:
    """List your profiles and the built-in ones."""
    from llamadeploy.profile.audit import summaries

    found = summaries(options.settings_from(context).profile_dirs)
    if as_json:
        output.json_result({"profiles": [summary.model_dump() for summary in found]})
        return
    rows = [("NAME", "FROM", "DESCRIPTION")]
    for summary in found:
        about = f"broken: {summary.error}" if summary.error else summary.description or ""
        about += " (deprecated)" if summary.deprecated else ""
        rows.append((summary.name, "built-in" if summary.builtin else str(summary.path), about))
    output.table(rows)


@profiles.command()
def show(
    context: typer.Context,
    profile: options.ProfileSpec,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Print a profile with `extends` and --set applied."""
    from llamadeploy.support import yamlfile

    loaded = options.load_profile(profile, overrides, options.settings_from(context))
    values = loaded.profile.as_values()
    if as_json:
        output.json_result({"name": loaded.name, "path": loaded.path, "profile": values})
    else:
        output.verbatim(yamlfile.dump(values))


@profiles.command()
def check(
    context: typer.Context,
    specs: Annotated[
        list[str] | None, typer.Argument(metavar="[PROFILE]...", help="Default: every one.")
    ] = None,
    overrides: options.Overrides = None,
    remote: Annotated[bool, typer.Option("--remote", help="Ask the Hub for each file.")] = False,
    as_json: options.Json = False,
) -> None:
    """Validate profiles."""
    from llamadeploy.profile import audit
    from llamadeploy.profile.catalog import files_by_name

    settings = options.settings_from(context)
    names = specs or list(files_by_name(settings.profile_dirs))
    loaded = [options.load_profile(spec, overrides, settings) for spec in names]
    for each in loaded:
        for key, path in audit.missing_files(each.profile):
            output.reporter.warn(f"{each.name}: {key}: {path} is not on this machine.")
    lookups = audit.look_up(loaded) if remote else []
    facts = {"profiles": [each.name for each in loaded], "files": [x.model_dump() for x in lookups]}
    if bad := [lookup for lookup in lookups if lookup.cause]:
        message = f"{len(bad)} of {len(lookups)} files could not be confirmed on the Hub."
        evidence = [f"{lookup.profile}: {lookup.message}" for lookup in bad]
        failure = Failure(bad[0].cause or "", message, bad[0].fix or "", evidence)
        failure.details |= facts
        raise failure
    if as_json:
        output.json_result(facts)
    else:
        output.table([(each.name, "ok") for each in loaded])


@profiles.command("import")
def import_profile(
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE]",
            help="A Compose file, unit, preset, llama-swap config, Modelfile, .env or script.",
        ),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            "--command", metavar="TEXT", help="A llama-server or `docker run` line; - for stdin."
        ),
    ] = None,
    running: Annotated[
        bool,
        typer.Option(
            "--running", help="Read a running server. Of several, name its process id or container."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Make a profile from the way that you run llama-server or Ollama now, or a file of several."""
    setup = _read_setup(file, command, running=running)
    setup.warn_of_missing_files()
    if imported := setup.only():
        result, text = {"profile": imported.values}, imported.as_yaml()
    else:
        result, text = setup.as_file()
    # The notes are in the text, as here they would bury the warnings.
    for warning in setup.warnings:
        output.reporter.warn(warning)
    if not imported:
        output.reporter.step("It has several models. Save this as llamadeploy.yaml, and `apply` it")
    if as_json:
        output.json_result(
            result | {"yaml": text, "warnings": setup.warnings, "notes": setup.notes}
        )
    else:
        output.verbatim(text)


def _read_setup(file: str | None, command: str | None, *, running: bool) -> "Setup":
    from llamadeploy.profile.imports import command as pasted
    from llamadeploy.profile.imports import formats
    from llamadeploy.profile.imports import running as server
    from llamadeploy.support import paths
    from llamadeploy.support.userfile import MAX_BYTES

    if running and command is None:
        return server.read(file)
    if file is not None and command is None:
        return formats.read(paths.absolute(file, Path.cwd()))
    if command is None or file is not None or running:
        fix = "Put a whole command in single quotes, or pipe it to --command -."
        raise InvalidInput("invalid-usage", "Give one of a file, --command and --running.", fix)
    if command == "-":  # as UTF-8, whatever the locale
        command = sys.stdin.buffer.read(MAX_BYTES + 1).decode(errors="surrogateescape")
    return pasted.read(command)


@profiles.command()
def schema(as_json: options.Json = False) -> None:
    """Print the JSON Schema of a profile, for editors."""
    from llamadeploy.profile.audit import json_schema

    output.result(json.dumps(json_schema(), indent=2))
