"""What a bundle can carry of an entry, and what must stay behind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamadeploy.deploy.exports import require_routable
from llamadeploy.deploy.local.prepare.obtain_server import ServerFinder
from llamadeploy.deploy.options import TLS
from llamadeploy.deploy.selection import Selection, require_own_ports
from llamadeploy.errors import InvalidInput
from llamadeploy.image.targets import Target
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.file_keys import NamedFile
from llamadeploy.profile.secrets import is_secret, without_secrets
from llamadeploy.report import Reporter
from llamadeploy.settings import DEFAULT_PORT, LOOPBACK

CERTIFICATE = {"tls_cert": "crt", "tls_key": "key"}  # with the suffix of each on the other machine

_OF_THIS_MACHINE = {"name", "profile_dirs", "target", "caddy_bin"}
_FIND_A_SERVER = {"image", "server_bin", "llama_ref", "registry", "github_url"}
_LARGEST_CONFIG = 1 << 20


def require_portable(selection: Selection, *, with_image: bool) -> None:
    """Refuse a file that one machine could not serve from one bundle."""
    for entry in selection.entries if selection.file else ():
        with entry.named_in_errors():
            if entry.settings.runtime == "kubernetes":
                message = "It runs on Kubernetes, and a bundle is for one machine."
                raise InvalidInput("invalid-usage", message, "Pick another entry with --name.")
            given = entry.settings.model_dump(include=set(entry.settings.explicit))
            if with_image and ("server_bin" in given or given.get("runtime") == "native"):
                fix = "Pass --no-image, or an --image to run in its place."
                raise InvalidInput("invalid-usage", "It runs natively, so it has no image.", fix)
    selection.require_one_machine()


def require_servable(selection: Selection, finders: Mapping[str, ServerFinder]) -> None:
    """Refuse now what `apply` would refuse on a machine that may be a long way off."""
    chosen = [(entry, finders[entry.name].choices) for entry in selection.entries]
    require_own_ports((entry, c.bind or LOOPBACK, c.port or DEFAULT_PORT) for entry, c in chosen)
    for entry in selection.entries:
        if entry.is_router:
            with selection.about(entry):
                require_routable(entry, finders[entry.name].target)


def wants_caddy(entry: Entry) -> bool:
    settings = entry.settings
    given = settings.explicit & {"caddy_bin", *TLS}
    return bool(settings.gateway or any(getattr(settings, key) for key in given))


def carried_settings(entry: Entry, target: Target, *, with_image: bool) -> dict[str, Any]:
    """Those that the entry gives. What the config file adds is this machine's own."""
    keys = entry.settings.explicit - _OF_THIS_MACHINE - (_FIND_A_SERVER if with_image else set())
    keys -= set() if target.archs else {"gpus"}
    values = entry.settings.model_dump(mode="json", include=set(keys))
    for key, written in entry.spellings:
        if key in keys and (written.startswith("~") or "/" not in written):
            values[key] = written  # it means that machine's home folder, or its PATH
    values |= {key: f"{entry.name}.{suffix}" for key, suffix in CERTIFICATE.items() if key in keys}
    return values | ({"cpu": True} if entry.settings.target == "cpu" else {})


def warn_of_secrets(entry: Entry, reporter: Reporter) -> None:
    if CERTIFICATE.keys() & entry.settings.explicit:
        reporter.warn(
            "Its certificate and that certificate's key stay out of the bundle. Carry them "
            "yourself; `bundle load` says where they go."
        )
    for model in entry.models:
        for name in without_secrets(model.profile.as_values())[1]:
            reporter.warn(f"{name} of {model.name} may be a secret, and goes into the bundle.")


def warn_of_secret_files(held: Mapping[NamedFile, Mapping[str, Path]], reporter: Reporter) -> None:
    """Look in what arguments name: a config may hold a token, and a folder a private key."""
    for file, members in held.items():
        for path in members.values() if file.flag else ():
            if path.stat().st_size <= _LARGEST_CONFIG:
                text = path.read_text(errors="replace")
                if "PRIVATE KEY-----" in text or (not file.is_folder and is_secret("", text)):
                    reporter.warn(f"{path} may hold a secret, and goes into the bundle.")
