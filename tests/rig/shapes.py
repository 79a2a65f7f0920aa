"""GGUF files with the shapes of published models, and no download.

Hollow ones are a header and a hole in the file: enough for `plan` and `llama-fit-params`. Filled
ones hold random quantized weights that llama-server runs at the real model's speed, with an output
layer that always picks one token, so that they pass `PROBE`:

    python -m rig.shapes qwen3-30b-a3b moe.gguf --layers 16 --filled
"""

import argparse
import functools
import itertools
import string
import struct
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import gguf
import numpy as np

PROBE = {"kind": "completion", "prompt": "What is the capital of France?", "expect": "Paris"}
_ANSWER = 3  # the token " Paris"


@dataclass
class Shape:
    architecture: str
    vocabulary: int
    keys: dict  # less the architecture's prefix, unless they start with a slash
    tensors: dict = field(default_factory=dict)  # name -> (type, *dimensions)

    def add(self, layer, kind, **tensors):
        """Names are written with `__` for a dot; `.weight` is the default suffix."""
        for name, dimensions in tensors.items():
            name = name.replace("__", ".")
            name += "" if name.endswith((".bias", ".scale", "ssm_a")) else ".weight"
            prefix = "" if layer is None else f"blk.{layer}."
            self.tensors[prefix + name] = (kind, *np.atleast_1d(dimensions).tolist())


def _start(architecture, layers, width, heads, kv_heads, head, vocabulary, context, ends):
    """`ends` are the types of the embeddings and, unless they are tied, of the output."""
    keys = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "vocab_size": vocabulary,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    shape = Shape(architecture, vocabulary, keys)
    for name, kind in zip(("token_embd", "output"), ends, strict=False):
        shape.add(None, kind, **{name: (width, vocabulary)})
    shape.add(None, "F32", output_norm=width)
    return shape


def _attention(shape, n, kind, width, q, kv, *, gated=False):
    shape.add(n, kind, attn_q=(width, q * (1 + gated)), attn_output=(q, width))
    shape.add(n, kind, attn_k=(width, kv), attn_v=(width, kv))


def _feed_forward(shape, n, kinds, width, inner, suffix="", *experts):
    up, down = (width, inner, *experts), (inner, width, *experts)
    shape.add(n, kinds[0], **{f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up})
    shape.add(n, kinds[-1], **{f"ffn_down{suffix}": down})


def _experts(shape, count, used, inner):
    shape.keys |= {"expert_count": count, "expert_used_count": used}
    shape.keys["expert_feed_forward_length"] = inner


def dense(architecture, width, inner, heads, kv_heads, vocabulary, context, *, layers):
    ends = ("Q4_K", "Q6_K")
    shape = _start(architecture, layers, width, heads, kv_heads, 128, vocabulary, context, ends)
    shape.keys["feed_forward_length"] = inner
    if architecture == "qwen3vl":
        shape.keys |= {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 3}
    for n in range(layers):
        shape.add(n, "F32", attn_norm=width, ffn_norm=width)
        if architecture.startswith("qwen3"):
            shape.add(n, "F32", attn_q_norm=128, attn_k_norm=128)
        _attention(shape, n, "Q4_K", width, heads * 128, kv_heads * 128)
        _feed_forward(shape, n, ("Q4_K", "Q6_K" if n % 2 else "Q4_K"), width, inner)
    return shape


def qwen3_moe(*, layers):
    shape = _start("qwen3moe", layers, 2048, 32, 4, 128, 151936, 40960, ("Q4_K", "Q6_K"))
    shape.keys["feed_forward_length"] = 6144
    _experts(shape, 128, 8, 768)
    for n in range(layers):
        shape.add(n, "F32", attn_norm=2048, ffn_norm=2048, attn_q_norm=128, attn_k_norm=128)
        shape.add(n, "F32", ffn_gate_inp=(2048, 128))
        _attention(shape, n, "Q4_K", 2048, 4096, 512)
        _feed_forward(shape, n, ("Q4_K", "Q6_K" if n % 2 else "Q4_K"), 2048, 768, "_exps", 128)
    return shape


def gpt_oss(*, layers):
    shape = _start("gpt-oss", layers, 2880, 64, 8, 64, 201088, 131072, ("Q8_0", "Q8_0"))
    shape.keys |= {"feed_forward_length": 2880, "attention.sliding_window": 128}
    _experts(shape, 32, 4, 2880)
    for n in range(layers):
        shape.add(n, "F32", attn_norm=2880, post_attention_norm=2880, attn_sinks=64)
        shape.add(n, "F32", attn_output__bias=2880, ffn_gate_inp=(2880, 32), ffn_gate_inp__bias=32)
        shape.add(n, "F32", **{f"ffn_{x}_exps__bias": (2880, 32) for x in ("gate", "up", "down")})
        _attention(shape, n, "Q8_0", 2880, 4096, 512)
        _feed_forward(shape, n, ("MXFP4",), 2880, 2880, "_exps", 32)
    return shape


def qwen35(width, kv_heads, experts=None, *, layers):
    """Three recurrent layers to each that attends. With `experts`' types, it has an MTP head."""
    ends, kind = (("Q8_0", "Q6_K"), "Q8_0") if experts else (("Q6_K",), "Q4_K")
    name, blocks = ("qwen35moe", layers + 1) if experts else ("qwen35", layers)
    shape = _start(name, blocks, width, 16, kv_heads, 256, 248320, 262144, ends)
    sizes = {"conv_kernel": 4, "inner_size": 4096, "state_size": 128, "time_step_rank": 32}
    shape.keys |= {f"ssm.{key}": value for key, value in sizes.items()} | {"ssm.group_count": 16}
    shape.keys |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
    shape.keys |= {"full_attention_interval": 4, "feed_forward_length": 0 if experts else 9216}
    for n in range(blocks):
        shape.add(n, "F32", attn_norm=width, post_attention_norm=width)
        if n % 4 == 3 or n == layers:
            _attention(shape, n, kind, width, 4096, kv_heads * 256, gated=True)
            shape.add(n, "F32", attn_q_norm=256, attn_k_norm=256)
        else:
            shape.add(n, kind, attn_qkv=(width, 8192), attn_gate=(width, 4096))
            shape.add(n, kind, ssm_out=(4096, width))
            shape.add(n, "F32", ssm_conv1d=(4, 8192), ssm_dt__bias=32, ssm_a=32, ssm_norm=128)
            shape.add(n, "F32", ssm_beta=(width, 32), ssm_alpha=(width, 32))
        if experts:
            shape.add(n, "F32", ffn_gate_inp=(width, 256), ffn_gate_inp_shexp=width)
            _feed_forward(shape, n, experts, width, 512, "_exps", 256)
            _feed_forward(shape, n, (kind,), width, 512, "_shexp")
        else:
            _feed_forward(shape, n, ("Q4_K", "Q6_K"), width, 9216)
    if experts:
        _experts(shape, 256, 8, 512)
        shape.keys |= {"nextn_predict_layers": 1, "expert_shared_feed_forward_length": 512}
        shape.add(layers, kind, nextn__eh_proj=(2 * width, width))
        shape.add(layers, "F32", nextn__enorm=width, nextn__hnorm=width)
    return shape


def _deepseek2(layers, heads, kv_heads, vocabulary, context, inner, experts, down):
    """All but the query and how a latent is unpacked. `experts`: used, shared, and their width."""
    used, shared, expert = experts
    ends = ("Q4_K", "Q6_K")
    shape = _start("deepseek2", layers, 2048, heads, kv_heads, 0, vocabulary, context, ends)
    shape.keys |= {"feed_forward_length": inner, "leading_dense_block_count": 1}
    shape.keys |= {"attention.kv_lora_rank": 512, "rope.dimension_count": 64}
    shape.keys["expert_shared_count"] = shared
    _experts(shape, 64, used, expert)
    for n in range(layers):
        shape.add(n, "F32", attn_norm=2048, ffn_norm=2048, attn_kv_a_norm=512)
        shape.add(n, "Q8_0", attn_kv_a_mqa=(2048, 576))
        if n:
            shape.add(n, "F32", ffn_gate_inp=(2048, 64))
            _feed_forward(shape, n, ("Q4_K", down[n % 2]), 2048, expert, "_exps", 64)
            _feed_forward(shape, n, ("Q4_K", down[n % 2]), 2048, expert * shared, "_shexp")
        else:
            _feed_forward(shape, n, ("Q4_K", down[1]), 2048, inner)
    return shape


def glm47_flash(*, layers):
    """Its cache holds one latent for each token, which serves as every head's key and value."""
    shape = _deepseek2(layers, 20, 1, 154880, 202752, 10240, (4, 1, 1536), ("Q4_K", "Q6_K"))
    sizes = {"key_length": 576, "value_length": 512, "key_length_mla": 256, "value_length_mla": 256}
    shape.keys |= {f"attention.{key}": value for key, value in sizes.items()}
    shape.keys |= {"attention.q_lora_rank": 768, "expert_gating_func": 2}
    for n in range(layers):
        shape.add(n, "F32", attn_q_a_norm=768)
        shape.add(n, "Q4_K", attn_q_a=(2048, 768), attn_q_b=(768, 5120), attn_output=(5120, 2048))
        shape.add(n, "Q8_0", attn_k_b=(192, 512, 20), attn_v_b=(512, 256, 20))
        if n:
            shape.add(n, "F32", exp_probs_b__bias=64)
    return shape


def deepseek_v2_lite(*, layers):
    """As it was converted before the `_mla` keys: its latents are unpacked, and then cached."""
    shape = _deepseek2(layers, 16, 16, 102400, 163840, 10944, (6, 2, 1408), ("Q5_1", "Q8_0"))
    shape.keys |= {"attention.key_length": 192, "attention.value_length": 128}
    shape.keys["attention.q_lora_rank"] = 0  # llama.cpp assumes so only of all 27 layers
    for n in range(layers):
        shape.add(n, "Q4_K", attn_q=(2048, 3072), attn_kv_b=(512, 4096), attn_output=(2048, 2048))
    return shape


def _gemma_norms(shape, n, width, head):
    shape.add(n, "F32", attn_norm=width, post_attention_norm=width, attn_q_norm=head)
    shape.add(n, "F32", ffn_norm=width, post_ffw_norm=width)


def gemma3(*, layers):
    shape = _start("gemma3", layers, 3840, 16, 8, 256, 262208, 131072, ("Q6_K",))
    shape.keys |= {"feed_forward_length": 15360, "attention.sliding_window": 1024}
    for n in range(layers):
        _gemma_norms(shape, n, 3840, 256)
        shape.add(n, "F32", attn_k_norm=256)
        _attention(shape, n, "Q4_K", 3840, 4096, 2048)
        _feed_forward(shape, n, ("Q4_K", "Q6_K" if n % 2 else "Q4_K"), 3840, 15360)
    return shape


def _gemma4(architecture, layers, period, width, heads, kv_heads, window, kind):
    """`kv_heads` are a sliding layer's and a full one's."""
    sliding = [(n + 1) % period != 0 for n in range(layers)]
    per_layer = [kv_heads[0] if slides else kv_heads[1] for slides in sliding]
    shape = _start(architecture, layers, width, heads, per_layer, 512, 262144, 262144, (kind,))
    shape.keys |= {"attention.sliding_window": window, "attention.sliding_window_pattern": sliding}
    shape.keys |= {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    shape.keys |= {"rope.dimension_count": 512, "rope.dimension_count_swa": 256}
    shape.add(None, "F32", rope_freqs=256)
    for n, slides in enumerate(sliding):
        head = 256 if slides else 512
        _gemma_norms(shape, n, width, head)
        shape.add(n, "F32", layer_output_scale=1)
        shape.add(n, kind, attn_q=(width, heads * head), attn_output=(heads * head, width))
        if architecture == "gemma4":
            shape.add(n, "F32", attn_k_norm=head)
            shape.add(n, kind, attn_k=(width, per_layer[n] * head))
            if slides or kv_heads[0] == kv_heads[1]:
                shape.add(n, kind, attn_v=(width, per_layer[n] * head))
    return shape


def gemma4_moe(*, layers):
    shape = _gemma4("gemma4", layers, 6, 2816, 16, (8, 2), 1024, "Q8_0")
    shape.keys |= {"feed_forward_length": 2112, "embedding_length_per_layer_input": 0}
    _experts(shape, 128, 8, 704)
    for n in range(layers):
        _feed_forward(shape, n, ("Q8_0",), 2816, 2112)
        shape.add(n, "F32", ffn_gate_inp=(2816, 128), ffn_gate_inp__scale=2816)
        shape.add(n, "F32", pre_ffw_norm_2=2816, post_ffw_norm_1=2816, post_ffw_norm_2=2816)
        shape.add(n, "Q4_K", ffn_gate_up_exps=(2816, 1408, 128))
        shape.add(n, "Q5_1", ffn_down_exps=(704, 2816, 128))
    return shape


def gemma4_e2b(*, layers):
    """Its later layers read the earlier ones' KV cache, and each has embeddings of its own."""
    shape = _gemma4("gemma4", layers, 5, 1536, 8, (1, 1), 512, "Q4_K")
    inner = [6144 if n < 15 else 12288 for n in range(layers)]
    shape.keys |= {"feed_forward_length": inner, "embedding_length_per_layer_input": 256}
    shape.keys |= {"attention.shared_kv_layers": max(layers - 15, 0), "context_length": 131072}
    shape.add(None, "Q5_K", per_layer_token_embd=(256 * layers, 262144))
    shape.add(None, "F16", per_layer_model_proj=(1536, 256 * layers))
    shape.add(None, "F32", per_layer_proj_norm=256)
    for n in range(layers):
        _feed_forward(shape, n, ("Q4_K", "Q6_K" if n % 2 else "Q4_K"), 1536, inner[n])
        shape.add(n, "F32", inp_gate=(1536, 256), proj=(256, 1536), post_norm=1536)
    return shape


def gemma4_mtp(target_width, width, inner, heads, kv_heads, window, *, layers):
    shape = _gemma4("gemma4-assistant", layers, 4, width, heads, kv_heads, window, "Q8_0")
    shape.keys |= {"feed_forward_length": inner, "embedding_length_out": target_width}
    shape.keys |= {"nextn_predict_layers": layers, "attention.shared_kv_layers": layers}
    shape.add(None, "Q8_0", nextn__pre_projection=(2 * target_width, width))
    shape.add(None, "Q8_0", nextn__post_projection=(width, target_width))
    for n in range(layers):
        _feed_forward(shape, n, ("Q8_0",), width, inner)
    return shape


def qwen_projector(target_width, *, layers):
    width, inner = 1024, 4096
    sizes = {"image_size": 768, "patch_size": 16, "embedding_length": width, "block_count": layers}
    sizes |= {"feed_forward_length": inner, "projection_dim": target_width}
    sizes |= {"attention.head_count": 16, "attention.layer_norm_epsilon": 1e-6}
    sizes |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "spatial_merge_size": 2}
    keys = {"/general.type": "mmproj", "has_vision_encoder": True, "use_gelu": True}
    keys |= {"projector_type": "qwen3vl_merger"} | {f"vision.{k}": v for k, v in sizes.items()}
    shape = Shape("clip", 0, keys)
    matrices = {"mm.0": (4 * width, 4 * width), "mm.2": (4 * width, target_width)}
    for n in range(layers):
        matrices |= {f"v.blk.{n}.attn_qkv": (width, 3 * width), f"v.blk.{n}.ffn_up": (width, inner)}
        matrices |= {f"v.blk.{n}.attn_out": (width, width), f"v.blk.{n}.ffn_down": (inner, width)}
    for name, dimensions in matrices.items():
        shape.add(None, "F16", **{name: dimensions})
        shape.add(None, "F32", **{f"{name}.bias": dimensions[1]})
    for name in ["v.post_ln", *(f"v.blk.{n}.ln{x}" for n in range(layers) for x in (1, 2))]:
        shape.add(None, "F32", **{name: width, f"{name}.bias": width})
    shape.add(None, "F32", v__position_embd=(width, 2304), v__patch_embd__bias=width)
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        shape.tensors[name] = ("F16", 16, 16, 3, width)
    return shape


def gemma4_projector(target_width, *, layers):
    """The vision encoder of E2B and E4B. The published file holds an audio encoder too."""
    width, inner, heads = 768, 3072, 12
    sizes = {"image_size": 224, "patch_size": 16, "embedding_length": width, "block_count": layers}
    sizes |= {"feed_forward_length": inner, "projection_dim": target_width}
    sizes |= {"attention.head_count": heads, "attention.layer_norm_epsilon": 1e-6}
    sizes |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "projector_type": "gemma4v"}
    keys = {"/general.type": "mmproj", "has_vision_encoder": True, "use_gelu": True}
    shape = Shape("clip", 0, keys | {f"vision.{k}": v for k, v in sizes.items()})
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    matrices |= {"ffn_gate": (width, inner), "ffn_up": (width, inner), "ffn_down": (inner, width)}
    norms = dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), width)
    norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), width // heads)
    for n in range(layers):
        shape.add(None, "F32", **{f"v.blk.{n}.{name}": size for name, size in norms.items()})
        for name, dimensions in matrices.items():
            shape.add(None, "F16", **{f"v.blk.{n}.{name}": dimensions})
            for limit in ("input_min", "input_max", "output_min", "output_max"):
                shape.tensors[f"v.blk.{n}.{name}.{limit}"] = ("F32", 1)
    shape.add(None, "F32", v__position_embd=(width, 10240, 2), v__patch_embd=(16, 16, 3, width))
    shape.add(None, "F16", mm__input_projection=(width, target_width))
    return shape


_like = functools.partial
SHAPES = {
    "llama3-8b": _like(dense, "llama", 4096, 14336, 32, 8, 128256, 131072, layers=32),
    "qwen2-7b": _like(dense, "qwen2", 3584, 18944, 28, 4, 152064, 131072, layers=28),
    "qwen3-vl-8b": _like(dense, "qwen3vl", 4096, 12288, 32, 8, 151936, 262144, layers=36),
    "qwen3-30b-a3b": _like(qwen3_moe, layers=48),
    "gpt-oss-20b": _like(gpt_oss, layers=24),
    "qwen3.5-4b": _like(qwen35, 2560, 4, layers=32),
    "qwen3.5-4b-mmproj": _like(qwen_projector, 2560, layers=24),
    "qwen3.6-35b-a3b": _like(qwen35, 2048, 2, ("Q4_K", "Q5_K"), layers=40),
    "glm4.7-flash": _like(glm47_flash, layers=47),
    "deepseek-v2-lite": _like(deepseek_v2_lite, layers=27),
    "gemma3-12b": _like(gemma3, layers=48),
    "gemma4-26b-a4b": _like(gemma4_moe, layers=30),
    "gemma4-26b-a4b-mtp": _like(gemma4_mtp, 2816, 1024, 8192, 16, (8, 2), 1024, layers=4),
    "gemma4-e2b": _like(gemma4_e2b, layers=35),
    "gemma4-e2b-mmproj": _like(gemma4_projector, 1536, layers=16),
    "gemma4-e2b-mtp": _like(gemma4_mtp, 1536, 256, 2048, 4, (1, 1), 512, layers=4),
}


def write(path, name, *, layers=None, filled=False, tokenizer=None, keys=None):
    """Fewer `layers` make a smaller file. A hollow one has no tokenizer unless it is asked for."""
    shape = SHAPES[name](**({"layers": layers} if layers else {}))
    shape.keys |= keys or {}
    sizes = {tensor: _size(*description) for tensor, description in shape.tensors.items()}
    padded = [size + -size % 32 for size in sizes.values()]
    offsets = dict(zip(sizes, itertools.accumulate(padded, initial=0), strict=False))
    header = _header(shape, offsets, filled if tokenizer is None else tokenizer)
    with Path(path).open("wb") as file:
        file.write(header)
        for tensor, (kind, *dimensions) in shape.tensors.items() if filled else ():
            file.seek(len(header) + offsets[tensor])
            file.writelines(_weights(tensor, kind, dimensions))
        file.truncate(len(header) + sum(padded))
    return Path(path)


def _size(kind, *dimensions):
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return prod(dimensions) // block * block_bytes


def _header(shape, offsets, tokenizer):
    """Not by the gguf library's writer, which takes seconds over a vocabulary."""
    values = {"general.architecture": shape.architecture, "tokenizer.ggml.model": "none"}
    for key, value in shape.keys.items():
        values[key[1:] if key[0] == "/" else f"{shape.architecture}.{key}"] = value
    packed = {key: _value(value) for key, value in values.items()}
    if tokenizer and shape.vocabulary:
        packed |= _tokenizer(shape.vocabulary)
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(offsets), len(packed))]
    parts += [_text(key) + value for key, value in packed.items()]
    for name, (kind, *dims) in shape.tensors.items():
        numbers = (len(dims), *dims, gguf.GGMLQuantizationType[kind], offsets[name])
        parts += [_text(name), struct.pack(f"<I{len(dims)}QIQ", *numbers)]
    header = b"".join(parts)
    return header + bytes(-len(header) % 32)


def _text(text):
    data = text.encode()
    return len(data).to_bytes(8, "little") + data


def _value(value):
    items = value if isinstance(value, list) else [value]
    whole = (5, "i") if items is value else (4, "I")
    kind, layout = {str: (8, ""), bool: (7, "?"), float: (6, "f"), int: whole}[type(items[0])]
    start = struct.pack("<IIQ", 9, kind, len(items)) if items is value else struct.pack("<I", kind)
    if layout:
        return start + struct.pack(f"<{len(items)}{layout}", *items)
    return start + b"".join(map(_text, items))


@functools.cache
def _tokenizer(size):
    """Bytes, then short runs of letters, so that English takes about three characters a token."""
    special = ["<unk>", "<s>", "</s>", "▁Paris", *(f"<0x{n:02X}>" for n in range(256))]
    runs = (
        space + "".join(letters)
        for length in range(1, 5)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for space in ("", "▁")
    )
    tokens = [*special, "▁", *itertools.islice(runs, size - len(special) - 1)]
    values = {
        "model": "llama",
        "tokens": tokens,
        "scores": [-float(n) for n in range(size)],
        "token_type": [2, 3, 3, 1, *[6] * 256, *[1] * (size - len(special))],
        # Unused, but they bring the header to the 16 MB of the largest published one.
        "merges": ["some merged"] * (2 * size),
    }
    return {f"tokenizer.ggml.{key}": _value(value) for key, value in values.items()}


# Where a quantized block keeps its scale and its offset, and the offset that centres it on zero.
_SCALES = {
    "Q8_0": (0, None, 0),
    "Q5_1": (0, 2, -15.5),
    "Q4_K": (0, 2, 7.5),
    "Q5_K": (0, 2, 15.5),
    "Q6_K": (208, None, 0),
}
_MARKED = 256  # the leading columns that every embedding shares, and the answer's row looks for


def _weights(name, kind, dimensions):
    count = prod(dimensions)
    if kind in ("F32", "F16"):
        levels = {"output_norm": 0.002, "post_": 0.05, "ssm_a": -1, "norm": 1, "rope": 1}
        levels |= {"scale": 1, "put_min": -64, "put_max": 64}
        level = next((v for k, v in levels.items() if k in name), None)
        plain = level is not None and len(dimensions) == 1
        data = np.full(count, level) if plain else np.resize(_noise(), count) * 0.02
        yield data.astype(np.float32 if kind == "F32" else np.float16).tobytes()
        return
    pool = _random_blocks(kind, 1.0 if name == "token_embd.weight" else 0.005).reshape(-1)
    row, rows = _size(kind, dimensions[0]), count // dimensions[0]
    step = len(pool) // row
    for first in range(0, rows, step):
        data = pool[: min(step, rows - first) * row].reshape(-1, row)
        ends = name in ("token_embd.weight", "output.weight")
        # A draft's own input passes the mark on, so that it is sure of the same answer.
        if ends or name == "nextn.pre_projection.weight":
            data, mark = data.copy(), _constant(kind, 1)
            data[:, : len(mark)] = mark
            if ends and first == 0:
                data[_ANSWER, : len(mark)] = _constant(kind, 128)
        yield data.data


@functools.cache
def _noise():
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32)


@functools.cache
def _random_blocks(kind, deviation):
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (65521, block_bytes), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 118  # a power of two
        return blocks
    return _scaled(kind, blocks, deviation / _floats(kind, _scaled(kind, blocks[:64], 1)).std())


@functools.cache
def _constant(kind, value):
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.full((_MARKED // block, block_bytes), 255, np.uint8)
    return _scaled(kind, blocks, value / _floats(kind, _scaled(kind, blocks, 1))[0, 0]).reshape(-1)


def _scaled(kind, blocks, scale):
    blocks, (scale_at, offset_at, centre) = blocks.copy(), _SCALES[kind]
    for at, number in ((scale_at, scale), (offset_at, scale * centre)):
        if at is not None:
            blocks[:, at : at + 2] = np.array([number], np.float16).view(np.uint8)
    return blocks


def _floats(kind, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--filled", action="store_true")
    print(write(**vars(parser.parse_args())))
