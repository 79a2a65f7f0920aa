"""Telling a repository's models from its side files, and refusing one with no GGUF."""

import argparse
import ast
import shlex
import sys
from pathlib import Path

import pytest
from rig import llama
from rig.ggufs import tiny

from llamadeploy.errors import Failure
from llamadeploy.weights.file_names import by_model, choose_file, shortest_source
from llamadeploy.weights.source import parse_source

SIDE_FILES = [
    "mmproj-Q8_0.gguf",
    "m.mmproj-Q8_0.gguf",
    "mtp-m-Q8_0.gguf",
    "MTP/m-Q8_0-MTP.gguf",
    "m-Q8_0-MTP.gguf",
    "eagle3-m-Q8_0.gguf",
    "dflash-m-Q8_0.gguf",
    "dspark-m-Q8_0.gguf",
    "m-DRAFT-0.6B-Q8_0.gguf",
    "ple-m-Q8_0.gguf",
    "no-ple-m-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "m-Q8_0.imatrix.gguf",
    "m-LoRA-Q8_0.gguf",
    "adapters/style-Q8_0.gguf",
    "ggml-vocab-m.gguf",
]


def chosen(tail, names, role="model"):
    return choose_file(parse_source(f"hf://o/r{tail}"), role, names)


@pytest.mark.parametrize("tail", ["", ":Q8_0"])
@pytest.mark.parametrize("model", ["m-Q8_0.gguf", "Q8_0/m-Q8_0-00001-of-00001.gguf"])
def test_side_files_leave_the_model_unambiguous(tail, model):
    assert chosen(tail, [*SIDE_FILES, model, "README.md"]) == model


@pytest.mark.parametrize(
    "model",
    ["m-MTP-Q8_0.gguf", "m-lora-merged-Q8_0.gguf", "m-Q8_0-imatrix.gguf", "Explorama-Q8_0.gguf"],
)
def test_a_model_may_have_a_side_files_word_in_its_name(model):
    assert chosen("", [model, "imatrix.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf"]) == model


def test_each_role_finds_its_own_file():
    names = ["m-Q8_0.gguf", "mmproj-Q8_0.gguf", "mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf"]
    assert [chosen(":Q8_0", names, role) for role in ("model", "mmproj", "draft")] == names[:3]


def test_quants_are_grouped_by_model():
    one = [
        "Qwen3-8B-Q4_K_M.gguf",
        "Qwen3-8B-UD-IQ2_XXS.gguf",
        "Qwen3-8B.i1-Q6_K.gguf",
        "qwen3-8b-fp16.gguf",
        "Qwen3-8B-MXFP4_MOE.gguf",
        "Qwen3-8B.gguf",
        "BF16/Qwen3-8B-BF16-00001-of-00002.gguf",
    ]
    others = ["Qwen3-8B-Base-Q4_K_M.gguf", "Qwen3-4B-Q4_K_M.gguf"]
    assert by_model([*one, *others]) == [one, others[:1], others[1:]]


def test_a_quant_is_named_in_the_shortest_way_that_means_it():
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf", "m.gguf", "mmproj-Q8_0.gguf"]
    tails = ["/m-Q4_K_M.gguf", ":UD-Q4_K_M", ":Q8_0", "/m.gguf"]
    for name, tail in zip(names, tails, strict=False):
        source = shortest_source(parse_source("hf://o/r@v1"), name, names)
        assert source == parse_source(f"hf://o/r@v1{tail}")


def converters_arguments(words, monkeypatch):
    """Parse them with the converter's own parser. Importing its module would need torch."""
    tree = ast.parse((llama.source() / "convert_hf_to_gguf.py").read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", "") == "parse_args"]
    scope = {"argparse": argparse, "Path": Path}
    exec(compile(tree, "converter", "exec"), scope)
    monkeypatch.setattr(sys, "argv", words)
    return scope["parse_args"]()


def test_the_commands_that_convert_a_repository_are_ones_that_the_tools_take(monkeypatch):
    names = ["model-00001-of-00002.safetensors", "config.json", "preprocessor_config.json"]
    with pytest.raises(Failure) as refusal:
        chosen("@refs%2Fpr%2F1", names)
    assert refusal.value.cause == "model-unsupported"
    clone, _, pip, fetch, model, projector, up = map(shlex.split, refusal.value.fix.split("\n")[1:])
    assert llama.SOURCE_REF in clone
    assert (llama.source() / pip[-1].removeprefix("llama.cpp/")).is_file()
    assert fetch[1:-1] == ["download", "o/r", "--revision", "refs/pr/1", "--local-dir"]
    model, projector = (converters_arguments(c[1:], monkeypatch) for c in (model, projector))
    assert model.model == projector.model == fetch[-1]
    assert (model.mmproj, projector.mmproj) == (False, True)
    assert model.outfile == Path(up[-1])
    assert chosen("", [model.outfile.name, projector.outfile.name]) == model.outfile.name


@pytest.mark.parametrize(
    ("names", "cause", "telltale"),
    [
        (["pytorch_model.bin", "config.json"], "model-unsupported", "convert_hf_to_gguf.py r "),
        (["adapter_model.safetensors", "adapter_config.json"], "model-unsupported", "LoRA"),
        (["model.onnx"], "hub-not-found", "no GGUF"),
    ],
)
def test_other_repositories_with_no_gguf_are_named_for_what_they_hold(names, cause, telltale):
    with pytest.raises(Failure) as refusal:
        chosen("", names)
    assert refusal.value.cause == cause and telltale in refusal.value.in_words
    assert "--mmproj" not in refusal.value.fix


def test_a_local_folder_gets_its_commands_and_an_adapter_is_no_model(cli):
    folder = cli.folder / "my model"
    folder.mkdir()
    (folder / "model.safetensors").touch()
    fix = cli.fails("pull", folder)["fix"]
    assert f"convert_hf_to_gguf.py '{folder}' " in fix and "download" not in fix
    (cli.folder / "style.gguf").write_bytes(tiny(general__type="adapter"))
    assert "is a LoRA adapter" in cli.fails("pull", "style.gguf")["message"]
