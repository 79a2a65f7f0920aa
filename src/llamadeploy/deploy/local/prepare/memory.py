"""Putting this machine's memory to the planner, and acting on its verdict."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from llamadeploy.deploy import model_choice
from llamadeploy.deploy.candidates import request_for
from llamadeploy.deploy.device import select_gpus
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare import gpu_errors
from llamadeploy.errors import Failure
from llamadeploy.host.detect import detect
from llamadeploy.host.facts import Gpu, Host
from llamadeploy.plan.auto import explain
from llamadeploy.plan.auto.choose import Choice, choose, recall
from llamadeploy.plan.auto.request import Request
from llamadeploy.plan.memory import wording
from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.plan.memory.capacity import Capacity, Card, fit_together, headroom
from llamadeploy.plan.plan import Device, Footprint, Plan
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import Reporter, human_size
from llamadeploy.support.files import short_hash
from llamadeploy.weights.store import Located

_OR_FORCE = "To try it as it is, pass --force."


def settle(
    loaded: Loaded,
    device: Device,
    host: Host,
    deployment: LocalDeployment,
    reporter: Reporter,
    *,
    record: bool = True,
) -> Loaded:
    """Choose its quant for this machine and find its projector, where it leaves those open."""
    room = partial(capacity, device, host, deployment)
    return model_choice.settle(loaded, room, reporter, record=record)


def fit(
    loaded: Loaded,
    located: Sequence[Located],
    device: Device,
    host: Host,
    deployment: LocalDeployment,
    reporter: Reporter,
    *,
    force: bool = False,
    share: float = 1,
) -> Choice:
    """Choose what is unset, say so, and refuse what can't fit. It fetches nothing but headers."""
    running = deployment.running_plan()
    choice = choose_here(loaded, located, device, host, deployment, share=share)
    found = choice.assessment
    if not found:
        reporter.warn(f"The memory that it needs is unknown, since {choice.unknown}.")
        if not (running and _serves(running, located)):
            _check_weights_alone(choice.profile, located, choice.request.capacity, reporter, force)
    elif running and _stored(running, choice.request):
        return choice
    elif found.short:
        message = wording.shortfall(found)
        fix = wording.remedy(found, choice.suggestions())
        if found.verdict == "refused" and not force:
            cause = "vram-oom" if found.short[0].on_gpu else "host-oom"
            raise Failure(cause, message, f"{fix} {_OR_FORCE}")
        reporter.warn(f"{message} Trying it. {fix}")
    for line in explain.summary(choice):
        reporter.step(line)
    for warning in filter(None, [explain.slowdown(choice), wording.growth(found)] if found else []):
        reporter.warn(warning)
    return choice


def choose_here(
    loaded: Loaded,
    located: Sequence[Located],
    device: Device,
    host: Host,
    deployment: LocalDeployment,
    *,
    share: float = 1,
) -> Choice:
    """Choose for this machine. Free memory varies, so an earlier choice is kept while it works."""
    request = request_for(loaded, located, capacity(device, host, deployment))
    share *= host.allowance.may_grow if host.allowance else 1
    request = replace(request, share=share, basis=_basis(request, located, share))
    serving = deployment.read().serving
    if serving and (earlier := _stored(serving.plan, request)):
        kept = recall(request, earlier)
        short = kept.assessment.short if kept.assessment else ()
        outgrown = any((p.on_gpu or host.allowance) and p.verdict != "tight" for p in short)
        if not outgrown or (deployment.running_plan() and not host.allowance):
            return kept
    return choose(request)


@contextmanager
def remembering_error(plan: Plan, deployment: LocalDeployment) -> Iterator[None]:
    """Surround a server's start and proof, to note how far its estimate was out on this GPU."""
    measurable = plan.footprint and plan.device.is_gpu and not plan.models
    before = gpus_of(plan.device, detect()) if measurable else ()
    yield
    if not (plan.footprint and before) or any(g.shared_memory or g.mig for g in before):
        return
    usage = deployment.usage(plan)
    real = usage.gpu_mib if usage else None
    if real is None:  # the driver won't say which process holds what
        after = gpus_of(plan.device, detect())
        real = sum(g.free_mib or 0 for g in before) - sum(g.free_mib or 0 for g in after)
    # A projector takes its largest buffer only for the largest image, which no proof sends.
    whole = not any(weight.role == "mmproj" for weight in plan.weights)
    if real > 0:
        gpu_errors.remember(before, plan.footprint, real, whole=whole)


def fits_beside(plan: Plan, host: Host) -> bool:
    """Whether it could start now, with whatever runs left running."""
    gpus = gpus_of(plan.device, host)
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
    on_gpus, in_ram = held_by(deployment, host) if deployment else ({}, 0)
    gpus = gpus_of(device, host)
    ram = min(host.available_ram_mib + in_ram, host.ram_mib)
    ram = host.allowance.ram_mib if host.allowance else ram

    def free(gpu: Gpu) -> int:
        if host.allowance and not gpu.shared_memory:
            return host.allowance.gpu_mib.get(gpu.index, 0)
        if gpu.shared_memory or gpu.free_mib is None:
            return ram if gpu.shared_memory else gpu.memory_mib
        return min(gpu.free_mib + on_gpus.get(gpu.index, 0), gpu.memory_mib)

    def name(gpu: Gpu) -> str:
        return gpu.name if len(gpus) == 1 else f"{gpu.name} ({gpu.index})"

    cards = tuple(Card(name(g), g.memory_mib, free(g), gpu_errors.error_mib(g)) for g in gpus)
    shared = any(gpu.shared_memory for gpu in gpus)
    return Capacity(cards, host.ram_mib, ram, shared, host.cores - host.efficiency_cores)


def gpus_of(device: Device, host: Host) -> tuple[Gpu, ...]:
    try:
        return select_gpus(host, ",".join(device.ids) or "all") if device.is_gpu else ()
    except Failure:  # an earlier plan's card may be gone
        return ()


def held_by(deployment: LocalDeployment, host: Host) -> tuple[dict[int, int], int]:
    """MiB on each GPU, and in RAM beyond the mapped files, which count as available already."""
    if not (plan := deployment.running_plan()):
        return {}, 0
    usage = deployment.usage(plan)
    stored = plan.footprint or Footprint(gpu_mib=0, ram_mib=0)
    in_ram = usage.pinned_ram_mib if usage else stored.ram_mib
    gpus = gpus_of(plan.device, host)
    used = {gpu.index: gpu.memory_mib - (gpu.free_mib or 0) for gpu in gpus}
    if usage and usage.gpu_mib is not None:
        on_gpus = usage.gpu_mib
    else:  # with no word of it at all, better to try than to refuse because of our own server
        on_gpus = stored.gpu_mib if plan.footprint else sum(used.values())
    if any(gpu.shared_memory for gpu in gpus):
        return {}, in_ram + on_gpus
    return {n: on_gpus * mib // max(sum(used.values()), 1) for n, mib in used.items()}, in_ram


def _stored(serving: Plan, request: Request) -> Footprint | None:
    """The footprint of one of its models, if nothing that it followed from has changed."""
    stored = (part.footprint for part in serving.parts if part.footprint)
    return next((each for each in stored if each.basis == request.basis), None)


def _basis(request: Request, located: Sequence[Located], share: float) -> str:
    files = [
        (weight.role, file.path.name, weight.commit, file.size, file.modified_ns)
        for weight in (item.weight for item in located)
        for file in weight.files
    ]
    room = request.capacity
    cards = [(card.name, card.total_mib * room.dedicated) for card in room.cards]
    adapters = [header.file_size for header in request.adapters]
    return short_hash(repr((files, adapters, cards, room.cores, share, request.inputs())))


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
