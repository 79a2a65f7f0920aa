"""`upgrade`: its reasoning on scripted figures, and its moves between the two real builds."""

import random
import re
import signal
from dataclasses import replace
from functools import partial
from itertools import count, cycle, product
from unittest import mock

import pytest
from rig import images, llama, release, run, scripted, shapes, ssh
from rig.cli import ask, cut_off
from rig.faults import Stage
from rig.marks import native_only
from rig.traffic import Traffic

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import InvalidInput
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.ops.tune.timing import time_requests
from llamadeploy.ops.upgrade import readings
from llamadeploy.ops.upgrade.comparison import compare_builds
from llamadeploy.ops.upgrade.upgrader import Worse, upgrade
from llamadeploy.plan import dialect
from llamadeploy.plan.flags import write_flags
from llamadeploy.plan.plan import Device
from llamadeploy.plan.respell import respell
from llamadeploy.profile.schema import Profile
from llamadeploy.settings import load_settings

QUICK = ["--prompt-tokens", 64, "--tokens", 8, "--budget", "1s"]


def test_noisy_memory_counts_against_a_build_only_if_it_is_typically_more():
    def verdict(*new):
        readings = {"old": cycle([4000]), "new": cycle(new)}
        rows, _ = compare_builds(lambda side: {("m", "ram_mib"): next(readings[side])}, 0)
        return rows[0].verdict

    assert (verdict(4000, 1500, 2500), verdict(4000, 9000, 7000)) == ("unclear", "worse")


def judged(figure, old, new, *, jitter=0.0, seed=0, budget=1e9):
    """Compare builds whose one figure is given, and whose trials take 10 s."""
    noise, asked = random.Random(seed), []

    def measure(side):
        asked.append(side)
        return {("m", figure): {"old": old, "new": new}[side] * noise.lognormvariate(0, jitter)}

    (row,), pairs = compare_builds(measure, budget, lambda: 10 * len(asked))
    assert asked == (["old", "new", "new", "old"] * 4)[: 2 * pairs]
    return row.verdict, pairs


@pytest.mark.parametrize(
    ("figure", "old", "new", "verdict"),
    [
        ("generation_tok_s", 100, 96, "no-worse"),
        ("generation_tok_s", 100, 94, "worse"),
        ("prompt_tok_s", 100, 200, "no-worse"),
        ("gpu_mib", 1000, 1040, "no-worse"),
        ("gpu_mib", 1000, 1060, "worse"),
        ("gpu_mib", 1000, 500, "no-worse"),
        ("ram_mib", 300, 360, "no-worse"),
        ("ram_mib", 300, 370, "worse"),
        ("cache_reuse_percent", 95, 0, "worse"),
        ("cache_reuse_percent", 0, 0, "no-worse"),
        ("context", 32768, 28672, "worse"),
    ],
)
def test_a_loss_of_over_five_percent_is_worse(figure, old, new, verdict):
    assert judged(figure, old, new) == (verdict, 3)


def test_noise_seldom_blocks_and_a_real_loss_mostly_does():
    def blocked(new):
        runs = (judged("prompt_tok_s", 100, new, jitter=0.05, seed=seed) for seed in range(200))
        return sum(verdict == "worse" for verdict, _ in runs)

    assert blocked(100) <= 4
    assert blocked(85) >= 190


@pytest.mark.parametrize(("budget", "pairs"), [(1, 3), (110, 5), (1000, 8)])
def test_an_unclear_figure_gets_more_pairs_while_there_is_time(budget, pairs):
    assert judged("prompt_tok_s", 100, 95, jitter=0.1, budget=budget) == ("unclear", pairs)


def test_no_noise_lets_half_the_speed_through():
    speeds = iter([100, 20, 90, 100, 100, 60])  # old, new, new, old, old, new
    (row,), _ = compare_builds(lambda side: {("m", "prompt_tok_s"): next(speeds)}, 0)
    assert row.at_most > 1 and row.verdict == "worse"


def test_respelt_flags_are_those_that_the_profile_would_get():
    helps = {str(binary): run(binary, "--help") for binary in (llama.b9222(), llama.november())}
    dialects = [dialect.for_ref("b7700"), *(dialect.from_help(*each) for each in helps.items())]
    drafts = [None, {"type": "simple", "model": "/d.gguf", "n_max": 4, "n_min": 1}]
    modes = [None, "none", "mlock", "mmap+mlock"]

    def flags(profile, build):
        files = {"model": "/m.gguf"} | ({"draft": "/d.gguf"} if profile.draft else {})
        return write_flags(profile, build, files=files, alias="m", device=Device(), cores=2)

    for old, new, mode, draft in product(dialects, dialects, modes, drafts):
        profile = Profile(model="/m.gguf", load_mode=mode, draft=draft, extra_args=["--top-k", "3"])
        moved, wanted = respell(flags(profile, old), new), flags(profile, new)
        assert sorted(moved) == sorted(wanted)
        assert moved == wanted or (draft and old.name == "llama.cpp b7700")


@pytest.fixture
def stage(cli, monkeypatch):
    """A toy on the older build, with a setting that the two builds spell differently."""
    stage = Stage(cli, "native")
    stage.options[1], stage.old = llama.b9222(), stage.profile("old", load_mode="none")
    for name in ("XDG_CACHE_HOME", "DOCKER_HOST", "LLAMADEPLOY_START_AT_BOOT"):
        monkeypatch.setenv(name, cli.env[name])
    return stage


def roomy_toy(folder):
    """With a context of 512, which a build could be made to shorten."""
    shape = partial(shapes.dense, "llama", 512, 256, 4, 1, 1000, 512)
    with mock.patch.dict(shapes.SHAPES, toy=shape):
        model = shapes.write(folder / "toy.gguf", "toy", layers=1, filled=True)
    return {"model": model, "context": 512, "parallel": 1, "threads": 1, "probes": [shapes.PROBE]}


def wrapped(cli, *flags):
    """The newer build, with these flags at the end."""
    return cli.script("wrapped", f'#!/bin/sh\nexec {llama.november()} "$@" {" ".join(flags)}')


def plans(cli):
    state = cli.state()
    releases = (state["current"], state["previous"])
    return [*(each and (each["plan"], each["options"]) for each in releases), state["pending"]]


def test_there_and_not_back_until_a_rollback(cli, stage, monkeypatch):
    def twice_as_fast_in_november(*args):
        speed = 200 if LocalDeployment("default").read().pending.server.binary == new else 100
        return replace(time_requests(*args), generation_tok_s=speed, prompt_tok_s=speed)

    def move_to(binary):
        return upgrade(load_settings(server_bin=binary), workload=Workload(64, 4))

    old, new = str(llama.b9222()), str(llama.november())
    monkeypatch.setattr(readings, "time_requests", twice_as_fast_in_november)
    stage.up()
    first, inputs = plans(cli)[0], LocalDeployment("default").read().current.inputs
    stage.old.unlink()  # what runs is moved, and not what a profile says by now

    result, status = move_to(new)
    assert result.kept and (status.server, status.llama_build) == (new, 12651)
    rows = {row.figure: row for row in result.comparison}
    assert rows["generation_tok_s"].ratio == 2 and rows["context"].new == 256
    assert min(rows["cache_reuse_percent"].old, rows["cache_reuse_percent"].new) > 50
    assert 10 < rows["ram_mib"].new < 500
    assert inputs and LocalDeployment("default").read().current.inputs == inputs
    moved = plans(cli)
    assert moved[1:] == [first, None] and "--load-mode" in moved[0][0]["flags"]

    with pytest.raises(Worse, match="Generation, tok/s 200 to 100") as refusal:
        move_to(old)
    details = refusal.value.details
    assert (details["kept"], details["restored"], len(details["comparison"])) == (False, "old", 5)
    assert plans(cli) == moved and stage.settled() == "old"

    assert cli.json("rollback")["llama_build"] == 9222 and plans(cli)[0] == first


def test_a_build_that_breaks_is_never_kept(cli, stage):
    assert cli.fails("upgrade")["cause"] == "not-running"
    stage.up()
    before, untouched = plans(cli), stage.servers()

    assert (
        "keeps the deployment's runtime" in cli.fails("upgrade", "--image", "x", code=2)["message"]
    )
    report = cli.fails("upgrade", "--server-bin", cli.script("no-server", "#!/bin/sh\n"))
    assert (report["cause"], report["kept"], report["comparison"]) == ("image-broken", False, [])
    assert stage.servers() == untouched

    silenced = wrapped(cli, "--grammar", "'root ::= \"Rome\"'")
    report = cli.fails("upgrade", "--server-bin", silenced, "--force")
    assert report["message"].startswith("On the new build") and report["cause"] == "wrong-answer"
    assert (report["kept"], report["restored"]) == (False, "old")
    assert plans(cli) == before and stage.answering() == "old"


def test_kubernetes_is_refused():
    with pytest.raises(InvalidInput, match="does not work on Kubernetes"):
        upgrade(load_settings(runtime="kubernetes"))


@pytest.mark.slow
@native_only
def test_both_ways_by_real_speeds(cli, site):
    cli("up", site.text, "--server-bin", llama.b9222(), "--port", site.port, "--cpu")
    sizes = ["--prompt-tokens", 128, "--tokens", 32]
    there = cli.json("upgrade", "--server-bin", llama.november(), *sizes)
    assert there["kept"] and there["llama_build"] == 12651 and "Rome" in ask(site.url)
    assert "already runs" in cli("up", site.text).stderr

    back = cli("upgrade", "--server-bin", llama.b9222(), *sizes, code=1)
    assert "WORSE" in back.stdout and "text is serving, as before" in back.stderr
    assert cli.json("status")["llama_build"] == 12651

    forced = cli.json("upgrade", "--server-bin", llama.b9222(), "--force", *sizes)
    assert forced["kept"] and "worse" in {row["verdict"] for row in forced["comparison"]}
    assert cli.json("rollback")["llama_build"] == 12651 and "Rome" in ask(site.url)


@pytest.mark.slow
def test_with_no_option_it_leaves_a_pinned_build_for_the_default(cli, stage, github):
    stage.up()
    github.serve(cli, github.publish_upstream())
    cli.env["PATH"] = f"{llama.b9222().parent}:{cli.env['PATH']}"  # which `up` would settle for
    would = cli.json("upgrade", "--dry-run")
    assert (would["old"]["llama_build"], would["new"]["llama_build"]) == (9222, 12651)
    assert {method for method, *_ in github.requests} == {"HEAD"}

    assert cli.json("upgrade", "--force", *QUICK)["llama_build"] == 12651
    stage.forget_speed()
    running = stage.servers()
    again = cli.json("upgrade")
    assert again["kept"] and again["comparison"] == [] and stage.servers() == running
    assert cli.json("up", stage.old)["llama_build"] == 12651 and stage.servers() == running


@pytest.mark.slow
def test_a_router_behind_a_gateway_drops_no_request(cli, models):
    stage = Stage(cli, "native", gateway=True)
    stage.options[1] = llama.b9222()
    small = {"context": 256, "threads": 1}
    embed = cli.profile("embed", model=models.minilm, **small)
    rerank = cli.profile("rerank", model=models.reranker, **small)
    cli(
        "router",
        stage.profile("old", load_mode="none"),
        embed,
        rerank,
        "--models-max",
        1,
        *stage.options,
    )
    with Traffic(stage.url, clients=1, model="old", pause=0.2) as traffic:
        found = cli.json("upgrade", "--server-bin", llama.november(), "--force", *QUICK)
        traffic.wait_for_answer_from("old")
    assert traffic.failed == traffic.cut == []
    assert {(row["model"], row["figure"]) for row in found["comparison"]} >= {
        *product(["old", "embed", "rerank"], ["prompt_tok_s", "ram_mib"]),
        ("old", "cache_reuse_percent"),
    }
    assert found["llama_build"] == 12651 and cli.json("rollback")["llama_build"] == 9222


@pytest.mark.slow
def test_an_agents_deployment_gets_the_agents_proof_and_turn(cli, stage):
    template = llama.template("Qwen3.5-4B").read_text()
    model = scripted.write(cli.folder / "coder.gguf", scripted.agent(scripted.xml_call), template)
    coder = cli.profile("coder", model=model, use="agent", context=4096, parallel=1, threads=1)
    cli("up", coder, "--server-bin", llama.november(), "--port", stage.port, "--cpu")
    toolless = wrapped(cli, "--chat-template", "chatml")
    report = cli.fails("upgrade", "--server-bin", toolless, "--force")
    assert (report["cause"], report["restored"]) == ("template-lacks-tools", "coder")

    found = cli.json("upgrade", "--server-bin", wrapped(cli), "--force", "--budget", "1s")
    assert "tools" in found["capabilities"]
    assert {row["figure"]: row["new"] for row in found["comparison"]}["cache_reuse_percent"] > 90


@pytest.mark.slow
def test_a_build_that_no_longer_sees_is_not_kept(cli, models, stage):
    keys = {"model": models.smolvlm, "mmproj": models.mmproj_smolvlm, "context": 1024}
    stage.old, stage.options[1] = cli.profile("old", **keys), llama.november()
    assert "vision" in stage.up()["capabilities"]
    blind = wrapped(cli, "--mmproj", "''")
    report = cli.fails("upgrade", "--server-bin", blind, "--force")
    assert "without vision" in report["message"] and report["restored"] == "old"


@pytest.mark.slow
@pytest.mark.parametrize("gateway", [False, True])
def test_it_can_be_cut_off_at_each_write_of_the_state(cli, gateway):
    stage = Stage(cli, "native", gateway=gateway)
    stage.up()
    command = ["upgrade", "--server-bin", wrapped(cli), "--force", *QUICK]
    before = plans(cli)
    for point, how in ((n, how) for n in count(1) for how in ("SIGINT", "SIGKILL")):
        stage.tripped({f"write state.json #{point}": how}, *command)
        stage.wait_for_background()
        assert stage.settled() == "old"
        if plans(cli)[1]:  # it was on record
            break
        assert plans(cli) == before
    assert point > 8 and plans(cli)[1] == before[0]


@pytest.mark.slow
@pytest.mark.engine
def test_from_one_image_to_another(cli):
    stage = Stage(cli, "docker")
    stage.old = cli.profile("old", **roomy_toy(cli.folder))
    first = stage.up()["server"]
    entry = 'ENTRYPOINT ["/bin/sh", "-c", "exec /app/llama-server \\"$@\\" -c 256", "-"]'
    shorter = images.derive(first, "llamadeploy-test/shorter", entry)
    other = images.derive(first, "llamadeploy-test/other", "ENV OTHER=1")
    cut_off(cli.start("upgrade", "--image", other, *QUICK), "Measuring the new", signal.SIGINT)
    assert stage.settled() == "old" and cli.json("status")["server"] == first

    report = cli.fails("upgrade", "--image", shorter, *QUICK)
    rows = {row["figure"]: row for row in report["comparison"]}
    assert rows["context"]["verdict"] == "worse" and "ram_mib" in rows
    assert cli.json("upgrade", "--image", other, "--force", *QUICK)["server"].startswith(other)
    assert cli.json("rollback")["server"] == first and stage.settled() == "old"


@pytest.mark.slow
def test_a_deployment_of_the_previous_release(cli, stage):
    release.cli_like(cli)("up", stage.old, *stage.options, "--auth")
    stage.key = (cli.deployment / "api-key").read_text().strip()
    assert cli.json("upgrade", "--server-bin", llama.november(), "--force", *QUICK)["kept"]
    assert cli.json("status")["llama_build"] == 12651 and stage.settled() == "old"
    assert cli.json("rollback")["llama_build"] == 9222


@pytest.mark.slow
def test_on_another_host(tmp_path):
    with ssh.laboratory(tmp_path) as lab:
        box, cli = lab.add_box("one"), lab.cli("upgrade")
        box.lend_libraries()
        for name, flags in (("old", ""), ("new", ""), ("shorter", "-c 256")):
            (box.home / name).write_text(f'#!/bin/sh\nexec {llama.november()} "$@" {flags}')
            (box.home / name).chmod(0o755)
        toy = cli.profile("toy", **roomy_toy(lab.laptop))
        cli("up", toy, "--server-bin", "~/old", "--cpu", "--host", "one")
        upgrade_to = ["upgrade", *QUICK, "--host", "one", "--server-bin"]
        table = cli(*upgrade_to, "~/shorter", code=1).stdout
        assert re.search(r"Context of a slot +512 +256 .* WORSE", table)
        found = cli.json(*upgrade_to, "~/new", "--force")
        assert found["kept"] and found["server"] == str(box.home / "new")
