"""Several models as files: a profile for each, and the commands that serve them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports.setup import Setup
from llamadeploy.support.files import write_atomic


@dataclass(frozen=True)
class Written:
    name: str
    profiles: list[Path]
    command: str


def write(setup: Setup, folder: Path) -> list[Written]:
    """Write the profiles into a folder. It overwrites nothing."""
    texts: dict[Path, str] = {}
    written = []
    for deployment in setup.deployments:
        files = []
        for name, model in deployment.models.items():
            stem = _plain(name)
            while folder / f"{stem}.yaml" in texts:
                stem += "_"
            files.append(folder / f"{stem}.yaml")
            texts[files[-1]] = model.as_yaml()
        options = deployment.shared | (
            {"name": _plain(deployment.name)[:40]} if setup.deployments[1:] else {}
        )
        words = ["llamadeploy", "router" if files[1:] else "up", *map(str, files)]
        words += [
            w for key, value in options.items() for w in (f"--{key.replace('_', '-')}", str(value))
        ]
        written.append(Written(deployment.name, files, shlex.join(words)))
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text.encode():
            message = f"{path} is there already, and differs. Nothing was written."
            raise InvalidInput("invalid-usage", message, "Give --into another folder.")
    for path, text in texts.items():
        write_atomic(path, text, 0o644)
    return written


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "model"
