"""upgrade."""

from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import options, output, views
from llamadeploy.cli.bench import AnswerTokens, PromptTokens
from llamadeploy.cli.tune import budget_seconds
from llamadeploy.errors import Interrupted

if TYPE_CHECKING:
    from llamadeploy.ops.upgrade.upgrader import Upgrade

app = typer.Typer()

_BUILD = {key: options.SERVER[key] for key in ("llama_ref", "image", "server_bin", "registry")}
_VERDICTS = {"no-worse": "no worse", "unclear": "within the noise", "worse": "WORSE"}


@app.command()
@options.with_settings(_BUILD)
def upgrade(
    context: typer.Context,
    name: options.Name = None,
    *,
    budget: Annotated[
        str, typer.Option("--budget", metavar="TIME", help="For the comparison. Default: 5m.")
    ] = "5m",
    prompt_tokens: PromptTokens = None,
    tokens: AnswerTokens = None,
    force: Annotated[bool, typer.Option("--force", help="Keep it even if it is worse.")] = False,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Move to another llama.cpp, if it is no worse. It pauses the deployment."""
    from llamadeploy.deploy.state.folder import command_for
    from llamadeploy.ops.bench.workload import Workload
    from llamadeploy.ops.upgrade import upgrader

    seconds, settings = budget_seconds(budget), options.settings_from(context)
    if dry_run:
        would = upgrader.preview(settings, output.reporter)
        if as_json:
            output.json_result(would.model_dump(mode="json"))
        else:
            output.table([("Runs", str(would.old)), ("Would try", str(would.new))])
        return

    def ask() -> None:
        question = "The deployment will be paused while both builds are measured. Go on?"
        if not (yes or output.confirm(question, default=True)):
            raise Interrupted("Nothing was changed.")

    try:
        result, status = upgrader.upgrade(
            settings,
            output.reporter,
            force=force,
            budget=seconds,
            workload=Workload(prompt_tokens, tokens),
            before_pause=ask,
        )
    except upgrader.Worse as worse:
        if not as_json:
            _show_comparison(worse.result)
        raise
    if as_json:
        output.json_result(status.model_dump(mode="json") | result.model_dump(mode="json"))
        return
    if result.comparison:
        _show_comparison(result)
        back = command_for(settings.name, "rollback")
        output.result(f"\nMoved to llama.cpp {result.new}. `{back}` undoes it.\n")
    else:
        output.result(f"It runs llama.cpp {result.new} already.\n")
    views.show_status(status, as_json=False)


def _show_comparison(result: "Upgrade") -> None:
    several = len({row.model for row in result.comparison}) > 1
    rows = [
        (
            f"{row.model}: " * several + row.label,
            f"{row.old:g}",
            f"{row.new:g}",
            f"{row.ratio - 1:+.0%} ({row.at_least - 1:+.0%} to {row.at_most - 1:+.0%})",
            _VERDICTS[row.verdict],
        )
        for row in result.comparison
    ]
    output.table([("", "Old", "New", f"Change over {result.pairs} pairs", ""), *rows])
