"""A language model, as far as its memory goes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from llamadeploy.weights.header import Header

# Only those whose caches follow the rules below. llama.cpp decides this by name, and so must we.
_PLAIN = (
    "command-r ernie4_5 gemma glm4 glm4moe granite granitemoe hunyuan-moe internlm2 llama "
    "minimax-m2 mistral3 olmoe phi3 qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe "
    "seed_oss smollm3 starcoder2"
)
# Every Nth layer sees the whole context, unless the header lists them. The rest slide.
_SLIDING = {
    "cohere2": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma4": 6,
    "gemma4-assistant": 4,
    "gpt-oss": 2,
    "olmo2": 4,
}
_HYBRID = ("qwen35", "qwen35moe", "qwen3next")
_ENCODERS = ("bert", "nomic-bert")
_MLA = ("deepseek2",)
ARCHITECTURES = frozenset((*_PLAIN.split(), *_SLIDING, *_HYBRID, *_ENCODERS, *_MLA))

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # what --n-cpu-moe moves
BLOCK = re.compile(r"blk\.(\d{1,9})\.")
MOST_LAYERS = 512  # llama.cpp's limit
_MOST_TENSORS = 16_384  # many times a real model's, and a search goes over each one often


class Unknown(Exception):
    """The memory can't be estimated. The message is a clause that says why."""


@dataclass(frozen=True)
class Layer:
    tensors: dict[str, int]  # sizes in bytes
    heads: int
    query: int  # widths, in numbers for each token
    key: int
    value: int
    latent: int  # with MLA, the part of the key that is also the value, and so is cached once
    feed_forward: int
    expert: int
    sliding: bool
    cached: bool  # it has a KV cache of its own
    state: int  # a recurrent layer's numbers for each sequence, in place of a KV cache
    recurrent_width: int
    unquantized: bool  # it has a matrix of plain floats, as a MoE's router is


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: tuple[Layer, ...]
    mtp_layers: int  # the last of `layers`, loaded only to draft with
    inputs: dict[str, int]  # the embeddings, which stay in RAM
    outputs: dict[str, int]
    width: int
    per_layer_width: int  # of Gemma's embeddings for each layer, together
    deepstack_width: int  # of the image features that Qwen-VL adds to its first layers
    vocabulary: int
    trained_context: int
    window: int
    experts: int  # in each layer that has any
    experts_used: int

    @property
    def encoder(self) -> bool:
        return self.architecture in _ENCODERS

    @property
    def hybrid(self) -> bool:
        return self.architecture in _HYBRID

    @property
    def latent_attention(self) -> bool:
        """Whether it caches MLA's latents. llama.cpp then wants one type for keys and values."""
        return any(layer.latent for layer in self.layers)

    @property
    def cuda_flash_attention(self) -> bool:
        """Whether CUDA has that kernel for it. It has none for the heads of older MLA files."""
        return self.architecture not in _MLA or self.latent_attention

    @property
    def expert_layers(self) -> list[int]:
        return [n for n, layer in enumerate(self.layers) if layer.expert]

    @property
    def trunk(self) -> range:
        return range(len(self.layers) - self.mtp_layers)

    @property
    def head(self) -> range:
        return range(len(self.trunk), len(self.layers))


def describe(shards: Sequence[Header]) -> Model:
    header = shards[0]
    if header.architecture not in ARCHITECTURES:
        raise Unknown(f"the architecture `{header.architecture}` is unknown")
    if sum(len(shard.tensors) for shard in shards) > _MOST_TENSORS:
        raise Unknown(f"the model has over {_MOST_TENSORS} tensors")
    sizes = tensor_sizes(shards)
    shapes = {tensor.name: tensor.shape for shard in shards for tensor in shard.tensors}
    count = number(header, "block_count")
    blocks: dict[int | None, dict[str, int]] = {}
    for name, size in sizes.items():
        block = BLOCK.match(name)
        blocks.setdefault(int(block[1]) if block else None, {})[name] = size
    embeddings = shapes.get("token_embd.weight", ())
    has_embeddings = len(embeddings) == 2 and all(embeddings)
    mtp_layers = min(number(header, "nextn_predict_layers", 0), count)
    # By the last layer alone, since a file may hold only the MTP head, or all but the head.
    held = max((n + 1 for n in blocks if n is not None), default=0)
    if not (has_embeddings and max(count - mtp_layers, 1) <= held <= count <= MOST_LAYERS):
        raise Unknown("the header does not describe a whole model")
    layers = tuple(_layer(header, n, count, blocks.get(n, {}), shapes) for n in range(count))
    if not any(layer.query for layer in layers):
        raise Unknown("the header describes no attention heads")
    ends = blocks.get(None, {})
    inputs = {name: size for name, size in ends.items() if re.search("_embd|token_types", name)}
    outputs = {name: size for name, size in ends.items() if name not in inputs}
    if "output.weight" not in outputs and header.architecture not in _ENCODERS:
        outputs["token_embd.weight"] = sizes["token_embd.weight"]  # tied, and so loaded twice
    return Model(
        architecture=header.architecture,
        layers=layers,
        mtp_layers=mtp_layers,
        inputs=inputs,
        outputs=outputs,
        width=embeddings[0],
        per_layer_width=number(header, "embedding_length_per_layer_input", 0) * count,
        deepstack_width=number(header, "n_deepstack_layers", 0) * embeddings[0],
        vocabulary=embeddings[1],
        trained_context=max(number(header, "context_length"), 1),
        window=_window(header),
        experts=number(header, "expert_count", 0),
        experts_used=number(header, "expert_used_count", 0),
    )


def tensor_sizes(shards: Sequence[Header]) -> dict[str, int]:
    sizes = {}
    for shard in shards:
        tensors = sorted(shard.tensors, key=lambda tensor: tensor.offset)
        for tensor, following in zip(tensors, [*tensors[1:], *tensors[-1:]], strict=True):
            # A type that is newer than the gguf library reaches as far as the next tensor.
            sizes[tensor.name] = tensor.size or following.offset - tensor.offset
    return sizes


def number(header: Header, key: str, default: int | None = None, layer: int = 0) -> int:
    """A whole number from a header, which gives one for the whole model or one for each layer."""
    value: Any = header.parameter(key)
    if isinstance(value, tuple):
        value = value[layer] if layer < len(value) else None
    value = default if value is None else value
    if not isinstance(value, int) or not 0 <= value < 2**32:  # llama.cpp reads 32 bits
        raise Unknown(f"the header has no usable `{header.architecture}.{key}`")
    return value


def _window(header: Header) -> int:
    default = 4096 if header.architecture == "gemma2" else 0
    sliding = header.architecture in _SLIDING
    return number(header, "attention.sliding_window", default) if sliding else 0


def _slides(header: Header, n: int) -> bool:
    if not _window(header):
        return False
    key = "attention.sliding_window_pattern"
    value = number(header, key, _SLIDING[header.architecture], n)
    if isinstance(header.parameter(key), tuple):
        return bool(value)
    return not value or (n + 1) % value != 0


def _layer(
    header: Header, n: int, count: int, tensors: dict[str, int], shapes: dict[str, tuple[int, ...]]
) -> Layer:
    def first_dimension(name: str) -> int:
        return next(iter(shapes.get(f"blk.{n}.{name}.weight", ())), 0)

    def head_size(key: str) -> int:
        size = number(header, key, number(header, "embedding_length") // max(heads, 1))
        return number(header, f"{key}_swa", size) if sliding else size

    sliding = _slides(header, n)
    heads = number(header, "attention.head_count", layer=n)
    kv_heads = number(header, "attention.head_count_kv", heads, n)
    state = channels = 0
    if header.architecture in _HYBRID and first_dimension("ssm_conv1d"):
        inner, size = number(header, "ssm.inner_size"), number(header, "ssm.state_size")
        channels = inner + 2 * number(header, "ssm.group_count") * size
        state = inner * size + (first_dimension("ssm_conv1d") - 1) * channels
    shared = n >= count - number(header, "attention.shared_kv_layers", 0)
    borrows = shared or header.architecture == "gemma4-assistant"
    # Files from before these keys cache whole keys and values, as any other model does.
    latent = header.architecture in _MLA and number(header, "attention.key_length_mla", 0)
    value = kv_heads * head_size("attention.value_length")
    return Layer(
        tensors=tensors,
        heads=heads,
        query=heads * head_size("attention.key_length"),
        key=kv_heads * head_size("attention.key_length"),
        value=0 if latent else value,
        latent=value if latent else 0,
        feed_forward=first_dimension("ffn_down") or first_dimension("ffn_down_shexp"),
        expert=first_dimension("ffn_down_exps"),
        sliding=sliding,
        cached=not (state or borrows or header.architecture in _ENCODERS),
        state=state,
        recurrent_width=channels,
        unquantized=any(
            len(shapes[name]) == 2 and size >= 2 * prod(shapes[name])
            for name, size in tensors.items()
        ),
    )
