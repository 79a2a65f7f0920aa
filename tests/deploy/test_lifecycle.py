"""The main job, with a real llama-server and real models, natively and on a real engine."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import yaml
from rig import images, llama, run
from rig.cli import ask, free_port, long_stream, wait_for
from rig.marks import docker_only, native_only

from llamadeploy.server.log import projector_on_cpu
from llamadeploy.server.samples import solid_png, with_images


@docker_only
def test_up_then_switch_to_vision_answers_the_openai_client(cli, site, models):
    up = cli.json("up", site.text, *site.options, "--set", "context=2k")
    assert (up["running"], up["profile"], up["device"]) == (True, "text", "cpu")
    assert (up["url"], up["runtime"]) == (site.url, site.runtime)
    client = openai.OpenAI(base_url=f"{site.url}/v1", api_key="none")

    def chat(content, **options):
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=40, **options
        )

    assert "Rome" in chat("What is the capital of Italy?").choices[0].message.content

    vision = cli.profile("vision", model=models.smolvlm, mmproj=models.mmproj_smolvlm, context=2048)
    switched = cli.json("switch", vision)
    assert (switched["profile"], switched["url"]) == ("vision", site.url)
    assert [a["answer"].strip(" .").lower() for a in switched["proof"]["answers"][2:]] == [
        "red",
        "blue",
    ]
    assert [model.id for model in client.models.list()] == ["vision"]
    assert projector_on_cpu(cli("logs").stdout), "the line that a GPU's proof must not find"

    assert "Rome" in chat("What is the capital of Italy?").choices[0].message.content
    chunks = chat("What is the capital of Japan?", stream=True)
    assert "Tokyo" in "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
    question = "What color is this image? Answer in one word."
    seen = chat(with_images(question, [solid_png((0, 160, 0))]))
    assert "green" in seen.choices[0].message.content.lower()
    city = {"type": "string", "enum": ["Madrid", "Paris", "Oslo"]}
    schema = {"type": "object", "properties": {"capital": city}, "required": ["capital"]}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    typed = chat("What is the capital of France?", response_format=form)
    assert json.loads(typed.choices[0].message.content) == {"capital": "Paris"}

    back = cli.json("rollback")
    assert (back["profile"], back["previous"]) == ("text", "vision")
    assert [model.id for model in client.models.list()] == ["text"]


def test_a_day_with_one_deployment(cli, site):
    assert cli.json("status")["running"] is False
    curl = cli("up", site.text, *site.options).stdout.splitlines()[-1]
    assert "choices" in run("sh", "-c", curl)
    first = site.identity()
    assert len(first) == 1

    cli("up", site.text)
    assert cli.json("verify", http_proxy="http://127.0.0.1:9")["proof"]["tok_s"] > 0
    assert site.identity() == first
    assert "model loaded" in cli("logs").stdout
    assert len(cli("logs", "--tail", 3).stdout.splitlines()) == 3
    assert cli.fails("rollback")["cause"] == "nothing-to-roll-back"

    site.text.write_text(site.text.read_text().replace("context: 256", "context: 1024"))
    cli("up", site.text)
    assert httpx.get(f"{site.url}/props").json()["default_generation_settings"]["n_ctx"] == 1024

    assert "--ctx-size 256" in cli("rollback", "--dry-run").stdout
    assert cli.json("down", "--dry-run")["running"]

    follower = cli.start("logs", "--follow", "--tail", 1)
    follower.stdout.readline()
    ask(site.url)
    assert cli.json("down")["running"] is False
    assert "eval time" in follower.communicate(timeout=60)[0]
    assert site.identity() == []
    assert cli.json("status")["phase"] == "stopped"
    assert cli.fails("verify")["cause"] == "not-running"


def test_another_bind_gets_a_key_that_stays_secret_and_outlives_a_switch(cli, site):
    shown = cli("up", site.text, *site.options, "--bind", "0.0.0.0", "--set", "save_slots=true")
    key_file = cli.deployment / "api-key"
    key = key_file.read_text().strip()
    assert key_file.stat().st_mode & 0o777 == 0o600
    assert "choices" in run("sh", "-c", shown.stdout.splitlines()[-1])
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        ask(site.url)
    bearer = {"Authorization": f"Bearer {key}"}
    saved = httpx.post(f"{site.url}/slots/0?action=save", json={"filename": "a"}, headers=bearer)
    assert saved.is_success and (cli.deployment / "slots" / "a").exists()

    cli.json("switch", site.text, "--set", "alias=other", "--set", "bind=127.0.0.1")
    assert "keeps the address, in spite of the profile's `bind: 127.0.0.1`\n" in cli.said
    assert "Rome" in ask(site.url, **bearer)
    kept = [p.read_text() for p in cli.deployment.iterdir() if p.is_file() and p != key_file]
    argv = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
    assert not any(key in text for text in [*kept, *argv, cli("logs").stdout, shown.stdout])

    assert cli.json("switch", site.text, "--no-auth")["key_file"] is None
    assert "anyone who can reach" in cli.said and "in spite of" not in cli.said
    assert "Rome" in ask(site.url)


def test_awkward_values_reach_the_server_unchanged(cli, site, models):
    awkward = "a $HOME ${X:-y} $$ \"double\" 'single' key: value #hash \\n\nsecond line é 🦙"
    folder = cli.folder / "my $models: 'é'"
    folder.mkdir()
    shutil.copy(models.smollm, folder / "a b:$c.gguf")
    template = folder / "chat template.jinja"
    turns = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    template.write_text("{% if show %}{{ note }}{% endif %}" + turns + "<|im_start|>assistant\n")
    profile = cli.profile(
        "awkward",
        extends=site.text,
        model=folder / "a b:$c.gguf",
        alias=awkward,
        chat_template_file=template,
        chat_template_kwargs={"note": awkward},
        env={"NOTE": awkward},
    )
    cli("up", profile, *site.options)

    def rendered():
        body = {"messages": [{"role": "user", "content": "x"}], "chat_template_kwargs": {"show": 1}}
        return httpx.post(f"{site.url}/apply-template", json=body).json()["prompt"]

    assert rendered().startswith(awkward)
    assert httpx.get(f"{site.url}/v1/models").json()["data"][0]["id"] == awkward
    (server,) = site.identity()
    if site.runtime == "docker":
        assert run("docker", "exec", server, "sh", "-c", 'printf %s "$NOTE"') == awkward
    else:
        assert psutil.Process(server).environ()["NOTE"] == awkward

    template.write_text(template.read_text().replace("{{ note }}", "edited"))
    cli("up", profile)
    assert rendered().startswith("edited")
    cli("rollback")
    assert rendered().startswith(awkward)


@native_only
def test_a_switch_lets_a_stream_finish(cli, site):
    cli("up", site.text, *site.options, "--set", "context=1k")
    body = long_stream(600)
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(httpx.post, f"{site.url}/completion", json=body, timeout=120)
        wait_for(lambda: httpx.get(f"{site.url}/slots").json()[0]["is_processing"], "the stream")
        cli("switch", site.text, "--set", "alias=next")
    last = json.loads(stream.result().text.strip().rpartition("data: ")[2])
    assert (last["stop"], last["tokens_predicted"]) == (True, 600)


@native_only
def test_deployments_side_by_side(cli, site):
    cli("up", site.text, *site.options)
    clash = cli.fails("up", site.text, *site.options, "--name", "second")
    assert clash["cause"] == "port-in-use" and "`default`" in clash["message"]
    second = cli.json("up", site.text, *site.options, "--name", "second", "--port", free_port())
    cli("down")
    assert "Rome" in ask(second["url"])


@docker_only
class TestOnDocker:
    def test_the_container_is_confined_and_healthy(self, cli, site):
        cli("up", site.text, *site.options, "--set", "load_mode=mlock")
        (container,) = json.loads(run("docker", "inspect", *site.identity()))
        config = container["HostConfig"]
        assert container["Config"]["User"].split(":")[0] == str(os.geteuid() or 65532)
        assert config["ReadonlyRootfs"] and config["CapDrop"] == ["ALL"]
        assert config["RestartPolicy"]["Name"] == "unless-stopped"
        assert config["PortBindings"]["8080/tcp"][0]["HostIp"] == "127.0.0.1"
        assert [mount["RW"] for mount in container["Mounts"]] == [False]
        run("docker", "exec", container["Id"], *container["Config"]["Healthcheck"]["Test"][1:])
        # Either the engine granted memlock, or mlock was dropped: never one without the other.
        locks = "mlock" in container["Args"]
        assert locks == bool(config["Ulimits"])
        assert "failed to mlock" not in cli("logs").stdout

    def test_the_export_works_without_us_and_is_what_up_runs(self, cli, site):
        options = [*site.options, "--name", f"export-{site.port}"]
        file = cli.folder / "compose.yaml"
        file.write_text(cli("render", site.text, *options).stdout)
        try:
            run("docker", "compose", "--file", file, "up", "--detach")
            health = ["curl", "--silent", "--fail", f"{site.url}/health"]
            wait_for(lambda: subprocess.run(health).returncode == 0, "the server")
            assert "Rome" in ask(site.url)
        finally:
            run("docker", "compose", "--file", file, "down")
        cli("up", site.text, *options)
        live = cli.deployment.with_name(options[-1]) / "compose.yaml"
        exported, running = (
            yaml.safe_load(f.read_text())["services"]["server"] for f in (file, live)
        )
        assert running.pop("environment").keys() == {"LLAMADEPLOY_OWNER"} and running.pop("labels")
        assert exported == running

    def test_rollback_runs_the_proven_image_after_its_tag_has_moved(self, cli, site):
        tag = f"llamadeploy-test/moving:{site.port}"
        run("docker", "tag", images.server_image(), tag)
        cli("up", site.text, *site.options, "--image", tag)
        images.derive(images.server_image(), tag, "ENV MOVED=1")
        cli("up", site.text)
        assert "MOVED" in run("docker", "inspect", *site.identity())
        cli("rollback")
        assert "MOVED" not in run("docker", "inspect", *site.identity())
        run("docker", "rmi", tag)

    def test_the_runtime_changes_only_when_asked(self, cli, site):
        cli("up", site.text, *site.options, "--network", "host")
        dead = {"DOCKER_HOST": f"unix://{cli.folder}/gone"}
        assert cli.fails("up", site.text, **dead)["cause"] == "docker-not-running"
        assert "down --force" in cli.fails("down", **dead)["fix"]
        assert (
            cli.json("switch", site.text, "--server-bin", llama.november())["runtime"] == "native"
        )
        assert site.identity() == []
        assert "Rome" in ask(site.url)

    def test_a_container_removed_by_hand_shows_and_comes_back(self, cli, site):
        cli("up", site.text, *site.options)
        run("docker", "rm", "--force", *site.identity())
        status = cli.json("status")
        assert (status["running"], status["phase"]) == (False, "dead")
        assert cli.json("up", site.text)["running"]
