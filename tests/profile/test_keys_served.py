"""Sampling, adapters, aliases, pooling and named files, as a real server's clients see them."""

import os

import httpx
import numpy as np
import pytest
from rig import ggufs, llama
from rig.cli import ask, free_port

# With these, a request that sets only its temperature can do nothing but repeat its prompt.
SAMPLING = {
    "temperature": 1.5, "top_k": 7, "top_p": 0.5, "min_p": 0.25, "repeat_penalty": 0.5, "seed": 5,
    "presence_penalty": -40, "frequency_penalty": -2, "repeat_last_n": 48, "dry_multiplier": 0.125,
}  # fmt: skip
SMALL = {"context": 256, "parallel": 1, "threads": 1}
ITALY = [{"prompt": "What is the capital of Italy?", "expect": "Rome"}]


def call(url, path, **body):
    method = "POST" if body else "GET"
    reply = httpx.request(method, url + path, json=body or None, timeout=120, trust_env=False)
    return reply.raise_for_status()


@pytest.fixture
def own(cli):
    """A folder for profiles and their files, which is not the one that commands run in."""
    (folder := cli.folder / "own").mkdir()
    (folder / "ui").mkdir()
    (folder / "ui/index.html").write_text("my page")
    (folder / "one, 1.gguf").write_bytes(ggufs.adapter())
    (folder / "two.gguf").write_bytes(ggufs.adapter(seed=1))
    (folder / "v.gguf").write_bytes(ggufs.control_vector())
    (folder / "g.gbnf").write_text('root ::= "Rome, I think"')
    return folder


def tuned(cli, models):
    return cli.profile(
        "own/tuned",
        model=models.smollm,
        alias=["b-name", "a-name"],
        sampling=SAMPLING,
        lora=["one, 1.gguf", {"path": "two.gguf", "scale": 0.5}],
        extra_args=["--control-vector-scaled", "v.gguf:0.5", "--path", "ui"],
        probes=ITALY,
        **SMALL,
    )


def check_tuned(url):
    defaults = call(url, "/props").json()["default_generation_settings"]["params"]
    assert {key: defaults[key] for key in SAMPLING} == SAMPLING
    assert "Rome" not in ask(url)  # and yet it was proven
    (listed,) = call(url, "/v1/models").json()["data"]
    assert (listed["id"], listed["aliases"]) == ("a-name", ["a-name", "b-name"])
    assert [each["scale"] for each in call(url, "/lora-adapters").json()] == [1, 0.5]

    def likelihood(**body):
        body |= {"prompt": "Once upon a", "n_predict": 1, "n_probs": 1, "cache_prompt": False}
        (token,) = call(url, "/completion", **body).json()["completion_probabilities"]
        return token["top_logprobs"][0]["logprob"]

    assert likelihood() == likelihood() != likelihood(lora=[{"id": 0, "scale": 0}])
    assert call(url, "/").text == "my page"


def test_each_key_takes_effect_and_a_missing_file_stops_nothing(cli, site, models, own):
    profile = tuned(cli, models)
    cli("up", profile, *site.options)
    check_tuned(site.url)
    before = site.identity()
    (own / "ui/new.html").touch()
    cli("status")
    report = cli.fails("switch", profile, "--set", "extra_args=[--lora, own/typo.gguf]", code=2)
    assert f"{own}/typo.gguf is not a file" in report["message"]
    if site.runtime == "docker" and os.geteuid() == 0:
        (own / "g.gbnf").chmod(0o600)
        report = cli.fails("switch", profile, "--set", "extra_args=[--grammar-file, own/g.gbnf]")
        assert report["cause"] == "mount-permission"
    assert site.identity() == before


@pytest.mark.parametrize(
    "build", [llama.november, pytest.param(llama.b9222, marks=pytest.mark.slow)]
)
def test_the_standard_proof_passes_under_a_default_grammar(cli, models, own, build):
    args = ["--grammar-file", "g.gbnf"]
    profile = cli.profile("own/held", model=models.smollm, extra_args=args, **SMALL)
    url = cli.json("up", profile, "--server-bin", build(), "--cpu", "--port", free_port())["url"]
    cli("verify", "--deep")
    assert call(url, "/completion", prompt="Hello").json()["content"] == "Rome, I think"


@pytest.mark.slow
def test_an_older_build_takes_them_too(cli, models, own):
    options = ["--server-bin", llama.b9222(), "--cpu", "--port", free_port()]
    check_tuned(cli.json("up", tuned(cli, models), *options)["url"])


@pytest.mark.slow
def test_a_replaced_adapter_is_served(cli, site, models, own):
    profile = tuned(cli, models)
    cli("up", profile, *site.options)
    before = site.identity()
    cli("up", profile, *site.options)
    assert site.identity() == before
    (own / "two.gguf").write_bytes(ggufs.adapter(seed=2))
    cli("up", profile, *site.options)
    assert site.identity() != before


@pytest.mark.slow
def test_a_routers_models_have_their_own_files_names_and_pooling(cli, site, models, own):
    shared = {**SMALL, "extra_args": ["--path", "ui"]}
    chat = cli.profile(
        "own/chat",
        **SMALL,
        model=models.smollm,
        alias=["b-name", "a-name"],
        lora="one, 1.gguf",
        extra_args=["--path", "ui", "--grammar-file", "g.gbnf"],
        probes=ITALY,
    )
    pooled = [
        cli.profile(f"own/{kind}", model=models.minilm, pooling=kind, **shared)
        for kind in ("none", "mean", "cls")
    ]
    cli("router", chat, *pooled, "--models-max", 4, *site.options)
    assert call(site.url, "/").text == "my page"
    assert "b-name" in [model["id"] for model in call(site.url, "/v1/models").json()["data"]]
    messages = [{"role": "user", "content": "Hello"}]
    reply = call(site.url, "/v1/chat/completions", model="a-name", messages=messages).json()
    assert reply["choices"][0]["message"]["content"] == "Rome, I think"
    assert len(call(site.url, "/lora-adapters?model=b-name").json()) == 1
    tokens, mean, first = (
        np.array(call(site.url, "/embeddings", model=kind, input="A cat").json()[0]["embedding"])
        for kind in ("none", "mean", "cls")
    )
    for found, wanted in ((mean, tokens.mean(axis=0)), (first, tokens[0])):
        assert np.allclose(found[0], wanted / np.linalg.norm(wanted), atol=1e-3)
    assert not np.allclose(mean, first, atol=1e-2)
