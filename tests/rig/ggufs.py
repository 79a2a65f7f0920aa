"""Tiny GGUF files, written by the gguf library."""

import tempfile
from pathlib import Path

import gguf
import numpy as np


def tiny(architecture="llama", *, size=1024, fill=1.0, **metadata):
    """Keys are written with `__` for a dot."""
    return _written(architecture, {"token_embd.weight": np.full(size // 4, fill)}, **metadata)


def _written(architecture, tensors, **metadata):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "tiny.gguf")
        writer = gguf.GGUFWriter(path, architecture)
        for key, value in metadata.items():
            writer.add_key_value(key.replace("__", "."), value, gguf.GGUFValueType.get_type(value))
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def adapter(rank=4, layers=2, width=576, seed=0):
    """A LoRA of small random numbers, which at this width SmolLM2-135M loads."""
    random, tensors = np.random.default_rng(seed), {}
    for layer in range(layers):
        tensors[f"blk.{layer}.attn_output.weight.lora_a"] = random.normal(0, 0.05, (rank, width))
        tensors[f"blk.{layer}.attn_output.weight.lora_b"] = random.normal(0, 0.05, (width, rank))
    return _written("llama", tensors, general__type="adapter", adapter__type="lora")


def control_vector(width=576):
    return _written("controlvector", {"direction.1": np.full(width, 0.01)})


def projector(width=576, **metadata):
    return tiny("clip", general__type="mmproj", clip__vision__projection_dim=width, **metadata)
