"""profiles, with its list, show, check, import and schema."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import Failure, InvalidInput

if TYPE_CHECKING:
    pass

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
        str | None, typer.Argument(metavar="[FILE.env]", help="A shell deployment's config file.")
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            "--command", metavar="TEXT", help="A llama-server or `docker run` line; - for stdin."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print a profile made from a .env file or a pasted command."""
    from pathlib import Path

    from llamadeploy.support import paths
    from llamadeploy.support.userfile import MAX_BYTES

    if file is not None and command is None:
        from llamadeploy.profile.imports import noxgle_env

        imported = noxgle_env.read(paths.absolute(file, Path.cwd()))
    elif command is not None and file is None:
        from llamadeploy.profile.imports import command as pasted

        if command == "-":  # as UTF-8, whatever the locale
            command = sys.stdin.buffer.read(MAX_BYTES + 1).decode(errors="surrogateescape")
        imported = pasted.read(command)
    else:
        fix = "Put the whole command in single quotes, or pipe it to --command -."
        raise InvalidInput("invalid-usage", "Give either a .env file or --command.", fix)
    for note in imported.notes:
        output.reporter.step(note)
    for warning in imported.warnings:
        output.reporter.warn(warning)
    if as_json:
        remarks = {"warnings": imported.warnings, "notes": imported.notes}
        output.json_result({"profile": imported.values, "yaml": imported.as_yaml(), **remarks})
    else:
        output.verbatim(imported.as_yaml())


@profiles.command()
def schema(as_json: options.Json = False) -> None:
    """Print the JSON Schema of a profile, for editors."""
    from llamadeploy.profile.audit import json_schema

    output.result(json.dumps(json_schema(), indent=2))
