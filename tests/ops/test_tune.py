"""`tune`: its reasoning on scripted speeds, and its trials on the real server with a toy model."""

import os
import random
import signal
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from rig import llama, shapes
from rig.cli import ask, wait_for
from rig.marks import native_only

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import InvalidInput
from llamadeploy.ops.bench.agent import AgentTurn
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.ops.tune import trials
from llamadeploy.ops.tune.pairs import compare
from llamadeploy.ops.tune.profiles import Origin, destination, save
from llamadeploy.ops.tune.search import OutOfTime, Reading, Rejected, Search
from llamadeploy.ops.tune.timing import time_requests
from llamadeploy.ops.tune.trial_servers import trial_servers
from llamadeploy.ops.tune.trials import FreeMemory
from llamadeploy.ops.tune.tunables import Placement, TuneFacts
from llamadeploy.ops.tune.tuner import tune
from llamadeploy.plan.plan import Footprint
from llamadeploy.profile.loader import load
from llamadeploy.profile.schema import Draft, Profile
from llamadeploy.report import SILENT
from llamadeploy.settings import load_settings

TUNABLE = {"threads", "threads_batch", "batch", "ubatch", "flash_attention", "experts", "load_mode"}
NGRAM, MTP_1, MTP_3 = {"type": "ngram"}, {"type": "mtp", "n_max": 1}, {"type": "mtp", "n_max": 3}
WHOLLY_ON_GPU = Placement(cpu_expert_layers=0, all_on_gpu=True, expert_room_mib=30_000)


class Script:
    """A machine whose speed is a function of the changes, and whose trials take 10 s."""

    def __init__(self, speed, *, budget=10_000, jitter=0.0, seed=0, on_gpu=False, **keys):
        self.speed, self.left, self.jitter = speed, budget, jitter
        self.random, self.asked = random.Random(seed), []
        self.placement = keys.pop("placement", Placement(cpu_expert_layers=20))
        self.loops, facts = keys.pop("loops", False), keys.pop("facts", {})
        profile = Profile(model="/model.gguf", **keys)
        subject = TuneFacts(profile, 8, 16, on_gpu, has_experts=True, prompt_tokens=2048, **facts)
        original = self.measure({}, 10)
        self.search = Search(subject, original, self.measure, lambda: self.left, SILENT)
        self.search.explore()
        self.best = self.search.best
        self.explored = len(self.asked)
        self.duel = self.search.confirm() if self.best else None
        self.wins = bool(self.duel and self.duel.ratio.wins)

    def measure(self, changes, seconds):
        self.asked.append(changes)
        self.left -= min(10, seconds)
        if seconds < 10:
            raise OutOfTime
        speed = self.speed(changes) * self.random.lognormvariate(0, self.jitter)
        return Reading(speed, speed, 1, [speed] * 3, 10, self.placement, loops=self.loops)

    def drafts(self):
        return [changes["draft"] for changes in self.asked if "draft" in changes]

    def values(self, key):
        return {changes[key] for changes in self.asked if key in changes}


def test_the_t_test():
    clear = compare([100, 100, 100], [109, 110, 111])
    assert clear.wins and (clear.typical, clear.at_least) == pytest.approx((1.1, 1.0832), abs=1e-4)
    assert not compare([100, 100, 100], [95, 110, 130]).wins
    assert not compare([100, 100, 100], [101, 101, 101]).wins  # sure, but not worth it
    assert compare([50, 100, 200], [55, 109, 221]).wins  # the machine drifts under both


def test_noise_alone_seldom_wins_and_a_real_gain_mostly_does():
    def wins(speed):
        return sum(Script(speed, jitter=0.05, seed=seed).wins for seed in range(200))

    assert wins(lambda changes: 100) <= 14  # 5% would be 10
    assert wins(lambda changes: 130 if changes.get("threads") == 4 else 100) >= 190


def test_the_search_climbs_and_reruns_by_turns():
    def speed(changes):
        ubatch = {512: 1, 1024: 1.1, 2048: 1.2, 256: 0.9}[changes.get("ubatch", 512)]
        draft = 1.3 - 0.1 * abs(changes.get("draft.n_max", 2) - 5)
        return 100 * ubatch * draft * (1.2 if changes.get("threads") == 6 else 1)

    run = Script(speed, draft={"n_max": 2}, batch=1024)
    assert run.wins and run.best == {"threads": 6, "draft.n_max": 5, "ubatch": 2048, "batch": 2048}
    assert run.asked[run.explored :] == [{}, run.best, run.best, {}] * 4
    assert {key for changes in run.asked for key in changes} <= TUNABLE | {"draft", "draft.n_max"}


@pytest.mark.parametrize("budget", [10, 45, 95, 130, 250])
def test_the_budget_is_kept_with_time_for_the_reruns(budget):
    run = Script(lambda changes: 100 + 20 * len(changes), budget=budget)
    assert run.left >= 0 and run.search.cut_short
    assert run.wins == (budget >= 95) == (len(run.asked) > 1)


def test_a_rejected_candidate_never_wins():
    def speed(changes):
        if changes.get("ubatch") == 2048:
            raise Rejected("no room")
        return changes.get("ubatch", 512)

    run = Script(speed)
    assert run.best == {"ubatch": 1024} and "no room" in [t.rejected for t in run.search.tried]


def test_automatic_experts_give_way_only_to_a_proven_number():
    def speeds(*of_19):
        readings = iter(of_19)

        def speed(changes):
            experts = changes.get("experts")
            return next(readings, of_19[-1]) if experts == 19 else 300 if experts == "auto" else 100

        return Script(speed, on_gpu=True, experts="cpu").best

    assert speeds(330, 300) == {"experts": "auto"}  # one lucky reading
    assert speeds(330) == {"experts": 19}


def test_what_is_never_tried():
    steady = partial(Script, lambda changes: 100)
    assert steady().values("flash_attention") == {"off"}
    assert not steady(cache_type_v="q8_0").values("flash_attention")
    assert not steady(extra_args=["-t", "3"]).values("threads")
    assert not steady(experts="cpu").values("experts")  # on the CPU
    assert steady(mmproj="/mmproj.gguf").values("ubatch") == {1024, 2048}
    assert steady(draft={"n_max": 2, "n_min": 2}).values("draft.n_max") == {3, 4}


@pytest.mark.parametrize(
    ("own", "head", "tried"),
    [
        (None, False, [NGRAM]),
        (None, True, [MTP_1, MTP_3, NGRAM]),
        ({"type": "mtp"}, True, [None, NGRAM]),
        ({"type": "simple", "model": "/draft.gguf"}, False, [None, NGRAM]),
        (NGRAM, True, [None, MTP_1, MTP_3]),
    ],
)
def test_each_other_kind_of_speculation_is_tried(own, head, tried):
    run = Script(lambda changes: 100, draft=own, facts={"has_mtp_head": head})
    assert run.drafts() == tried
    assert bool(run.values("draft.n_max")) == (own not in (None, NGRAM))


def test_speculation_changes_sign():
    def by_length(changes):
        draft = changes.get("draft") or {}
        return {1: 110, 2: 130, 3: 95}.get(draft.get("n_max"), 100)

    assert Script(by_length, facts={"has_mtp_head": True}).best == {"draft": MTP_1 | {"n_max": 2}}

    def off_wins_later(changes):
        if "draft" in changes:
            return 300 if changes["draft"] is None and "ubatch" in changes else 90
        return 100 + 20 * (changes.get("draft.n_max") == 1) + 20 * (changes.get("ubatch") == 256)

    # The length that was found on the way does not bring the draft back.
    run = Script(off_wins_later, draft={"n_max": 2})
    assert run.wins and run.best == {"ubatch": 256, "draft": None}


def test_answers_that_loop_say_nothing_of_drafts_or_the_expert_cache():
    machine = {"on_gpu": True, "experts": "auto", "placement": Placement(20, False, 4000)}
    for loops in (False, True):
        run = Script(lambda changes: 100, draft={"n_max": 2}, loops=loops, **machine)
        keys = {key for changes in run.asked for key in changes}
        assert "ubatch" in keys
        assert len(keys & {"draft", "draft.n_max", "expert_cache"}) == (0 if loops else 3)


@pytest.mark.parametrize(
    ("keys", "key", "tried"),
    [
        ({}, "load_mode", {"none"}),
        ({"load_mode": "mlock"}, "load_mode", {"mmap+mlock"}),
        ({"facts": {"ram_to_spare": False}}, "load_mode", set()),
        ({"facts": {"ram_to_spare": False}, "load_mode": "none"}, "load_mode", {"mmap"}),
        ({"extra_args": ["--no-mmap"]}, "load_mode", set()),
        ({"placement": WHOLLY_ON_GPU}, "load_mode", set()),
        ({"placement": Placement(20, False, 4000)}, "expert_cache", {3840, 1792}),
        ({"placement": Placement(2, True, 300), "expert_cache": 100}, "expert_cache", {256, 0}),
        ({"placement": Placement(40, False, -100)}, "expert_cache", set()),
        ({"placement": WHOLLY_ON_GPU}, "expert_cache", set()),
        ({"placement": WHOLLY_ON_GPU}, "split_mode", set()),
        ({"placement": WHOLLY_ON_GPU, "facts": {"gpus": 2}}, "split_mode", {"tensor", "none"}),
        ({"facts": {"gpus": 2}}, "split_mode", set()),  # some experts are in RAM
        ({"facts": {"gpus": 2}, "split_mode": "tensor"}, "split_mode", {"layer"}),
    ],
)
def test_what_is_tried_on_a_gpu_follows_where_the_weights_are(keys, key, tried):
    run = Script(lambda changes: 100, on_gpu=True, experts="auto", **keys)
    assert run.values(key) == tried
    assert all(each["experts"] == "gpu" for each in run.asked if each.get("split_mode") == "tensor")


def test_headroom():
    roomy, tight = FreeMemory(2000, 8000), FreeMemory(150, 8000)
    assert FreeMemory(300, 600).shortage(roomy) is FreeMemory(140, 8000).shortage(tight) is None
    assert FreeMemory(200, 8000).shortage(roomy) == "only 200 MiB of GPU memory"
    assert FreeMemory(60, 8000).shortage(tight) == "only 60 MiB of GPU memory"
    old, new = Footprint(gpu_mib=4000, ram_mib=500), Footprint(gpu_mib=5900, ram_mib=600)
    assert roomy.after(old, new, 1) == FreeMemory(100, 7900)
    assert FreeMemory(None, 2400).after(old, new, 1).shortage(roomy) == "only 400 MiB of RAM"


@pytest.mark.parametrize(
    ("spec", "overrides", "base", "name"),
    [
        ("qwen", ["context=8k", "draft.p_min=0.5", "poll=null", "env.A=on"], "extends", "qwen"),
        ("mine.yaml", ["chat_template_file=t.jinja", "alias=x"], "extends", "mine"),
        ("model.gguf", ["mmproj=p.gguf", "extra_args=[--top-k, 20]"], "model", "model"),
        ("hf://owner/repo:Q4_K_M", [], "model", "repo-Q4_K_M"),
    ],
)
def test_the_saved_profile_is_what_was_measured(tmp_path, monkeypatch, spec, overrides, base, name):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("model: model.gguf\nthreads: 3")
    origin, changes = Origin(spec, overrides), {"threads": 2, "flash_attention": "on"}
    measured, path = origin.load(changes), destination(origin, None)
    save(path, origin, changes, ["Gains", ""])
    assert path.read_text().startswith(f"# Gains\n#\n{base}: ")
    assert destination(origin, None).stem == f"{name}-tuned-2"
    monkeypatch.chdir("/")
    saved, own = load(f"{name}-tuned").profile, {"extends", "description", "alias"}
    assert saved.model_dump(exclude=own) == measured.profile.model_dump(exclude=own)
    assert saved.alias == (measured.profile.alias or measured.name)


@pytest.mark.parametrize("draft", [None, NGRAM, MTP_1])
@pytest.mark.parametrize("spec", ["gemma4", "declined.yaml", "model.gguf"])
def test_a_saved_draft_replaces_the_profiles_own(tmp_path, monkeypatch, spec, draft):
    monkeypatch.chdir(tmp_path)
    Path("declined.yaml").write_text("extends: gemma4\ndraft: null")
    origin, path = Origin(spec), tmp_path / "saved.yaml"
    save(path, origin, {"draft": draft}, [])
    for profile in (origin.load({"draft": draft}).profile, load(str(path)).profile):
        assert profile.draft == (draft and Draft(**draft))
        assert profile.declines("draft") == (draft is None)


def test_a_draft_is_tried_without_sampling_on_the_gpu():
    run = Script(lambda changes: 100, on_gpu=True, gpu_sampling=True)
    assert [each for each in run.asked if "draft" in each] == [
        {"draft": NGRAM, "gpu_sampling": None}
    ]


@pytest.mark.parametrize("name", ["qwen", "../up", "mine.yaml", ""])
def test_a_name_that_is_taken_or_no_name(name):
    with pytest.raises(InvalidInput):
        destination(Origin("smollm"), name)


def test_bad_options(cli):
    assert "no profile was named" in cli.fails("tune", code=2)["message"]
    assert "length of time" in cli.fails("tune", "smollm", "--budget", "0m", code=2)["message"]


@pytest.fixture
def toy(cli, site, monkeypatch):
    """It is serving. Its threads are held at one, which is steady on a busy machine."""
    shape = partial(shapes.dense, "llama", 512, 512, 4, 2, 2048, 4096, layers=2)
    monkeypatch.setitem(shapes.SHAPES, "toy", shape)
    model = shapes.write(cli.folder / "toy.gguf", "toy", filled=True)
    keys = {"context": 256, "probes": [shapes.PROBE], "extra_args": ["-t", "1", "-tb", "1"]}
    profile = cli.profile("toy", model=model, **keys)
    cli("up", profile, *site.options)
    for name in ("XDG_CACHE_HOME", "DOCKER_HOST"):
        monkeypatch.setenv(name, cli.env[name])
    return Origin(str(profile))


def assert_restored(cli, before):
    """All is as it was, but for the proof of the server that was started again."""
    after = cli.state()
    old, new = (state["current"].pop("latest_proof") for state in (before, after))
    assert after == before and new["at"] > old["at"] and not new["fault"]


@native_only
def test_a_winner_is_saved_and_the_deployment_is_back(cli, site, toy, monkeypatch):
    def scripted(*args):
        speed = 150 if "--flash-attn" in LocalDeployment("default").read().pending.flags else 100
        return replace(time_requests(*args), generation_tok_s=speed, scores=[speed])

    before = cli.state()
    monkeypatch.setattr(trials, "time_requests", scripted)
    monkeypatch.setattr("llamadeploy.ops.tune.search.MOST_PAIRS", 3)
    outcome = tune(toy, load_settings(), workload=Workload(64, 4))
    assert (outcome.verdict, outcome.changes) == ("faster", {"flash_attention": "off"})
    assert not any("draft" in each.changes for each in outcome.tried)  # it says only "Paris"
    text = outcome.path.read_text()
    assert "# Generation, tok/s     100.0    150.0    +50%" in text
    assert yaml.safe_load(text).items() >= {"extends": toy.spec, "auto": False}.items()
    assert_restored(cli, before)
    assert "Paris" in ask(site.url)
    assert cli.json("switch", "toy-tuned")["profile"] == "toy-tuned"


@native_only
def test_real_trials_are_rejected_and_cut_off(cli, site, toy):
    with trial_servers(load_settings()) as servers:
        bench = trials.TrialRunner(servers, toy.load, Workload(64, 4), "both")
        bench.begin(600)
        bench.fill({"ubatch": 128}, 600)
        with pytest.raises(Rejected, match=r"wrong-answer|gibberish-output"):
            bench.measure({"probes": "[{prompt: Hello, expect: Rome}]"}, 600)
        bench._original = replace(bench._original, context=512)
        with pytest.raises(Rejected, match="only 256 tokens of context"):
            bench.measure({"ubatch": 64}, 600)
        # As if the original had left 500 MiB: the planner refuses before anything starts.
        bench._original = replace(bench._original, spare=FreeMemory(None, 500))
        with pytest.raises(Rejected, match="would leave only"):
            bench.measure({"context": "128k"}, 600)
        os.mkfifo(hangs := cli.folder / "never-opens")
        with pytest.raises(OutOfTime):
            bench.measure({"extra_args": f"[--spec-type, ngram-cache, -lcd, {hangs}]"}, 1)
        assert not site.identity()
    assert "Paris" in ask(site.url)


@native_only
def test_ctrl_c_and_a_small_budget_bring_the_deployment_back(cli, site, toy):
    before = cli.state()
    process = cli.start("tune", "--json")
    wait_for(lambda: cli.state()["pending"], "a trial")
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate(timeout=120)
    assert process.returncode == 130 and yaml.safe_load(out)["restored"] == "toy"
    assert_restored(cli, before)
    assert len(site.identity()) == 1 and "Paris" in ask(site.url)

    untouched = site.identity()
    assert "Nothing was saved" in cli("tune", "--budget", "1s").stdout
    assert site.identity() == untouched and not list(cli.home.glob("profiles/*"))
    assert "Name it" in cli.fails("tune", "--set", "context=512", code=2)["fix"]


@native_only
def test_an_agents_turn_on_a_build_without_ngram_drafts(cli, site, toy, monkeypatch):
    def recorded(self, chat):
        samples.extend(run(self, chat))
        return samples

    samples, run, server = [], AgentTurn.run, llama.november()
    monkeypatch.setattr(AgentTurn, "run", recorded)
    hides = f'case "$*" in *--help*) {server} --help | sed s/ngram-mod//; exit; esac'
    older = cli.script("older", f'#!/bin/sh\n{hides}\nexec {server} "$@"')
    agent = replace(toy, overrides=["use=agent", "context=1536", "parallel=1"])
    with trial_servers(load_settings(server_bin=str(older))) as servers:
        bench = trials.TrialRunner(servers, agent.load, Workload(tokens=8), "both")
        facts, reading = bench.begin(600)
        with pytest.raises(Rejected, match="needs --spec-type ngram-mod"):
            bench.measure({"draft": NGRAM}, 600)
    first, *follow_ups = samples
    assert first.prompt_tokens == pytest.approx(facts.prompt_tokens, abs=8)
    assert first.prompt_tokens > 900 and first.cached_tokens < 50 and len(follow_ups) == 3
    for before, sample in pairwise(samples):
        assert before.prompt_tokens <= sample.cached_tokens < sample.prompt_tokens < 1536 - 8
    assert reading.turn_ms == pytest.approx(sum(s.last_s for s in samples) * 1000, abs=1)
    assert reading.scores == pytest.approx([1000 / reading.turn_ms], rel=0.01) and reading.loops
