"""`pull`: filling the cache, from the Hub or from a user's folders."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llamadeploy import causes
from llamadeploy.deploy import model_choice
from llamadeploy.deploy.memory_plan import machine_for
from llamadeploy.deploy.selection import Selection
from llamadeploy.errors import Failure
from llamadeploy.plan.memory.capacity import Capacity
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter, human_size
from llamadeploy.settings import Settings, load_settings
from llamadeploy.weights import adopt, cache, store
from llamadeploy.weights.fetch import bytes_to_fetch
from llamadeploy.weights.local_search import LocalWeights
from llamadeploy.weights.source import HubSource
from llamadeploy.weights.store import Located
from llamadeploy.weights.weight import Weight


@dataclass(frozen=True)
class Pulled:
    weights: list[tuple[Weight, ...]]  # for each model, in the order of the entries
    adopted: list[adopt.Adopted]


def pull_all(
    selection: Selection,
    places: Sequence[Path] = (),
    reporter: Reporter = SILENT,
    *,
    update: bool = False,
    dry_run: bool = False,
) -> Pulled:
    """Fetch what `up` would, less what is in `places`. All is found before anything is fetched."""
    local = LocalWeights(places, reporter) if places else None
    found = []
    for entry in selection.entries:
        for loaded in entry.models:
            said = selection.reporter_for(entry, reporter, loaded)
            with selection.about(entry, loaded):
                found.append(_locate(loaded, entry.settings, local, said, update, dry_run))
    distinct = list({item.weight.path: item for each in found for item in each}.values())
    adopted = adopt.adopt(distinct, local, dry_run=dry_run) if local else []
    missing = _missing(distinct, {each.name for each in adopted if dry_run})
    store.require_disk_space(missing)
    if not dry_run:
        return Pulled([store.fetch(each, reporter) for each in found], adopted)
    reporter.step(f"Would fetch {human_size(missing)}")
    return Pulled([tuple(item.weight for item in each) for each in found], adopted)


def pull(
    loaded: Loaded,
    reporter: Reporter = SILENT,
    *,
    update: bool = False,
    dry_run: bool = False,
    settings: Settings | None = None,
) -> tuple[Weight, ...]:
    """The same for one profile. `settings` say which device a repository's quant is chosen for."""
    selection = Selection.of(loaded, settings or load_settings())
    return pull_all(selection, (), reporter, update=update, dry_run=dry_run).weights[0]


def pull_from(
    loaded: Loaded,
    places: Sequence[Path],
    reporter: Reporter = SILENT,
    *,
    update: bool = False,
    dry_run: bool = False,
) -> tuple[tuple[Weight, ...], list[adopt.Adopted]]:
    """Like `pull`, but it downloads only what is in none of `places`."""
    selection = Selection.of(loaded, Settings())
    pulled = pull_all(selection, places, reporter, update=update, dry_run=dry_run)
    return pulled.weights[0], pulled.adopted


def _locate(
    loaded: Loaded,
    settings: Settings,
    local: LocalWeights | None,
    reporter: Reporter,
    update: bool,
    dry_run: bool,
) -> list[Located]:
    def room() -> Capacity:
        return machine_for(loaded.profile, settings).room

    locate = partial(model_choice.locate, loaded, reporter, record=not dry_run, update=update)
    try:
        if local:
            _, located = locate(
                offline=lambda source, role: cache.find_pin(source, role) or local.pin(source, role)
            )
        else:
            _, located = locate(resolve=model_choice.resolver(loaded, room, reporter))
    except Failure as failure:
        if local and failure.cause == causes.HUB_UNREACHABLE:
            failure.fix = (
                "Nothing was adopted, since only the Hub can say which file is meant. "
                f"{failure.fix} Or serve your file where it is: --set model=PATH."
            )
        raise
    model_choice.say_quant(located[0], reporter)
    return located


def _missing(located: Sequence[Located], to_be_adopted: Collection[str]) -> int:
    from_hub = sum(
        bytes_to_fetch(item.source.repo, file)
        for item in located
        if item.pin and isinstance(item.source, HubSource)
        for file in item.pin.files
        if file.name not in to_be_adopted
    )
    return from_hub + sum(item.bytes_to_fetch for item in located if not item.pin)
