"""What follows from a server's build, and from where it put the model when it started."""

from collections.abc import Collection, Iterator, Sequence

from llamadeploy.deploy.state.folder import command_for
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Gpu, Host
from llamadeploy.image.labels import runs_on
from llamadeploy.ops.bench.slow.finding import Finding
from llamadeploy.plan import attention
from llamadeploy.plan.plan import Plan
from llamadeploy.server import log as server_log

# Of the weights. The embeddings stay in RAM, and in a small model they are a large part.
_MOSTLY_ON_GPU = 0.6
_PLACE_TENSORS = {"--override-tensor", "-ot", "--moe-cache-mib"}


def placement(plan: Plan, log: str) -> Iterator[Finding]:
    if not (plan.device.is_gpu and (counts := server_log.offloaded_layers(log))):
        return
    on_gpu, layers = counts
    if on_gpu < layers:
        fix = (
            "Raise `gpu_layers`, or free some of the GPU's memory and start it again. "
            "`llamadeploy plan PROFILE` shows which context or quant would fit."
        )
        message = f"{layers - on_gpu} of its {layers} layers run on the CPU."
        yield Finding(kind="layers-on-cpu", message=message, fix=fix)
    if found := _attention(plan, log, layers, whole=on_gpu == layers):
        yield Finding(kind="attention-on-cpu", message=found[0], fix=found[1])
    if server_log.converts_cache(log):
        yield Finding(
            kind="cache-converted",
            message="This build lacks a kernel for the cache's types, and keeps converting it.",
            fix="Set `cache_type_k` and `cache_type_v` both to q8_0, or both to f16.",
        )


def _attention(plan: Plan, log: str, layers: int, *, whole: bool) -> tuple[str, str] | None:
    if whole and server_log.cache_in_ram(log):
        fix = "Take --no-kv-offload out of `extra_args`. If it then does not fit, lower `context`."
        return "The KV cache is in RAM, so attention runs on the CPU.", fix
    try:
        attention.require_kernels(plan, converts=not server_log.lacks_attention_kernels(log))
    except Failure as failure:
        return failure.message, failure.fix
    # An operation that the GPU lacks takes each layer to the CPU and back, and so do its experts.
    splits = server_log.graph_splits(log) or 0
    placed_by_hand = _PLACE_TENSORS & set(plan.flags)
    if splits >= 2 * (layers - 1) > 4 and _mostly_on_gpu(log) and not placed_by_hand:
        message = f"Each token changes device {splits - 1} times, most likely for attention."
        return message, "Set `flash_attention: auto` with an f16 cache, or run `upgrade`."
    return None


def ptx(
    plan: Plan, machine_code: Collection[int] | None, gpus: Sequence[Gpu], host: Host
) -> Iterator[Finding]:
    """`machine_code` is None if it is not known."""
    if machine_code is None:
        return
    tegra = bool(host.jetson)
    lacking = [
        g.arch for g in gpus if not any(runs_on(n, g.arch, tegra=tegra) for n in machine_code)
    ]
    if lacking:
        message = (
            f"This build has no machine code for sm_{lacking[0]}, so the driver compiles its PTX. "
            "Unless that is cached, a start and the first answers can take a minute."
        )
        yield Finding(kind="ptx-compiled", message=message, fix=_another_build(plan, "build"))


def vector_instructions(plan: Plan, log: str, host: Host) -> Iterator[Finding]:
    on_gpu, layers = server_log.offloaded_layers(log) or (0, 0)
    if plan.device.is_gpu and _mostly_on_gpu(log) and on_gpu == layers:
        return  # the CPU has next to nothing to compute
    if unused := server_log.unused_vector_instructions(log, host.cpu_flags):
        yield Finding(
            kind="vector-instructions",
            message=f"This build leaves the CPU's {' and '.join(unused)} unused.",
            fix=_another_build(plan, "build --native"),
        )


def _another_build(plan: Plan, build: str) -> str:
    runtime = " --runtime native" * (plan.server.runtime == "native")
    upgrade = command_for(plan.name, "upgrade")
    return f"Run `{upgrade}`. If it finds no other build, `llamadeploy {build}{runtime}` makes one."


def _mostly_on_gpu(log: str) -> bool:
    weights = sum(server_log.model_buffers(log).values())
    return server_log.gpu_weights_mib(log) >= _MOSTLY_ON_GPU * weights
