"""up, switch, rollback, down and verify."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import options, output, provision, router
from llamadeploy.cli.dry_run import show_plan
from llamadeploy.cli.status import show_proven, show_status
from llamadeploy.errors import Failure

if TYPE_CHECKING:
    from llamadeploy.deploy.status import Status

app = typer.Typer()


@app.command("switch", help="Replace what runs, keeping its port, address, key and runtime.")
@app.command("up", help="Serve a profile, and prove that it answers.")
@options.with_settings(
    options.ADDRESS, options.SERVER, options.GATEWAY, options.PODS, kube_context=options.Context
)
def _serve(
    context: typer.Context,
    profile: options.ProfileSpec,
    overrides: options.Overrides = None,
    name: options.Name = None,
    *,
    force: options.Force = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    from llamadeploy.deploy import export, lifecycle

    settings = options.settings_from(context)
    switch = context.info_name == "switch"
    if options.on_cluster(settings, fresh=not switch):
        from llamadeploy.cli import cluster

        cluster.serve(profile, overrides, settings, switch=switch, dry_run=dry_run, as_json=as_json)
        return
    if switch and router.switch_model(
        profile, overrides, settings, dry_run=dry_run, as_json=as_json
    ):
        return
    loaded = options.load_profile(profile, overrides, settings)
    if dry_run:
        show_plan(export.dry_run(loaded, settings, output.reporter, switch=switch), as_json)
        return
    up = partial(lifecycle.up, loaded, settings, output.reporter, switch=switch, force=force)
    serve(up, yes=yes, as_json=as_json)


def serve(up: Callable[[], "Status"], *, yes: bool, as_json: bool) -> None:
    try:
        found = up()
    except Failure as failure:
        if not provision.offer(failure, yes=yes):
            raise
        found = up()
    show_proven(found, as_json)


@app.command()
@options.with_settings(options.DEPLOYMENT)
def rollback(
    context: typer.Context,
    *,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Go back to what ran before the last change."""
    from llamadeploy.deploy import lifecycle
    from llamadeploy.deploy.state import Deployment

    settings = options.settings_from(context)
    if options.on_cluster(settings):
        from llamadeploy.cli import cluster

        cluster.rollback(settings, dry_run=dry_run, as_json=as_json)
        return
    if dry_run:
        show_plan(lifecycle.earlier(Deployment(settings.name))[0], as_json)
    else:
        show_proven(lifecycle.rollback(settings, output.reporter), as_json)


@app.command()
@options.with_settings(options.DEPLOYMENT)
def down(
    context: typer.Context,
    *,
    force: Annotated[bool, typer.Option("--force", help="Even if it can't be reached.")] = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Stop the server, once its requests have finished."""
    from llamadeploy.deploy import lifecycle
    from llamadeploy.deploy.state import Deployment
    from llamadeploy.deploy.status import status_of

    settings = options.settings_from(context)
    if options.on_cluster(settings):
        from llamadeploy.cli import cluster

        cluster.down(settings, force=force, dry_run=dry_run, as_json=as_json)
        return
    if dry_run:
        found = status_of(Deployment(settings.name))
        there = found.running or found.phase == "unresponsive"
        output.reporter.step(f"Would stop {found.profile if there else 'nothing'}")
    else:
        found = lifecycle.down(settings, output.reporter, force=force)
    show_status(found, as_json)


@app.command()
@options.with_settings(options.DEPLOYMENT)
def verify(
    context: typer.Context,
    *,
    deep: Annotated[bool, typer.Option("--deep", help="Fill the whole context first.")] = False,
    as_json: options.Json = False,
) -> None:
    """Prove the running server again."""
    from llamadeploy.deploy import lifecycle

    settings = options.settings_from(context)
    if options.on_cluster(settings):
        from llamadeploy.cli import cluster

        cluster.verify(settings, deep=deep, as_json=as_json)
        return
    show_status(lifecycle.verify(settings, output.reporter, deep=deep), as_json)
