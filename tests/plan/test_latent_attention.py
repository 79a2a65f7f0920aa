"""The memory of `deepseek2` models, with and without MLA's keys, against llama.cpp's figures."""

import re

import pytest
from rig import llama, run, shapes
from rig.marks import native_only

from llamadeploy.plan.memory.arguments import read_arguments
from llamadeploy.plan.memory.capacity import Card
from llamadeploy.plan.memory.estimate import ModelSet, estimate
from llamadeploy.plan.memory.layout import RAM
from llamadeploy.plan.memory.model import describe
from llamadeploy.profile.schema import Profile
from llamadeploy.weights.check import check_file

LATENT, OLDER = "glm4.7-flash", "deepseek-v2-lite"
Q8 = "-ctk q8_0 -ctv q8_0"


@pytest.fixture(autouse=True)
def _own_header_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def estimated(path, flags, cards=()):
    profile = Profile(model=str(path), extra_args=("-np", "1", *flags.split()))
    models = ModelSet.from_headers({"model": [check_file(path)]})
    return estimate(models, read_arguments(profile), cards)


@pytest.mark.parametrize(
    ("name", "latent", "flash"),
    [(LATENT, True, True), (OLDER, False, False), ("qwen3-30b-a3b", False, True)],
)
def test_the_kind_of_attention_is_read_from_the_header(tmp_path, name, latent, flash):
    model = describe([check_file(shapes.write(tmp_path / "m.gguf", name))])
    assert (model.latent_attention, model.cuda_flash_attention) == (latent, flash)
    assert model.expert_layers[0] == (model.architecture == "deepseek2")  # their first is dense


@pytest.mark.parametrize("name", [LATENT, OLDER])
@pytest.mark.parametrize("flags", [f"-c 65536 -np 2 {Q8}", "-c 65536 -ub 128 -fa off"])
def test_weights_and_caches_are_those_of_llama_fit_params(tmp_path, name, flags):
    path = shapes.write(tmp_path / "m.gguf", name)
    tool = [llama.november().with_name("llama-fit-params"), "--fit-print", "on", "--no-repack"]
    output = run(*tool, "--model", path, "-np", "1", *flags.split())
    weights, caches, compute = map(int, re.search(r"(?m)^Host (\d+) (\d+) (\d+)", output).groups())
    parts = {name: sizes[RAM] / 2**20 for name, sizes in estimated(path, flags).parts.items()}
    assert (parts["weights"], parts["KV cache"]) == pytest.approx((weights, caches), abs=2)
    if "-fa off" in flags:  # else that tool's largest step is a batch of logits, unlike a server's
        assert parts["compute buffers"] == pytest.approx(compute, abs=15)


# The compute buffer that llama.cpp reserved on a stand-in for its CUDA backend.
@pytest.mark.parametrize(
    ("name", "flags", "reserved"),
    [
        (LATENT, "-c 32768 -ub 4096 -b 4096", 864),
        (LATENT, f"-c 131072 {Q8}", 360),
        (LATENT, f"-c 65536 -ub 2048 -ncmoe 20 {Q8}", 722),
        (LATENT, "-c 32768 -nkvo", 172),
        (OLDER, "-c 32768", 1244),  # with no flash attention, though it was not turned off
        (OLDER, "-c 32768 -np 4 -ub 2048", 1328),
    ],
)
def test_compute_buffers_on_a_gpu(tmp_path, name, flags, reserved):
    found = estimated(shapes.write(tmp_path / "m.gguf", name), flags, [Card("Card", 81000, 81000)])
    assert found.parts["compute buffers"][0] / 2**20 == pytest.approx(reserved, abs=75)


@pytest.mark.slow
@native_only
@pytest.mark.parametrize("name", [LATENT, OLDER])
def test_a_real_server_passes_its_probe_in_the_estimated_memory(cli, site, name):
    path = shapes.write(cli.folder / "m.gguf", name, layers=3, filled=True)
    keys = {"context": "64k", "parallel": 1, "ubatch": 32, "load_mode": "none"}
    cli("up", cli.profile("mla", model=path, probes=[shapes.PROBE], **keys), *site.options)
    planned = cli.state()["current"]["plan"]["footprint"]["ram_mib"]
    assert planned == pytest.approx(cli.json("status")["memory"]["ram_mib"], abs=60)
    path.unlink()
