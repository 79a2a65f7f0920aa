"""bundle create, load, list and remove."""

import io
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import InvalidInput
from llamadeploy.report import human_size

if TYPE_CHECKING:
    from llamadeploy.artifacts.loaded_bundles import LoadedBundle

app = typer.Typer()
bundle = typer.Typer(help="Carry models, with all that they need, to a machine with no network.")
app.add_typer(bundle, name="bundle")

As = Annotated[str | None, typer.Option("--as", metavar="NAME", help="Its name there.")]
NoImage = Annotated[bool, typer.Option("--no-image", help="The machine has its own server.")]
Output = Annotated[
    str,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="A file, a folder, or - for stdout. Default: NAME-TARGET.tar.",
        show_default=False,
    ),
]
Driver = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="That machine's driver, such as 570, if you know it."),
]
Gateway = Annotated[
    bool | None, typer.Option("--gateway/--no-gateway", help="Also carry the gateway's Caddy.")
]
CaddyBin = Annotated[Path | None, typer.Option(metavar="PATH", help="Carry this Caddy.")]
# A router is loaded as a file of deployments, so these go in it. A profile gets them from `up`.
_OF_A_DEPLOYMENT = {
    "name": options.EntryName,
    **options.ADDRESS,
    "tls": options.Tls,
    "tls_names": options.TlsNames,
}


@bundle.command()
@options.with_settings(_OF_A_DEPLOYMENT)
def create(
    context: typer.Context,
    profiles: options.ProfilesOrFile,
    target: options.Target = None,
    where: Output = ".",
    overrides: options.Overrides = None,
    called: As = None,
    image: options.Image = None,
    no_image: NoImage = False,
    llama_ref: options.LlamaRef = None,
    registry: options.Registry = None,
    driver: Driver = None,
    gateway: Gateway = None,
    caddy_bin: CaddyBin = None,
    models_max: options.ModelsMax = None,
    sleep_idle: options.SleepIdle = None,
    *,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Write one archive with the image, the weights and the profiles. It needs no GPU."""
    from llamadeploy.artifacts.bundle import create as creating
    from llamadeploy.deploy.options import as_option

    settings = options.settings_from(context)
    selection = options.selection_from(context, settings)
    if selection.is_profile and (given := settings.explicit & _OF_A_DEPLOYMENT.keys()):
        message = f"A bundle of one profile has no place for {as_option(min(given))}."
        raise InvalidInput("invalid-usage", message, "Give it to `up` on the other machine.")
    chosen = creating.CreateOptions(called, not no_image, driver, dry_run)
    with _destination(where, dry_run=dry_run, as_json=as_json) as destination:
        made = creating.create(selection, settings, destination, chosen, output.reporter)
    if as_json:
        facts = {"profile": made.name, "target": made.target, "platform": made.platform}
        facts |= _listing(made.deployments)
        weights = [weight.model_dump(mode="json") for weight in made.weights]
        output.json_result(
            facts | {"file": made.path, "bytes": made.size, "image": made.image, "weights": weights}
        )
    elif made.path or dry_run:
        rows = [("profile", made.name)]
        if made.deployments:
            rows = [("bundle", made.name), ("deployments", ", ".join(made.deployments))]
        rows += [("target", made.target), ("image", made.image or "none")]
        rows += [(weight.role, weight.source) for weight in made.weights]
        size = f"{'at least ' if dry_run else ''}{human_size(made.size)}"
        output.table([*rows, ("file", f"{made.path or 'stdout'} ({size})")])


@bundle.command()
def load(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A bundle, or - for stdin.")],
    called: As = None,
    no_image: NoImage = False,
    force: Annotated[bool, typer.Option("--force", help="Even if for another target.")] = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Check a bundle and install it, whole or not at all. Serving it then needs no network."""
    from llamadeploy.artifacts.bundle import load as loading
    from llamadeploy.support import paths

    settings = options.settings_from(context)
    if file == "-" and sys.stdin.isatty():
        raise InvalidInput(
            "invalid-usage", "stdin is a terminal.", "Pipe a bundle in, or name one."
        )
    chosen = loading.LoadOptions(called, not no_image, force, dry_run)
    # Unbuffered: a buffered read of a stalled pipe can sleep through Ctrl-C.
    with io.FileIO(sys.stdin.fileno() if file == "-" else str(paths.expand(file))) as stream:
        done = loading.load(stream, settings, chosen, output.reporter)
    serve = f"apply {shlex.quote(str(done.profile))}" if done.deployments else f"up {done.name}"
    command = f"llamadeploy {serve}"
    if done.needs:
        files = ", ".join(map(str, done.needs))
        output.reporter.warn(f"A bundle holds no certificate or key. First put them here: {files}")
    if as_json:
        facts = {"profile": done.name, "path": done.profile, "target": done.target}
        facts |= _listing(done.deployments, command=command, needs=done.needs)
        output.json_result(
            facts
            | {"fits": done.fits, "image": done.image, "files": done.sources, "bytes": done.written}
        )
    elif dry_run:
        would = f"Loading `{done.name}` for {done.target} would write {human_size(done.written)}"
        output.result(f"The bundle is sound. {would}.")
    else:
        output.result(f"Loaded `{done.name}`. Serve it with: {command}")


@bundle.command("list")
def list_bundles(as_json: options.Json = False) -> None:
    """List the bundles loaded here."""
    from llamadeploy.artifacts import loaded_bundles

    found = loaded_bundles.read().bundles
    if as_json:
        output.json_result({"bundles": [_facts(name, each) for name, each in found.items()]})
    elif found:
        rows = [(n, r.target, output.when(r.created), r.image or "-") for n, r in found.items()]
        output.table([("PROFILE", "TARGET", "MADE", "IMAGE"), *rows])
        for facts in (_facts(name, each) for name, each in found.items() if each.deployments):
            names = ", ".join(facts["deployments"])
            output.result(
                f"`{facts['profile']}` is a file of deployments ({names}): {facts['path']}"
            )
    else:
        output.result("No bundle is loaded.")


@bundle.command()
def remove(
    called: Annotated[str, typer.Argument(metavar="NAME", help="As `bundle list` gives it.")],
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Remove a loaded bundle's profile or file, and let `prune` free the rest."""
    from llamadeploy.artifacts.bundle import load as loading

    loading.remove(called, output.reporter, dry_run=dry_run)
    if as_json:
        output.json_result({"profile": called, "removed": not dry_run})
    elif dry_run:
        output.result(f"Would remove `{called}`.")
    else:
        output.result(f"Removed `{called}`. `llamadeploy prune` frees what nothing else uses.")


def _listing(deployments: tuple[str, ...], **further: object) -> dict[str, Any]:
    """The keys of --json that a bundle of one profile lacks."""
    return {"deployments": deployments, **further} if deployments else {}


def _facts(name: str, loaded: "LoadedBundle") -> dict[str, Any]:
    from llamadeploy.artifacts.bundle import profiles

    own = _listing(loaded.deployments, path=profiles.path(name, loaded.deployments))
    return {"profile": name, **loaded.model_dump(mode="json", exclude={"deployments"}), **own}


@contextmanager
def _destination(where: str, *, dry_run: bool, as_json: bool) -> Iterator[Path | IO[bytes]]:
    from llamadeploy.support import paths

    if where not in ("-", "/dev/stdout"):
        if where.endswith("/") and not paths.expand(where).is_dir():
            raise InvalidInput("invalid-usage", f"There is no folder {where}.", "Make it first.")
        yield paths.expand(where)
        return
    if not dry_run and (as_json or sys.stdout.isatty()):
        message = "--json needs stdout for itself." if as_json else "stdout is a terminal."
        raise InvalidInput("invalid-usage", message, "Give --output a file, or pipe the bundle.")
    # Not sys.stdout, which would meet a closed pipe once more as Python exits.
    stream = os.fdopen(sys.stdout.fileno(), "wb", closefd=False)
    try:
        yield stream
    finally:
        with suppress(OSError):
            stream.close()
