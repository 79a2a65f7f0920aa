"""A rough speed, from the bytes that each token and each batch must read. It is for comparing."""

from collections import Counter
from math import ceil

from llamadeploy.plan.auto import rules
from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.plan.memory.capacity import Capacity
from llamadeploy.plan.memory.layout import RAM, lay_out
from llamadeploy.plan.memory.model import Model

_GB = 10**9


def tokens_per_second(model: Model, arguments: Arguments, capacity: Capacity) -> float:
    """Generation, with a short context and no draft."""
    read = _weights(model, arguments, capacity, model.experts_used / max(model.experts, 1))
    cpu = min(rules.CPU_BANDWIDTH, rules.CORE_BANDWIDTH * capacity.cores or rules.CPU_BANDWIDTH)
    return 1 / (_seconds(read, capacity, cpu) + len(model.trunk) * rules.SECONDS_PER_LAYER)


def typical_seconds(model: Model, arguments: Arguments, capacity: Capacity) -> float:
    """A typical request's time on a GPU, less the arithmetic, which no setting changes."""
    batch = _seconds(_weights(model, arguments, capacity, 1), capacity, rules.BUS_BANDWIDTH)
    prompt = batch * ceil(rules.TYPICAL_PROMPT / arguments.ubatch)
    answer = rules.TYPICAL_ANSWER / tokens_per_second(model, arguments, capacity)
    small_cache = arguments.cache_type_k == rules.SMALL_CACHE
    return (prompt + answer) * (rules.SMALL_CACHE_COST if small_cache else 1)


def _weights(model: Model, arguments: Arguments, capacity: Capacity, used: float) -> Counter[int]:
    """Bytes by place, where `used` is the share of the experts that is read."""
    layout = lay_out(model, arguments, [card.free_mib for card in capacity.cards])
    sizes = layout.weights(model.outputs, layout.output)
    for n in model.trunk:
        tensors = model.layers[n].tensors.items()
        read = {name: int(size * used) if "_exps" in name else size for name, size in tensors}
        sizes.update(layout.weights(read, layout.layers[n]))
    return sizes


def _seconds(sizes: Counter[int], capacity: Capacity, from_ram: float) -> float:
    def bandwidth(place: int) -> float:
        if place == RAM or capacity.shared:
            return from_ram if place == RAM else rules.SHARED_BANDWIDTH
        least, most = rules.GPU_BANDWIDTH_RANGE
        by_size = capacity.cards[place].total_mib / 1024 * rules.GPU_BANDWIDTH_PER_GB
        return min(max(by_size, least), most)

    return sum(size / _GB / bandwidth(place) for place, size in sizes.items())
