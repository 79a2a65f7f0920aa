"""apply and export."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import options, output, provision
from llamadeploy.errors import Failure, Interrupted, InvalidInput

if TYPE_CHECKING:
    from llamadeploy.ops.apply.outcome import Outcome

app = typer.Typer()

_WOULD = {"created": "would be created", "changed": "would change", "removed": "would be removed"}


@app.command()
def apply(
    context: typer.Context,
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="Default: llamadeploy.yaml.")
    ] = None,
    *,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing, and exit 1 if anything differs.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Stop what this file once made, and lists no longer.")
    ] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the file's JSON Schema.")] = False,
    force: options.Force = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Make the deployments match a file, and prove each."""
    from llamadeploy.cli.remote.consoles import Direct
    from llamadeploy.cli.remote.run import connect
    from llamadeploy.ops.apply.here import Options
    from llamadeploy.ops.apply.run import Application
    from llamadeploy.profile.deployments.schema import json_schema

    if schema:
        output.result(json.dumps(json_schema(), indent=2))
        return
    only_looks, prune = dry_run or check, prune or check  # what is left over is drift too
    application = Application(
        _find(file),
        Options(prune, force, yes, only_looks),
        output.reporter,
        default_hosts=context.meta.get("hosts", ()),
        connect=connect,
        console=lambda: Direct(as_json=True, may_ask=not only_looks),
    )
    outcomes = application.check()
    here = (each.failure for each in outcomes if each.action == "failed" and not each.host)
    if not only_looks and any(provision.offer(failure, yes=yes) for failure in here):
        outcomes = application.check()
    unlisted = [] if prune else [each for each in outcomes if each.action == "removed"]
    expected, outcomes = [each for each in outcomes if each not in unlisted], []
    try:
        for outcome in expected if only_looks else application.apply():
            if outcome.action == "failed" and not outcome.host:  # a host has said so itself
                output.failure(outcome.failure, as_json=False)
            outcomes.append(outcome)
    except Interrupted as interrupted:
        interrupted.details["deployments"] = [each.model_dump(mode="json") for each in outcomes]
        raise
    for name in (each.name for each in unlisted if not each.host):
        output.reporter.warn(f"The file no longer puts `{name}` on this machine. --prune stops it.")
    order = [each.label for each in expected]
    outcomes.sort(key=lambda each: order.index(each.label) if each.label in order else len(order))
    facts = {
        "deployments": [each.model_dump(mode="json") for each in outcomes],
        "unlisted": [each.name for each in unlisted],
    }
    if not as_json:
        _show(outcomes, would=only_looks)
    if failure := _failure(outcomes, check=check, as_json=as_json):
        failure.details |= facts
        raise failure
    if as_json:
        output.json_result(facts)


@app.command()
def export(
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Only this deployment.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print the file that `apply` would make the running deployments from."""
    from llamadeploy.ops.apply import export as exporting
    from llamadeploy.settings import load_settings
    from llamadeploy.support import yamlfile

    values = exporting.export(output.reporter, name and load_settings(name=name).name)
    if not values["deployments"]:
        output.reporter.warn("Nothing is running, so the file is empty.")
    if as_json:
        output.json_result({**values, "text": yamlfile.dump(values)})
    else:
        output.verbatim(yamlfile.dump(values))


def _find(file: str | None) -> Path:
    from llamadeploy.profile.deployments.keys import NAME
    from llamadeploy.support import paths

    if file is not None:
        return paths.absolute(file, Path.cwd())
    usual = [Path.cwd() / name for name in (NAME, NAME.replace(".yaml", ".yml"))]
    if found := next(filter(Path.exists, usual), None):
        return found
    fix = f"Name the file. `llamadeploy export > {NAME}` writes one for what runs."
    raise InvalidInput("invalid-usage", f"There is no {NAME} in this folder.", fix)


def _show(outcomes: Sequence["Outcome"], *, would: bool) -> None:
    rows = []
    for each in outcomes:
        action = _WOULD.get(each.action, each.action) if would else each.action
        about = f"{each.profile} at {each.url}" if each.url else each.message or ""
        rows += [(each.label, action, about), *(("", "", str(change)) for change in each.changes)]
    output.table(rows or [("The file lists no deployment.",)])


def _failure(outcomes: Sequence["Outcome"], *, check: bool, as_json: bool) -> Failure | None:
    if failed := [each for each in outcomes if each.action == "failed"]:
        first, labels = failed[0].failure, ", ".join(each.label for each in failed)
        message = f"{len(failed)} of {len(outcomes)} failed ({labels})."
        if as_json:  # a script wants the reason, which a person has just read
            return Failure(first.cause, f"{message} {first.message}", first.fix)
        return Failure(first.cause, message, "See each one's error above.")
    if check and (differing := [each.label for each in outcomes if each.action != "unchanged"]):
        removed = any(each.action == "removed" for each in outcomes)
        fix = f"To make them match, run this without --check{', and with --prune' * removed}."
        return Failure("drift", f"These differ from the file: {', '.join(differing)}.", fix)
    return None
