"""router, with its load, unload and list."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from llamadeploy.cli import options, output, provision, views

if TYPE_CHECKING:
    from llamadeploy.deploy.router_lifecycle import Listing
    from llamadeploy.settings import Settings


class _UpByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["up", *args]
        return super().parse_args(ctx, args)


app = typer.Typer()
_commands = typer.Typer(cls=_UpByDefault, subcommand_metavar="PROFILE... | COMMAND")
app.add_typer(
    _commands,
    name="router",
    help="Serve several profiles on one port. `router PROFILE...` is short for `router up`.",
)

_Model = Annotated[str, typer.Argument(metavar="MODEL", help="One of the router's models.")]


@_commands.command()
@options.with_settings(options.ADDRESS, options.SERVER, options.GATEWAY)
def up(
    context: typer.Context,
    profiles: Annotated[list[str], typer.Argument(metavar="PROFILE...", help="As for `up`.")],
    models_max: options.ModelsMax = None,
    sleep_idle: options.SleepIdle = None,
    overrides: options.Overrides = None,
    use: options.Use = None,
    name: options.Name = None,
    *,
    force: options.Force = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Serve the profiles, and prove that each answers. --set applies to them all."""
    from llamadeploy.deploy import router_lifecycle

    settings = options.settings_from(context)
    overrides = options.with_use(overrides, use)
    loaded = [options.load_profile(spec, overrides, settings) for spec in profiles]
    given = (loaded, settings, output.reporter)
    own: dict[str, Any] = {"models_max": models_max, "sleep_idle": sleep_idle, "force": force}
    if dry_run:
        views.show_preview(preview := router_lifecycle.preview(*given, **own), as_json)
        if not as_json:
            output.result(f"\n{preview.details['preset']}".rstrip())
    else:
        start = partial(router_lifecycle.up, *given, **own)
        views.show_proven(provision.if_needed(start, settings, yes=yes), as_json)


@_commands.command()
def load(
    context: typer.Context, model: _Model, name: options.Name = None, as_json: options.Json = False
) -> None:
    """Load a model, and prove that it answers."""
    from llamadeploy.deploy import router_lifecycle

    _show(router_lifecycle.load(model, options.settings_from(context), output.reporter), as_json)


@_commands.command()
def unload(
    context: typer.Context, model: _Model, name: options.Name = None, as_json: options.Json = False
) -> None:
    """Unload a model, once its requests have finished."""
    from llamadeploy.deploy import router_lifecycle

    _show(router_lifecycle.unload(model, options.settings_from(context), output.reporter), as_json)


@_commands.command("list")
def _list(context: typer.Context, name: options.Name = None, as_json: options.Json = False) -> None:
    """Say which models are loaded."""
    from llamadeploy.deploy import router_lifecycle

    _show(router_lifecycle.listing(options.settings_from(context), output.reporter), as_json)


def switch_model(
    spec: str, overrides: list[str] | None, settings: "Settings", *, dry_run: bool, as_json: bool
) -> bool:
    """Do a `switch`, if the deployment is a router. Its models need not be in the catalog."""
    from llamadeploy.deploy import lifecycle, router_lifecycle

    if not (found := router_lifecycle.find_model(spec, overrides or (), settings, output.reporter)):
        return False
    plan, model = found
    if not dry_run:
        views.show_proven(lifecycle.switch(model.name, settings, output.reporter), as_json, model)
    elif as_json:
        facts = {"profile": plan.profile, "url": plan.endpoint.url, "device": model.device.kind}
        output.json_result({"running": False, **facts, "model": model.name})
    else:
        output.result(f"Would load {model.name} in the {plan.profile}, and prove it.")
    return True


def _show(listing: "Listing", as_json: bool) -> None:
    if as_json:
        output.json_result(listing.model_dump(mode="json"))
        return
    rows = [("MODEL", "STATE", "DEVICE", "TOK/S", "PROVEN", "")]
    for model in listing.models:
        proof, names = model.proof, ", ".join((model.name, *model.aliases))
        speed = f"{proof.tok_s:g}" if proof and proof.tok_s else "-"
        when = (output.when(proof.at) if proof.answers else "unproven") if proof else "no"
        rows.append((names, model.state, model.device, speed, when, model.problem or ""))
    output.table(rows)
    output.result(f"\nAt most {listing.models_max} loaded at once.")
