"""`bench`, on the real server, and on stand-ins for the ways in which other servers differ."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from rig import ROOT, run
from rig.cli import free_port
from rig.marks import native_only

from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.ops.bench.chat import Sample
from llamadeploy.ops.bench.figures import TimedRun, summarise
from llamadeploy.ops.bench.servers import bench_url
from llamadeploy.ops.bench.workload import Workload, text
from llamadeploy.report import Reporter


class Peer(BaseHTTPRequestHandler):
    """Knows only OpenAI's API, counts a word as a token, and ends each answer after six."""

    def log_message(self, *args):
        pass

    def do_GET(self):
        if self.path != "/v1/models":
            return self.reply(404, "{}")
        return self.reply(200, json.dumps({"data": [{"id": m} for m in self.server.models]}))

    def do_POST(self):
        peer = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if peer.strict and "ignore_eos" in body:
            return self.reply(400, "Unrecognized request argument")
        peer.requests.append(body)
        usage = {"prompt_tokens": len(str(body["messages"][0]["content"]).split())}
        events = [
            {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
            *[{"choices": [{"delta": {"content": "two tokens"}}]}] * peer.pieces,
            *peer.ending,
            *[{"choices": [], "usage": usage | {"completion_tokens": 6}}] * peer.counts,
        ]
        lines = [": a comment", *(f"data: {json.dumps(e)}" for e in events), "data: [DONE]"]
        return self.reply(200, "\n\n".join(lines))

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if "data: " in body else "text/plain")
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.models, server.requests = ["theirs"], []
        server.strict, server.counts, server.pieces = False, True, 3
        server.ending = [{"choices": [{"delta": {}, "finish_reason": "stop"}]}]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Warnings(Reporter):
    said = ""

    def warn(self, line):
        self.said += line


@native_only
def test_a_deployment_by_name_and_by_url(cli, site, models):
    assert cli.fails("bench")["cause"] == "not-running"
    draft = f"draft={{type: simple, model: {models.smollm}, n_max: 2, p_min: 0}}"
    probe = "probes=[{kind: completion, prompt: 'The capital of France is', expect: Paris}]"
    up = cli.json("up", site.text, *site.options, "--auth", "--set", draft, "--set", probe)

    found = cli.json("bench", "--runs", 2, "--tokens", 8, "--prompt-tokens", 72)
    assert (found["model"], found["runs"], found["tokens"]) == ("text", 2, 8)
    assert 66 <= found["prompt_tokens"] <= 78 and found["cached_tokens"] == 0
    assert found["draft_acceptance"] > 0.5  # it is its own draft
    assert 270 < found["peak_memory"]["ram_mib"] < 1000
    for name in ("generation_tok_s", "prompt_tok_s", "ttft_ms"):
        assert 0 < found["spread"][name]["min"] <= found[name] <= found["spread"][name]["max"]

    assert "fit in 227 tokens" in cli.fails("bench", "--prompt-tokens", "8k", code=2)["message"]
    assert "no images" in cli.fails("bench", "--vision", code=2)["message"]

    by_url = ["bench", "--url", f"{site.url}/v1/", "--runs", 1, "--tokens", 4, "--prompt-tokens", 9]
    refused = cli.fails(*by_url, LLAMADEPLOY_BENCH_KEY="wrong")
    assert refused["cause"] == "request-refused" and "--key-file" in refused["fix"]
    copied = cli.folder / "key.txt"
    copied.write_text(Path(up["key_file"]).read_text(), "utf-16")  # as PowerShell's `>` saves it
    shown = cli(*by_url, "--key-file", copied, "--clients", 2).stdout
    assert f"text at {site.url}" in shown and "1 from each of 2 clients" in shown


@pytest.mark.slow
@native_only
def test_the_camera_loop_on_a_real_projector(cli, site, models):
    keys = {"model": models.smolvlm, "mmproj": models.mmproj_smolvlm, "threads": 1}
    probe = {"prompt": "What is the capital of France?", "expect": "Paris"}
    cli("up", cli.profile("vision", **keys, context=1024, probes=[probe]), *site.options)
    found = cli.json("bench", "--vision", "--image-size", "256x64", "--runs", 1, "--tokens", 8)
    assert found["prompt_tokens"] > 300 and found["cached_tokens"] == 0
    assert found["ttft_ms"] < found["cycle_ms"]["p50"] <= found["cycle_ms"]["p95"]


@pytest.mark.parametrize("strict", [False, True])
def test_another_server_is_counted_by_its_usage(peer, strict):
    peer.strict, warnings = strict, Warnings()
    found = bench_url(peer.url, Workload(prompt_tokens=2000, runs=3, clients=2), warnings)
    assert (found.model, found.prompt_tokens, found.tokens) == ("theirs", 2000, 6)
    assert (found.runs, found.clients, found.peak_memory) == (3, 2, None)
    assert "ended after 6 of 128" in warnings.said
    # Two to size the prompt, and a run to warm up.
    starts = [request["messages"][0]["content"][:9] for request in peer.requests]
    assert len(starts) == len(set(starts)) == 2 + 2 * (1 + 3)


def test_with_no_usage_the_figures_are_marked(peer):
    peer.counts, warnings = False, Warnings()
    found = bench_url(peer.url, Workload(runs=1), warnings)
    assert (found.tokens, found.tokens_estimated) == (3, True) and "estimates" in warnings.said


def test_each_cycle_has_a_new_image(peer):
    found = bench_url(peer.url, Workload(image_size=(64, 48)))
    images = [r["messages"][0]["content"][0]["image_url"]["url"] for r in peer.requests[1:]]
    assert len(set(images)) == found.runs + 1 == 21 and found.cycle_ms


@pytest.mark.parametrize(
    ("fault", "cause", "says"),
    [
        ({"models": ["a", "b"]}, "invalid-usage", "several models: a, b"),
        ({"models": []}, "invalid-usage", "no models"),
        ({"pieces": 1}, "unmeasurable", "one piece"),
        ({"ending": []}, "unmeasurable", "did not stream a whole"),
        ({"ending": [["no event"]]}, "unmeasurable", "did not stream a whole"),
        ({"ending": [{"error": "out of memory"}]}, "request-refused", "an error"),
    ],
)
def test_no_figures_come_of_a_faulty_server(peer, fault, cause, says):
    vars(peer).update(fault)
    with pytest.raises(Failure, match=says) as raised:
        bench_url(peer.url, Workload(runs=1))
    assert raised.value.cause == cause


def test_the_arithmetic():
    def sample(first, last, tokens):
        return Sample(first, last, tokens, tokens, 120, cached_tokens=20, drafted=10, accepted=7)

    runs = [
        TimedRun([sample(0.5, 1.5, 41), sample(1.0, 2.0, 21)], 2),
        TimedRun([sample(0.25, 0.5, 9), sample(2.0, 2.0, 1)], 2),  # both ended early
    ]
    found = summarise(runs, "url", None, assumed_prompt=0, cycles=True)
    assert (found.generation_tok_s, found.prompt_tok_s, found.ttft_ms) == (32, 150, 750)
    assert dict(found.spread["generation_tok_s"]) == {"min": 20, "max": 40}
    assert (found.total_tok_s, found.draft_acceptance) == (18, 0.7)
    assert dict(found.cycle_ms) == {"p50": 1750, "p95": 2000}


def test_prompts_do_not_go_round_and_ask_for_different_texts():
    words = text(8000).split()
    runs = {tuple(words[n : n + 60]) for n in range(len(words) - 60)}
    assert len(runs) > 0.99 * (len(words) - 60)
    assert len({text(0).split(maxsplit=1)[1] for _ in range(100)}) > 80


@pytest.mark.parametrize(("pieces", "warns"), [(3, False), (12, True)])
def test_a_draft_that_is_flattered_by_loops_is_pointed_out(peer, pieces, warns):
    peer.pieces, warnings = pieces, Warnings()
    peer.ending[0]["timings"] = {"draft_n": 10, "draft_n_accepted": 10}
    bench_url(peer.url, Workload(runs=1), warnings)
    assert ("repeat themselves" in warnings.said) == warns


def test_defaults_shrink_to_the_context_and_choices_do_not():
    assert Workload().sizes(4096) == Workload().sizes(None) == (512, 128)
    assert Workload().sizes(256) == (152, 75)
    assert Workload(prompt_tokens=200).sizes(256) == (200, 27)
    with pytest.raises(InvalidInput):
        Workload(tokens=300).sizes(256)


@pytest.mark.parametrize("url", ["", "127.0.0.1:80", "http://[", "http://me:pw@127.0.0.1:9"])
def test_a_bad_url(url):
    with pytest.raises(InvalidInput, match="http or https"):
        bench_url(url, Workload())


def test_bad_options(cli):
    for options in (["--tokens", "1"], ["--vision", "--image-size", "0x9"], ["--key-file", "k"]):
        assert cli.fails("bench", *options, code=2)["cause"] == "invalid-usage"
    nobody = f"http://127.0.0.1:{free_port()}"
    assert cli.fails("bench", "--url", nobody)["cause"] == "server-unreachable"


def test_the_benchmark_script_still_runs(tmp_path):
    rehearsal = ["--quick", "--no-gpu", "--scratch", tmp_path, "arch"]
    said = run(ROOT / "scripts/benchmark", *rehearsal, env=os.environ | {"PYTHON": sys.executable})
    assert "| New server to first answer" in said and not list(tmp_path.iterdir())
