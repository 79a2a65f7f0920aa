"""`apply` to other machines, over real ssh, with the real server on each."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from rig import llama, run, ssh, tools
from rig.cli import ask, wait_for

from llamadeploy.ops.remote.profiles import pack_entry
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.profile import catalog, file_keys
from llamadeploy.profile.deployments.read import read
from llamadeploy.support import yamlfile

slow = pytest.mark.slow

BUILT_IN = catalog.builtin_dir()
SMALL = {"context": 256, "parallel": 1, "threads": 1}
QUICK = {**SMALL, "probes": [{"prompt": "What is the capital of Italy?", "expect": "Rome"}]}
WRONG = {"probes": [{"prompt": "Say hi.", "expect": "xylophone"}], "max_tokens": 8}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The real server. With `gated` among its arguments, it never gets as far as starting.
SERVER = """#!/bin/sh
case "$*" in *--help* | *--version*) ;; *gated*) touch ~/waiting; exec sleep 600 ;; esac
exec {server} "$@"
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory, models):
    with ssh.laboratory(tmp_path_factory.mktemp("lab")) as lab:
        lab.one, lab.two = lab.add_box("one"), lab.add_box("two")
        for box in (lab.one, lab.two):
            box.lend_libraries()
            (box.home / "server").write_text(SERVER.format(server=llama.november()))
            (box.home / "server").chmod(0o755)
        lab.alias("gone", lab.one.address, Port=9)
        shutil.copy(models.smollm, lab.laptop / "smol.gguf")
        yield lab


@pytest.fixture
def cli(lab, request):
    cli = lab.cli(request.node.name[:60])
    (cli.home / "config.yaml").write_text(yaml.safe_dump({"host_groups": {"both": ["one", "two"]}}))
    cli.profile("text", model="../smol.gguf", **QUICK)
    yield cli
    for network in (lab.network, lab.one.network, lab.two.network):
        for pid in servers(network):
            os.kill(pid, signal.SIGKILL)
    for box in (lab.one, lab.two):
        shutil.rmtree(box.deployment.parent, ignore_errors=True)


@pytest.fixture
def file(cli):
    path = cli.folder / "llamadeploy.yaml"

    def write(**entries):
        entries = json.loads(json.dumps(entries, default=str))
        path.write_text(yaml.safe_dump({"deployments": entries}, sort_keys=False))

    def apply(*options, code=0):
        found = cli.json("apply", *options, code=code)["deployments"]
        return {f"{each['name']}@{each['host'] or 'here'}": each for each in found}

    return SimpleNamespace(
        path=path,
        write=write,
        apply=apply,
        actions=lambda *a, **k: {label: each["action"] for label, each in apply(*a, **k).items()},
        place=lambda name: f"{path}:{path.read_text().splitlines().index(f'  {name}:') + 1}",
    )


def entry(host=None, **keys):
    where = {"host": host, "server_bin": "~/server"} if host else {"server_bin": llama.november()}
    return {"profile": "./text.yaml", "cpu": True, **where, **keys}


def servers(network):
    lines = ssh.command_lines(network)
    return {pid for pid, line in lines.items() if line[0].endswith("llama-server")}


def all_servers(lab):
    return [servers(network) for network in (lab.network, lab.one.network, lab.two.network)]


def answers(machine, port=8089):
    return "Rome" in machine.network.call(lambda: ask(f"http://127.0.0.1:{port}"))


def kept_files(box):
    folders = (box.own / "files", box.own / "passing", box.deployment.parent)
    return {path for folder in folders for path in folder.rglob("*")}


def changes(outcome):
    return {each["key"]: (each["old"], each["new"]) for each in outcome["changes"]}


def test_an_entry_goes_to_its_box_and_an_unreachable_one_fails_alone(lab, cli, file):
    file.write(lost=entry("gone"), chat=entry("one"))
    found = file.apply(code=1)
    assert found["lost@gone"]["cause"] == "ssh-unreachable"
    assert found["chat@one"]["action"] == "created" and answers(lab.one)

    file.write(chat=entry("one", context=512))
    before = kept_files(lab.one)
    assert changes(file.apply("--dry-run")["chat@one"]) == {"context": (256, 512)}
    assert kept_files(lab.one) == before


@pytest.mark.parametrize("spec", [*(path.stem for path in BUILT_IN.glob("*.yaml")), "./mine.yaml"])
def test_a_box_reads_the_same_profile_from_its_copy(tmp_path, spec):
    (tmp_path / "mine.yaml").write_text("extends: qwen\ncontext: 4096\nalias: '1.10'")
    env = "{A: '007', B: 1.10, C: no, D: 'a: b # c'}"
    (path := tmp_path / "file.yaml").write_text(
        f"deployments:\n  chat:\n    profile: {spec}\n    parallel: 3\n    env: {env}"
    )
    (written,) = read(path).entries
    packed = pack_entry(written, uploads := Uploads())
    for (key, name), source in uploads.sources.items():
        (tmp_path / key).mkdir()
        shutil.copy(source, tmp_path / key / name)
    (copy := tmp_path / "copy/file.yaml").parent.mkdir()
    copy.write_text(yamlfile.dump({"deployments": {"chat": packed}}))

    def facts(loaded):
        values = file_keys.with_files(loaded.profile.as_values(), lambda file: file.path.name)
        return loaded.name, values | {"adjustable": None}, loaded.wishes & values.keys()

    assert facts(read(copy).entries[0].models[0]) == facts(written.models[0])


@slow
def test_one_file_for_this_machine_and_two_boxes(lab, cli, file, models):
    (cli.folder / "chat.jinja").write_text(TEMPLATE)
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    pair = ["-keyout", cli.folder / "key.pem", "-out", cli.folder / "cert.pem"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *pair)
    # A box has a /run of its own.
    on_two = [*lab.network.inside, lab.folder / "bin/ssh", "-T", "-oRemoteCommand=none", "two"]
    run(*on_two, f"ln -s {models.smollm} /run/own.gguf && ln -s {models.minilm} ~/own.gguf")
    tls = {"tls_cert": "cert.pem", "tls_key": "key.pem", "caddy_bin": tools.caddy()}
    own = {"model": "/run/own.gguf", **QUICK}
    embed = {"name": "embed", "model": "~/own.gguf", "embeddings": True, **SMALL}
    entries = {
        "local": entry(),
        "chat": entry("both", chat_template_file="chat.jinja"),
        "secure": entry("one", port=8443, **tls),
        "many": entry("two", port=8090, profile=None, models=[own, embed], server_bin="./server"),
    }
    labels = ["local@here", "chat@one", "secure@one", "chat@two", "many@two"]
    file.write(**entries)
    assert file.actions() == dict.fromkeys(labels, "created")
    assert all(map(answers, (lab, lab.one, lab.two)))
    assert {"smol.gguf", "chat.jinja", "cert.pem", "key.pem"} <= set(lab.one.copies())
    assert not {"own.gguf", "key.pem"} & set(lab.two.copies())
    listed = cli.json("ls", "--host", "one")["deployments"]
    assert [(each["name"], each["url"].partition(":")[0]) for each in listed] == [
        ("chat", "http"),
        ("secure", "https"),
    ]

    # An edit gives the file's copy another folder, which must not count as a change.
    running = all_servers(lab)
    file.path.write_text(f"# A comment\n{file.path.read_text()}")
    assert file.actions("--check") == file.actions() == dict.fromkeys(labels, "unchanged")
    assert all_servers(lab) == running and "Sending" not in cli.said

    (cli.folder / "other.jinja").write_text(f"{TEMPLATE}{{# other #}}")
    file.write(**entries | {"chat": entry("both", chat_template_file="other.jinja", context=512)})
    before = kept_files(lab.one)
    shown = cli("apply", "--dry-run").stdout
    assert shown.count("context: 256 -> 512") == shown.count(f"-> {cli.folder}/other.jinja") == 2
    assert "chat on one, chat on two." in cli.fails("apply", "--check")["message"]
    assert kept_files(lab.one) == before and all_servers(lab) == running


@slow
def test_a_fault_for_one_box_stops_everything(lab, cli, file):
    before = kept_files(lab.one)
    for keys, said in [
        ({"port": 8089}, "would both listen on port 8089"),
        ({"model": "typo.gguf"}, f"{cli.folder}/typo.gguf does not exist"),
        ({"tls_cert": "typo.pem", "tls_key": "typo.pem"}, f"{cli.folder}/typo.pem does not exist"),
        ({"model": "~/typo.gguf"}, f"{lab.two.home}/typo.gguf"),
        ({"host": "two words"}, "is not a host's name"),
    ]:
        bad = entry("two", port=8090) | keys
        file.write(local=entry(), chat=entry("both"), bad=bad)
        for options in ([], ["--dry-run"]):
            errors = cli("apply", *options, code=1 if "~" in str(keys) else 2).stderr
            assert errors.count("error [") == 1 and said in errors
            assert f"{file.place('bad')}: `bad`" in errors
    assert not any(all_servers(lab)) and kept_files(lab.one) == before


@slow
def test_a_failed_or_interrupted_entry_is_restored(lab, cli, file):
    file.write(chat=entry("one"))
    file.apply()
    file.write(chat=entry("one", **WRONG), lost=entry("gone"), other=entry("two"))
    ended = cli("apply", code=1)
    assert [line.split()[:4] for line in ended.stdout.splitlines() if line[0] != " "] == [
        ["chat", "on", "one", "failed"],
        ["lost", "on", "gone", "failed"],
        ["other", "on", "two", "created"],
    ]
    for once in ("text is serving, as before.", "did not answer", " failed (", "be reached"):
        assert ended.stderr.count(once) == 1
    assert answers(lab.one) and answers(lab.two)

    untouched = servers(lab.two.network)
    file.write(chat=entry("one", alias="gated"), other=entry("two", context=512))
    applying = cli.start("apply", "--json")
    wait_for((lab.one.home / "waiting").exists, "the new server")
    applying.send_signal(signal.SIGINT)
    out, errors = applying.communicate()
    assert (applying.returncode, json.loads(out)["restored"]) == (130, "text")
    assert errors.count("Interrupted") == 1
    assert answers(lab.one) and servers(lab.two.network) == untouched


@slow
def test_prune_follows_an_entry_and_spares_what_others_made(lab, cli, file):
    cli("up", "text.yaml", "--host", "one", "--server-bin", "~/server", "--cpu", "--port", 8001)
    file.write(theirs=entry("one", port=8002))
    cli("apply", file.path.rename(cli.folder / "other.yaml"))
    others = servers(lab.one.network)
    file.write(chat=entry(), extra=entry("one", port=8003))
    file.apply()

    # It stays where it was for as long as it can't serve where it moves to.
    file.write(chat=entry("two", **WRONG), extra=entry("one", port=8003))
    assert file.actions("--prune", code=1) == {"extra@one": "unchanged", "chat@two": "failed"}
    assert answers(lab)
    file.write(chat=entry("one"))
    assert cli("apply").stderr.count("The file no longer puts") == 2
    assert answers(lab) and answers(lab.one, 8003)
    assert file.actions("--prune") == {
        "chat@here": "removed",
        "chat@one": "unchanged",
        "extra@one": "removed",
    }
    file.write(chat=entry("two"))
    assert file.actions("--check", code=1) == {"chat@two": "created", "chat@one": "removed"}
    assert file.actions("--prune") == {"chat@two": "created", "chat@one": "removed"}
    assert all_servers(lab)[:2] == [set(), others] and len(others) == 2 and answers(lab.two)
    assert file.actions("--check") == {"chat@two": "unchanged"} and "one" not in cli.said


@slow
def test_a_box_that_is_gone_for_good_is_forgotten(lab, cli, file):
    lab.alias("sold", lab.two.address)
    file.write(chat=entry("sold"))
    file.apply()
    lab.alias("sold", lab.two.address, Port=9)
    file.write()
    assert "--prune --force" in cli.fails("apply", "--prune")["fix"]
    assert file.actions("--prune", "--force") == file.actions("--check") == {}


@slow
def test_a_second_machine_is_made_from_export(lab, cli, file):
    cli("up", "text.yaml", "--server-bin", llama.november(), "--cpu", "--set", "context=512")
    file.path.write_text(cli("export").stdout)
    assert file.actions("--host", "one") == {"default@one": "created"} and answers(lab.one)

    def flags(state):
        return [Path(word).name for word in state["current"]["plan"]["flags"]]

    assert flags(lab.one.state()) == flags(cli.state())

    # The file does not name that box, so it is not the file's to prune.
    running = all_servers(lab)
    assert file.actions("--prune") == {"default@here": "unchanged"}
    assert file.actions("--check", "--host", "one") == {"default@one": "unchanged"}
    file.path.write_text(cli("export", "--host", "one").stdout)
    assert file.actions("--host", "one") == {"default@one": "unchanged"}
    assert all_servers(lab) == running

    assert cli.json("restart", "--host", "one")["running"] and all_servers(lab) != running
    cli("down", "--host", "one")
    assert file.actions("--check", "--host", "one", code=1) == {"default@one": "created"}
    assert cli.json("restart", "--host", "one")["running"] and answers(lab.one)
