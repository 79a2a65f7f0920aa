"""Settling what a profile leaves open about its weights: which quant, and which projector."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from llamadeploy.deploy.candidates import Candidate, rank_quants
from llamadeploy.errors import Failure
from llamadeploy.plan import ranking
from llamadeploy.plan.memory.capacity import Capacity
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter, human_size
from llamadeploy.weights import cache, file_names, hub, projectors, store
from llamadeploy.weights.cache_index import Pin
from llamadeploy.weights.quants import Quants, list_quants
from llamadeploy.weights.source import HubSource, Role, Source
from llamadeploy.weights.store import Located

Room = Callable[[], Capacity]  # called only if there is a quant to choose

# With any of these, the profile has had its say about the projector.
_PROJECTOR_FLAGS = {"-mmu", "--mmproj-url", "--no-mmproj", "--no-mmproj-auto"}
_PROJECTOR_VARIABLES = {"LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL", "LLAMA_ARG_MMPROJ_AUTO"}
_CLEARLY_LARGER = 1.1


def settle(loaded: Loaded, room: Room | None, reporter: Reporter, *, record: bool) -> Loaded:
    """The profile, with sources that `store.locate` can find. It fetches nothing but headers.

    With no `room`, it is for another machine, for which no quant can be chosen.
    """
    repo = open_repo(loaded)
    if not (repo or wants_projector(loaded)):
        return loaded
    if not room:
        refuse_local_choice(loaded)
    resolve = resolver(loaded, room, reporter) if room else hub.resolve
    source = loaded.profile.sources()["model"]
    find = partial(store.locate, record=record, check_disk=False, offline=_cached(reporter))
    (model,) = find({"model": source}, reporter, resolve=resolve)
    say_quant(model, reporter)
    if repo and not record and not store.known_pin("model", repo):
        loaded = with_source(loaded, "model", model.exact_source)
    return with_projector(loaded, model, reporter, record=record)


def settle_offline(loaded: Loaded, reporter: Reporter) -> Loaded:
    """As much of that as local files and earlier commands' records tell."""
    if not wants_projector(loaded):
        return loaded
    found = projectors.find_offline(loaded.profile.sources()["model"], reporter)
    return _using(loaded, found, reporter)


def locate(
    loaded: Loaded,
    reporter: Reporter,
    *,
    record: bool,
    update: bool = False,
    resolve: store.Resolver = hub.resolve,
    offline: store.PinFinder | None = None,
) -> tuple[Loaded, list[Located]]:
    """Like `store.locate` for all of a profile's weights, with the projector that it may gain."""
    offline = offline or _cached(reporter)
    find = partial(
        store.locate, reporter=reporter, record=record, check_disk=False, offline=offline
    )
    sources = loaded.profile.sources()
    located = find(sources, optional=loaded.optional, update=update, resolve=resolve)
    loaded = with_projector(loaded, located[0], reporter, record=record)
    found = {role: each for role, each in loaded.profile.sources().items() if role not in sources}
    return loaded, [located[0], *find(found), *located[1:]]


def with_source(loaded: Loaded, role: Role, source: Source | None) -> Loaded:
    return replace(loaded, profile=loaded.profile.model_copy(update={role: source and str(source)}))


# The projector.


def wants_projector(loaded: Loaded) -> bool:
    """Whether to look for one. It must be open to us, and the proof must be able to try it."""
    profile = loaded.profile
    flags = {arg.partition("=")[0].replace("_", "-") for arg in profile.extra_args}
    in_arguments = flags & _PROJECTOR_FLAGS or profile.env.keys() & _PROJECTOR_VARIABLES
    decided = profile.mmproj or profile.declines("mmproj") or in_arguments
    provable = profile.generates and (not profile.probes or any(p.image for p in profile.probes))
    return profile.auto and provable and not decided and "model" not in loaded.wishes


def with_projector(loaded: Loaded, model: Located, reporter: Reporter, *, record: bool) -> Loaded:
    if not wants_projector(loaded):
        return loaded
    return _using(loaded, projectors.find(model, reporter, record=record), reporter)


def _using(loaded: Loaded, projector: Source | None, reporter: Reporter) -> Loaded:
    if not projector:
        return loaded
    name, where = (
        (projector.name, "beside the model")
        if isinstance(projector, Path)
        else (projector.file, "in its repository")
    )
    reporter.step(f"Projector: {name}, found {where}; --set mmproj=null declines it")
    return with_source(loaded, "mmproj", projector)


# The quant.


def open_repo(loaded: Loaded) -> HubSource | None:
    """The model's repository, if the profile names no file or quant in it."""
    source = loaded.profile.sources()["model"]
    return source if isinstance(source, HubSource) and source.names_only_a_repo else None


def rank(loaded: Loaded, quants: Quants, room: Capacity, reporter: Reporter) -> list[Candidate]:
    def complete(model: Located) -> Loaded:
        return with_projector(loaded, model, SILENT, record=False)

    return rank_quants(quants, room, complete, reporter)


def resolver(loaded: Loaded, room: Room, reporter: Reporter) -> store.Resolver:
    """For `store.locate`, which pins its answer: a whole repository means its best quant."""

    def resolve(source: HubSource, role: Role) -> Pin:
        if role != "model" or not source.names_only_a_repo:
            return hub.resolve(source, role)
        quants = list_quants(source)
        if len(quants.names) == 1:
            return quants.pin(quants.names[0])
        if not (capacity := room()).known:
            raise file_names.ambiguous(source, role, quants.names)
        ranked = rank(loaded, quants, capacity, reporter)
        best = ranked[0]
        assert best.model and best.model.pin and best.outlook
        if best.outlook.fits is False:
            raise _none_fits(source, best, capacity)
        return best.model.pin.model_copy(update={"reason": reason(ranked)})

    return resolve


def _cached(reporter: Reporter) -> store.PinFinder:
    """What stands in for a Hub that can't be asked. It need not hold the best quant."""

    def find(source: HubSource, role: Role) -> Pin | None:
        pin = cache.find_pin(source, role)
        if pin and role == "model" and source.names_only_a_repo:
            reporter.warn(
                f"The Hub could not be asked, so {source} means {pin.files[0].name}, which is in "
                f"the cache. `llamadeploy pull {source} --update` chooses among all its quants."
            )
        return pin

    return find


def reason(ranked: Sequence[Candidate]) -> str:
    """Why the first is the best, as against the next step up in quality."""
    best = ranked[0].outlook
    assert best
    words = [f"the best of {len(ranked)} for this machine"]
    if best.fits is None:
        words[0] += ", going by sizes alone"
    least_bits = best.bits * _CLEARLY_LARGER if best.is_sound else 0
    larger = {
        each.outlook: label(each.file)
        for each in ranked
        if each.outlook and each.outlook.is_sound and each.outlook.bits >= least_bits
    }
    if larger:
        rival = min(larger, key=lambda outlook: (outlook.old_kind, outlook.size))
        words.append(f"{larger[rival]} {ranking.why_not(rival, best)}")
    if not best.is_sound:
        words.append("with so few bits, expect worse answers than from a 4-bit quant")
    return "; ".join(words)


def label(name: str) -> str:
    return file_names.quant_of(name) or name


def say_quant(model: Located, reporter: Reporter) -> None:
    """Say it at every use, and not only when it is chosen: it decides the answers' quality."""
    if model.pin and model.pin.reason:
        name, size = label(model.pin.files[0].name), human_size(model.weight.size)
        reporter.step(f"Quant: {name} ({size}), chosen as {model.pin.reason}")
        reporter.step(f"It stays until `llamadeploy pull {model.source} --update` chooses again")


def refuse_local_choice(loaded: Loaded) -> None:
    """Keep a quant that was chosen for this machine's memory from going to another unnoticed."""
    repo = open_repo(loaded)
    if repo and (pin := store.known_pin("model", repo)) and pin.reason:
        raise Failure(
            "quant-ambiguous",
            f"{repo} has several quants, and the memory of the machine that it is for is unknown.",
            f"`llamadeploy plan {repo} --vram SIZE` ranks them. Name one, such as the one that was "
            f"chosen for this machine: {replace(repo, file=pin.files[0].name)}",
        )


def _none_fits(source: HubSource, smallest: Candidate, room: Capacity) -> Failure:
    size = human_size(smallest.outlook.size if smallest.outlook else 0)
    return Failure(
        "vram-oom" if room.cards else "host-oom",
        f"No quant of {source} fits in the memory that is free. The smallest takes {size}.",
        f"Take a smaller model. `llamadeploy plan {source}` shows what is lacking, and "
        f"`llamadeploy up {smallest.profile} --force` tries the smallest all the same.",
    )
