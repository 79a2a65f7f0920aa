"""Probes of a profile's own on real models; thinking and broken vision on a scripted server."""

from types import SimpleNamespace
from unittest import mock

import pytest
from rig import llama, shapes
from rig.cli import free_port

from llamadeploy.errors import Failure
from llamadeploy.server import log, probes
from llamadeploy.server.client import Refused
from llamadeploy.server.samples import long_preamble


@pytest.fixture
def native():
    return ["--server-bin", llama.november(), "--port", free_port(), "--cpu"]


def test_a_profile_replaces_the_probes(cli, models, native):
    own = [
        {"kind": "completion", "prompt": "one, two, three,", "expect": "FOUR"},
        {"prompt": "What is the capital of Spain?", "expect": "Madrid"},
    ]
    up = cli.json("up", cli.profile("own", model=models.smollm, probes=own), *native)
    assert [answer["question"] for answer in up["proof"]["answers"]] == [p["prompt"] for p in own]
    own[1]["expect"] = "Lisbon"
    assert (
        cli.fails("up", cli.profile("own", model=models.smollm, probes=own))["cause"]
        == "wrong-answer"
    )


def test_an_embedding_model_is_proven_by_meaning(cli, models, native):
    up = cli.json("up", models.minilm, "--set", "embeddings=true", *native)
    assert up["proof"]["tok_s"] is None and len(up["proof"]["answers"]) == 3
    swapped = "probes=[{kind: embedding, prompt: a cat, expect: tax law, unlike: a kitten}]"
    report = cli.fails("up", models.minilm, "--set", "embeddings=true", "--set", swapped)
    assert report["cause"] == "wrong-answer"


def test_the_first_prompt_is_long_but_fits_a_small_context(cli, models, native):
    cli("up", models.smollm, "--set", "context=256", *native)
    cli("up", models.smollm, "--set", "context=2048")
    tokens = [
        line.split("/")[1].split()[0]
        for line in cli("logs").stdout.splitlines()
        if "prompt eval time" in line
    ]
    assert int(tokens[0]) > 300
    assert long_preamble(32) == ""


@pytest.mark.parametrize("build", [llama.november, llama.b9222])
@pytest.mark.parametrize("own", [None, [shapes.PROBE]])
def test_an_answer_that_is_not_text_is_gibberish(cli, native, build, own):
    shape = shapes.dense("llama", 512, 256, 4, 1, 1000, 1024, layers=1)
    always_0xff = mock.patch.object(shapes, "_ANSWER", 4 + 0xFF)
    with mock.patch.dict(shapes.SHAPES, toy=lambda: shape), always_0xff:
        model = shapes.write(cli.folder / "bytes.gguf", "toy", filled=True)
    profile = cli.profile("bytes", model=model, probes=own, context=1024, threads=1)
    report = cli.fails("up", profile, *native, "--server-bin", build())
    assert report["cause"] == "gibberish-output"


def scripted(reply):
    """A client whose answers come from `reply(prompt, max_tokens)`."""
    budgets = []

    def post(path, body):
        budgets.append(body["max_tokens"])
        message, reason = reply(str(body["messages"][0]["content"]), body["max_tokens"])
        return {"choices": [{"message": message, "finish_reason": reason}]}

    return SimpleNamespace(post=post, budgets=budgets, has_grammar=False)


def test_the_same_in_the_words_of_julys_builds():
    def reply(*_):
        said = "The model produced output that does not match the expected peg-native format"
        raise Refused("/v1/chat/completions", 500, f'{{"error":{{"message":"{said}"}}}}')

    with pytest.raises(Failure) as caught:
        probes.prove_vision(scripted(reply))
    assert caught.value.cause == "gibberish-output"


@pytest.mark.parametrize("inline", [False, True])
def test_a_thinking_model_gets_time_to_finish(inline):
    def reply(prompt, budget):
        thought, city = (
            "Okay, the user asks about a capital.",
            "Paris" if "France" in prompt else "Tokyo",
        )
        if budget < 1000:
            return (
                {"content": f"<think>{thought}"} if inline else {"reasoning_content": thought}
            ), "length"
        return {"content": f"<think>{thought}</think> {city}" if inline else city}, "stop"

    assert [a.answer for a in probes.prove_text(scripted(reply), 4096)] == ["Paris", "Tokyo"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": "?" * 48},
        {"content": "Paris Tokyo" + " the" * 40},
        {"content": "", "reasoning_content": "Paris Tokyo " + "G" * 40},
        {"content": "A comparison of tokyoites"},
    ],
)
def test_gibberish_fails_without_the_long_budget(message):
    client = scripted(lambda prompt, budget: (message, "length"))
    with pytest.raises(Failure) as caught:
        probes.prove_text(client, 4096)
    assert caught.value.cause == "gibberish-output" and len(client.budgets) == 1


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (["Red", "?" * 48], "gibberish-output"),
        (["Red", "Red"], "mmproj-mismatch"),
        (["Red or blue"], "mmproj-mismatch"),
    ],
)
def test_each_image_in_a_row_must_be_seen(answers, cause):
    said = iter(answers)
    with pytest.raises(Failure) as caught:
        probes.prove_vision(scripted(lambda *_: ({"content": next(said)}, "stop")))
    assert caught.value.cause == cause


def test_a_draft_on_the_gpu_does_not_stand_for_the_model():
    lines = [f"load_tensors: offloaded {count} layers to GPU" for count in ("36/36", "0/36", "5/5")]
    assert log.offloaded_layers("\n".join(lines)) == (0, 36)


def test_only_weights_on_a_cuda_device_count_as_proof():
    fitting = "load_tensors:        CUDA0 model buffer size =     0.00 MiB\n"
    pinned = "load_tensors:    CUDA_Host model buffer size =    28.69 MiB\n"
    real = "load_tensors:        CUDA0 model buffer size =   136.49 MiB\n"
    assert log.gpu_weights_mib(f"offloaded 31/31 layers to GPU\n{fitting}{pinned}") == 0
    assert log.gpu_weights_mib(fitting + pinned + real) == 136.49
