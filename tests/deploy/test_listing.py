"""`ls`, and what a mistyped name is told."""

import json
import os
import shutil

import pytest
from rig import ROOT
from rig.cli import Cli, free_port
from rig.faults import Stage

from llamadeploy.cli.listing import _row
from llamadeploy.cli.main import _with_host, make_app
from llamadeploy.deploy import listing
from llamadeploy.deploy.results import Status
from llamadeploy.host.usage import Usage
from llamadeploy.settings import load_settings
from llamadeploy.support import paths

STORED = ROOT / "tests/stored"


def store(folder, file, text):
    folder.mkdir(parents=True)
    (folder / file).write_text(text)


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """A Cli whose home has a deployment of each kind, and none called `default`."""
    cli = Cli(tmp_path_factory.mktemp("several"))
    cli.env |= {"DOCKER_HOST": f"unix://{cli.folder}/no-engine", "KUBECONFIG": os.devnull}
    stage, root = Stage(cli, "native"), cli.deployment.parent
    cli.url = stage.up("--name", "coder")["url"]
    cli("router", stage.old, stage.new, *stage.options, "--port", free_port(), "--name", "rag")
    stopped = json.loads((STORED / "state-1.json").read_text()) | {"stopped": True}
    store(root / "idle", "state.json", json.dumps(stopped))
    store(root / "far", "cluster.json", (STORED / "cluster-1.json").read_text())
    store(root / "broken", "state.json", "{")
    store(root / "typo", "lock", "")
    store(root / "never", "state.json", json.dumps(stopped | {"current": None}))
    (root / "notes.txt").touch()
    yield cli
    for name in ("coder", "rag"):
        cli("down", "--name", name)


def test_names_are_those_on_record(several, monkeypatch):
    assert listing.names() == []
    monkeypatch.setenv("LLAMADEPLOY_HOME", str(several.home))
    (paths.deployment_dir("typo") / "state.json").mkdir()  # which can't even be opened
    try:
        assert listing.names() == ["broken", "coder", "far", "idle", "rag", "typo"]
    finally:
        (paths.deployment_dir("typo") / "state.json").rmdir()


def test_every_kind_is_listed_and_none_hides_the_others(several):
    listed = several.json("ls", LLAMADEPLOY_RUNTIME="kubernetes")["deployments"]
    assert [(each["name"], each["phase"], each["running"]) for each in listed] == [
        ("broken", "unknown", False),
        ("coder", "serving", True),
        ("far", "unresponsive", False),
        ("idle", "stopped", False),
        ("rag", "serving", True),
    ]
    broken, coder, far, idle, rag = listed
    assert (coder["profile"], coder["url"], rag["models"]) == ("old", several.url, ["old", "new"])
    assert far["url"].endswith(".svc:8089") and "kubectl" in far["problem"] and idle["profile"]
    assert (broken["profile"], broken["url"]) == (None, None)

    shown = several("ls")
    rows = {line.split()[0]: line for line in shown.stdout.splitlines()}
    assert rows["coder"].split()[1:7] == ["serving", "old", several.url, "on", "the", "CPU"]
    assert "old, new" in rows["rag"] and "down --name broken" in shown.stderr


def test_a_row_gives_the_gpus_memory_and_tells_of_a_failed_proof():
    proof = json.loads((STORED / "state-1.json").read_text())["current"]["proof"]

    def last_cells(gpu_mib, **more):
        fields = {"running": True, "device": "cuda", "proof": proof, **more}
        return _row(Status(name="a", phase="serving", memory=Usage(1, 1, gpu_mib), **fields))[-2:]

    memory, proven = last_cells(834)
    assert memory == "834 MiB" and proven.startswith("20")
    assert last_cells(None, unproven=True) == ["-", "unproven"]
    fault = {"at": proof["at"], "cause": "wrong-answer", "message": "No."}
    assert last_cells(0, proof=proof | {"fault": fault}) == ["0 MiB", f"failed {proven}"]


def test_a_cluster_that_stays_silent_is_not_waited_for(cli, monkeypatch):
    record = (STORED / "cluster-1.json").read_text()
    store(cli.deployment, "cluster.json", record)
    released = cli.folder / "released"
    cli.script("kubectl", f"#!/bin/sh\nuntil [ -e {released} ]; do sleep 0.05; done; exit 1")
    monkeypatch.setenv("PATH", str(cli.folder), prepend=os.pathsep)
    monkeypatch.setattr(listing, "_PATIENCE_SECONDS", 0.2)
    try:
        (found,) = listing.ls(load_settings(runtime="native"))
    finally:
        released.touch()
    assert (found.phase, found.running) == ("unresponsive", False) and "no answer" in found.problem
    assert found.profile == json.loads(record)["current"]["spec"]["plan"]["profile"]


def test_a_server_whose_folder_was_deleted_is_listed(cli):
    assert cli("ls").stdout == "Nothing is deployed.\n"
    Stage(cli, "native").up()
    shutil.rmtree(cli.deployment)
    try:
        (found,) = cli.json("ls")["deployments"]
    finally:
        cli("down")
    assert found["name"] == "default" and "no record" in found["problem"]


def test_a_mistyped_name_gets_the_near_one_and_stops_nothing(several):
    down = several("down", "--name", "rga")
    assert "no deployment `rga`. Did you mean `rag`?" in down.stderr and "`rga`" in down.stdout
    assert several.json("status", "--name", "rag")["running"] and "Did you" not in several.said
    report = several.fails("verify", LLAMADEPLOY_NAME="codr")
    assert report["cause"] == "not-running" and "Did you mean `coder`?" in report["fix"]


def test_with_no_name_and_no_default_the_others_are_named(several):
    assert several.json("status")["phase"] == "absent"
    assert "`default`. --name chooses one of: broken, coder, far, idle, rag." in several.said
    assert "--name NAME" in several.fails("down", "rag", code=2)["fix"]


@pytest.mark.parametrize(
    ("line", "warned"),
    [
        ("logs", True),
        ("key", True),
        ("key list", True),
        ("router load old", True),
        ("connect openai", True),
        ("switch qwen", True),
        ("diagnose", True),
        ("watchdog run --name rga", True),
        ("status --name idle", False),
        ("key --name rag list", False),
        ("status --name Not.Valid", False),
        ("up qwen", False),
        ("router qwen gemma4", False),
        ("diagnose server.log", False),
        ("bench --url http://127.0.0.1:9", False),
        ("watchdog run", False),
        ("connect openai --host box", False),
    ],
)
def test_only_a_command_that_needs_a_deployment_warns(several, monkeypatch, capsys, line, warned):
    monkeypatch.setenv("LLAMADEPLOY_HOME", str(several.home))
    monkeypatch.setenv("DOCKER_HOST", several.env["DOCKER_HOST"])
    commands = [_with_host(make_app())]
    for command in commands:
        command.callback = lambda **_: None  # the warning comes before the command's work
        commands += getattr(command, "commands", {}).values()
    commands[0](line.split(), prog_name="llamadeploy", standalone_mode=False)
    assert capsys.readouterr().err.count("There is no deployment") == warned


def test_a_name_before_a_subcommand_counts(several):
    assert "`idle` is not running" in several.fails("slots", "--name", "idle", "list")["message"]


def test_mistyped_profiles_and_models_get_the_near_one(several):
    assert "`qwen`?" in several.fails("plan", "qwne", code=2)["fix"]
    assert "`new`?" in several.fails("router", "load", "neww", "--name", "rag", code=2)["fix"]
