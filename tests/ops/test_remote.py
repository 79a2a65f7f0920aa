"""`--host`, over real ssh, to boxes that run the real server."""

import fcntl
import hashlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from rig import ROOT, llama, run, ssh, tools
from rig.cli import wait_for
from rig.ggufs import tiny
from rig.hub import Hub

from llamadeploy.cli import main
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.job import Job
from llamadeploy.ops.remote.program import this_program
from llamadeploy.ops.remote.runner import Console, Remote

SMALL = {"context": 256, "parallel": 1, "threads": 1}
# The standard probes read 300 tokens, which these tests need not wait for at each start.
QUICK = {**SMALL, "probes": [{"prompt": "What is the capital of Italy?", "expect": "Rome"}]}
AWKWARD = 'it\'s "$(touch ~/ran)" `touch ~/ran`; * !! \\ %h {a,b} é🦙\n--json'
# The real server, which waits before it starts for as long as the test likes.
GATED = """#!/bin/sh
case "$*" in *--help* | *--version*) exec {server} "$@" ;; esac
case "$*" in *gated*) touch ~/waiting; until [ -e ~/go ]; do sleep 0.05; done ;; esac
exec {server} "$@"
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with ssh.laboratory(tmp_path_factory.mktemp("lab")) as lab:
        lab.one = lab.add_box("one")
        lab.two = lab.add_box("two", shell=next(ssh.programs().rglob("bin/tcsh")))
        (lab.two.home / ".cshrc").write_text("echo -n 'Welcome!'\n")
        for box in (lab.one, lab.two):
            box.lend_libraries()
            (box.home / "server").write_text(GATED.format(server=llama.november()))
            (box.home / "server").chmod(0o755)
        lab.alias("gone", lab.one.address, Port=9)
        yield lab


@pytest.fixture
def cli(lab, request):
    cli = lab.cli(request.node.name[:60])
    groups = {"both": ["one", "two"], "all": ["both", "gone"], "none": []}
    (cli.home / "config.yaml").write_text(yaml.safe_dump({"host_groups": groups}))
    return cli


@pytest.fixture(scope="module")
def text(lab, models):
    """A profile whose model only the laptop has."""
    shutil.copy(models.smollm, lab.laptop / "smol.gguf")
    (lab.laptop / "text.yaml").write_text(yaml.safe_dump({"model": "smol.gguf", **QUICK}))
    return lab.laptop / "text.yaml"


@pytest.fixture(scope="module")
def first_up(lab, text):
    cli = lab.cli("first")
    options = ["--server-bin", "~/server", "--cpu", "--host", "one", "--host", "deploy@two"]
    return cli.json("up", text, *options), cli.said


def servers(box):
    return [pid for pid, line in box.command_lines().items() if line[0].endswith("llama-server")]


def at_the_gate(cli, box, text, host):
    """A switch whose old server is gone, and whose new one has yet to start."""
    for name in ("waiting", "go"):
        (box.home / name).unlink(missing_ok=True)
    gated = cli.profile("gated", extends=text)
    switch = cli.start("switch", gated, "--host", host, "--json")
    wait_for((box.home / "waiting").exists, "the new server")
    assert box.state()["pending"]["profile"] == "gated" and not servers(box)
    return switch


def test_up_brings_the_program_and_the_weights_once(lab, cli, text, first_up):
    result, said = first_up
    assert (result["ok"], result["done"]) == (True, ["one", "deploy@two"])
    assert said.count("Sending smol.gguf (145 MB)") == said.count("Sending this version") == 2
    for box, found in zip((lab.one, lab.two), result["hosts"], strict=True):
        assert (found["running"], found["profile"]) == (True, "text")
        assert Path(found["weights"][0]["source"]).is_relative_to(box.own)
        assert "Rome" in box.ask()

    before = servers(lab.one)
    assert cli.json("up", text, "--host", "one")["host"] == "one"
    assert "already runs" in cli.said and "Sending" not in cli.said
    assert servers(lab.one) == before != []


def test_status_over_a_group_is_one_table(cli, first_up):
    table = [line.split() for line in cli("status", "--host", "all").stdout.splitlines()]
    assert [row[:2] for row in table] == [
        ["HOST", "STATE"],
        ["one", "serving"],
        ["two", "serving"],
        ["gone", "unreachable"],
        ["gone", "[ssh-unreachable]:"],
    ]
    assert (table[1][3], table[1][-1]) == ("cpu", "http://127.0.0.1:8089")


def test_a_rolling_switch_halts_on_a_bad_profile(lab, cli, text, first_up):
    was, untouched = lab.one.serves(), servers(lab.two)
    bad = cli.profile("bad", extends=text, probes=[{"prompt": "Say hi.", "expect": "xylophone"}])
    report = cli.fails("switch", bad, "--set", "max_tokens=8", "--host", "both")
    assert (report["cause"], report["hosts"][0]["restored"]) == ("wrong-answer", was)
    assert (report["done"], report["failed"], report["untouched"]) == ([], ["one"], ["two"])
    assert "Rome" in lab.one.ask()
    assert servers(lab.two) == untouched and "bad.yaml" not in lab.two.copies()


def test_a_switch_ends_on_the_box_when_the_cable_is_pulled(lab, cli, text, first_up):
    lab.alias("hasty", lab.two.address, ServerAliveInterval=1, ServerAliveCountMax=2)
    switch = at_the_gate(cli, lab.two, text, "hasty")
    lab.two.network.ip("link", "set", "two", "down")
    try:
        report = json.loads(switch.communicate()[0])
        assert (switch.returncode, report["cause"]) == (1, "connection-lost")
        assert "goes on there" in report["fix"]
        (lab.two.home / "go").touch()
        wait_for(lambda: not lab.two.state()["pending"], "the end of the switch")
    finally:
        lab.two.network.ip("link", "set", "two", "up")
    assert lab.two.serves() == "gated" and "Rome" in lab.two.ask()


def test_ctrl_c_undoes_the_switch_there_and_stops_the_group(lab, cli, text, first_up):
    was = lab.one.serves()
    switch = at_the_gate(cli, lab.one, text, "both")
    for pid in lab.network.pids():  # ssh too, as from a terminal
        os.kill(pid, signal.SIGINT)
    report = json.loads(switch.communicate()[0])
    assert (switch.returncode, report["cause"], report["untouched"]) == (
        130,
        "interrupted",
        ["two"],
    )
    assert report["hosts"][0]["restored"] == lab.one.serves() == was
    assert lab.one.state()["pending"] is None and "Rome" in lab.one.ask()


def test_a_token_reaches_the_hub_but_no_command_line_or_file(lab, cli):
    box, token = lab.one, f"hf_{os.urandom(12).hex()}"
    hub = box.network.call(Hub)
    hub.token, seen = token, []

    class Watched(list):
        def append(self, request):  # the command is under way at both ends
            seen.extend([*box.command_lines().values(), *ssh.command_lines(lab.network).values()])

    hub.requests = Watched()
    hub.publish("owner/gated", {"m.gguf": tiny()})
    try:
        pull = ["pull", "hf://owner/gated/m.gguf", "--host", "one"]
        result = cli.json(*pull, HF_ENDPOINT=hub.url, HF_TOKEN=token)
    finally:
        hub.close()
    fetched = Path(result["weights"][0]["files"][0]["path"])
    assert fetched.is_relative_to(box.home) and fetched.read_bytes().startswith(b"GGUF")
    assert any("-T" in line for line in seen) and sum("pull" in line for line in seen) >= 2
    assert token not in str(seen)
    written = [path for path in box.home.rglob("*") if path.is_file() and path.suffix != ".gguf"]
    assert [path for path in written if token.encode() in path.read_bytes()] == []


def test_profiles_and_text_arrive_as_they_were(lab, cli):
    shelf = cli.folder / "my profiles"
    shelf.mkdir()
    (shelf / "qwen.yaml").write_text(  # it shadows the built-in that it extends
        "extends: qwen\nmodel: ~/only there.gguf\nmmproj: absent.gguf\nenv: {A: 010}\n"
        "chat_template_kwargs: {flag: on, word: 'on', count: 3, digits: '3'}\n"
    )
    (cli.folder / "a b'c.png").write_bytes(b"image")
    child = cli.profile("-child", extends="qwen", mmproj=None, description=AWKWARD)
    probes = 'probes=[{prompt: Hi, expect: "1", image: "a b\'c.png"}]'
    show = ["profiles", "show", "--set", f"env.B={AWKWARD}", "--set", probes, "--json"]
    here, there = (
        json.loads(cli(*show, *host, "--", child.name, LLAMADEPLOY_PROFILE_DIRS=str(shelf)).stdout)
        for host in ([], ["--host", "two"])
    )
    assert there["name"] == "-child"
    here, there = here["profile"], there["profile"]
    assert there["model"] == str(lab.two.home / "only there.gguf")
    image = Path(there["probes"][0].pop("image"))
    assert image.is_relative_to(lab.two.own) and image.name == "a b'c.png"
    del here["probes"][0]["image"]
    assert there == here | {"model": there["model"]}
    assert (there["description"], there["env"]["B"], there["env"]["A"]) == (AWKWARD, AWKWARD, "010")
    assert there["chat_template_kwargs"].items() >= {"flag": True, "word": "on"}.items()
    assert not (lab.two.home / "ran").exists()
    assert list(lab.two.own.glob("passing/*")) == []


def test_a_folder_in_extra_args_arrives_whole(lab, cli):
    files = {"index.html": "page", "js/twin.js": "page", "js/empty.js": ""}
    (cli.folder / "ui/js").mkdir(parents=True)
    for name, text in files.items():
        (cli.folder / "ui" / name).write_text(text)
    profile = cli.profile("with-ui", model="hf://a/b/c.gguf", extra_args=["--path", "ui"])
    cli("render", profile, "--target", "cpu", "--format", "flags", "--host", "one")
    (there,) = lab.one.own.glob("files/*/folder")
    assert {name: (there / name).read_text() for name in files} == files


def test_each_failure_of_ssh_has_its_cause(lab, cli):
    other = ssh.new_key(cli.folder / "other")
    (cli.folder / "changed").write_text(f"{lab.one.address} {Path(f'{other}.pub').read_text()}")
    lab.alias("stranger", lab.one.address, UserKnownHostsFile="/dev/null")
    lab.alias("changed", lab.one.address, UserKnownHostsFile=cli.folder / "changed")
    hosts = [f"--host={host}" for host in ("stranger", "changed", "nobody@one", "gone")]
    found = cli.json("status", *hosts)["hosts"]
    assert [(box["cause"], box["reachable"]) for box in found] == [
        ("ssh-host-key-unknown", False),
        ("ssh-host-key-changed", False),
        ("ssh-login-refused", False),
        ("ssh-unreachable", False),
    ]


def test_a_command_given_up_before_it_began_never_begins(lab, cli):
    box = lab.add_box("late")
    box.lend_libraries()
    (stamp,) = box.own.glob("venv-*/ready-*")
    stamp.unlink()
    with (stamp.parent / "lock").open("w") as lock:  # as slow as a first install
        fcntl.flock(lock, fcntl.LOCK_EX)
        given_up = cli.start("doctor", "--report", "began.txt", "--host", "late")
        wait_for(lambda: list(box.own.glob("versions/*/constraints.txt")), "the set-up")
        given_up.send_signal(signal.SIGINT)
        given_up.communicate()
        assert given_up.returncode == 130
        wait_for(lambda: "deploy@" not in str(box.command_lines()), "sshd to notice")
        stamp.touch()
    wait_for(lambda: "python" not in str(box.command_lines()), "its end on the box")
    assert not (box.home / "began.txt").exists()


def test_a_box_that_stays_unreachable_uses_up_no_descriptors(tmp_path, monkeypatch):
    """`status --watch` tries it again for hours."""
    (tmp_path / "ssh").write_text("#!/bin/sh\nexit 255\n")
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    before = psutil.Process().num_fds()
    outcomes = [groups.attempt(Remote("gone"), Job(["status"]), Console()) for _ in range(5)]
    assert {outcome.failure.cause for outcome in outcomes} == {"ssh-unreachable"}
    assert psutil.Process().num_fds() <= before


def test_a_piped_bundle_waits_on_the_disk_and_arrives(lab, cli):
    (cli.folder / "tiny.gguf").write_bytes(tiny())
    cli("bundle", "create", "tiny.gguf", "--target", "cpu", "--no-image")
    command = [*cli.program, "bundle", "load", "-", "--host", "two", "--json"]
    spooled = lambda: list(Path(cli.env["XDG_CACHE_HOME"]).rglob("input"))  # noqa: E731
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=cli.env, **pipes) as load:
        wait_for(spooled, "a file outside /tmp, which may be in RAM")
        result = json.loads(load.communicate((cli.folder / "tiny-cpu.tar").read_bytes())[0])
    assert Path(result["files"]["model"]).read_bytes() == tiny()
    assert spooled() == list(lab.two.own.glob("passing/*")) == []


def test_what_is_wrong_here_is_found_before_any_connection(cli):
    typo = cli.profile("typo", model="hf://a/b/c.gguf", contxt=1)
    for arguments, telltale in [
        (["status", "--host=-V"], "not a host's name"),
        (["down", "--host", ""], "not a host's name"),
        (["down", "--host", "none"], "is empty"),
        (["up", typo, "--host", "gone"], f"{typo}:1"),
        (["bundle", "create", "smollm", "--target=cpu", "-o-", "--host=a", "--host=b"], "stdout"),
        (["diagnose", "absent.log", "--host", "gone"], "absent.log does not exist"),
    ]:
        assert telltale in cli.fails(*arguments, code=2)["message"]


def test_every_command_that_acts_on_a_machine_takes_host():
    root = main._with_host(main.make_app()).commands
    commands = [root[name] for name in ("up", "status", "provision", "doctor", "key")]
    for command in [*commands, root["watchdog"].commands["install"], root["targets"]]:
        takes = any("--host" in param.opts for param in command.params)
        assert takes == (command.name != "targets")


def test_a_checkout_sends_all_that_a_wheel_would_hold():
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    shipped = {line.split('"')[3] for line in lines if '= "llamadeploy/shipped/' in line}
    sent = {"/".join(name.split("/")[:3]) for name in this_program().files}
    assert shipped - sent == set() and len(shipped) >= 6


@pytest.mark.slow
def test_a_switch_goes_box_by_box_and_rollback_has_the_old_files(lab, cli, text, first_up, models):
    model = Path(shutil.copy(models.smollm, cli.folder / "mine.gguf"))
    (cli.folder / "t.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n"
    )
    mine = cli.profile("mine", extends=text, model="mine.gguf", chat_template_file="t.jinja")
    stopped = cli("switch", mine, "--host", "one", "--host", "gone", "--host", "two", code=1)
    assert "Done: one. Failed: gone. Not touched: two." in stopped.stderr
    first = lab.one.state()["current"]["plan"]["weights"]

    shutil.copy(models.scrambled, model)
    assert cli.fails("switch", mine, "--host", "one")["restored"] == "mine"
    (lab.laptop / "smol.gguf").touch()
    assert cli.json("switch", text, "--host", "both")["done"] == ["one", "two"]
    assert "Sending" not in cli.said
    assert lab.one.copies().count("mine.gguf") == 2
    assert "Removed 145 MB" in cli("prune", "--yes", "--host", "one").stderr
    assert cli.json("rollback", "--host", "one")["weights"] == first
    assert "Rome" in lab.one.ask()


@pytest.mark.slow
def test_a_switch_ends_on_the_box_when_the_laptop_dies(lab, cli, text, first_up):
    switch = at_the_gate(cli, lab.one, text, "one")
    for pid in lab.network.pids():
        with suppress(ProcessLookupError):  # ssh may have ended by itself
            os.kill(pid, signal.SIGKILL)
    switch.communicate()
    (lab.one.home / "go").touch()
    wait_for(lambda: not lab.one.state()["pending"], "the end of the switch")
    assert lab.one.serves() == "gated" and "Rome" in lab.one.ask()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "telltales"),
    [
        (["logs", "-f", "--host", "one"], ["listening"]),
        (["logs", "-f", "--host", "both"], ["one | ", "two | "]),
        (["status", "--watch", "--host", "one"], ["Profile", "Profile"]),
        (["status", "-w", "--host", "all"], ["serving", "unreachable", "serving"]),
    ],
    ids=["logs", "group-logs", "watch", "group-watch"],
)
def test_what_has_no_end_ends_with_ctrl_c(lab, cli, first_up, arguments, telltales):
    process, missing = cli.start(*arguments), list(telltales)
    while missing:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        if found := next((each for each in missing if each in line), None):
            missing.remove(found)
    process.send_signal(signal.SIGINT)
    # One machine's ends quietly, as it would here. A group's says once that it was interrupted.
    assert process.communicate()[1].count("error [") == (0 if "one" in arguments else 1)
    assert process.returncode == 130
    for box in (lab.one, lab.two):
        wait_for(lambda b=box: "python" not in str(b.command_lines()), "its end on the box")


@pytest.mark.slow
def test_diagnose_reads_this_machines_file_or_stdin(lab, cli):
    log = b"\xff\0\n" * 500_000 + b"couldn't bind HTTP server socket, hostname: x, port: 9000\n"
    (cli.folder / "a.log").write_bytes(log)
    assert cli.json("diagnose", "a.log", "--host", "two")["cause"] == "port-in-use"
    command = [*cli.program, "--host", "both", "diagnose", "-", "--json"]
    piped = subprocess.run(command, input=log, env=cli.env, capture_output=True, check=True)
    assert [box["cause"] for box in json.loads(piped.stdout)["hosts"]] == ["port-in-use"] * 2
    assert "a.log" not in lab.two.copies() and list(lab.two.own.glob("passing/*")) == []


@pytest.mark.slow
def test_a_question_is_asked_on_this_terminal(lab, cli, text, first_up):
    was = servers(lab.one)
    ours, its = pty.openpty()
    command = ["setsid", "--ctty", *cli.program, "tune", text, "--host", "one"]
    tune = subprocess.Popen(command, env=cli.env, stdin=its, stdout=its, stderr=its)
    os.close(its)
    shown = b""
    while b"[Y/n]" not in shown:
        shown += os.read(ours, 1000)
    os.write(ours, b"y\x7fn\n")
    assert tune.wait() == 130
    os.close(ours)
    assert servers(lab.one) == was


@pytest.mark.slow
def test_a_dry_run_sends_only_headers_and_leaves_nothing(lab, cli, models, first_up):
    shutil.copy(models.smollm, cli.folder / "new.gguf")
    result = cli.json("switch", "new.gguf", "--dry-run", "--host", "one")
    assert (result["profile"], result["running"]) == ("new", False)
    assert "Sending new.gguf (2 MB)" in cli.said
    assert cli.json("plan", "new.gguf", "--set", "context=256", "--host", "one")["fits"] is True
    assert "new.gguf" not in lab.one.copies()


@pytest.mark.slow
def test_shards_travel_in_flat_memory_and_a_cut_transfer_goes_on(lab, cli):
    shards = [cli.folder / f"big-0000{n}-of-00002.gguf" for n in (1, 2)]
    for shard in shards:
        shard.write_bytes(tiny())
    os.truncate(shards[1], 600_000_000)
    pull = ["pull", shards[0], "--host", "one"]
    cut = cli.start(*pull)

    def under_way():
        with suppress(FileNotFoundError):  # the first shard's, which has just become whole
            return any(p.stat().st_size > 5e7 for p in lab.one.own.glob("files/*/.*.part"))

    wait_for(under_way, "the transfer")
    peaks = [
        int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        for pid, line in lab.one.command_lines().items()
        if "python3" in line[0]
    ]
    cut.send_signal(signal.SIGINT)
    cut.communicate()
    assert cut.returncode == 130 and max(peaks) < 50_000

    measured = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    measured += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    cli.program = [sys.executable, "-c", measured, *cli.program]
    result = cli(*pull)
    assert "Sending big-00002" in result.stderr and "(600 MB)" not in result.stderr
    assert int(result.stdout.split()[-1]) < 200_000
    copies = sorted(lab.one.own.glob("files/*/big-*"))
    assert run("sha256sum", *copies)[:64] == hashlib.sha256(shards[0].read_bytes()).hexdigest()
    run("cmp", copies[1], shards[1])
    shutil.rmtree(copies[0].parent)


@pytest.mark.slow
def test_a_certificate_travels_and_its_key_stays_private(lab, cli, text):
    box = lab.add_box("secure", LLAMADEPLOY_CADDY_BIN=tools.caddy())
    box.lend_libraries()
    files = ["-keyout", cli.folder / "k.pem", "-out", cli.folder / "c.pem"]
    subject = ["-subj", "/CN=box", "-addext", "subjectAltName=DNS:localhost"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    tls = ["--tls-cert", "c.pem", "--tls-key", "k.pem", "--server-bin", llama.november(), "--cpu"]
    cli("up", text, *tls, "--host", "secure", HF_TOKEN="hf_secret")
    cli("prune", "--yes", "--host", "secure")
    url = cli.json("switch", text, "--set", "alias=next", "--host", "secure")["url"]
    curl = ["curl", "--silent", "--cacert", cli.folder / "c.pem", f"{url}/v1/models"]
    assert url.startswith("https://") and '"next"' in run(*box.network.inside, *curl)
    assert [path.stat().st_mode & 0o777 for path in box.own.glob("files/*/k.pem")] == [0o600]
    for pid in box.network.pids():
        assert b"hf_secret" not in Path(f"/proc/{pid}/environ").read_bytes()
    cli("down", "--host", "secure")


@pytest.mark.slow
def test_uninstall_takes_itself_off_a_box_and_leaves_what_was_sent(lab, cli):
    box = lab.add_box("leaving")
    box.lend_libraries()
    sent = box.own / "files" / ("0" * 20) / "old.gguf"
    sent.parent.mkdir(parents=True)
    sent.touch()
    os.utime(sent.parent, (0, 0))  # any other change would sweep it away
    report = cli.json("uninstall", "--yes", "--host", "leaving")
    assert [part["name"] for part in report["parts"]] == [str(box.own)]
    assert [path.name for path in box.own.iterdir()] == ["files"] and sent.exists()


def test_a_box_with_no_usable_python_says_so(lab, cli):
    box = lab.add_box("old", PATH=lab.folder / "old" / "bin")
    (box.bin / "python3").unlink()
    assert cli.fails("status", "--host", "old")["cause"] == "remote-python"
    box.bin.joinpath("python3").symlink_to(Path(sys.executable).resolve())
    report = cli.fails("status", "--host", "old")  # it has no index
    assert report["cause"] == "setup-failed" and "ERROR" in str(report["evidence"])


@pytest.mark.slow
def test_a_first_install_on_a_bare_box_and_then_edits(lab, cli, text, tmp_path):
    (tmp_path / "ensurepip.py").write_text("raise SystemExit('ensurepip is not available')")
    index = ssh.wheels(hashlib.sha256((ROOT / "requirements.txt").read_bytes()).hexdigest()[:8])
    box = lab.add_box("bare", PIP_FIND_LINKS=index, PYTHONPATH=tmp_path)
    cli("up", text, "--server-bin", llama.november(), "--cpu", "--host", "bare")
    assert "Rome" in box.ask()

    checkout = shutil.copytree(lab.checkout, cli.folder / "edited")
    for version in ("1", "2", "3"):
        (checkout / "src/llamadeploy/__init__.py").write_text(f'__version__ = "{version}"')
        install = ["watchdog", "install", "--dry-run", "--host", "bare"]
        units = cli.json(*install, PYTHONPATH=str(checkout / "src"))["files"]
        assert "Setting up" not in cli.said
    (python,) = box.own.glob("venv-*/bin/python")
    assert f'ExecStart="{python}" "-m" "llamadeploy"' in "".join(units.values())
    assert run(python, "-m", "llamadeploy", "--version", cwd="/") == "llamadeploy 3\n"
    assert run(box.own / "llamadeploy", "--version") == "llamadeploy 3\n"
    assert len(list(box.own.glob("versions/*"))) == 2


@pytest.mark.slow
def test_an_installed_wheel_sends_itself(lab, cli):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", cli.folder / "site"]
    shutil.copy(ROOT / "README.md", lab.checkout)
    run(*pip, lab.checkout)
    box = lab.add_box("wheel")
    box.lend_libraries()
    render = ["render", "qwen", "--target", "sm_87", "--host", "wheel"]
    assert "runtime: nvidia" in cli(*render, PYTHONPATH=str(cli.folder / "site")).stdout
