"""Whether a profile fits this machine's memory, and where its experts go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamadeploy.deploy.device import select_gpus
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Gpu, Host
from llamadeploy.plan.make import with_experts_on_cpu
from llamadeploy.plan.memory import wording
from llamadeploy.plan.memory.advice import advise
from llamadeploy.plan.memory.arguments import Arguments, read_arguments
from llamadeploy.plan.memory.assess import Assessment, assess
from llamadeploy.plan.memory.capacity import Capacity, Card, fit_together, headroom
from llamadeploy.plan.memory.estimate import ModelSet
from llamadeploy.plan.memory.model import Unknown
from llamadeploy.plan.plan import Device, Footprint, Plan
from llamadeploy.profile.audit import adapter_headers
from llamadeploy.profile.schema import Profile
from llamadeploy.report import Reporter, human_size
from llamadeploy.support.files import short_hash
from llamadeploy.weights.store import Located, headers

_OR_FORCE = "To try it as it is, pass --force."


@dataclass(frozen=True)
class Fitted:
    profile: Profile
    footprint: Footprint | None  # None: unknown


def fit(
    profile: Profile,
    located: Sequence[Located],
    device: Device,
    host: Host,
    deployment: LocalDeployment,
    reporter: Reporter,
    *,
    force: bool = False,
) -> Fitted:
    """Place `experts: auto`, and refuse what can't fit, fetching nothing but headers."""
    serving = deployment.read().serving
    try:
        models = read_models(located, profile)
        kept = stored_footprint(profile, located, device, host, deployment)
        if serving and kept and deployment.is_running(serving.plan):
            return Fitted(assess(profile, models, capacity(device, host), kept).profile, kept)
        room = capacity(device, host, deployment)
        found = assess_again(profile, models, room, kept)
    except Unknown as unknown:
        reporter.warn(f"The memory that it needs is unknown, since {unknown}.")
        if not (serving and _serves(serving.plan, located) and deployment.is_running(serving.plan)):
            _check_weights_alone(profile, located, capacity(device, host), reporter, force)
        return Fitted(with_experts_on_cpu(profile, device), None)
    if found.short:
        message = wording.shortfall(found)
        fix = wording.remedy(found, advise(profile, models, room, found))
        if found.verdict == "refused" and not force:
            cause = "vram-oom" if found.short[0].on_gpu else "host-oom"
            raise Failure(cause, message, f"{fix} {_OR_FORCE}")
        reporter.warn(f"{message} Trying it. {fix}")
    for line in found.adapted:
        reporter.step(line)
    if warning := wording.growth(found):
        reporter.warn(warning)
    return Fitted(found.profile, found.footprint(_basis(profile, located, device, host)))


def fits_beside(plan: Plan, host: Host) -> bool:
    """Whether it could start now, with whatever runs left running."""
    gpus = _gpus(plan.device, host)
    unseen = [gpu for gpu in gpus if gpu.free_mib is None and not gpu.shared_memory]
    if not plan.footprint or unseen or (plan.device.is_gpu and not gpus):
        return False
    room = capacity(plan.device, host)
    # With less than its margin, llama.cpp's --fit would shrink the new server, and for good.
    margin = Arguments.fit_target * len(gpus) if plan.fits_itself else 0
    spare = headroom([plan.footprint], room).gpu_mib
    return fit_together([plan.footprint], room) and spare >= margin


def capacity(device: Device, host: Host, deployment: LocalDeployment | None = None) -> Capacity:
    """What is free now, and what the deployment's server will give back when it is replaced."""
    on_gpus, in_ram = _held(deployment, host) if deployment else ({}, 0)
    gpus = _gpus(device, host)
    ram = min(host.available_ram_mib + in_ram, host.ram_mib)

    def free(gpu: Gpu) -> int:
        if gpu.shared_memory or gpu.free_mib is None:
            return ram if gpu.shared_memory else gpu.memory_mib
        return min(gpu.free_mib + on_gpus.get(gpu.index, 0), gpu.memory_mib)

    def name(gpu: Gpu) -> str:
        return gpu.name if len(gpus) == 1 else f"{gpu.name} ({gpu.index})"

    cards = tuple(Card(name(gpu), gpu.memory_mib, free(gpu)) for gpu in gpus)
    return Capacity(cards, host.ram_mib, ram, shared=any(gpu.shared_memory for gpu in gpus))


def read_models(located: Sequence[Located], profile: Profile | None = None) -> ModelSet:
    """Read the headers of the weights and the profile's adapters, for `assess`. Raises Unknown."""
    adapters = tuple(adapter_headers(profile)) if profile else ()
    return replace(ModelSet.from_headers(headers(located)), adapters=adapters)


def stored_footprint(
    profile: Profile,
    located: Sequence[Located],
    device: Device,
    host: Host,
    deployment: LocalDeployment,
) -> Footprint | None:
    """The serving plan's, if nothing that it followed from has changed."""
    serving = deployment.read().serving
    stored = serving.plan.footprint if serving else None
    return stored if stored and stored.basis == _basis(profile, located, device, host) else None


def assess_again(
    profile: Profile, models: ModelSet, room: Capacity, kept: Footprint | None
) -> Assessment:
    """Assess a profile, keeping an earlier placement for as long as that fits."""
    found = assess(profile, models, room, kept)
    outgrown = kept and any(pool.on_gpu and pool.verdict != "tight" for pool in found.short)
    return assess(profile, models, room) if outgrown else found


def _gpus(device: Device, host: Host) -> tuple[Gpu, ...]:
    try:
        return select_gpus(host, ",".join(device.ids) or "all") if device.is_gpu else ()
    except Failure:  # an earlier plan's card may be gone
        return ()


def _held(deployment: LocalDeployment, host: Host) -> tuple[dict[int, int], int]:
    """MiB on each GPU, and in RAM beyond the mapped files, which count as available already."""
    serving = deployment.read().serving
    if not (serving and deployment.is_running(serving.plan)):
        return {}, 0
    plan, usage = serving.plan, deployment.usage(serving.plan)
    stored = plan.footprint or Footprint(gpu_mib=0, ram_mib=0)
    in_ram = usage.pinned_ram_mib if usage else stored.ram_mib
    gpus = _gpus(plan.device, host)
    used = {gpu.index: gpu.memory_mib - (gpu.free_mib or 0) for gpu in gpus}
    if usage and usage.gpu_mib is not None:
        on_gpus = usage.gpu_mib
    else:  # with no word of it at all, better to try than to refuse because of our own server
        on_gpus = stored.gpu_mib if plan.footprint else sum(used.values())
    if any(gpu.shared_memory for gpu in gpus):
        return {}, in_ram + on_gpus
    return {n: on_gpus * mib // max(sum(used.values()), 1) for n, mib in used.items()}, in_ram


def _basis(profile: Profile, located: Sequence[Located], device: Device, host: Host) -> str:
    files = [
        (weight.role, weight.source, weight.commit, file.size, file.modified_ns)
        for weight in (item.weight for item in located)
        for file in weight.files
    ]
    cards = [(gpu.name, gpu.memory_mib * (not gpu.shared_memory)) for gpu in _gpus(device, host)]
    adapters = [header.file_size for header in adapter_headers(profile)]
    facts = ([*files, *adapters], cards, profile.experts, profile.fit, read_arguments(profile))
    return short_hash(repr(facts))


def _serves(plan: Plan, located: Sequence[Located]) -> bool:
    return [weight.path for weight in plan.weights] == [item.weight.path for item in located]


def _check_weights_alone(
    profile: Profile, located: Sequence[Located], room: Capacity, reporter: Reporter, force: bool
) -> None:
    """Judge a model that has no estimate: are its weights larger than all the memory?"""
    cards = 0 if room.shared else sum(card.total_mib for card in room.cards)
    needed, have = sum(item.weight.size for item in located), (room.total_ram_mib + cards) << 20
    if not room.total_ram_mib or needed <= have:
        return
    message = (
        f"The weights take {human_size(needed)}; there is {human_size(have)} of memory in all."
    )
    if profile.load_mode in (None, "mmap"):
        reporter.warn(f"{message} They will be read from disk as it runs, which is very slow.")
    elif force:
        reporter.warn(message)
    else:
        raise Failure("host-oom", message, f"Take a smaller quant or model. {_OR_FORCE}")
