"""`pull`: filling the cache, from the Hub or from a user's folders."""

from collections.abc import Sequence
from pathlib import Path

from llamadeploy import causes
from llamadeploy.deploy import model_choice
from llamadeploy.deploy.memory_plan import machine_for
from llamadeploy.errors import Failure
from llamadeploy.plan.memory.capacity import Capacity
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter, human_size
from llamadeploy.settings import Settings, load_settings
from llamadeploy.weights import adopt, cache, store
from llamadeploy.weights.fetch import bytes_to_fetch
from llamadeploy.weights.local_search import LocalWeights
from llamadeploy.weights.source import HubSource
from llamadeploy.weights.weight import Weight


def pull(
    loaded: Loaded,
    reporter: Reporter = SILENT,
    *,
    update: bool = False,
    dry_run: bool = False,
    settings: Settings | None = None,
) -> tuple[Weight, ...]:
    """Fetch what `up` would. `settings` say which device a repository's quant is chosen for."""

    def room() -> Capacity:
        return machine_for(loaded.profile, settings or load_settings()).room

    resolve = model_choice.resolver(loaded, room, reporter)
    _, located = model_choice.locate(
        loaded, reporter, record=not dry_run, update=update, resolve=resolve
    )
    model_choice.say_quant(located[0], reporter)
    store.require_disk_space(sum(item.bytes_to_fetch for item in located))
    if not dry_run:
        return store.fetch(located, reporter)
    reporter.step(f"Would fetch {human_size(sum(item.bytes_to_fetch for item in located))}")
    return tuple(item.weight for item in located)


def pull_from(
    loaded: Loaded,
    places: Sequence[Path],
    reporter: Reporter = SILENT,
    *,
    update: bool = False,
    dry_run: bool = False,
) -> tuple[tuple[Weight, ...], list[adopt.Adopted]]:
    """Like `pull`, but it downloads only what is in none of `places`."""
    local = LocalWeights(places, reporter)
    try:
        _, located = model_choice.locate(
            loaded,
            reporter,
            record=not dry_run,
            update=update,
            offline=lambda source, role: cache.find_pin(source, role) or local.pin(source, role),
        )
    except Failure as failure:
        if failure.cause == causes.HUB_UNREACHABLE:
            failure.fix = (
                "Nothing was adopted, since only the Hub can say which file is meant. "
                f"{failure.fix} Or serve your file where it is: --set model=PATH."
            )
        raise
    model_choice.say_quant(located[0], reporter)
    adopted = adopt.adopt(located, local, dry_run=dry_run)
    names = {each.name for each in adopted}
    missing = sum(
        bytes_to_fetch(item.source.repo, file)
        for item in located
        if item.pin and isinstance(item.source, HubSource)
        for file in item.pin.files
        if not (dry_run and file.name in names)
    )
    missing += sum(item.bytes_to_fetch for item in located if not item.pin)
    store.require_disk_space(missing)
    if not dry_run:
        return store.fetch(located, reporter), adopted
    reporter.step(f"Would fetch {human_size(missing)}")
    return tuple(item.weight for item in located), adopted
