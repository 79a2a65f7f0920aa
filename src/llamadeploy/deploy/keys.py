"""Creating, listing, revoking and rotating a deployment's API keys.

llama-server reads its keys only when it starts, so each change is a switch to the same plan.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial

from pydantic import BaseModel

from llamadeploy.deploy import transaction
from llamadeploy.deploy.choose_backend import require_local
from llamadeploy.deploy.local.backend import Change, locked
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.state import LocalRelease
from llamadeploy.deploy.state.key_file import new_key
from llamadeploy.errors import Failure, InvalidInput, suggest
from llamadeploy.plan import cors
from llamadeploy.report import SILENT, Reporter
from llamadeploy.runtime import file_stamps
from llamadeploy.settings import Settings
from llamadeploy.support import files
from llamadeploy.support.files import short_hash


class Label(BaseModel):
    name: str
    created: datetime | None


class Labels(BaseModel):
    """The keys' names. Older builds would take a comment in the key file for a key."""

    format: int = 1
    by_id: dict[str, Label] = {}


@dataclass(frozen=True)
class Key:
    name: str
    secret: str
    created: datetime | None = None
    former_id: str | None = None  # of one that has left the file, and so has no secret here

    @property
    def id(self) -> str:
        return self.former_id or _id_of(self.secret)


# Gets the new keys while the old ones can still come back, which they do if it raises.
Deliver = Callable[[list[Key]], None]


def list_keys(deployment: LocalDeployment) -> list[Key]:
    """List the keys. The one that `up` made is called `default`; others may go by their ids."""
    labels = _read_labels(deployment).by_id
    keys: list[Key] = []
    for secret in deployment.keys.read():
        unnamed = _id_of(secret) if keys else "default"
        label = labels.get(_id_of(secret), Label(name=unnamed, created=None))
        keys.append(Key(label.name, secret, label.created))
    return keys


def create(
    names: Sequence[str],
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    deliver: Deliver | None = None,
) -> list[Key]:
    """Add keys. The first also turns authentication on."""

    def add(keys: list[Key]) -> list[Key]:
        for name in names:
            if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
                fix = "Use up to 64 letters, digits and . _ @ -"
                raise InvalidInput("invalid-usage", f"{name!r} can't name a key.", fix)
            if any(name == key.name for key in keys):
                fix = "Choose another name, or use `llamadeploy key rotate`."
                raise InvalidInput("invalid-usage", f"There is already a key `{name}`.", fix)
            keys = [*keys, _fresh(name)]
        return keys

    return _change(add, settings, reporter, deliver, turn_on=True)


def rotate(
    names: Sequence[str],
    settings: Settings,
    reporter: Reporter = SILENT,
    *,
    deliver: Deliver | None = None,
) -> list[Key]:
    """Give keys new secrets, or with no names all of them. The old ones stop working at once."""

    def renew(keys: list[Key]) -> list[Key]:
        chosen = _chosen(keys, names or [key.id for key in keys] or ["default"])
        return [_fresh(key.name) if key in chosen else key for key in keys]

    return _change(renew, settings, reporter, deliver)


def revoke(names: Sequence[str], settings: Settings, reporter: Reporter = SILENT) -> list[Key]:
    chosen: list[Key] = []

    def remove(keys: list[Key]) -> list[Key]:
        chosen.extend(
            _chosen([*_deleted_by_hand(LocalDeployment(settings.name), keys), *keys], names)
        )
        if not (left := [key for key in keys if key not in chosen]):
            fix = "Rotate it, or create another first. To need no key, pass --no-auth to `up`."
            raise InvalidInput("invalid-usage", "With no key left, anyone could use it.", fix)
        return left

    _change(remove, settings, reporter)
    return list(dict.fromkeys(chosen))


def _change(
    edit: Callable[[list[Key]], list[Key]],
    settings: Settings,
    reporter: Reporter,
    deliver: Deliver | None = None,
    *,
    turn_on: bool = False,
) -> list[Key]:
    """Edit the keys, and have the server read them. Returns those that are new."""
    require_local(settings, "key")
    with locked(settings, reporter) as backend:
        deployment = backend.deployment
        old = list_keys(deployment)
        new = edit(old)
        came = [key for key in new if key not in old]
        hand_over = partial(deliver or (lambda keys: None), came)
        labels = {key.id: Label(name=key.name, created=key.created) for key in (*old, *new)}
        files.write_atomic(deployment.folder / "keys.json", Labels(by_id=labels).model_dump_json())
        secrets = [key.secret for key in new]
        serving = deployment.read().serving
        if serving and (turn_on or serving.plan.endpoint.key_file):
            if not serving.plan.endpoint.gateway:
                reporter.warn("The server restarts. With --gateway, clients would not notice.")
            release = _with_auth(serving, deployment, reporter)
            change = Change(release.plan, release.options, keys=secrets, once_proven=hand_over)
            transaction.replace(backend, change, serving.inputs, keep_previous=True)
        else:
            hand_over()
            deployment.keys.write(secrets)
            reporter.step("Nothing asks for a key now. These hold from the next `up` with auth on.")
        return came


def _deleted_by_hand(deployment: LocalDeployment, in_file: Sequence[Key]) -> list[Key]:
    """The keys that have left the file, and that the running server still takes."""
    serving = deployment.read().serving
    instance = deployment.instance_of(serving.plan) if serving else None
    held = file_stamps.key_ids(serving.plan, instance) if serving and instance else []
    labels = _read_labels(deployment).by_id
    return [
        Key(labels[each].name if each in labels else "default", "", former_id=each)
        for each in held
        if all(key.id != each for key in in_file)
    ]


def _with_auth(
    release: LocalRelease, deployment: LocalDeployment, reporter: Reporter
) -> LocalRelease:
    endpoint = release.plan.endpoint
    if endpoint.key_file:
        return release
    reporter.warn("Clients need a key from now on.")
    if cors.FLAG in release.plan.flags:
        reporter.step("Other web pages stay refused until the next `up`")
    plan = release.plan.at(endpoint.model_copy(update={"key_file": deployment.key_file}))
    options = release.options.model_copy(update={"auth": True})
    return release.model_copy(update={"plan": plan, "options": options})


def _chosen(keys: Sequence[Key], names: Sequence[str]) -> list[Key]:
    known = {word: key for key in keys for word in (key.id, key.name)}
    for name in names:
        if name not in known:
            fix = suggest(name, list(known), "`llamadeploy key list` lists them.")
            raise Failure("no-such-key", f"There is no key `{name}`.", fix)
    return [known[name] for name in names]


def _fresh(name: str) -> Key:
    return Key(name, new_key(), datetime.now(timezone.utc))


def _id_of(secret: str) -> str:
    return short_hash(secret, 8)


def _read_labels(deployment: LocalDeployment) -> Labels:
    remedy = "Move it aside. The keys go on working, and lose only their names."
    return files.read_stored(deployment.folder / "keys.json", Labels, remedy)
