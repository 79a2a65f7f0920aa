"""pull and prune."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import options, output
from llamadeploy.report import human_size
from llamadeploy.support import paths

if TYPE_CHECKING:
    from llamadeploy.artifacts.prune import Leftover

app = typer.Typer()


@app.command()
def pull(
    context: typer.Context,
    profile: options.ProfileSpec,
    overrides: options.Overrides = None,
    use: options.Use = None,
    update: Annotated[
        bool, typer.Option("--update", help="Follow a branch anew, and choose its quant again.")
    ] = False,
    name: options.Name = None,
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
    """Fetch and check a profile's weights, starting nothing."""
    from llamadeploy.artifacts import pull

    settings = options.settings_from(context)
    loaded = options.load_profile(profile, options.with_use(overrides, use), settings)
    facts = {}
    if folders:
        places = [paths.expand(folder).absolute() for folder in folders]
        weights, adopted = pull.pull_from(
            loaded, places, output.reporter, update=update, dry_run=dry_run
        )
        facts["adopted"] = [asdict(each) for each in adopted]
    else:
        weights = pull.pull(
            loaded, output.reporter, update=update, dry_run=dry_run, settings=settings
        )
    if as_json:
        output.json_result({"weights": [w.model_dump(mode="json") for w in weights], **facts})
    else:
        output.table([(w.role, human_size(w.size), str(w.path)) for w in weights])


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
