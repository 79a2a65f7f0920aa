"""What a profile would need on this machine or on another, with nothing fetched or started."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llamadeploy.deploy import device as devices
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare import memory
from llamadeploy.deploy.local.prepare.options import resolve
from llamadeploy.errors import InvalidInput
from llamadeploy.host.detect import detect
from llamadeploy.host.facts import Gpu, Host
from llamadeploy.image import targets
from llamadeploy.plan.auto import explain
from llamadeploy.plan.auto.choose import Choice, choose
from llamadeploy.plan.auto.explain import Setting
from llamadeploy.plan.memory.advice import Suggestion
from llamadeploy.plan.memory.assess import Assessment
from llamadeploy.plan.memory.capacity import Capacity, Card
from llamadeploy.plan.plan import Device
from llamadeploy.profile.gpu_count import gpus_named
from llamadeploy.profile.loader import Loaded, load_and_report
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Choices, Settings, load_settings
from llamadeploy.weights import store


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
    profile, deployment, host = loaded.profile, LocalDeployment(settings.name), host or detect()
    elsewhere = bool(vram_mib or ram_mib) or _is_foreign(settings.target, host)
    last = None if elsewhere else deployment.read().serving
    choices = resolve(settings, profile, last, switch=False).choices
    if elsewhere:
        device, room = None, _described(profile, choices, host, vram_mib, ram_mib)
    else:
        device = Device()
        if devices.wants_gpu(choices, profile, host):
            native = bool(last and last.plan.server.runtime == "native") or choices.server_bin
            device, _ = devices.on_this_host(choices, host, native=bool(native))
        room = memory.capacity(device, host, deployment)
    # Not recorded: asking must not pin a branch at today's commit.
    located = store.locate(
        profile.sources(), reporter, optional=loaded.optional, record=False, check_disk=False
    )
    size = sum(item.weight.size for item in located)
    if device:
        choice = memory.choose_here(loaded, located, device, host, deployment)
    else:
        choice = choose(memory.request_for(loaded, located, room))
    found, unknown = choice.assessment, choice.unknown
    if found and not found.short and found.pools[0].free_mib is None:
        unknown = f"that machine's size was not given ({'--vram' if room.dedicated else '--ram'})"
    suggestions = () if unknown else tuple(choice.suggestions())
    return MemoryPlan(room, size, found, suggestions, unknown, explain.settings(choice), choice)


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
