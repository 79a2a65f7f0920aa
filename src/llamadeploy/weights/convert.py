"""Refusing a model that is not in GGUF, with the commands that convert it."""

import shlex
from collections.abc import Collection
from pathlib import Path

from llamadeploy.errors import Failure
from llamadeploy.settings import DEFAULT_LLAMA_REF, GITHUB
from llamadeploy.weights.source import HubSource, Source

_BIN = "llama.cpp/.venv/bin"


def refuse_unconverted(source: Source, names: Collection[str]) -> None:
    """Fail if the files of a repository or a folder are a model that has yet to be converted."""
    if any(name.endswith(".gguf") for name in names):
        return
    if any(name.endswith(".safetensors") for name in names):
        kind = "safetensors"
    elif any(name.startswith("pytorch_model") and name.endswith(".bin") for name in names):
        kind = "PyTorch weights"
    else:
        return
    if "adapter_config.json" in names and "config.json" not in names:
        message = f"{source} holds a LoRA adapter, not a model."
        fix = "Serve its base model. llama.cpp's convert_lora_to_gguf.py converts the adapter."
        raise Failure("model-unsupported", message, fix)
    lines = ["Name a repository that has this model as GGUF, or convert it:"]
    lines += [f"  {shlex.join(command)}" for command in _commands(source, names)]
    raise Failure("model-unsupported", f"{source} holds {kind}, not GGUF.", "\n".join(lines))


def _commands(source: Source, names: Collection[str]) -> list[list[str]]:
    clone = ["git", "clone", "--depth", "1", "--branch", DEFAULT_LLAMA_REF]
    needs = "llama.cpp/requirements/requirements-convert_hf_to_gguf.txt"
    commands = [
        [*clone, f"{GITHUB}/ggml-org/llama.cpp"],
        ["python3", "-m", "venv", "llama.cpp/.venv"],
        [f"{_BIN}/pip", "install", "-r", needs],
    ]
    if isinstance(source, HubSource):
        # Not the converter's --remote, which takes no revision and only safetensors.
        folder = name = Path(source.repo).name
        revision = ["--revision", source.branch] if source.revision else []
        commands.append([f"{_BIN}/hf", "download", source.repo, *revision, "--local-dir", folder])
    else:
        folder, name = str(source), source.name
    convert = [f"{_BIN}/python", "llama.cpp/convert_hf_to_gguf.py", folder]
    model = f"./{name}-Q8_0.gguf"
    commands.append([*convert, "--outtype", "q8_0", "--outfile", model])
    if "preprocessor_config.json" in names:  # it takes images or sound
        projector = f"./mmproj-{name}-F16.gguf"
        commands.append([*convert, "--mmproj", "--outtype", "f16", "--outfile", projector])
    return [*commands, ["llamadeploy", "up", model]]
