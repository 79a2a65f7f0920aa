"""What a profile would need on this machine or on another, with nothing fetched or started."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llamadeploy.deploy import device as devices
from llamadeploy.deploy import model_choice
from llamadeploy.deploy.candidates import Candidate, best_first, request_for
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare import memory
from llamadeploy.deploy.local.prepare.options import resolve
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host.detect import detect
from llamadeploy.host.facts import Gpu, Host
from llamadeploy.image import targets
from llamadeploy.plan import ranking
from llamadeploy.plan.auto import explain
from llamadeploy.plan.auto.choose import Choice, choose
from llamadeploy.plan.auto.explain import Setting
from llamadeploy.plan.memory.advice import Suggestion
from llamadeploy.plan.memory.assess import Assessment
from llamadeploy.plan.memory.capacity import Capacity, Card
from llamadeploy.plan.plan import Device
from llamadeploy.profile import catalog
from llamadeploy.profile.gpu_count import gpus_named
from llamadeploy.profile.loader import Loaded, load, load_and_report
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Choices, Settings, load_settings
from llamadeploy.weights import cache, store
from llamadeploy.weights.quants import ask_each, list_quants
from llamadeploy.weights.store import Located


@dataclass(frozen=True)
class MemoryPlan:
    """Whether a profile fits, what it needs, and what would make it fit."""

    capacity: Capacity
    weights_bytes: int
    assessment: Assessment | None = None
    suggestions: tuple[Suggestion, ...] = ()
    unknown: str | None = None  # why there is no verdict
    settings: Mapping[str, Setting] = field(default_factory=dict)  # by profile key
    choice: Choice | None = None
    model: Located | None = None
    candidates: tuple[Candidate, ...] = ()  # the quants of a whole repository, the best first
    recorded: bool = False  # the quant is the one on record, which need not be today's best

    @property
    def fits(self) -> bool | None:
        return self.assessment.fits if self.assessment and not self.unknown else None


def plan_memory(
    loaded: Loaded | str,
    settings: Settings | None = None,
    reporter: Reporter = SILENT,
    *,
    vram_mib: Sequence[int] = (),
    ram_mib: int | None = None,
    host: Host | None = None,
) -> MemoryPlan:
    """Say whether a profile will fit, downloading only its files' headers.

    `vram_mib`, one for each GPU, and `ram_mib` describe another machine, all of it free.
    """
    settings = settings or load_settings()
    loaded = load_and_report(loaded, settings, reporter)
    machine = machine_for(loaded.profile, settings, vram_mib, ram_mib, host)
    repo = model_choice.open_repo(loaded)
    if not repo:
        return machine.plan(loaded, reporter)
    pin = store.known_pin("model", repo)
    recorded = bool(pin and (machine.device or not pin.reason))
    try:
        ranked = model_choice.rank(loaded, list_quants(repo), machine.room, reporter)
    except Failure as failure:
        if not (recorded or (not pin and cache.find_pin(repo, "model"))):
            raise
        reporter.warn(f"{failure.message} So only the quant that is known here is shown.")
        ranked = []
    if not recorded and ranked and ranked[0].model:
        loaded = model_choice.with_source(loaded, "model", ranked[0].model.exact_source)
    found = machine.plan(loaded, reporter)
    return replace(
        found, candidates=(*(ranked or [_candidate(str(repo), found)]),), recorded=recorded
    )


def rank_built_ins(
    settings: Settings,
    overrides: Sequence[str] = (),
    reporter: Reporter = SILENT,
    *,
    vram_mib: Sequence[int] = (),
    ram_mib: int | None = None,
) -> list[Candidate]:
    """The built-in profiles that suit a `use`, the best for the machine first."""
    files = catalog.files_by_name(settings.profile_dirs)
    names = [name for name, paths in files.items() if any(map(catalog.is_builtin, paths))]
    profiles = []
    for name in names:
        own, loaded = (load(name, given, settings.profile_dirs) for given in ((), overrides))
        if own.profile.generates == loaded.profile.generates and not own.profile.deprecated:
            profiles.append(loaded)
    host = detect()
    machines = [machine_for(each.profile, settings, vram_mib, ram_mib, host) for each in profiles]

    def judge(pair: tuple[Loaded, Machine]) -> Candidate:
        loaded, machine = pair
        return _candidate(loaded.name, machine.plan(loaded, SILENT))

    if profiles:
        reporter.step(f"Reading the headers of {len(profiles)} built-in profiles' models")
    answers = ask_each(judge, list(zip(profiles, machines, strict=True)))
    found = [
        Candidate(loaded.name, problem=answer) if isinstance(answer, Failure) else answer
        for loaded, answer in zip(profiles, answers, strict=True)
    ]
    return best_first(found, ranking.model_merit)


@dataclass(frozen=True)
class Machine:
    """What a profile is planned for."""

    room: Capacity
    device: Device | None  # None for a machine that is only described
    host: Host
    deployment: LocalDeployment

    def plan(self, loaded: Loaded, reporter: Reporter) -> MemoryPlan:
        # Not recorded: asking must not pin a branch at today's commit.
        loaded, located = model_choice.locate(loaded, reporter, record=False)
        room = self.room
        if self.device:
            choice = memory.choose_here(loaded, located, self.device, self.host, self.deployment)
        else:
            choice = choose(request_for(loaded, located, room))
        found, unknown = choice.assessment, choice.unknown
        if found and not found.short and found.pools[0].free_mib is None:
            option = "--vram" if room.dedicated else "--ram"
            unknown = f"that machine's size was not given ({option})"
        suggestions = () if unknown else tuple(choice.suggestions())
        size, settings = sum(item.weight.size for item in located), explain.settings(choice)
        return MemoryPlan(room, size, found, suggestions, unknown, settings, choice, located[0])


def machine_for(
    profile: Profile,
    settings: Settings,
    vram_mib: Sequence[int] = (),
    ram_mib: int | None = None,
    host: Host | None = None,
) -> Machine:
    deployment, host = LocalDeployment(settings.name), host or detect()
    elsewhere = bool(vram_mib or ram_mib) or _is_foreign(settings.target, host)
    last = None if elsewhere else deployment.read().serving
    choices = resolve(settings, profile, last, switch=False).choices
    if elsewhere:
        room = _described(profile, choices, host, vram_mib, ram_mib)
        return Machine(room, None, host, deployment)
    device = Device()
    if devices.wants_gpu(choices, profile, host):
        native = bool(last and last.plan.server.runtime == "native") or choices.server_bin
        device, _ = devices.on_this_host(choices, host, native=bool(native))
    return Machine(memory.capacity(device, host, deployment), device, host, deployment)


def _candidate(name: str, found: MemoryPlan) -> Candidate:
    assert found.choice and found.model
    return Candidate(name, found.model, ranking.outlook_of(found.choice, found.model.weight.size))


def _is_foreign(name: str | None, host: Host) -> bool:
    if name in (None, "cpu"):
        return False
    return not host.gpus or targets.for_host(host, host.gpus) != targets.named(name or "")


def _described(
    profile: Profile, choices: Choices, host: Host, vram: Sequence[int], ram: int | None
) -> Capacity:
    if vram and (choices.cpu or choices.target == "cpu"):
        message = "The CPU and --vram can't both be chosen."
        raise InvalidInput("invalid-usage", message, "Give the CPU's memory with --ram.")
    imagined = replace(host, gpus=(Gpu(0, "", 0, 0),)) if vram else host
    if not devices.wants_gpu(choices, profile, imagined):
        return Capacity((), ram or 0, ram or 0)
    target = targets.named(choices.target) if choices.target else None
    if not (vram or target) and host.gpus:  # these GPUs, with other RAM
        here = memory.capacity(devices.on_this_host(choices, host, native=False)[0], host)
        vram = () if here.shared else [card.total_mib for card in here.cards]
        shared = here.shared
    else:
        shared = bool(target and target.jetpack)
    if shared:
        size = ram or sum(vram)
        return Capacity((Card("the GPU", size, size),), size, size, shared=True)
    if len(vram) < 2:
        listed = 1 if vram else gpus_named(profile)  # one size given is one card
        if choices.gpus and choices.gpus != "all":
            listed = len(choices.gpus.split(","))
        vram = list(vram or [0]) * listed
    names = [f"GPU {n}" for n in range(len(vram))] if len(vram) > 1 else ["the GPU"]
    return Capacity(tuple(map(Card, names, vram, vram)), ram or 0, ram or 0)
