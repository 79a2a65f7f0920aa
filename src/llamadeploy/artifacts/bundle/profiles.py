"""The profile, or the file of deployments, that a bundle leaves. It never replaces the user's."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llamadeploy.artifacts import loaded_bundles
from llamadeploy.artifacts.bundle.manifest import Deployment, Manifest, Model, damaged, problems
from llamadeploy.errors import Failure
from llamadeploy.profile import catalog
from llamadeploy.profile.deployments import write
from llamadeploy.profile.deployments.keys import NAME
from llamadeploy.profile.file_keys import with_files
from llamadeploy.profile.schema import Profile
from llamadeploy.settings import Settings
from llamadeploy.support import yamlfile
from llamadeploy.support.files import short_hash


def path(name: str, deployments: Collection[str] = ()) -> Path:
    """A file of deployments has a folder to itself, for the certificates that it names."""
    return catalog.user_dir() / name / NAME if deployments else catalog.user_dir() / f"{name}.yaml"


def text(manifest: Manifest, sources: Mapping[str, str], image: str | None) -> bytes:
    """`sources` say where each path in the archive is on this machine."""
    server = {"image": image} if image else {}
    values: dict[str, Any]
    try:
        if manifest.deployments:
            entries = {n: _entry(d, sources, server) for n, d in manifest.deployments.items()}
            values, instead = {"deployments": entries}, "apply a copy beside it"
        else:
            values = _profile(manifest.models[0], sources) | server
            instead = "extend it from another profile"
    except ValidationError as error:
        why = f"its profile, from llamadeploy {manifest.llamadeploy}, is not valid in this version"
        raise damaged(why, problems(error)) from error
    body = f"# For {manifest.target}. Rather than edit it, {instead}.\n{yamlfile.dump(values)}"
    return _mark(body.encode()) + body.encode()


def _profile(model: Model, sources: Mapping[str, str]) -> dict[str, Any]:
    values = with_files(model.profile, lambda file: sources.get(file.text, file.text))
    values |= {"adjustable": list(model.adjustable)} if model.adjustable else {}
    Profile.model_validate(values)
    return values


def _entry(
    deployment: Deployment, sources: Mapping[str, str], server: Mapping[str, str]
) -> dict[str, Any]:
    Settings.model_validate(deployment.settings)
    models = [write.model_entry(each.name, _profile(each, sources)) for each in deployment.models]
    own = deployment.model_dump(include={"models_max"}, exclude_none=True)
    settings = {**deployment.settings, **own, **server}
    return write.entry_values(models, settings, is_router=deployment.router)


def is_untouched(file: Path) -> bool:
    """Whether a load wrote it, and nobody has edited it since."""
    content = file.read_bytes() if file.is_file() else b""
    return content.startswith(_mark(content.partition(b"\n")[2]))


def require_free(name: str, deployments: Collection[str], user_dirs: Sequence[Path]) -> None:
    own, again = path(name, deployments), "Load the bundle under another name with --as NAME"
    earlier = loaded_bundles.read().bundles.get(name)
    if earlier and path(name, earlier.deployments) != own:
        message = f"A bundle of another kind is loaded as `{name}`."
        raise Failure("profile-exists", message, f"{again}, or remove that one first.")
    rivals = [own] if deployments else catalog.files_by_name(user_dirs).get(name, [])
    for file in filter(os.path.lexists, rivals):
        if not catalog.is_builtin(file) and not (file == own and is_untouched(file)):
            what = "a file" if deployments else f"a profile `{name}`"
            message = f"You have {what} of your own, or have edited it: {file}"
            raise Failure("profile-exists", message, f"{again}, or move that file away.")


def hides_builtin(name: str) -> bool:
    return any(map(catalog.is_builtin, catalog.files_by_name().get(name, [])))


def _mark(body: bytes) -> bytes:
    return b"# From `llamadeploy bundle load` (%s)\n" % short_hash(body).encode()
