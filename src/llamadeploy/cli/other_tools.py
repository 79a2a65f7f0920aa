"""The commands of Ollama, Docker, systemd and kubectl that we lack, and what to type instead."""

from typing import Any

from typer.core import TyperGroup

from llamadeploy.errors import InvalidInput

_SERVE = "`llamadeploy up PROFILE` serves a model"
_ADVICE = {
    ("run",): f"{_SERVE}, and `llamadeploy chat` talks to it.",
    ("serve", "deploy", "create"): f"{_SERVE}.",
    ("start",): f"{_SERVE}, and `llamadeploy restart` starts a deployment again as it was.",
    ("reload",): "`llamadeploy restart` starts a deployment again as it was.",
    ("stop", "kill"): "`llamadeploy down` stops a deployment.",
    ("ps",): "`llamadeploy ls` lists the deployments, and `llamadeploy status` shows one in full.",
    ("list", "get", "models"): (
        "`llamadeploy ls` lists the deployments, and `llamadeploy profiles` what you can serve."
    ),
    ("rm", "rmi", "remove", "delete"): (
        "`llamadeploy down` stops a deployment, and `llamadeploy prune` deletes the weights and "
        "builds that none uses."
    ),
    ("show", "inspect", "describe", "info"): (
        "`llamadeploy status` shows a deployment, and `llamadeploy profiles show` a profile."
    ),
    ("top", "stats"): "`llamadeploy status --watch` shows the load and the memory.",
    ("log", "journal", "tail"): "`llamadeploy logs` prints the server's log.",
    ("enable", "disable"): (
        "What `llamadeploy up PROFILE` serves comes back after a reboot, until `llamadeploy down`."
    ),
    ("load", "unload"): (
        "`llamadeploy switch PROFILE` changes the model. A router has `llamadeploy router load` "
        "and `llamadeploy router unload`."
    ),
    ("download",): "`llamadeploy pull PROFILE` downloads a model's weights.",
    ("install", "setup"): f"`llamadeploy provision` sets the machine up, and {_SERVE}.",
    ("import",): "`llamadeploy profiles import` makes profiles from another tool's set-up.",
    ("update",): "`llamadeploy upgrade` moves a deployment to another llama.cpp.",
    ("version",): "`llamadeploy --version` prints it.",
    ("help",): "See `llamadeploy --help`, or `llamadeploy COMMAND --help`.",
}
ADVICE = {word: advice for words, advice in _ADVICE.items() for word in words}


class AdvisingGroup(TyperGroup):
    """Answers these by their meaning. By its spelling, `run` would be taken for `prune`."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in ADVICE and not ctx.resilient_parsing:  # which is tab completion
            raise InvalidInput("invalid-usage", f"No such command {args[0]!r}.", ADVICE[args[0]])
        return super().resolve_command(ctx, args)
