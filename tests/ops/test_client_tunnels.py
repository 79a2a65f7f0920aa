"""Clients that run here, for a server on a host or in a cluster. These tests need root."""

import re
import shlex
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from rig import clients, cluster, llama, run, ssh, tools
from rig.cli import wait_for
from rig.hub import Hub

pytestmark = pytest.mark.slow

# A client that asks once, has the tunnel killed, and asks again.
TWICE = """
{% set script %}
ask() {
  curl --silent --fail --retry 30 --retry-delay 1 --retry-all-errors "$URL/v1/chat/completions" \\
    --header "Authorization: Bearer $KEY" --data '{"messages": [{"role": "user", "content": "?"}]}'
}
ask; echo; read -r go; ask
{% endset %}
{% set command = ["sh", "-ec", script] %}
{% set env = {"URL": url, "KEY": key, "CURL_CA_BUNDLE": ca_file} %}
"""


def check_launch_outlives_its_tunnel(cli, *options):
    (cli.home / "clients").mkdir()
    (cli.home / "clients/twice.j2").write_text(TWICE)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*cli.program, "launch", "twice", *options]

    def tunnels():
        children = psutil.Process(launched.pid).children()
        return [child for child in children if child.name() in ("ssh", "kubectl")]

    with subprocess.Popen(command, env=cli.env, **pipes) as launched:
        assert "Paris" in launched.stdout.readline()
        (first,) = tunnels()
        first.kill()
        (second,) = wait_for(lambda: set(tunnels()) - {first}, "another tunnel")
        assert "Paris" in launched.communicate("\n", timeout=120)[0]
    assert launched.returncode == 0 and not second.is_running()


def check_the_printed_tunnel_and_settings_work(cli, inside, call, *options):
    said = cli.json("connect", "openai", *options)
    exec(said["text"], names := {})
    with subprocess.Popen([*inside, *shlex.split(said["tunnel"])], env=cli.env) as tunnel:
        try:
            wait_for(lambda: ":8089 " in run(*inside, "ss", "-ltn"), "the tunnel")
            assert call(lambda: [each.id for each in names["client"].models.list()]) == ["toy"]
        finally:
            tunnel.terminate()


def test_a_host_is_reached_through_ssh(tmp_path):
    with ssh.laboratory(tmp_path) as lab:
        lab.add_box("gpu", LLAMADEPLOY_CADDY_BIN=tools.caddy()).lend_libraries()
        cli, host = lab.cli("user"), ["--host", "gpu", "--name", "team"]
        absent = cli.fails("connect", "codex", *host)
        assert (absent["cause"], absent["host"]) == ("not-running", "gpu")
        assert "one machine" in cli("chat", *host, "--host", "other", code=2).stderr

        toy = cli.profile("toy", **clients.says_paris() | {"context": 1024})
        server = ["--server-bin", llama.november(), "--cpu", "--tls", "--auth"]
        cli("up", toy, *server, *host)
        assert cli("chat", "Hello", *host).stdout.strip() == "Paris"
        check_launch_outlives_its_tunnel(cli, *host)
        check_the_printed_tunnel_and_settings_work(cli, lab.network.inside, lab.network.call, *host)

        (made,) = cli.json("key", "create", "laptop", *host)["keys"]
        direct = ["--url", "https://gpu.lan:8089", "--key-name", "laptop"]
        said = cli.json("connect", "continue", *host, *direct)
        assert made["secret"] in said["text"] and said["tunnel"] is None
        assert Path(re.search(r'caBundlePath: "(.*)"', said["text"])[1]).is_relative_to(lab.laptop)


def test_a_cluster_is_reached_through_kubectl(cli):
    if reason := cluster.why_not():
        pytest.skip(reason)
    with cluster.running() as running, closing(running.call(Hub, cluster.ADDRESS)) as hub:
        keys = clients.says_paris() | {"context": 1024}
        hub.publish("owner/repo", {"toy.gguf": keys["model"].read_bytes()})
        cli.program = [*running.inside, *cli.program]
        cli.env |= running.env | {"HF_ENDPOINT": hub.url}
        running.namespace("clients")
        toy = cli.profile("toy", **keys | {"model": "hf://owner/repo/toy.gguf"})
        cli(
            "up", toy, "--runtime", "kubernetes", "--namespace", "clients", "--image", cluster.IMAGE
        )
        assert cli("chat", "Hello").stdout.strip() == "Paris"
        check_launch_outlives_its_tunnel(cli)
        check_the_printed_tunnel_and_settings_work(cli, running.inside, running.call)
