"""Which of a deployment's models a client is to use."""

from llamadeploy.deploy.results import ServedModel
from llamadeploy.errors import InvalidInput, suggest
from llamadeploy.ops.clients.connection import Connection
from llamadeploy.report import Reporter


def choose(
    connection: Connection, wanted: str | None, reporter: Reporter, *preferred: str
) -> ServedModel:
    """The model of that name, or else the first with the best of the `preferred` capabilities."""
    names = [model.name for model in connection.models]
    if wanted is not None:
        for model in connection.models:
            if wanted in (model.name, *model.aliases):
                return model
        fix = suggest(wanted, names, f"It serves {', '.join(names)}.")
        raise InvalidInput("invalid-usage", f"The deployment has no model `{wanted}`.", fix)

    def merits(model: ServedModel) -> list[bool]:
        proven = [each in model.capabilities for each in (*preferred, "chat")]
        return [*proven, model.generates, "embeddings" in model.capabilities]

    chosen = max(connection.models, key=merits)
    if others := [m.name for m in connection.models if m is not chosen and m.generates]:
        reporter.step(f"Using {chosen.name}. --model chooses another: {', '.join(others)}")
    return chosen


def require_generates(model: ServedModel, user: str) -> None:
    if not model.generates:
        message = f"{user} needs a model that writes text, and {model.name} does not."
        fix = "Choose another model with --model, or another deployment with --name."
        raise InvalidInput("invalid-usage", message, fix)
