"""Several models on one port, by the real router of both builds."""

import json
import os
import re
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from rig import llama, run, tools
from rig.cli import free_port, long_stream, wait_for
from rig.marks import docker_only, native_only

from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prove import ServerTarget
from llamadeploy.deploy.local.router.models import Models, RouterBusy
from llamadeploy.deploy.local.router.models_max import RouterMemory
from llamadeploy.deploy.local.router.prove import ModelTarget, Router
from llamadeploy.deploy.local.router.shared_keys import common_profile
from llamadeploy.deploy.proof.prover import Prover
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host.facts import Gpu, Host
from llamadeploy.plan import dialect, preset
from llamadeploy.plan.plan import Device, Endpoint, Footprint, Plan, RoutedModel, Server
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT
from llamadeploy.server.client import Client
from llamadeploy.server.router import child_log
from llamadeploy.settings import Settings

AWKWARD = {"note": ' #1; "quoted" \\ and\na new line, é '}
SHORT_PROBE = [{"kind": "completion", "prompt": "One, two, three,", "expect": "four"}]
LEAKS_ON_SIGUSR1 = """
#include <csignal>
#include <cstdlib>
#include <cstring>
void *volatile held;
static void leak(int) { memset(held = malloc(1 << 30), 1, 1 << 30); }
static auto installed = signal(SIGUSR1, leak);
"""


@pytest.fixture
def pair(cli, models):
    small = {"context": 256, "parallel": 1, "threads": 1, "cache_ram": 0}
    return SimpleNamespace(
        text=cli.profile("text", model=models.smollm, **small),
        embed=cli.profile("embed", model=models.minilm, embeddings=True, **small),
        twin=cli.profile("twin", model=models.minilm, embeddings=True, **small),
    )


def http(url, path, body=None, **options):
    method = "POST" if body else "GET"
    return httpx.request(method, url + path, json=body, timeout=120, trust_env=False, **options)


def states(url, **options):
    listed = http(url, "/models", **options).json()["data"]
    return {model["id"]: model["status"]["value"] for model in listed}


def embed(url, model, **options):
    reply = http(url, "/v1/embeddings", {"model": model, "input": "Hello"}, **options)
    return len(reply.raise_for_status().json()["data"][0]["embedding"])


def child(site, name):
    processes = map(psutil.Process, site.identity())
    (found,) = (each for each in processes if name in each.cmdline())
    return found


def router_pid(site):
    (pid,) = (pid for pid in site.identity() if "--models-preset" in psutil.Process(pid).cmdline())
    return pid


def watchdog(cli):
    (outcome,) = cli.json("watchdog", "run")["deployments"]
    return outcome


def plan_with(**fields):
    server = Server(runtime="native", location="llama-server")
    bare = {"device": Device(), "weights": (), "flags": ()}
    endpoint = Endpoint(bind="127.0.0.1", port=free_port())
    return Plan(name="default", profile="p", server=server, endpoint=endpoint, **bare | fields)


@native_only
def test_each_model_is_proven_and_a_switch_loads_one(cli, site, pair, models):
    cached = cli.folder / "hf" / "hub" / "models--some--repo"
    (cached / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (cached / "snapshots" / ("a" * 40) / "other-Q8_0.gguf").symlink_to(models.smollm)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    (cli.folder / "note.jinja").write_text("{{ note }}")
    text = cli.profile(
        "noted",
        extends=pair.text,
        alias="text:1b",
        probes=SHORT_PROBE,
        chat_template_file="note.jinja",
        chat_template_kwargs=AWKWARD,
    )
    proof = cli.json("router", text, pair.embed, "--models-max", 1, *site.options)["proof"]
    assert "mid-answer" not in cli.said
    assert "four" in proof["models"]["text-1b"]["answers"][0]["answer"]
    assert "similarity" in proof["models"]["embed"]["answers"][0]["answer"]
    assert states(site.url) == {"text-1b": "loaded", "embed": "unloaded"}
    chat = {"model": "text:1b", "messages": [{"role": "user", "content": "Hi"}]}
    assert http(site.url, "/apply-template", chat).json()["prompt"] == AWKWARD["note"]

    router = router_pid(site)
    curl = cli("switch", "embed").stdout.splitlines()[-1]
    assert '"embedding":[' in run("sh", "-c", curl)
    again = cli.json("status")["proof"]["models"]
    assert again["embed"]["at"] > proof["models"]["embed"]["at"]
    assert again["text-1b"] == proof["models"]["text-1b"]
    assert states(site.url) == {"text-1b": "unloaded", "embed": "loaded"}
    report = cli.fails("switch", "smollm", code=2)
    assert report["cause"] == "model-not-routed" and "llamadeploy up PROFILE" in report["fix"]
    assert cli.fails("switch", "embed", "--port", 1, code=2)["cause"] == "invalid-usage"

    # Stopping lets an answer finish.
    body = {"model": "text-1b", **long_stream(100)}
    with httpx.stream("POST", f"{site.url}/completion", json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert router_pid(site) == router
        cli("down")
        last = json.loads([line for line in lines if line][-1].removeprefix("data: "))
    assert (last["stop"], last["tokens_predicted"]) == (True, 100)
    assert site.identity() == []


@native_only
def test_a_proof_asks_the_model_itself_and_loads_it_only_if_it_may(cli, site, pair):
    cli("router", pair.text, pair.embed, "--models-max", 1, *site.options)
    prompts = re.findall(r"prompt eval time =.*?/ +(\d+) tokens", cli("logs").stdout)
    assert max(map(int, prompts)) > 100  # its own context has room for the long one

    context = Context(LocalDeployment("default"), Settings())
    given = (context, ServerTarget(context, context.deployment.read().current.plan), "embed")
    watchdogs = ModelTarget(*given, may_load=False)
    with pytest.raises(Failure):
        watchdogs.props()
    with pytest.raises(Failure):
        watchdogs.client.post("/v1/embeddings", {"input": "Hello"})
    assert states(site.url) == {"text": "loaded", "embed": "unloaded"}
    ModelTarget(*given).props()
    assert states(site.url) == {"text": "unloaded", "embed": "loaded"}


@pytest.mark.slow
@native_only
def test_a_blind_model_fails_a_routers_proof(cli, site, pair, models):
    mmproj = llama.scramble(models.mmproj_smolvlm, cli.folder / "blind.gguf")
    blind = cli.profile("blind", model=models.smolvlm, mmproj=mmproj, context=2048, parallel=1)
    assert cli.fails("router", blind, pair.text, *site.options)["cause"] == "mmproj-mismatch"


@docker_only
def test_in_docker_with_a_key_a_repeat_restarts_nothing(cli, site, pair, models):
    # Two files of one name, which must not hide each other in the container.
    (cli.folder / "minilm.gguf").symlink_to(models.smollm)
    text = cli.profile("short", extends=pair.text, model="minilm.gguf", probes=SHORT_PROBE)
    cli("router", pair.embed, text, "--auth", *site.options)
    key = {"Authorization": f"Bearer {(cli.deployment / 'api-key').read_text().strip()}"}
    assert http(site.url, "/v1/embeddings", {"model": "embed", "input": "x"}).status_code == 401
    assert embed(site.url, "embed", headers=key) == 384
    container = site.identity()
    assert "Up to 2 of 2" in cli("router", pair.embed, text).stderr
    assert site.identity() == container
    listed = cli.json("router", "unload", "short")["models"]
    assert [model["state"] for model in listed] == ["loaded", "unloaded"]
    assert watchdog(cli)["verdict"] == "healthy"


@native_only
def test_a_model_that_fails_is_named_and_what_served_comes_back(cli, site, pair):
    cli("up", pair.embed, *site.options)
    assert cli.fails("router", "list")["cause"] == "not-a-router"
    wrong = [{"kind": "embedding", "prompt": "A cat", "expect": "Taxes", "unlike": "A kitten"}]
    bad = cli.profile("bad", extends=pair.embed, probes=wrong)
    report = cli.fails("router", bad, pair.twin)
    assert [report[k] for k in ("cause", "model", "restored")] == ["wrong-answer", "bad", "embed"]
    assert embed(site.url, "any") == 384

    server = site.identity()
    for keys, code, telltale in [
        ({"extra_args": ["--no-such-flag"]}, 1, "--no-such-flag"),
        ({"extra_args": ["--reverse-prompt", "### User"]}, 2, "can't hold '#'"),
        ({"alias": "twin"}, 2, "Two of the models"),
    ]:
        bad = cli.profile("bad", extends=pair.embed, **keys)
        assert telltale in json.dumps(cli.fails("router", pair.twin, bad, code=code))
    assert site.identity() == server


@native_only
def test_build_9222_is_warned_of_and_its_failed_load_is_explained(cli, site, pair, models):
    copy = cli.folder / "copy.gguf"
    copy.write_bytes(models.minilm.read_bytes())
    frail = cli.profile("frail", extends=pair.embed, model=copy, alias="frail:1b")
    old = ["--server-bin", llama.b9222(), "--port", site.port, "--cpu"]
    assert "in mid-answer" in cli("router", pair.embed, frail, "--models-max", 1, *old).stderr
    # It reports this load as a success, and then as under way for ever.
    os.truncate(copy, 10_000_000)
    report = cli.fails("router", "load", "frail:1b")
    assert (report["cause"], report["model"]) == ("model-corrupt", "frail-1b")
    assert report["restored"] == "embed"
    listed = cli.json("router", "list")["models"]
    assert [(model["state"], model["cause"]) for model in listed] == [
        ("loaded", None),
        ("failed", "model-corrupt"),
    ]


@native_only
def test_the_watchdog_heals_a_dead_child_and_leaks(cli, site, pair):
    (cli.folder / "leak.cpp").write_text(LEAKS_ON_SIGUSR1)
    run("c++", "-shared", "-fPIC", "-o", "leak.so", "leak.cpp", cwd=cli.folder)
    preload = f"env.LD_PRELOAD={cli.folder / 'leak.so'}"
    cli("router", pair.embed, pair.twin, "--models-max", 1, "--set", preload, *site.options)

    def heals(cause, telltale):
        before, outcome = router_pid(site), watchdog(cli)
        assert (outcome["verdict"], outcome["cause"]) == ("healed", cause)
        assert telltale in outcome["message"]
        assert router_pid(site) != before and len(site.identity()) == 2

    child(site, "embed").kill()
    wait_for(lambda: states(site.url)["embed"] == "unloaded", "the router to notice")
    heals("model-crashed", "embed")

    # The router kills a child that ignores it, so the one that lives on is an exact copy.
    command, env = child(site, "embed").cmdline(), child(site, "embed").environ()
    assert embed(site.url, "twin") == 384
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, **quiet) as stray:
        heals("memory-leak", f"Process {stray.pid} of embed")
        assert stray.poll() is not None

    leaky = child(site, "embed")
    assert watchdog(cli)["verdict"] == "healthy"
    assert states(site.url) == {"embed": "loaded", "twin": "unloaded"}
    leaky.send_signal(signal.SIGUSR1)
    wait_for(lambda: leaky.memory_info().rss > 1 << 30, "the leak")
    heals("memory-leak", "MiB of RAM")


@native_only
def test_weights_are_fetched_and_kept_and_looking_wakes_no_model(cli, site, pair, hub, models):
    hub.publish("some/repo", {"m.gguf": models.minilm.read_bytes()})
    far = cli.profile("far", extends=pair.embed, model="hf://some/repo/m.gguf")
    found = cli.json("router", pair.embed, far, "--models-max", 1, "--sleep-idle", 1, *site.options)
    assert "Nothing to free" in cli("prune", "--dry-run").stdout
    assert Path(found["weights"][1]["files"][0]["path"]).read_bytes() == models.minilm.read_bytes()
    wait_for(lambda: states(site.url)["embed"] == "sleeping", "sleep")
    wakings = (cli.deployment / "server.log").read_text().count("exiting sleeping state")
    assert watchdog(cli)["verdict"] == "asleep"
    assert cli.json("status")["phase"] == "sleeping"
    listed = cli.json("router", "list")["models"]
    assert [model["state"] for model in listed] == ["sleeping", "unloaded"]
    assert (cli.deployment / "server.log").read_text().count("exiting sleeping state") == wakings
    assert "Waking embed" in cli("switch", pair.embed).stderr


@native_only
def test_a_dry_run_prints_the_preset_and_changes_nothing(cli, site, pair, models):
    extra = "extra_args=[--no-webui, --top_k, 20, --seed, -1, --no-warmup]"
    found = cli.json("router", pair.text, pair.embed, "--set", extra, "--dry-run", *site.options)
    assert found["models_max"] == 2 and found["plan"]["flags"][-1] == "--no-webui"
    assert f"[text]\nmodel = {models.smollm}\ndevice = none\nctx-size = 256\n" in found["preset"]
    assert found["preset"].endswith("top-k = 20\nseed = -1\nno-warmup = true\n")
    assert not cli.deployment.exists()


@pytest.fixture(scope="module")
def november():
    return dialect.from_help("november", run(llama.november(), "--help"))


@pytest.mark.parametrize(
    ("flags", "telltale"),
    [
        (["--ctx-size", "256", "-c", "512"], "set the same option"),
        (["--jinja", "--no-jinja"], "set the same option"),
        (["--control-vector-layer-range", "1", "2"], "one value too many"),
        (["--reverse-prompt", " User:"], "a space at either end"),
        (["--reverse-prompt", "a;b"], "';'"),
        (["--grammar", "root ::= x\n[other]"], "--grammar-file"),
        (["--model", "/models/#1.gguf"], "Rename"),
    ],
)
def test_what_a_preset_would_change_is_refused(november, flags, telltale):
    with pytest.raises(InvalidInput) as refusal:
        preset.section(preset.arguments_of(flags, november), november)
    assert telltale in f"{refusal.value.message} {refusal.value.fix}"


def test_a_value_may_look_like_a_flag(november):
    flags = ["--metrics", "--reverse-prompt", "--metrics", "--metrics", "--tags", 'a = "b" [c]']
    assert preset.section(preset.arguments_of(flags, november), november) == {
        "metrics": "true",
        "reverse-prompt": "--metrics",
        "tags": 'a = "b" [c]',
    }


def test_profiles_must_agree_on_what_they_share():
    def common(first, second, **settings):
        both = {"a": first, "b": second}
        loaded = [Loaded(name, Profile(model="/m.gguf", **keys)) for name, keys in both.items()]
        return common_profile(loaded, Settings(**settings), SILENT)

    merged = common({"gpu": "off"}, {"gpu": "required", "image": "x:1", "env": {"A": "1"}})
    assert (merged.gpu, merged.image) == ("required", "x:1")
    assert common({"image": "x:1"}, {"image": "x:2"}, image="x:3")
    for first, second in [
        ({"image": "x:1"}, {"image": "x:2"}),
        ({"env": {"A": "1"}}, {"env": {"A": "2"}}),
        ({"env": {"LLAMA_ARG_TOP_K": "1"}}, {}),
    ]:
        with pytest.raises(InvalidInput):
            common(first, second)


@pytest.mark.parametrize(("fit", "expected"), [("off", 2), ("on", 1)])
def test_models_max_is_the_most_that_always_fit(fit, expected):
    gpu = Gpu(0, "A2000", 86, 6144, free_mib=6000)
    host, device = Host(gpus=(gpu,), ram_mib=32000, available_ram_mib=30000), Device(count=1)
    parts = [
        plan_with(
            device=device, flags=("--fit", fit), footprint=Footprint(gpu_mib=mib, ram_mib=500)
        )
        for mib in (500, 3000, 500, 2000)
    ]
    assert (
        RouterMemory(device, host, LocalDeployment("default")).models_max(parts, None, SILENT)
        == expected
    )


def test_one_models_gpu_does_not_prove_anothers(monkeypatch):
    log = """load: spawning server instance with name=a on port 4001
[ 4001] load_tensors:        CUDA0 model buffer size =   136.40 MiB
load: spawning server instance with name=b on port 4001
load: spawning server instance with name=a on port 4002
[ 4001] load_tensors:   CPU_Mapped model buffer size =    24.00 MiB
[ 4002] load_tensors:        CUDA0 model buffer size =   136.40 MiB""".splitlines()
    ports = {"a": 4002, "b": 4001}
    plan = plan_with(models=[RoutedModel(name=n, flags=(), device=Device(count=1)) for n in ports])
    monkeypatch.setattr(Models, "log", lambda self, name, tail: child_log(log, ports[name]))
    context = Context(LocalDeployment("default"), Settings())

    def gpu_mib(name):
        target = ModelTarget(context, ServerTarget(context, plan), name)
        return Prover(target, Settings(), SILENT).require_gpu("\n".join(target.log()))

    assert gpu_mib("a") == 136.4
    with pytest.raises(Failure, match="no weights on the GPU"):
        gpu_mib("b")


def test_a_model_that_clients_crowd_out_is_loaded_before_its_log_is_judged(monkeypatch):
    log = []

    def crowded(*args):
        raise RouterBusy("router-busy", "", "")

    def ask(self, gpu_mib, restoring):
        return Proof(at=0, answers=(), tok_s=None, gpu_weights_mib=gpu_mib, llama_build="")

    loaded = "load_tensors:        CUDA0 model buffer size =   136.40 MiB"
    monkeypatch.setattr(Models, "load", crowded)
    monkeypatch.setattr(Models, "log", lambda *args: log)
    monkeypatch.setattr(Client, "get", lambda *args: log.append(loaded))
    monkeypatch.setattr(Client, "health", lambda self: "ready")
    monkeypatch.setattr(Models, "withdrawn", lambda self: set())
    monkeypatch.setattr(Prover, "ask", ask)
    for target in (ModelTarget, ServerTarget):
        monkeypatch.setattr(target, "require_alive", lambda self: None)
    plan = plan_with(models=[RoutedModel(name="a", flags=(), device=Device(count=1))])
    proof = Router(Context(LocalDeployment("default"), Settings()), plan).prove_start(None)
    assert proof.gpu_weights_mib == 136.4


@pytest.mark.parametrize("entry", [{"id": "a"}, {"id": "b", "status": {"value": "loaded"}}])
def test_another_server_on_the_routers_port_is_named(monkeypatch, entry):
    monkeypatch.setattr(Client, "get", lambda *args: {"data": [entry]})
    monkeypatch.setattr(Models, "withdrawn", lambda self: set())
    plan = plan_with(models=[RoutedModel(name="a", flags=(), device=Device())])
    with pytest.raises(Failure, match="What answers at"):
        Models(Context(LocalDeployment("default"), Settings()), plan).states()


@pytest.mark.slow
@native_only
def test_behind_a_gateway_no_request_is_lost(cli, site, pair):
    cli.env["LLAMADEPLOY_CADDY_BIN"] = str(tools.caddy())
    cli("up", pair.embed, "--gateway", *site.options)
    done, answers = [], []

    def ask():
        while not done:
            answers.append(embed(site.url, "embed"))

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(ask)
        try:
            cli("router", pair.embed, pair.twin, "--models-max", 1, "--no-overlap")
            cli("switch", "twin")
            cli("router", pair.embed, pair.text, "--models-max", 2, "--overlap")
            cli("verify", "--deep")
            assert cli.json("rollback")["profile"] == "router of embed, twin"
            assert watchdog(cli)["verdict"] in ("healthy", "busy", "loading")
            assert cli.json("up", pair.embed)["profile"] == "embed"
        finally:
            done.append(True)
    client.result()
    assert set(answers) == {384}


@pytest.mark.slow
@pytest.mark.parametrize("build", [llama.november, llama.b9222])
def test_the_warning_matches_what_two_clients_get(cli, pair, build, record_property):
    port, first = free_port(), cli.profile("a", extends=pair.text, probes=SHORT_PROBE)
    options = ["--models-max", 1, "--server-bin", build(), "--port", port, "--cpu"]
    said = cli("router", first, cli.profile("b", extends=first), *options).stderr

    def client(model):
        body = {"model": model, "prompt": "Once", "n_predict": 16, "ignore_eos": True}
        for _ in range(30):
            try:
                reply = httpx.post(f"http://127.0.0.1:{port}/completion", json=body, timeout=15)
                yield "answered" if reply.is_success else f"{reply.status_code} {reply.text}"
            except httpx.HTTPError as error:
                yield type(error).__name__

    with ThreadPoolExecutor(2) as pool:
        outcomes = sum(pool.map(Counter, map(client, "ab")), Counter())
    record_property("outcomes", dict(outcomes))
    assert ("in mid-answer" in said) == (outcomes["answered"] < 60), outcomes
