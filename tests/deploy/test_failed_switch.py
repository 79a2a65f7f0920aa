"""Any failure names its cause, and leaves what worked running."""

import json
import shutil
import signal
import socket

import pytest
from rig import images, llama
from rig.cli import ask, cut_off, wait_for
from rig.ggufs import projector
from rig.marks import native_only

from llamadeploy.host.detect import detect

# The real server, killed as soon as it reports that it is ready.
DIES_AFTER_LOADING = """#!/bin/sh
case "$*" in *--help* | *--version*) exec {server} "$@" ;; esac
{server} "$@" &
until curl --silent --fail --output /dev/null "http://127.0.0.1:$4/health"; do sleep 0.05; done
kill -SEGV $!
wait $!
"""
# The real server, in a wrapper that outlasts the first SIGTERM that it is ever sent.
SLOW_TO_STOP = """#!/bin/sh
case "$*" in *--help* | *--version*) exec {server} "$@" ;; esac
[ ! -e stopping ] || exec {server} "$@"
trap 'trap - TERM; touch stopping' TERM
{server} "$@" &
while :; do sleep 0.05; done
"""


def still_serves(cli, site):
    status = cli.json("status")
    assert (status["running"], status["profile"], status["url"]) == (True, "text", site.url)
    assert "Rome" in ask(site.url)


def test_what_can_be_caught_beforehand_never_touches_the_server(cli, site, models):
    cli("up", site.text, *site.options)
    server = site.identity()
    truncated = cli.folder / "truncated.gguf"
    truncated.write_bytes(models.smollm.read_bytes()[:50_000_000])
    (cli.folder / "wide.gguf").write_bytes(projector(width=2048))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for arguments, cause, telltale in [
            ([truncated], "model-corrupt", "truncated"),
            (["absent.gguf"], "model-missing", "absent.gguf"),
            ([site.text, "--set", "extra_args=[--no-such-flag]"], "bad-flag", "--no-such-flag"),
            ([site.text, "--set", "extra_args=[--top-k, lots]"], "bad-flag", "--top-k"),
            ([site.text, "--port", busy.getsockname()[1]], "port-in-use", "python"),
            ([site.text, "--bind", "192.0.2.1"], "bind-address", "192.0.2.1"),
            ([site.text, "--set", "mmproj=wide.gguf"], "mmproj-mismatch", "2048"),
        ]:
            report = cli.fails("switch", *arguments)
            assert report["cause"] == cause
            assert telltale in json.dumps(report).replace("pytest", "python")
    assert site.identity() == server
    still_serves(cli, site)


def test_a_server_that_dies_after_loading_is_rolled_back(cli, site):
    cli("up", site.text, *site.options)
    if site.runtime == "docker":
        script = {"dies": DIES_AFTER_LOADING.format(server="/app/llama-server").encode()}
        steps = ["COPY dies /", 'ENTRYPOINT ["/bin/sh", "/dies"]']
        dying = [
            "--image",
            images.derive(images.server_image(), "llamadeploy-test/dies", *steps, files=script),
        ]
    else:
        script = cli.script("dies", DIES_AFTER_LOADING.format(server=llama.november()))
        dying = ["--server-bin", script]
    report = cli.fails("switch", site.text, *dying)
    assert (report["cause"], report["restored"]) == ("server-crashed", "text")
    assert "model loaded" in cli("logs", "--failed").stdout
    still_serves(cli, site)


def test_gibberish_is_rolled_back(cli, site, models):
    cli("up", site.text, *site.options)
    report = cli.fails("switch", models.scrambled)
    assert (report["cause"], report["restored"]) == ("gibberish-output", "text")
    still_serves(cli, site)


@native_only
def test_what_only_a_start_can_show_is_rolled_back(cli, site, models):
    cli("up", site.text, *site.options)
    (cli.folder / "broken.jinja").write_text("{% for %}")
    unknown = cli.folder / "future.gguf"
    unknown.write_bytes(
        models.smollm.read_bytes().replace(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0llamb", 1)
    )
    for arguments, cause in [
        # Both models are 576 wide, so no header shows that this projector is another's.
        (
            [site.text, "--set", f"mmproj={models.mmproj_smolvlm}", "--set", "context=1k"],
            "mmproj-mismatch",
        ),
        ([site.text, "--set", "chat_template_file=broken.jinja"], "chat-template"),
        ([unknown], "model-unsupported"),
        ([site.text, "--set", "min_tok_s=1000000"], "too-slow"),
    ]:
        assert cli.fails("switch", *arguments)["cause"] == cause
        assert "Rome" in ask(site.url)


def test_a_failed_first_up_leaves_nothing_running(cli, site, models):
    report = cli.fails("up", models.scrambled, *site.options)
    assert (report["cause"], report["restored"]) == ("gibberish-output", None)
    assert site.identity() == []
    assert cli.json("status")["running"] is False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_switch_that_is_cut_off_is_undone(cli, site, how):
    cli("up", site.text, *site.options)
    switch = cli.start("switch", site.text, "--set", "alias=next", "--json")
    out = cut_off(switch, how=how)
    if how == signal.SIGINT:
        assert (switch.returncode, json.loads(out)["cause"]) == (130, "interrupted")
    else:
        assert cli.state()["pending"]
    still_serves(cli, site)
    assert cli.state()["pending"] is None
    assert len(site.identity()) == 1
    assert "next" not in cli.state()["current"]["plan"]["flags"]


@native_only
def test_a_second_command_is_turned_away_but_status_answers(cli, site):
    first = cli.start("up", site.text, *site.options)
    wait_for(lambda: cli.state().get("pending"), "the start")
    first.send_signal(signal.SIGSTOP)
    try:
        assert cli.fails("switch", site.text)["cause"] == "deployment-busy"
        assert cli.json("status")["phase"] == "switching"
    finally:
        first.send_signal(signal.SIGCONT)
    first.communicate()
    assert first.returncode == 0


@native_only
def test_verify_flags_a_collapse_in_speed_and_up_starts_afresh(cli, site):
    cli("up", site.text, *site.options)
    server, state = site.identity(), cli.state()
    state["current"]["proof"]["tok_s"] *= 100
    (cli.deployment / "state.json").write_text(json.dumps(state))
    assert cli.fails("verify")["cause"] == "speed-collapse"
    cli("up", site.text)
    assert site.identity() != server


@pytest.mark.skipif(detect().has_nvidia_hardware, reason="This machine has a GPU.")
@native_only
def test_a_server_whose_weights_are_gone_is_not_stopped_unawares(cli, site, models):
    copy = shutil.copy(models.smollm, cli.folder)
    cli("up", site.text, "--set", f"model={copy}", *site.options)
    before = site.identity()
    (cli.folder / "smollm.gguf").unlink()
    for command in (["key", "create", "phone"], ["tune", site.text, "--yes"]):
        assert "smollm.gguf" in cli.fails(*command)["message"]
    assert site.identity() == before
    assert "can't be restored" in cli("switch", site.text).stderr


@native_only
def test_the_oldest_build_names_gibberish_and_an_embedding_model(cli, site, models):
    first = ["up", site.text, *site.options, "--server-bin", llama.b9222(), "--set"]
    for model, cause in (
        (models.scrambled, "gibberish-output"),
        (models.minilm, "embedding-model"),
    ):
        assert cli.fails(*first, f"model={model}", "--use", "chat")["cause"] == cause
        assert cli.json("diagnose")["cause"] == cause


def test_a_required_gpu_fails_before_any_download(cli, hub):
    profile = cli.profile("needy", model="hf://owner/repo/model.gguf", gpu="required")
    assert cli.fails("up", profile)["cause"] == "no-gpu"
    assert cli.fails("up", profile, "--cpu", code=2)["cause"] == "invalid-usage"
    assert hub.requests == []
    assert not (cli.folder / "cache").exists()
    assert cli.json("status")["running"] is False


@native_only
def test_an_interrupt_while_the_old_server_is_stopping_brings_it_back(cli, site):
    server = cli.script("server", SLOW_TO_STOP.format(server=llama.november()))
    cli("up", site.text, *site.options, "--server-bin", server)
    switch = cli.start("switch", site.text, "--set", "alias=next")
    wait_for((cli.deployment / "stopping").exists, "the stop")
    switch.send_signal(signal.SIGINT)
    switch.communicate()
    assert switch.returncode == 130
    still_serves(cli, site)
