"""ls."""

from typing import TYPE_CHECKING

import typer

from llamadeploy.cli import options, output

if TYPE_CHECKING:
    from llamadeploy.deploy.results import Status

app = typer.Typer()

_HEADINGS = ("NAME", "STATE", "MODEL", "URL", "GPU MEMORY", "LAST PROOF")


@app.command()
def ls(context: typer.Context, as_json: options.Json = False) -> None:
    """List every deployment."""
    from llamadeploy.deploy import listing

    found = listing.ls(options.settings_from(context), output.reporter)
    if as_json:
        output.json_result({"deployments": [each.model_dump(mode="json") for each in found]})
    elif found:
        output.table([_HEADINGS, *map(_row, found)])
    else:
        output.result("Nothing is deployed.")
    for each in found:
        if each.problem:
            output.reporter.warn(f"{each.name}: {each.problem}")


def _row(found: "Status") -> list[str]:
    models = ", ".join(model.name for model in found.served) or found.switching_to
    cells = (found.name, found.phase, models, found.url, _gpu_memory(found), _last_proof(found))
    return [cell or "-" for cell in cells]


def _gpu_memory(found: "Status") -> str | None:
    if found.running and found.device == "cpu":
        return "on the CPU"
    mib = found.memory.gpu_mib if found.memory else None
    return None if mib is None else f"{mib} MiB"


def _last_proof(found: "Status") -> str | None:
    if not (proof := found.proof):
        return None
    if proof.fault:
        return f"failed {output.when(proof.fault.at)}"
    return "unproven" if found.unproven else output.when(proof.at)
