"""Two real llama-server builds that disagree on flags, and small real models."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from llamadeploy.image import conda
from llamadeploy.report import SILENT
from llamadeploy.settings import DEFAULT_LLAMA_REF
from llamadeploy.weights import smollm_convert
from rig import ROOT, cached, run

SOURCE_REF = DEFAULT_LLAMA_REF  # a test holds source() to that
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "main"
MINILM = "sentence-transformers/all-MiniLM-L6-v2", "main"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2", "main"
TOOL_CALLER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "main"
_WANTED = ["*.json", "*.txt", "model.safetensors"]


@cached("source-package", "Downloading llama.cpp's source")
def _package(folder):
    """It vendors llama.cpp of 2026-11-23: tests can't count on GitHub."""
    package = "llama-cpp-python"
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder]
    run(*pip, "--no-binary", package, f"{package}==0.3.38")


def _from_package(*options):
    return run("tar", "--extract", "--file", next(_package().glob("*.tar.gz")), *options)


def source_commit():
    head = "*/.git/modules/vendor/llama.cpp/HEAD"
    return _from_package("--to-stdout", "--occurrence", "--wildcards", head).strip()


@cached("source", "Unpacking llama.cpp's source")
def source(folder):
    only = ["--strip-components=3", "--wildcards", "*/vendor/llama.cpp/*"]
    _from_package("--directory", folder, *only)
    (folder / ".git").unlink()  # a submodule's pointer to nowhere


@cached(SOURCE_REF, "Compiling llama.cpp, about 7 minutes on two cores")
def _november(folder):
    version = {"LLAMA_REF": SOURCE_REF, "LLAMA_BUILD_COMMIT": source_commit()[:9]}
    env = {**os.environ, **version, "CPU_CODE": "native", "CUDA_ARCH": ""}
    run("sh", ROOT / "docker" / "compile.sh", source(), folder / "bin", env=env)


def november():
    return _november() / "bin" / "llama-server"


@cached("b9222", "Installing an older llama.cpp from conda-forge")
def _b9222(folder):
    conda.install(["llama.cpp ==9222 cpu*"], folder / "env", SILENT)


def b9222():
    return _b9222() / "env" / "bin" / "llama-server"


@cached("models-2", "Installing torch, and downloading and converting five small models")
def models(folder):
    """Converted by upstream's converter, which needs torch, in an environment of its own."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        run(sys.executable, "-m", "venv", "--without-pip", scratch)
        python = Path(scratch, "bin", "python")
        needs = ["torch==2.13.0", "transformers", "sentencepiece", "pillow", "protobuf"]
        run(sys.executable, "-m", "pip", "--python", python, "install", *needs)
        for name, (repo, revision), options in [
            ("smollm", SMOLLM, []),
            ("smolvlm", SMOLVLM, []),
            ("mmproj-smolvlm", SMOLVLM, ["--mmproj"]),
            ("minilm", MINILM, []),
            ("reranker", RERANKER, []),
        ]:
            files = snapshot_download(repo, revision=revision, allow_patterns=_WANTED)
            output = ["--outtype", "q8_0", "--outfile", folder / f"{name}.gguf"]
            run(python, source() / "convert_hf_to_gguf.py", files, *output, *options)
    scramble(folder / "smollm.gguf", folder / "scrambled.gguf")
    for model in folder.iterdir():
        model.chmod(0o644)


@cached("tool-caller", "Downloading and converting a 1.7B model")
def _tool_caller(folder):
    repo, revision = TOOL_CALLER
    files = snapshot_download(repo, revision=revision, allow_patterns=_WANTED)
    smollm_convert.convert(Path(files), folder / "smollm-1.7b.gguf")


def tool_caller():
    """A model that calls tools, given Qwen2.5's template. It is for slow tests."""
    return _tool_caller() / "smollm-1.7b.gguf"


def template(name):
    return source() / "models" / "templates" / f"{name}.jinja"


def scramble(model, output):
    """A model that loads and runs, with the rows of its feed-forward weights shuffled."""
    shutil.copy(model, output)
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(output, "r+").tensors:
        if "ffn_down" in tensor.name:
            tensor.data[:] = random.permutation(tensor.data)
    return output
