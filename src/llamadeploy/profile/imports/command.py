"""A pasted command or a script, and the deployment that any launch comes to."""

from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import llama_swap, programs
from llamadeploy.profile.imports.imported import CAUSE, Given, Imported
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Deployment, Setup
from llamadeploy.support.userfile import MAX_BYTES

_ORIGIN = "--command"


def read(text: str, folder: Path | None = None, file: Path | None = None) -> Setup:
    """Import a command or a script. Relative paths count from `folder`, or the current one."""
    origin = str(file or _ORIGIN)
    if len(text) > MAX_BYTES:
        raise InvalidInput(CAUSE, f"{origin} is over {MAX_BYTES // 1024} KiB.", programs.GIVE_ONE)
    launch = Launch.at(origin, folder or Path.cwd())
    pasted = not (file or text.startswith("#!"))
    launch = programs.in_script(Given(text, origin), launch, file, pasted=pasted)
    return setup(launch, file.stem if file else "default")


def setup(launch: Launch, name: str) -> Setup:
    remarks = Imported()
    return Setup([deployment(launch, name, remarks)], remarks)


def deployment(launch: Launch, name: str, remarks: Imported) -> Deployment:
    return llama_swap.started(launch, name, remarks) if launch.swaps else launch.deployment(name)
