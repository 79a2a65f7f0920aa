"""`apply` and `export`, on real servers."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import yaml
from rig import ROOT, images, llama, release, tools
from rig.cli import Cli, ask, cut_off, free_port
from rig.traffic import Traffic

from llamadeploy.plan.plan import Plan

ROME = [{"prompt": "What is the capital of Italy?", "expect": "Rome"}]
QUICK = {"context": 256, "parallel": 1, "threads": 1, "probes": ROME}


@pytest.fixture(autouse=True)
def _on_the_cpu(cli):
    cli.env |= {"LLAMADEPLOY_SERVER_BIN": str(llama.november()), "LLAMADEPLOY_CPU": "true"}


@pytest.fixture
def second(cli):
    """Another machine: the same variables, and folders of its own."""
    (cli.folder / "second").mkdir()
    other = Cli(cli.folder / "second")
    other.env |= {key: cli.env[key] for key in ("DOCKER_HOST", "HF_ENDPOINT")}
    yield other
    for state in other.deployment.parent.glob("*/state.json"):
        other("down", "--name", state.parent.name)


def declare(cli, **entries):
    return cli.profile("llamadeploy", deployments=entries)


def actions(report):
    return {each["name"]: each["action"] for each in report["deployments"]}


def changes(report):
    """Less the prompt cache, whose size follows the RAM that is spare at the moment."""
    found = (change for each in report["deployments"] for change in each["changes"])
    return {c["key"]: (c["old"], c["new"]) for c in found if "cache_ram" not in c["key"]}


def servers(cli, name):
    owner = str(cli.deployment.with_name(name))
    found = psutil.process_iter(["environ"])
    return {
        p for p in found if (p.info["environ"] or {}).get("LLAMADEPLOY_OWNER", "").startswith(owner)
    }


def plan_of(cli, name):
    """With the second machine's folders in the first one's place."""
    state = json.loads((cli.deployment.with_name(name) / "state.json").read_text())
    parts = Plan.model_validate(state["current"]["plan"]).parts
    facts = [(p.profile, p.flags, p.server, p.endpoint.url, p.expectations) for p in parts]
    return repr(facts).replace("/second/", "/")


def example(language, holding):
    page = (ROOT / "docs/apply.md").read_text()
    return next(b for b in re.findall(rf"```{language}\n(.*?)```", page, re.S) if holding in b)


def test_the_manuals_worked_example(cli, second, models):
    cli.env["LLAMADEPLOY_CADDY_BIN"] = second.env["LLAMADEPLOY_CADDY_BIN"] = str(tools.caddy())
    for name, model in {
        "chat": models.smollm,
        "embed": models.minilm,
        "rerank": models.reranker,
    }.items():
        (cli.folder / f"{name}.gguf").symlink_to(model)
    text = example("yaml", "rerank").replace("8443", str(free_port())) + "    threads: 1\n"
    (file := cli.folder / "llamadeploy.yaml").write_text(text)
    assert actions(cli.json("apply")) == {"rag": "created"}
    program = [sys.executable, "-c", example("python", "openai")]
    best, answer = subprocess.check_output(program, env=cli.env, text=True).split("\n", 1)
    assert best == "The door of the server room is green." and "green" in answer

    rag = cli.json("status", "--name", "rag")
    assert rag["url"].startswith("https://") and rag["capabilities"] == [
        "chat",
        "embeddings",
        "rerank",
    ]
    key = {"Authorization": f"Bearer {(cli.deployment.parent / 'rag/api-key').read_text().strip()}"}
    file.write_text(text.replace("context: 4096", "context: 8192"))
    with Traffic(rag["url"], clients=2, tokens=2, model="chat", headers=key, pause=0.5) as traffic:
        shown = cli("apply").stdout
        traffic.wait_for_answer_from("chat")
    assert (traffic.failed, traffic.cut) == ([], [])
    assert "rag  changed" in shown and "models.chat.context: 4096 -> 8192" in shown

    (second.folder / "pinned.yaml").write_text(cli("export").stdout)
    cli("down", "--name", "rag")  # the two share this machine's ports
    assert actions(second.json("apply", "pinned.yaml")) == {"rag": "created"}
    assert plan_of(second, "rag") == plan_of(cli, "rag")


def test_a_failed_entry_is_restored_the_others_go_on_and_only_ours_are_pruned(cli, models):
    one, two, mine = ({"profile": models.smollm, "port": free_port(), **QUICK} for _ in range(3))
    declare(cli, one=one, two=two | {"auth": True})
    assert actions(cli.fails("apply", "--check")) == {"one": "created", "two": "created"}
    assert not cli.deployment.parent.exists()
    cli("apply")
    cli("up", cli.profile("mine", model=mine.pop("profile"), **mine), "--name", "mine")
    assert actions(cli.json("apply", "--check")) == {"one": "unchanged", "two": "unchanged"}

    declare(cli, one=one | {"profile": models.scrambled}, two=two | {"context": 512})
    report = cli.fails("apply")
    assert actions(report) == {"one": "failed", "two": "changed"}
    assert report["deployments"][0]["restored"] == "smollm" and "one" in report["message"]
    assert changes(report) == {"context": (256, 512), "auth": (True, False)}
    assert "no longer have its API key" in cli.said
    assert all("Rome" in ask(f"http://127.0.0.1:{each['port']}") for each in (one, two))

    before = servers(cli, "one")
    declare(cli, one=one)
    report = cli.json("apply")
    assert (actions(report), report["unlisted"]) == ({"one": "unchanged"}, ["two"])
    assert cli.fails("apply", "--check")["cause"] == "drift" and servers(cli, "two")
    assert actions(cli.json("apply", "--prune")) == {"one": "unchanged", "two": "removed"}
    assert servers(cli, "one") == before and servers(cli, "mine") and not servers(cli, "two")

    for process in before:
        process.send_signal(signal.SIGKILL)
    psutil.wait_procs(before, timeout=5)
    assert changes(cli.fails("apply", "--check")) == {"state": ("dead", "serving")}


def test_a_fault_anywhere_in_the_file_touches_nothing(cli, hub, models):
    good = {"profile": models.smollm, "port": free_port(), **QUICK}
    with socket.create_server(("127.0.0.1", 0)) as foreign:
        faults = {
            "would both listen": {"port": good["port"]},
            "is held by": {"port": foreign.getsockname()[1]},
            "gone.gguf": {"profile": "gone.gguf"},
            "owner/typo": {"profile": "hf://owner/typo/a.gguf"},
            "gone-server": {"server_bin": "./gone-server"},
            "gone.jinja": {"chat_template_file": "gone.jinja"},
            "can't both be chosen": {"tls": True, "gateway": False},
            "of RAM together": {"context": 2**30},
        }
        for said, fault in faults.items():
            file = declare(cli, a=good, b=good | {"port": free_port()} | fault)
            ended = cli.start("apply", "--json")
            report = json.loads(ended.communicate()[0])
            line = file.read_text().splitlines().index("  b:") + 1
            assert ended.returncode and report["message"].startswith(f"{file}:{line}: ")
            assert said in report["message"] and not cli.deployment.parent.exists()


@pytest.mark.slow
def test_a_port_passes_from_one_entry_to_another(cli, models):
    a, b = ({"profile": models.smollm, "port": free_port(), **QUICK} for _ in range(2))
    declare(cli, a=a, b=b)
    cli("apply")
    declare(cli, a=b, b=a)
    assert "each wait for another's port" in cli.fails("apply", code=2)["message"]
    declare(cli, a=b, b=(other := a | {"port": free_port()}))
    assert actions(cli.json("apply")) == {"a": "changed", "b": "changed"}
    for broken in (models.scrambled, cli.script("empty.gguf", "")):  # at its proof, and before it
        declare(cli, renamed=b | {"profile": broken}, b=other)
        assert actions(cli.fails("apply", "--prune")) == {"renamed": "failed", "b": "unchanged"}
        assert "Rome" in ask(f"http://127.0.0.1:{b['port']}")
    declare(cli, renamed=b)
    assert "the deployment `a`" in cli.fails("apply")["message"]
    assert actions(cli.json("apply", "--prune")) == {
        "renamed": "created",
        "a": "removed",
        "b": "removed",
    }


def test_an_export_is_pinned_holds_no_secret_and_changes_nothing_here(cli, second, hub, models):
    commit = hub.publish("owner/repo", {"sub/smol-Q8_0.gguf": models.smollm.read_bytes()})
    second.env["HF_ENDPOINT"] = hub.url
    profile = cli.profile("mine", model="hf://owner/repo:Q8_0", **QUICK)
    port = free_port()
    cli("up", profile, "--set", "max_tokens=64", LLAMADEPLOY_PORT=str(port))
    hub.publish("owner/repo", {"sub/smol-Q8_0.gguf": b"a later upload"})
    (file := second.folder / "llamadeploy.yaml").write_text(cli("export").stdout)
    (entry,) = yaml.safe_load(file.read_text())["deployments"].values()
    assert entry["profile"]["model"] == f"hf://owner/repo@{commit}/sub/smol-Q8_0.gguf"
    assert (entry["port"], entry["profile"]["max_tokens"]) == (port, 64)

    before = servers(cli, "default")
    assert actions(cli.json("apply", file, "--check")) == {"default": "unchanged"}
    assert actions(cli.json("apply", file)) == {"default": "unchanged"}
    assert servers(cli, "default") == before
    expected = plan_of(cli, "default")
    cli("up", profile, "--set", "env.MY_TOKEN=hunter2", "--set", "extra_args=[-hft,hunter2]")
    exported = cli("export")
    assert "hunter2" not in exported.stdout and "MY_TOKEN is left out" in exported.stderr
    shown = cli("apply", file, "--dry-run").stdout
    assert "hunter2" not in shown and '["-hft", "(a secret)"] -> unset' in shown
    assert cli.fails("export", "--name", "defualt")["cause"] == "not-running"
    cli("down")
    second("apply")
    assert plan_of(second, "default") == expected


@pytest.mark.slow
def test_the_next_apply_ends_one_that_was_killed(cli, models):
    one, two = ({"profile": models.smollm, "port": free_port(), **QUICK} for _ in range(2))
    declare(cli, one=one)
    cli("apply")
    declare(cli, one=one | {"context": 512})
    cut_off(cli.start("apply"))
    assert changes(cli.fails("apply", "--check"))["state"] == ("switching", "serving")
    assert actions(cli.json("apply")) == {"one": "changed"}
    declare(cli, two=two)
    cut_off(cli.start("apply"))
    declare(cli)
    assert actions(cli.json("apply", "--prune")) == {"one": "removed"} and not servers(cli, "two")


@pytest.mark.slow
def test_check_and_apply_agree_on_a_changed_file_the_gateway_and_a_key_that_changes_no_flag(
    cli, models
):
    cli.env["LLAMADEPLOY_CADDY_BIN"] = str(tools.caddy())
    model = shutil.copy(models.smollm, cli.folder)
    one = {"profile": model, "port": free_port(), "gateway": True, "start_timeout": 77, **QUICK}
    declare(cli, one=one)
    cli("apply")
    os.utime(model, (1, 1))
    assert list(changes(cli.fails("apply", "--check"))) == ["model (its file)"]
    cli("apply")
    for edit in ({"hold_timeout": 20}, {"hold_timeout": 20, "use": "chat"}):
        declare(cli, one=one | edit)
        expected = cli.fails("apply", "--check")["deployments"]
        assert cli.json("apply")["deployments"] == expected
    cli("switch", model, "--name", "one", "--set", "context=256", "--set", "probes=[]")
    assert cli.json("export")["deployments"]["one"]["start_timeout"] == 77


@pytest.mark.slow
def test_new_content_under_the_same_keys_is_drift(cli, hub, models):
    hub.publish("owner/repo", {"smol-Q8_0.gguf": models.smollm.read_bytes()})
    (template := cli.folder / "chat.jinja").write_text("{{ messages[0].content }}")
    server = cli.script("server", f'#!/bin/sh\nexec {llama.november()} "$@"\n')
    keys = {"chat_template_file": template, "server_bin": server, "port": free_port()}
    declare(cli, one={"profile": "hf://owner/repo:Q8_0", **QUICK, "probes": [], **keys})
    cli("apply")

    def drifts():
        found = list(changes(cli.fails("apply", "--check")))
        assert actions(cli.json("apply")) == {"one": "changed"} and cli("apply", "--check")
        return found

    template.write_text("{{ messages[0].content }}!")
    assert drifts() == ["chat_template_file (its file)"]
    server.write_text(server.read_text() + "\n")
    assert drifts() == ["server (its file)"]
    hub.publish("owner/repo", {"smol-Q8_0.gguf": models.scrambled.read_bytes()})
    cli("apply", "--check")  # a pin holds until it is updated
    cli("pull", "hf://owner/repo:Q8_0", "--update")
    assert drifts() == ["weights"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["up", "router"])
def test_what_the_release_started_is_exported_restarted_and_compared(cli, models, command):
    profiles = [cli.profile(name, model=models.smollm, save_slots=True, **QUICK) for name in "ab"]
    given = (command, *profiles[: 1 + (command == "router")], "--port", free_port())
    release.cli_like(cli)(*given)
    expected = plan_of(cli, "default")
    (cli.folder / "llamadeploy.yaml").write_text(cli("export").stdout)
    assert actions(cli.json("apply", "--check")) == {"default": "unchanged"}
    changed = cli.json(*given, "--set", "context=512", "--dry-run")["changes"]
    assert changed and all("--ctx-size 512" in each["new"] for each in changed)
    cli("down")
    assert cli.json("restart")["running"]
    cli("down")
    cli("apply")
    assert plan_of(cli, "default").replace("'--cors-origins', 'localhost', ", "") == expected


@pytest.mark.slow
@pytest.mark.engine
def test_containers_are_kept_changed_exported_and_pruned(cli, models):
    del cli.env["LLAMADEPLOY_SERVER_BIN"]
    common = {"image": images.server_image(), **QUICK}
    one = {"profile": models.smollm, "port": free_port(), **common}
    two = {
        "models": [{"model": models.smollm, "alias": n} for n in "ab"],
        "port": free_port(),
        **common,
    }
    declare(cli, one=one, two=two)
    cli("apply")
    (cli.folder / "pinned.yaml").write_text(cli("export").stdout)
    for file in ("llamadeploy.yaml", "pinned.yaml"):
        cli("apply", file, "--check")
        assert actions(cli.json("apply", file)) == {"one": "unchanged", "two": "unchanged"}
    pinned = cli.profile("pinned", deployments={"one": one | {"context": 512}})
    assert actions(cli.json("apply", pinned, "--prune")) == {"one": "changed", "two": "removed"}
    assert "Rome" in ask(f"http://127.0.0.1:{one['port']}")
