"""The weights that pods fetch for themselves. Only their headers pass through this machine."""

import os
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from llamadeploy.deploy import model_choice
from llamadeploy.errors import InvalidInput
from llamadeploy.plan.kubernetes import Download
from llamadeploy.plan.plan import Plan
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import Reporter
from llamadeploy.weights import store
from llamadeploy.weights.hub_variables import require_readable
from llamadeploy.weights.source import SMOLLM, HubSource, Role, shard_names
from llamadeploy.weights.store import Located


def settle(loaded: Loaded, reporter: Reporter, *, ask_hub: bool) -> Loaded:
    """Give it its repository's projector. No quant is chosen, as the nodes' memory is unknown."""
    _hub_sources(loaded)
    if ask_hub:
        return model_choice.settle(loaded, None, reporter, record=True)
    return model_choice.settle_offline(loaded, reporter)


def locate(loaded: Loaded, reporter: Reporter, *, ask_hub: bool) -> list[Located]:
    sources = _hub_sources(loaded)
    model_choice.refuse_local_choice(loaded)
    if ask_hub:
        return store.locate(sources, reporter, optional=loaded.optional, check_disk=False)
    found = []
    for role, source in sources.items():
        if role == loaded.optional and store.known_gone(role, source):
            continue
        pin = store.known_pin(role, source)
        if not (pin and pin.files):
            _warn_of_no_hash(source, reporter)
            pin = None
        found.append(Located(store.expected(role, source), source, pin))
    return found


def downloads(located: Sequence[Located], plan: Plan) -> tuple[Download, ...]:
    targets = (mount.target for mount in plan.files if mount.kind == "weights")
    found = []
    for item in located:
        source = item.source
        assert isinstance(source, HubSource)
        revision = quote(item.pin.commit if item.pin else source.branch, safe="")
        known = {file.name: file for file in item.pin.files} if item.pin else {}
        for name in known or shard_names(source.file or ""):
            found.append(
                Download(
                    target=next(targets),
                    path=f"{source.repo}/resolve/{revision}/{quote(name)}",
                    hash=known[name].etag if known else None,
                    size=known[name].size if known else 0,
                )
            )
    return tuple(found)


def hub_address(earlier: str | None, reporter: Reporter) -> str:
    require_readable()
    from huggingface_hub import constants

    address = (os.environ.get("HF_ENDPOINT") or earlier or constants.ENDPOINT).rstrip("/")
    if "@" in address:
        message = "HF_ENDPOINT holds a login, which the manifests would show in the clear."
        raise InvalidInput("invalid-config", message, "Give a token in HF_TOKEN instead.")
    if urlsplit(address).hostname in ("localhost", "127.0.0.1", "::1"):
        reporter.warn(f"HF_ENDPOINT is {address}, which in a pod means the pod itself.")
    return address


def _hub_sources(loaded: Loaded) -> dict[Role, HubSource]:
    found = {}
    for role, source in loaded.profile.sources().items():
        if str(source) == SMOLLM:
            raise InvalidInput(
                "invalid-usage",
                f"{loaded.name} is converted to GGUF on this machine, where no pod can read it.",
                "Name a GGUF on the Hub: --set model=hf://unsloth/SmolLM2-135M-Instruct-GGUF:Q8_0",
            )
        if not isinstance(source, HubSource):
            raise InvalidInput(
                "invalid-usage",
                f"The {role} is a file on this machine, where no pod can read it: {source}",
                "Put it in a repository on the Hub (`hf upload --private`) or on your "
                "HF_ENDPOINT, and name it as hf://owner/repo/file.gguf.",
            )
        found[role] = source
    return found


def _warn_of_no_hash(source: HubSource, reporter: Reporter) -> None:
    if not source.file:
        message = f"Only the Hub can say which file {source} is."
        raise InvalidInput("invalid-usage", message, "Pass --pin to ask it, or name the file.")
    moving = "" if source.commit else f", as {source.branch} stands when it starts"
    reporter.warn(
        f"The hash of {source} is not known here, so each pod checks the file against the "
        f"Hub's word{moving}. --pin writes the hash in."
    )
