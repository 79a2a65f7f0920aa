"""tune."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from llamadeploy.cli import options, output
from llamadeploy.cli.bench import AnswerTokens, PromptTokens
from llamadeploy.errors import Interrupted, InvalidInput

if TYPE_CHECKING:
    from llamadeploy.ops.tune.tuner import TuneResult

app = typer.Typer()

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


@app.command()
@options.with_settings(options.SERVER)
def tune(
    context: typer.Context,
    profile: Annotated[
        str | None, typer.Argument(metavar="[PROFILE]", help="Default: the one that is running.")
    ] = None,
    overrides: options.Overrides = None,
    use: Annotated[
        Literal["chat", "agent"] | None, typer.Option("--use", help="What to tune it for.")
    ] = None,
    budget: Annotated[
        str, typer.Option("--budget", metavar="TIME", help="The most it may take. Default: 10m.")
    ] = "10m",
    goal: Annotated[
        Literal["both", "generation", "prompt"], typer.Option("--goal", help="What to speed up.")
    ] = "both",
    save_as: Annotated[
        str | None, typer.Option("--save-as", metavar="NAME", help="Default: PROFILE-tuned.")
    ] = None,
    prompt_tokens: PromptTokens = None,
    tokens: AnswerTokens = None,
    name: options.Name = None,
    *,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Search for faster settings, and save them as a profile. It pauses the deployment."""
    from llamadeploy.deploy.choose_backend import require_local
    from llamadeploy.deploy.local.deployment import LocalDeployment
    from llamadeploy.ops.bench.workload import Workload
    from llamadeploy.ops.tune import tuner
    from llamadeploy.ops.tune.profiles import Origin, destination, running_origin

    seconds, settings = budget_seconds(budget), options.settings_from(context)
    require_local(settings, "tune")
    overrides = options.with_use(overrides, use)
    if profile is None:
        origin, running = running_origin(settings, overrides)
    else:
        origin, running = Origin(profile, overrides, settings.profile_dirs), None
    loaded = options.load_profile(origin.spec, overrides, settings)
    path = destination(origin, save_as)
    deployment = LocalDeployment(settings.name)
    serving = deployment.read().serving
    if dry_run:
        stops = serving.plan.profile if serving else None
        would = {"tune": loaded.name, "stop": stops, "spend": f"{seconds:g} s", "save": path}
        _show_intent(would, as_json)
        return
    if serving and not yes:
        question = f"{serving.plan.profile} will be stopped for up to {seconds:g} s. Go on?"
        if not output.confirm(question, default=True):
            raise Interrupted("Nothing was changed.")
    result = tuner.tune(
        origin,
        settings,
        output.reporter,
        budget=seconds,
        goal=goal,
        workload=Workload(prompt_tokens, tokens),
        save_as=save_as,
        guessed_from=running,
    )
    if as_json:
        output.json_result(result.model_dump(mode="json"))
    else:
        _show(result, deployment.command(f"{'switch' if serving else 'up'} {result.profile}"))


def budget_seconds(text: str) -> float:
    found = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?)([smh]?)", text)
    if not found or not (seconds := float(found[1]) * _UNITS[found[2]]):
        fix = "Write it as 90s, 10m or 1h."
        raise InvalidInput("invalid-usage", f"--budget {text!r} is not a length of time.", fix)
    return seconds


def _show_intent(would: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        output.json_result({f"would_{verb}": what for verb, what in would.items()})
    else:
        output.table([(f"Would {verb}", str(what)) for verb, what in would.items() if what])


def _show(result: "TuneResult", command: str) -> None:
    output.result(result.message)
    if result.cut_short and result.verdict != "out-of-time":
        output.result("The budget ended the search early; a larger one may find more.")
    if not result.path:
        output.result("Nothing was saved.")
        return
    output.result("")
    output.table(result.table())
    output.result(f"\nSaved as {result.path}. To use it: {command}")
