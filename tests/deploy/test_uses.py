"""What each `use` is proven for, and what `up`, `status`, `verify` and the watchdog say of it."""

import json

import httpx
import pytest
from rig import llama, release, run, scripted
from rig.faults import Stage
from rig.marks import native_only
from rig.scripted import agent, xml_call

from llamadeploy.profile.loader import load

QWEN35 = "Qwen3.5-4B"
LATE = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of Japan?"},
]
SMALL = {"context": 4096, "parallel": 1, "threads": 1}
IN_DOCKER = pytest.param("docker", marks=[pytest.mark.engine, pytest.mark.slow])
slow_in_docker = pytest.mark.parametrize("site", ["native", IN_DOCKER], indirect=True)


def post(url, **body):
    return httpx.post(url, json=body, trust_env=False)


def verdict(cli):
    return cli.json("watchdog", "run")["deployments"][0]["verdict"]


@pytest.fixture
def qwenlike(tmp_path):
    """It calls tools as Qwen3.5 does, and holds that template."""
    return scripted.write(
        tmp_path / "qwenlike.gguf", agent(xml_call), llama.template(QWEN35).read_text()
    )


@slow_in_docker
def test_a_models_own_template_is_mended_for_agents_and_a_failure_rolls_back(cli, site, qwenlike):
    coder = cli.profile("coder", model=qwenlike, use="agent", alias=["coder", "big"], **SMALL)
    up = cli.json("up", coder, *site.options)
    assert (up["model"], up["base_url"], up["context"]) == ("coder", f"{site.url}/v1", 4096)
    assert up["capabilities"] == ["chat", "tools", "agent"] and not up["unproven"]
    assert "refuses a system message" in cli.said and "drops earlier thinking" in cli.said
    assert ["holds 4096 tokens" in text for text in up["warnings"]] == [True]
    prompt = post(f"{site.url}/apply-template", messages=LATE).json()["prompt"]
    assert "Hi<|im_end|>\n<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user" in prompt

    plain = llama.template("microsoft-Phi-3.5-mini-instruct")
    report = cli.fails("switch", coder, "--set", f"chat_template_file={plain}")
    assert (report["cause"], report["restored"]) == ("template-lacks-tools", "coder")
    assert "Tokyo" in post(f"{site.url}/v1/chat/completions", messages=LATE, temperature=0).text
    shown = cli("status").stdout
    assert "coder or big (4,096 tokens of context a slot; proven for chat, tools, agent)" in shown
    assert f"Base URL  {site.url}/v1" in shown


@pytest.mark.slow
@native_only
def test_for_chat_a_template_is_left_alone(cli, site, qwenlike):
    up = cli.json("up", cli.profile("talk", model=qwenlike, **SMALL), *site.options)
    assert up["capabilities"] == ["chat"] and len(up["proof"]["answers"]) == 2
    assert post(f"{site.url}/v1/chat/completions", messages=LATE).is_error


@slow_in_docker
def test_a_router_proves_each_model_for_its_own_use(cli, site, models, tmp_path):
    bare = scripted.write(tmp_path / "bare.gguf", agent(xml_call), "chatml")
    profiles = [
        cli.profile(
            "coder", model=bare, use="agent", chat_template_file=llama.template(QWEN35), **SMALL
        ),
        cli.profile("embed", model=models.minilm, threads=1),
        cli.profile("rerank", model=models.reranker, threads=1),
    ]
    up = cli.json("router", *profiles, *site.options, "--models-max", 3)
    assert "coder: The chat template refuses" in cli.said
    assert [(each["name"], each["context"], each["capabilities"]) for each in up["served"]] == [
        ("coder", 4096, ["chat", "tools", "agent"]),
        ("embed", 512, ["embeddings"]),
        ("rerank", 512, ["rerank"]),
    ]
    assert (up["model"], up["context"]) == ("coder", 512)
    Stage(cli, site.runtime).forget_speed()
    proofs = cli.json("verify")["proof"]["models"]
    last = [proofs[name]["answers"][-1]["answer"] for name in ("embed", "rerank")]
    assert last == ["It took 511 tokens.", "It took 510 tokens."]
    assert "relevance_score" in run("sh", "-c", cli("switch", "rerank").stdout.splitlines()[-1])


@native_only
@pytest.mark.parametrize("model", ["reranker", pytest.param("minilm", marks=pytest.mark.slow)])
def test_a_full_input_is_sent_by_the_watchdog_too_and_must_fit(cli, site, models, model):
    def full_inputs():
        return cli("logs").stdout.count("n_tokens = 51")

    profile = cli.profile("rag", model=getattr(models, model), context=4096, threads=1)
    assert cli.json("up", profile, *site.options)["context"] == 512  # all that it was trained on
    before = full_inputs()
    assert verdict(cli) == "healthy" and full_inputs() > before
    report = cli.fails("switch", profile, "--set", "ubatch=128")
    assert (report["cause"], report["restored"]) == ("batch-overflow", "rag")
    assert "`ubatch` and `batch` to 512" in report["fix"]


@pytest.mark.slow
@native_only
def test_an_earlier_versions_embedding_server_with_a_small_batch_still_comes_back(
    cli, site, models
):
    old = cli.profile("old", model=models.minilm, embeddings=True, ubatch=128, threads=1)
    release.cli_like(cli)("up", old, *site.options)
    assert cli.json("verify")["capabilities"] == ["embeddings"]
    assert cli.fails("switch", site.text, "--set", f"model={models.scrambled}")["restored"] == "old"


@native_only
def test_with_no_probes_every_output_says_unproven(cli, site, models):
    profile = cli.profile("odd", model=models.scrambled, probes=[], context=256, threads=1)
    up = cli("up", profile, *site.options)
    assert "; unproven)" in up.stdout and "Proven" not in up.stdout and "curl" not in up.stdout
    found = cli.json("verify")
    assert (found["unproven"], found["capabilities"], found["proof"]["answers"]) == (True, [], [])
    assert "odd is unproven" in found["warnings"][0] and "odd is unproven" in cli.said
    assert verdict(cli) == "unproven"


@pytest.mark.slow
@native_only
def test_a_profiles_own_ranking_is_judged(cli, site, models):
    probe = {"kind": "rerank", "prompt": "Who wrote Hamlet?", "unlike": "Rain is wet."}
    right = probe | {"expect": "Shakespeare wrote Hamlet."}
    up = cli.json("up", models.reranker, f"--set=probes={json.dumps([right])}", *site.options)
    assert up["proof"]["answers"][0]["question"] == probe["prompt"]
    wrong = right | {"expect": right["unlike"], "unlike": right["expect"]}
    report = cli.fails("up", models.reranker, f"--set=probes={json.dumps([wrong])}")
    assert report["cause"] == "wrong-answer"


@pytest.mark.slow
@native_only
def test_a_real_model_passes_and_a_weak_one_is_called_weak(cli, site, models):
    template = llama.template("Qwen-Qwen2.5-7B-Instruct")
    keys = {"use": "agent", "chat_template_file": template, "context": 4096, "parallel": 1}
    up = cli.json("up", cli.profile("able", model=llama.tool_caller(), **keys), *site.options)
    assert up["capabilities"] == ["chat", "tools", "agent"] and "mended" not in cli.said
    cli("down")
    report = cli.fails("up", cli.profile("weak", model=models.smollm, **keys), *site.options)
    assert report["cause"] == "model-too-weak"


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        ([], False),
        (["use=agent"], True),
        (["use=agent", "chat_template_kwargs.other=1"], True),
        (["use=agent", "chat_template_kwargs.preserve_thinking=false"], False),
        (["use=agent", "chat_template_kwargs={preserve_thinking: false}"], False),
        (["use=agent", "extra_args=[--no-reasoning-preserve]"], False),
    ],
)
def test_for_agents_qwen_keeps_earlier_thinking_unless_the_user_says_not(overrides, kept):
    for name in ("qwen", "qwen-q5"):
        assert load(name, overrides).profile.chat_template_kwargs["preserve_thinking"] is kept
