"""pull and prune."""

import shlex
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import InvalidInput
from llamadeploy.report import human_size
from llamadeploy.support import paths

if TYPE_CHECKING:
    from llamadeploy.artifacts.prune import Leftover
    from llamadeploy.deploy.selection import Selection

app = typer.Typer()


@app.command()
def pull(
    context: typer.Context,
    profiles: options.ProfilesOrFile,
    overrides: options.Overrides = None,
    use: options.Use = None,
    update: Annotated[
        bool, typer.Option("--update", help="Follow a branch anew, and choose its quant again.")
    ] = False,
    name: options.EntryName = None,
    gpus: options.Gpus = None,
    cpu: options.Cpu = None,
    # Text and not a Path, so that with --host it is the host's folder, and is not sent there.
    folders: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="DIR", help="Adopt the files that are already there."),
    ] = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Fetch and check the weights of profiles, or of a file's entries, starting nothing."""
    from llamadeploy.artifacts.pull import pull_all

    selection, left_out = _served_here(
        options.selection_from(context, options.settings_from(context))
    )
    places = [paths.expand(folder).absolute() for folder in folders or ()]
    pulled = pull_all(selection, places, output.reporter, update=update, dry_run=dry_run)
    owners = [
        ({"deployment": entry.name} if selection.file else {})
        | ({} if selection.is_profile else {"profile": model.name})
        for entry in selection.entries
        for model in entry.models
    ]
    weights = [(owner, w) for owner, each in zip(owners, pulled.weights, strict=True) for w in each]
    if not as_json:
        output.table([(*of.values(), w.role, human_size(w.size), str(w.path)) for of, w in weights])
        return
    facts: dict[str, Any] = {"weights": [of | w.model_dump(mode="json") for of, w in weights]}
    facts |= {"adopted": [asdict(each) for each in pulled.adopted]} if folders else {}
    output.json_result(facts | ({"left_out": left_out} if selection.file else {}))


def _served_here(selection: "Selection") -> tuple["Selection", list[str]]:
    """Leave out a file's entries whose weights this machine has no use for, and name them."""
    if not selection.file:
        return selection, []
    why = {}
    for entry in selection.entries:
        if entry.settings.runtime == "kubernetes":
            why[entry.name] = "It runs on Kubernetes, where its pods download their own weights."
        elif entry.hosts:
            words = ["llamadeploy", "pull", str(selection.file), "--name", entry.name]
            words += [word for host in entry.hosts for word in ("--host", host)]
            why[entry.name] = f"To pull on its own host: {shlex.join(words)}"
    notes = [f"`{name}` is left out. {reason}" for name, reason in why.items()]
    if not (here := tuple(entry for entry in selection.entries if entry.name not in why)):
        message = "There is nothing to pull on this machine."
        raise InvalidInput("invalid-usage", message, "\n".join(notes))
    for note in notes:
        output.reporter.warn(note)
    return replace(selection, entries=here), list(why)


@app.command()
def prune(
    yes: options.Yes = False, dry_run: options.DryRun = False, as_json: options.Json = False
) -> None:
    """Free what we fetched and no longer use. What `rollback` needs stays."""
    from llamadeploy.artifacts import prune as pruning

    removed = False

    def approve(leftovers: list["Leftover"]) -> bool:
        nonlocal removed
        if not as_json:
            output.table([(human_size(each.size), each.name) for each in leftovers])
        removed = not dry_run and (yes or output.confirm("Remove these?", default=True))
        return removed

    leftovers = pruning.prune(approve)
    size = sum(each.size for each in leftovers)
    if as_json:
        unused = [{"name": each.name, "bytes": each.size} for each in leftovers]
        output.json_result({"unused": unused, "freed_bytes": size if removed else 0})
    elif leftovers:
        output.result(f"{'Freed' if removed else 'Would free'} {human_size(size)}.")
    else:
        output.result("Nothing to free.")
