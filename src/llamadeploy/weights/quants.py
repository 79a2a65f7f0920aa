"""The quants of the model in a repository: their sizes, and headers for few downloads."""

import importlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from llamadeploy.errors import Failure
from llamadeploy.support.threads import in_background
from llamadeploy.weights import file_names, hub, hub_variables, store
from llamadeploy.weights.cache_index import Pin
from llamadeploy.weights.check import side_file_kind
from llamadeploy.weights.header import Header
from llamadeploy.weights.source import HubSource
from llamadeploy.weights.store import Located

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_AT_ONCE = 12  # requests to the Hub
_MOST_MODELS = 6  # a repository with more is a collection, and its headers are not worth reading


def ask_each(ask: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer | Failure]:
    """Ask the Hub about several things at once. One that fails does not stop the others."""
    hub_variables.require_endpoint()
    # Threads that import it side by side can see its modules half made.
    importlib.import_module("huggingface_hub.hf_api")
    turns = threading.Semaphore(_AT_ONCE)

    def attempt(item: Item) -> Answer | Failure:
        try:
            with turns:
                return ask(item)
        except Failure as failure:
            return failure

    return [job.result() for job in [in_background(partial(attempt, item)) for item in items]]


@dataclass(frozen=True)
class Quants:
    """The files of one model that a source can mean."""

    source: HubSource
    listing: hub.Listing
    names: Sequence[str]

    def pin(self, name: str) -> Pin:
        return hub.pin_file(self.source.repo, self.listing.commit, name)

    def locate(self, name: str) -> Located:
        source = file_names.shortest_source(self.source, name, self.listing.names)
        return store.pinned("model", source, self.pin(name))


def list_quants(source: HubSource) -> Quants:
    """It fails if they are of several models, since no rule could choose among those."""
    listing = hub.list_files(source)
    found = Quants(source, listing, file_names.matching(source, "model", listing.names))
    groups = file_names.by_model(found.names)
    if 1 < len(groups) <= _MOST_MODELS:  # some may be side files that their names don't give away
        kinds = ask_each(lambda group: _kind(found.locate(group[0])), groups)
        groups = [g for g, kind in zip(groups, kinds, strict=True) if not isinstance(kind, str)]
    if len(groups) != 1:
        names = sorted(name for group in groups for name in group)
        raise file_names.ambiguous(source, "model", names or found.names)
    return replace(found, names=groups[0])


def _kind(item: Located) -> str | None:
    return side_file_kind(store.headers_of(item)[0])


def scaled(shards: Sequence[Header], ratio: float) -> tuple[Header, ...]:
    """Stand in for the headers of another quant of this model, which is `ratio` times its size."""
    return tuple(
        replace(
            shard,
            tensors=tuple(
                replace(
                    tensor, size=round(tensor.size * ratio), offset=round(tensor.offset * ratio)
                )
                for tensor in shard.tensors
            ),
        )
        for shard in shards
    )
