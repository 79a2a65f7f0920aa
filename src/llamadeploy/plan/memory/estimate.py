"""Adding up the memory of a model, its draft and its projector."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llamadeploy.plan.memory.arguments import Arguments
from llamadeploy.plan.memory.capacity import Capacity, Card, Pool
from llamadeploy.plan.memory.context import LlamaContext
from llamadeploy.plan.memory.layout import RAM, Layout, lay_out
from llamadeploy.plan.memory.model import BLOCK, Model, describe, number, tensor_sizes
from llamadeploy.weights.header import Header
from llamadeploy.weights.source import Role

MIB = 1 << 20
_PROGRAM = 40 * MIB
_PER_TOKEN = 400  # bytes in the tokenizer's tables
_CUDA_LIBRARIES = 330 * MIB  # in RAM
_CUBLAS_LIBRARY = 100 * MIB  # in RAM, once it is used
_CUDA_CONTEXT_MIB = (110, 590)  # the least and the most
_CUBLAS_SHARE = 1 / 6  # its kernels and workspace, beside the CUDA context's size
# Projectors that take an image at its own size: patches in a token, and the most tokens by default.
_ANY_SIZE = {
    "gemma4v": (9, 1120),
    "glm4v": (4, 4096),
    "pixtral": (4, 1024),
    "qwen2vl_merger": (4, 4096),
    "qwen2.5vl_merger": (4, 4096),
    "qwen3vl_merger": (4, 4096),
}


@dataclass(frozen=True)
class Projector:
    """An mmproj, as far as its memory goes."""

    weights: int  # in bytes
    patches_per_token: int
    tokens: int
    resizable: bool
    patch_pixels: int
    working_width: int
    heads: int

    def compute(self, arguments: Arguments) -> int:
        """The compute buffer for the largest image. The server takes it only when one comes."""
        patches = self._patches(arguments)
        scores = 0 if arguments.flash_attention else patches * self.heads
        return patches * (self.working_width + scores) * 4

    def image(self, arguments: Arguments) -> int:
        """That image as floats in RAM: as prepared, and as the graph's input."""
        return self._patches(arguments) * self.patch_pixels * 3 * 4 * 2

    def _patches(self, arguments: Arguments) -> int:
        wanted = arguments.image_max_tokens if self.resizable else None
        return (wanted or self.tokens) * self.patches_per_token


def _describe_projector(shards: Sequence[Header]) -> Projector:
    """Read a projector's header. One with no vision encoder counts as its weights alone."""
    header, sizes = shards[0], tensor_sizes(shards)
    kind = str(header.parameter("vision.projector_type") or header.parameter("projector_type"))
    patch = max(number(header, "vision.patch_size", 0), 1)
    fixed = (1, (number(header, "vision.image_size", 0) // patch) ** 2)
    patches_per_token, tokens = _ANY_SIZE.get(kind, fixed)
    gated = "v.blk.0.ffn_gate.weight" in sizes
    inner = number(header, "vision.feed_forward_length", 0) * (3 if gated else 1)
    return Projector(
        weights=sum(sizes.values()),
        patches_per_token=patches_per_token,
        tokens=tokens,
        resizable=kind in _ANY_SIZE,
        patch_pixels=patch**2,
        working_width=inner + 3 * number(header, "vision.embedding_length", 0),
        heads=number(header, "vision.attention.head_count", 0),
    )


@dataclass(frozen=True)
class ModelSet:
    """All that one server loads."""

    model: Model
    draft: Model | None = None
    projector: Projector | None = None
    adapters: tuple[Header, ...] = ()

    @property
    def most_cpu_layers(self) -> int:
        """The `cpu_expert_layers` that leaves no expert on the GPU."""
        return max(self.model.expert_layers, default=-1) + 1

    @classmethod
    def from_headers(cls, headers: Mapping[Role, Sequence[Header]]) -> "ModelSet":
        return cls(
            describe(headers["model"]),
            describe(headers["draft"]) if "draft" in headers else None,
            _describe_projector(headers["mmproj"]) if "mmproj" in headers else None,
        )


@dataclass(frozen=True)
class Estimate:
    """The memory of a server whose context has been filled."""

    parts: dict[str, Counter[int]]  # bytes by place
    droppable_mib: int
    # The limits of what fills up in RAM over many requests. None: it has no limit.
    prompt_cache_mib: int | None
    checkpoints_mib: int

    def mib(self, place: int) -> int:
        return round(sum(sizes[place] for sizes in self.parts.values()) / MIB)

    @property
    def ram_mib(self) -> int:
        return self.mib(RAM)

    @property
    def gpu_mib(self) -> int:
        return sum(map(self.mib, {p for sizes in self.parts.values() for p in sizes} - {RAM}))

    def pools(self, capacity: Capacity) -> list[Pool]:
        """What is wanted of each GPU, and last of the RAM."""
        free = capacity.free_ram_mib if capacity.total_ram_mib else None
        if capacity.shared:
            needed = self.gpu_mib + self.ram_mib
            return [Pool("shared memory", False, needed, free, self.droppable_mib)]
        cards = [
            Pool(card.name, True, self.mib(n), card.free_mib if card.total_mib else None)
            for n, card in enumerate(capacity.cards)
        ]
        return [*cards, Pool("RAM", False, self.ram_mib, free, self.droppable_mib)]


def estimate(models: ModelSet, arguments: Arguments, cards: Sequence[Card]) -> Estimate:
    model = models.model
    layout = lay_out(model, arguments, [card.free_mib for card in cards])
    context = LlamaContext(model, model.trunk, arguments, layout)
    weights = _weights(model, layout, range(len(model.layers)) if arguments.mtp else model.trunk)
    draft_weights, drafting = _draft(models, context, cards)
    draft = draft_weights
    cuda = _cuda(context, cards) + Counter(dict(enumerate(map(_cuda_context, cards))))
    cuda.update({n: card.error_mib * MIB for n, card in enumerate(cards)})
    if drafting:
        draft = draft + drafting.kv_cache() + drafting.recurrent_state() + drafting.compute()
        cuda += _cuda(drafting, cards)
    vocabularies = sum(each.vocabulary for each in (model, models.draft) if each)
    program = _PROGRAM + vocabularies * _PER_TOKEN + (_CUDA_LIBRARIES if cards else 0)
    program += _CUBLAS_LIBRARY if context.cublas_users() else 0
    parts = {
        "weights": weights,
        "KV cache": context.kv_cache(),
        "recurrent state": context.recurrent_state(),
        "compute buffers": context.compute(),
        "draft": draft,
        "mmproj": _projector(models.projector, arguments, layout),
        "LoRA": _adapters(models.adapters, layout),
        "expert cache": Counter({layout.main: arguments.moe_cache_mib * MIB} if cards else {}),
        "CUDA": cuda,
        "program": Counter({RAM: program}),
    }
    mapped = weights[RAM] + draft_weights[RAM] if arguments.mapped else 0
    prompts = None if arguments.cache_ram < 0 else arguments.cache_ram
    checkpoints = context.checkpoint() * arguments.context_checkpoints * arguments.slots
    return Estimate(
        parts={name: +sizes for name, sizes in parts.items() if +sizes},
        droppable_mib=mapped // MIB,
        prompt_cache_mib=0 if arguments.embeddings else prompts,
        checkpoints_mib=0 if arguments.embeddings else checkpoints // MIB,
    )


def layer_mib(models: ModelSet, arguments: Arguments, card: Card) -> list[float]:
    """What each layer, and then the output, adds to the GPU that it is given to."""
    model = models.model
    layout = lay_out(model, replace(arguments, tensor_split=()), [card.free_mib])
    sizes = []
    for n, layer in enumerate(model.layers):
        context = LlamaContext(model, range(n, n + 1), arguments, layout)
        held = layout.weights(layer.tensors, layout.layers[n]) + context.kv_cache()
        sizes.append(held[0] / MIB if arguments.mtp or n in model.trunk else 0)
    return [*sizes, layout.weights(model.outputs, layout.output)[0] / MIB]


def _weights(model: Model, layout: Layout, layers: range) -> Counter[int]:
    sizes = layout.weights(model.inputs, RAM)
    for name, size in model.outputs.items():
        place = layout.place(name, layout.output)
        if name not in model.inputs or place != layout.place(name, RAM):  # else one copy serves
            sizes[place] += size
    for n in layers:
        sizes.update(layout.weights(model.layers[n].tensors, layout.layers[n]))
    return sizes


def _draft(
    models: ModelSet, target: LlamaContext, cards: Sequence[Card]
) -> tuple[Counter[int], LlamaContext | None]:
    """The draft's weights and context. An MTP head inside the model has only the latter."""
    model, layout, given = models.draft or models.model, target.layout, target.arguments
    layers = model.head if given.mtp else model.trunk
    if not (layers and (models.draft or given.mtp)):
        return Counter(), None
    arguments = replace(
        given,
        context=target.stream_cells * given.streams,
        ubatch=given.draft_ubatch or given.ubatch,
        embeddings=False,
        mtp=False,
    )
    if any(model.layers[n].cached for n in layers):  # else it reads the target's cache
        types = given.draft_cache_type_k, given.draft_cache_type_v
        arguments = replace(arguments, cache_type_k=types[0], cache_type_v=types[1])
    weights: Counter[int] = Counter()
    if models.draft:
        arguments = replace(arguments, gpu_layers=given.draft_gpu_layers, overrides=())
        layout = lay_out(model, arguments, [card.free_mib for card in cards])
        weights = _weights(model, layout, layers)
    return weights, LlamaContext(model, layers, arguments, layout)


def _adapters(adapters: Sequence[Header], layout: Layout) -> Counter[int]:
    """An adapter's tensors go where the tensors that they adapt are."""
    sizes: Counter[int] = Counter()
    for tensor in (tensor for header in adapters for tensor in header.tensors):
        block = BLOCK.match(tensor.name)
        known = block and layout.layers[int(block[1]) :]
        adapted = tensor.name.rpartition(".")[0]
        sizes[layout.place(adapted, known[0] if known else layout.output)] += tensor.size
    return sizes


def _projector(projector: Projector | None, arguments: Arguments, layout: Layout) -> Counter[int]:
    if not projector:
        return Counter()
    sizes = Counter({RAM: projector.image(arguments)})
    place = 0 if layout.gpus and arguments.mmproj_offload else RAM
    sizes[place] += projector.weights + projector.compute(arguments)
    return sizes


def _cuda(context: LlamaContext, cards: Sequence[Card]) -> Counter[int]:
    """CUDA's memory for one llama.cpp context, which has its own pool and cuBLAS handles."""
    cublas = {n: int(_cuda_context(cards[n]) * _CUBLAS_SHARE) for n in context.cublas_users()}
    return context.scratch() + Counter(cublas)


def _cuda_context(card: Card) -> int:
    """The size of a CUDA context. It grows with the cores, for which the memory stands in."""
    least, most = _CUDA_CONTEXT_MIB
    return min(least + card.total_mib * 12 // 1000 if card.total_mib else most, most) * MIB
