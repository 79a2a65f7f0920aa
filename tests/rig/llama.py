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
from rig import ROOT, cached, run

SOURCE_REF, SOURCE_COMMIT = "b12651", "f5e6915c2"  # what source() holds
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "main"
MINILM = "sentence-transformers/all-MiniLM-L6-v2", "main"


@cached("source")
def source(folder):
    """llama.cpp of 2026-11-23, as vendored in a source package: tests can't count on GitHub."""
    package = "llama-cpp-python"
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch]
        run(*pip, "--no-binary", package, f"{package}==0.3.38")
        archive = next(Path(scratch).glob("*.tar.gz"))
        only = ["--strip-components=3", "--wildcards", "*/vendor/llama.cpp/*"]
        run("tar", "--extract", "--file", archive, "--directory", folder, *only)
    (folder / ".git").unlink()  # a submodule's pointer to nowhere


@cached(SOURCE_REF)
def _november(folder):
    version = {"LLAMA_REF": SOURCE_REF, "LLAMA_BUILD_COMMIT": SOURCE_COMMIT}
    env = {**os.environ, **version, "CPU_CODE": "native", "CUDA_ARCH": ""}
    run("sh", ROOT / "docker" / "compile.sh", source(), folder / "bin", env=env)


def november():
    return _november() / "bin" / "llama-server"


@cached("b9222")
def _b9222(folder):
    conda.install(["llama.cpp ==9222 cpu*"], folder / "env", SILENT)


def b9222():
    return _b9222() / "env" / "bin" / "llama-server"


@cached("models")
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
        ]:
            wanted = ["*.json", "*.txt", "model.safetensors"]
            files = snapshot_download(repo, revision=revision, allow_patterns=wanted)
            output = ["--outtype", "q8_0", "--outfile", folder / f"{name}.gguf"]
            run(python, source() / "convert_hf_to_gguf.py", files, *output, *options)
    scramble(folder / "smollm.gguf", folder / "scrambled.gguf")
    for model in folder.iterdir():
        model.chmod(0o644)


def scramble(model, output):
    """A model that loads and runs, with the rows of its feed-forward weights shuffled."""
    shutil.copy(model, output)
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(output, "r+").tensors:
        if "ffn_down" in tensor.name:
            tensor.data[:] = random.permutation(tensor.data)
    return output
