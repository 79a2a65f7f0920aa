"""up, switch, restart, rollback, down and verify."""

from functools import partial
from typing import Annotated

import typer

from llamadeploy.cli import options, output, provision, router, views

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
    use: options.Use = None,
    name: options.Name = None,
    *,
    force: options.Force = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    from llamadeploy.deploy import lifecycle

    settings = options.settings_from(context)
    overrides = options.with_use(overrides, use)
    switch = context.info_name == "switch"
    if switch and router.switch_model(
        profile, overrides, settings, dry_run=dry_run, as_json=as_json
    ):
        return
    given = (options.load_profile(profile, overrides, settings), settings, output.reporter)
    if dry_run:
        views.show_preview(lifecycle.preview_up(*given, switch=switch), as_json)
    else:
        up = partial(lifecycle.up, *given, switch=switch, force=force)
        views.show_proven(provision.if_needed(up, settings, yes=yes, fresh=not switch), as_json)


@app.command()
@options.with_settings(options.DEPLOYMENT)
def restart(
    context: typer.Context,
    *,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Start a deployment again as it was, even after `down`."""
    from llamadeploy.deploy import lifecycle

    settings = options.settings_from(context)
    if dry_run:
        views.show_preview(lifecycle.preview_restart(settings), as_json)
    else:
        views.show_proven(lifecycle.restart(settings, output.reporter), as_json)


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

    settings = options.settings_from(context)
    if dry_run:
        views.show_preview(lifecycle.preview_rollback(settings), as_json)
    else:
        views.show_proven(lifecycle.rollback(settings, output.reporter), as_json)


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

    settings = options.settings_from(context)
    if dry_run:
        found = lifecycle.preview_down(settings)
        serving = None if found.phase == "stopped" else found.profile
        output.reporter.step(f"Would stop {found.switching_to or serving or 'nothing'}")
    else:
        found = lifecycle.down(settings, output.reporter, force=force)
    views.show_status(found, as_json)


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
    views.show_status(lifecycle.verify(settings, output.reporter, deep=deep), as_json)
