"""`pull`, `render` and `bundle create`, given a router or a file of deployments."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import tarfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import yaml
from rig import ROOT, ggufs, images, llama, planning, release, run, shapes, ssh, tools
from rig.cli import Cli, free_port, wait_for
from rig.engine import empty_engine

from llamadeploy.artifacts.bundle.load import LoadOptions, load, remove
from llamadeploy.cli.render import _servers
from llamadeploy.deploy.selection import select
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host.facts import Host
from llamadeploy.profile.deployments.read import read
from llamadeploy.report import SILENT
from llamadeploy.settings import Settings, load_settings

SMALL = {"context": 256, "parallel": 1, "threads": 1}
QUICK = {**SMALL, "probes": [{"prompt": "What is the capital of Italy?", "expect": "Rome"}]}
QUESTION = {
    "messages": [{"role": "user", "content": "What is the capital of Italy?"}],
    "temperature": 0,
    "max_tokens": 12,
}


def deployments(cli, **entries):
    values = json.loads(json.dumps({"deployments": entries}, default=str))
    (cli.folder / "site.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return cli.folder / "site.yaml"


def other_machine(tmp_path):
    (tmp_path / "box").mkdir()
    box = Cli(tmp_path / "box")
    box.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine"
    return box


def answer(port, model):
    """Once the server is up."""

    def reply():
        with suppress(httpx.TransportError):
            url, body = f"http://127.0.0.1:{port}/v1/chat/completions", {**QUESTION, "model": model}
            found = httpx.post(url, json=body, timeout=120, trust_env=False)
            return found.status_code != 503 and found

    return wait_for(reply, model).raise_for_status().json()["choices"][0]["message"]["content"]


@contextmanager
def running(command):
    server = subprocess.Popen(["sh", "-c", command], start_new_session=True)
    try:
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def members(path):
    with tarfile.open(path) as tar:
        return {info.name: tar.extractfile(info).read() for info in tar}


@pytest.fixture
def served(cli, models):
    """A file with one model and a router, and their ports."""
    ports = free_port(), free_port()
    small = {"model": models.smollm, **QUICK}
    cli.profile("one", **small)
    cli.profile("two", **small, chat_template_kwargs={"price": "$5 ${HOME} é"})
    router = {"models": ["one.yaml", "two.yaml"], "models_max": 2, "sleep_idle": 600}
    file = deployments(cli, solo={**small, "port": ports[0]}, pair={**router, "port": ports[1]})
    return file, *ports


@pytest.mark.parametrize(
    ("specs", "options", "why"),
    [
        (["FILE", "smollm"], {}, "nothing can stand beside it"),
        (["FILE"], {"overrides": ["context=1"]}, "--set or --use does not go with a file"),
        (["FILE"], {"models_max": 1}, "--models-max does not go with a file"),
        (["FILE"], {"settings": {"name": "rga"}}, "no entry `rga`. Did you mean `rag`"),
        (["smollm"], {"sleep_idle": 5}, "--sleep-idle is only for a router"),
    ],
)
def test_arguments_that_do_not_go_together_are_refused(cli, specs, options, why):
    file, options = str(deployments(cli, rag="smollm")), dict(options)
    given = options.pop("overrides", []), load_settings(**options.pop("settings", {}))
    with pytest.raises(InvalidInput) as caught:
        select([file if spec == "FILE" else spec for spec in specs], *given, SILENT, **options)
    assert why in caught.value.in_words


def test_pull_fetches_each_file_once_and_leaves_out_what_is_for_elsewhere(cli, hub):
    files = {f"{name}.gguf": ggufs.tiny(fill=n, size=2 << 20) for n, name in enumerate("abc")}
    hub.publish("owner/repo", files)
    a, b, c = (f"hf://owner/repo/{name}" for name in files)
    file = deployments(
        cli,
        solo=a,
        pair={"models": [a, b]},
        camera={"profile": c, "host": "orin"},
        pods={"profile": c, "runtime": "kubernetes"},
    )
    assert cli.json("pull", file, "--dry-run")["left_out"] == ["camera", "pods"]
    assert "Would fetch 4 MB" in cli.said and not hub.downloads()
    assert f"llamadeploy pull {file} --name camera --host orin" in cli.said

    (cli.folder / "old").mkdir()
    (cli.folder / "old" / "b.gguf").write_bytes(files["b.gguf"])
    pulled = cli.json("pull", file, "--from", "old")
    assert [
        (each["deployment"], each["profile"], Path(each["files"][0]["path"]).read_bytes())
        for each in pulled["weights"]
    ] == [
        ("solo", "a", files["a.gguf"]),
        ("pair", "a", files["a.gguf"]),
        ("pair", "b", files["b.gguf"]),
    ]
    assert [each["name"] for each in pulled["adopted"]] == ["b.gguf"] and len(hub.downloads()) == 1
    assert "--host orin" in cli.fails("pull", file, "--name", "camera", code=2)["fix"]

    commit = hub.publish("owner/repo", {name: ggufs.tiny(fill=9.0) for name in files})
    moved = cli.json("pull", a, b, "--update")["weights"]
    assert [(each["profile"], each["commit"]) for each in moved] == [("a", commit), ("b", commit)]


def test_a_file_is_one_compose_file_for_a_machine_that_is_out_of_sight(cli):
    on_cpu = {"extends": "smollm", "gpu": "off", "alias": "small"}
    file = deployments(
        cli,
        **{"123": {"profile": "qwen", "port": 8001, "gpus": "1"}},
        rag={"models": ["gemma4-e2b", on_cpu], "port": 8002, "sleep_idle": 60},
        side={"profile": "smollm", "cpu": True, "port": 8003},
    )
    found = cli.json("render", file, "--target", "sm_86")
    compose = yaml.safe_load(found["text"])
    services = compose["services"]
    assert {
        name: (each["ports"][0]["published"], "deploy" in each) for name, each in services.items()
    } == {
        "123": ("8001", True),
        "rag": ("8002", True),
        "side": ("8003", False),
    }
    (config,) = services["rag"]["configs"]
    preset = compose["configs"][config["source"]]["content"]
    assert (
        preset == found["deployments"][1]["preset"]
        and config["target"] in services["rag"]["command"]
    )
    on_gpu, small = preset.split("[small]")
    assert "device = none" in small and "device = none" not in on_gpu
    assert preset.count("sleep-idle-seconds = 60") == 2


def test_rendered_entries_leave_room_for_each_other(cli, monkeypatch):
    host = replace(planning.machine(12288), driver="580.1")
    for module in ("host.detect", "deploy.local.prepare.steps"):
        monkeypatch.setattr(f"llamadeploy.{module}.detect", lambda: host)
    model = shapes.write(cli.folder / "model.gguf", "qwen3-30b-a3b")
    file = deployments(cli, a={"model": model, "port": 8001}, b={"model": model, "port": 8002})

    def on_gpu(**options):
        _, exports = _servers(select([str(file)], (), load_settings(**options), SILENT), "flags")
        return [each.plan.footprint.gpu_mib for each in exports]

    assert 2 * on_gpu(name="a")[0] > 12288 > sum(on_gpu())


def test_a_files_manifests_are_those_of_each_entry(cli):
    pods = {"runtime": "kubernetes", "target": "sm_86", "image": "example.test/server:1"}
    file = deployments(cli, a={"profile": "qwen", **pods}, b={"profile": "gemma4-e2b", **pods})
    objects = list(yaml.safe_load_all(cli("render", file).stdout))
    alone = [f"--{key}={value}" for key, value in pods.items()]
    second = list(yaml.safe_load_all(cli("render", "gemma4-e2b", "--name", "b", *alone).stdout))
    assert objects[len(second) :] == second
    assert len({(each["kind"], each["metadata"]["name"]) for each in objects}) == 2 * len(second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "command", "why"),
    [
        ({"runtime": "kubernetes"}, "render", "one is for Kubernetes"),
        ({"runtime": "kubernetes"}, "render --format compose", "has no --format compose"),
        ({"runtime": "native"}, "render", "A native server has no Compose file"),
        ({"image": "a:1"}, "render --format flags", "no command of its own"),
        ({"host": "orin"}, "render", "are for different machines"),
        ({"port": 8001}, "render", "would both listen on port 8001"),
        ({"profile": None, "models": ["smollm"]}, "render --format k8s", "A router does not work"),
        ({"runtime": "kubernetes"}, "bundle create", "a bundle is for one machine"),
        ({"runtime": "native"}, "bundle create", "so it has no image"),
        ({"host": "orin"}, "bundle create", "are for different machines"),
        ({"llama_ref": "b9222"}, "bundle create", "a bundle holds one image"),
        ({"port": 8001}, "bundle create", "would both listen on port 8001"),
        ({"profile": None, "models": ["smollm"] * 2}, "bundle create", "are called `smollm`"),
    ],
)
def test_a_file_that_can_not_be_one_thing_is_refused_at_its_line(cli, second, command, why):
    file = deployments(
        cli, a={"profile": "smollm", "port": 8001}, b={"profile": "smollm", **second}
    )
    message = cli.fails(*command.split(), file, "--target", "cpu", code=2)["message"]
    assert why in message and message.startswith(f"{file}:5: `b`")


def test_a_routers_flags_run(cli, served):
    port, server = free_port(), llama.november()
    options = ["--format", "flags", "--server-bin", server, "--cpu", "--port", port]
    found = cli.json("render", "one.yaml", "two.yaml", "--models-max", 1, *options)
    assert (
        Path(found["args"][found["args"].index("--models-preset") + 1]).read_text()
        == found["preset"]
    )
    with running(f"LLAMA_CACHE={found['env']['LLAMA_CACHE']} {server} {found['text']}"):
        assert "Rome" in answer(port, "one") and "Rome" in answer(port, "two")


@pytest.mark.slow
def test_a_files_commands_run(cli, served):
    file, solo, pair = served
    text = cli(
        "render", file, "--format", "flags", "--server-bin", llama.november(), "--cpu"
    ).stdout
    with running(" & ".join(line for line in text.splitlines() if line and line[0] != "#")):
        assert all(
            "Rome" in answer(*each) for each in [(solo, "any"), (pair, "one"), (pair, "two")]
        )


@pytest.mark.slow
@pytest.mark.engine
def test_a_files_compose_file_runs_with_nothing_but_the_weights(cli, served):
    file, solo, pair = served
    text = cli("render", file, "--target", "cpu", "--image", images.server_image()).stdout
    assert str(cli.home) not in text
    (cli.folder / "compose.yaml").write_text(text)
    compose = ["docker", "compose", "--file", cli.folder / "compose.yaml"]
    try:
        run(*compose, "up", "--detach")
        assert all(
            "Rome" in answer(*each) for each in [(solo, "any"), (pair, "one"), (pair, "two")]
        )
        run(*compose, "cp", "pair:/config/preset.ini", cli.folder)
        assert "$5 ${HOME}" in (cli.folder / "preset.ini").read_text()
    finally:
        run(*compose, "down", "--timeout", 0)


def test_a_files_bundle_holds_each_file_once_and_no_key(cli, hub, tmp_path):
    hub.publish("owner/repo", {"a.gguf": ggufs.tiny(fill=1.0)})
    local = {"b.gguf": ggufs.tiny(fill=2.0), "t.jinja": b"{{ x }}", "key.pem": b"PRIVATE"}
    for name, content in local.items():
        (cli.folder / name).write_bytes(content)
    shared, template = "hf://owner/repo/a.gguf", {"chat_template_file": "t.jinja"}
    tls = {"tls_cert": "key.pem", "tls_key": "key.pem", "caddy_bin": tools.caddy()}
    file = deployments(
        cli,
        solo={"profile": shared, "port": 8001, "cpu": True, "env": {"MY_TOKEN": "x"}, **template},
        pair={"models": [shared, "b.gguf"], "models_max": 1, "port": 8002, **template, **tls},
    )
    made = cli.json("bundle", "create", file, "--target", "sm_86", "--no-image")
    assert "MY_TOKEN of a may be a secret" in cli.said and "stay out of the bundle" in cli.said
    held = members(cli.folder / made["file"])
    assert list(held)[2:] == ["caddy/caddy", "model/a.gguf", "template/t.jinja", "model.2/b.gguf"]
    assert str(cli.folder) not in held["bundle.json"].decode()

    box = other_machine(tmp_path)
    loaded = box.json("bundle", "load", cli.folder / made["file"])
    path = Path(loaded["path"])
    assert loaded["command"] == f"llamadeploy apply {path}"
    assert loaded["needs"] == [str(path.with_name(name)) for name in ("pair.crt", "pair.key")]
    solo, pair = read(path).entries
    assert (solo.settings.port, solo.settings.cpu, solo.is_router) == (8001, True, False)
    assert (pair.models_max, str(pair.settings.tls_key)) == (1, loaded["needs"][1])
    assert [model.name for model in pair.models] == ["a", "b"]
    assert pair.models[1].profile.chat_template_file.read_bytes() == local["t.jinja"]
    assert len(box.json("pull", path)["weights"]) == 3  # with no Hub

    assert box.json("bundle", "list")["bundles"][0]["deployments"] == ["solo", "pair"]
    assert box.json("prune", "--yes")["unused"] == []
    box("bundle", "remove", "site")
    assert not path.parent.exists() and len(box.json("prune", "--yes")["unused"]) == 3


def test_a_file_that_may_hold_a_secret_is_named(cli):
    (cli.folder / "ui").mkdir()
    (cli.folder / "ui" / "app.js").write_text('headers.Authorization = "Bearer " + key')
    (cli.folder / "ui" / "old.pem").write_text("-----BEGIN PRIVATE KEY-----")
    (cli.folder / "ui.json").write_text('{"apiKey": "x"}')
    (cli.folder / "a.gguf").write_bytes(ggufs.tiny())
    arguments = "extra_args=[--path, ui, --ui-config-file, ui.json]"
    cli.json("bundle", "create", "a.gguf", "--set", arguments, "--target", "cpu", "--no-image")
    assert re.findall(r"([\w.]+) may hold a secret", cli.said) == ["old.pem", "ui.json"]


def test_the_sample_of_format_2_loads_and_an_edited_file_stays(tmp_path):
    def loading(number, **options):
        sample, stream = ROOT / "tests" / "stored" / f"bundle-{number}", io.BytesIO()
        names = [line.split("  ")[1] for line in (sample / "SHA256SUMS").read_text().splitlines()]
        with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for name in (names[0], "SHA256SUMS", *names[1:]):
                tar.add(sample / name, name)
        stream.seek(0)
        return load(stream, Settings(), LoadOptions(with_image=False, **options), SILENT, Host())

    path = loading(2).profile
    solo, pair = read(path).entries
    assert (solo.name, solo.settings.port, solo.models[0].profile.context) == ("solo", 8001, 256)
    texts = [Path(model.profile.model).read_text() for model in (*solo.models, *pair.models)]
    assert texts == ["a model\n", "a model\n", "another model\n"] and pair.models_max == 1
    with pytest.raises(Failure, match="another kind"):
        loading(1, name="site")
    path.write_text(path.read_text().replace("8001", "8003"))
    with pytest.raises(Failure, match="have edited it"):
        loading(2)
    remove("site")
    assert "8003" in path.read_text()


@pytest.mark.slow
def test_the_released_version_loads_one_profile_and_knows_a_router_for_newer(cli, tmp_path):
    if reason := release.why_not():
        pytest.skip(reason)
    for name in "ab":
        (cli.folder / f"{name}.gguf").write_bytes(ggufs.tiny())
    create, old = ["bundle", "create", "--target", "cpu", "--no-image"], other_machine(tmp_path)
    old = release.cli_like(old)
    old("bundle", "load", cli.folder / cli.json(*create, "a.gguf")["file"])
    several = cli.folder / cli.json(*create, "a.gguf", "b.gguf")["file"]
    assert old.fails("bundle", "load", several)["cause"] == "bundle-too-new"


@pytest.mark.slow
def test_a_routers_bundle_serves_and_is_uninstalled(cli, served, tmp_path):
    port, box = free_port(), other_machine(tmp_path)
    box.env["LLAMADEPLOY_SERVER_BIN"] = str(llama.november())
    options = ["--target", "cpu", "--no-image", "--port", port, "--sleep-idle", 600]
    made = cli.json("bundle", "create", "one.yaml", "two.yaml", *options)
    said = box("bundle", "load", cli.folder / made["file"]).stdout
    try:
        box(*shlex.split(said.partition("Serve it with: llamadeploy")[2]))
        assert "Rome" in answer(port, "one") and "Rome" in answer(port, "two")
    finally:
        box("down")
    box("uninstall", "--weights", "--yes")
    assert not list(box.folder.rglob("*.gguf")) and not box.json("bundle", "list")["bundles"]


@pytest.mark.slow
@pytest.mark.engine
def test_a_files_bundle_serves_on_an_empty_engine_with_no_network(cli, served, tmp_path):
    file, solo, pair = served
    file.write_text(file.read_text().replace("  pair:\n", "  pair:\n    tls: true\n"))
    cli.env["LLAMADEPLOY_CADDY_BIN"] = str(tools.caddy())
    made = cli.json("bundle", "create", file, "--target", "cpu", "--image", images.server_image())
    box = other_machine(tmp_path)
    with empty_engine() as there:
        box.env |= there.env
        box.program = [*there.inside, *box.program]
        command = box.json("bundle", "load", cli.folder / made["file"])["command"]
        try:
            applied = box.json(*shlex.split(command)[1:])["deployments"]
            urls = [f"http://127.0.0.1:{solo}", f"https://localhost:{pair}"]
            assert [each["url"] for each in applied] == urls
            for url, model in zip((*urls, urls[1]), ("any", "one", "two"), strict=True):
                ask = [
                    "curl",
                    "-sk",
                    "--noproxy",
                    "*",
                    "--data",
                    json.dumps({**QUESTION, "model": model}),
                ]
                assert "Rome" in there.run(*ask, f"{url}/v1/chat/completions")
            assert box.json("prune")["unused"] == []
        finally:
            for name in ("solo", "pair"):
                box("down", "--name", name, LLAMADEPLOY_DRAIN_TIMEOUT="0")


@pytest.mark.slow
def test_with_host_the_box_gets_its_own_entries_and_no_key(tmp_path):
    with ssh.laboratory(tmp_path) as lab:
        box, cli = lab.add_box("one"), lab.cli("several")
        box.lend_libraries()
        for n, name in enumerate("abc"):
            (cli.folder / f"{name}.gguf").write_bytes(ggufs.tiny(fill=n))
        (cli.folder / "key.pem").write_text("PRIVATE")
        tls = {"tls_cert": "key.pem", "tls_key": "key.pem"}
        file = deployments(
            cli,
            pair={"models": ["a.gguf", "b.gguf"], "host": "one", "port": 8001, **tls},
            far={"profile": "c.gguf", "host": "two"},
            solo={"profile": "a.gguf"},
        )
        pulled = cli.json("pull", file, "--host", "one")["weights"]
        assert [each["deployment"] for each in pulled] == ["pair", "pair", "solo"]
        assert "`far` is left out, as it is for two" in cli.said
        compose = yaml.safe_load(cli("render", file, "--target", "cpu", "--host", "one").stdout)
        assert (compose["name"], list(compose["services"])) == (
            "llamadeploy-site",
            ["pair", "solo"],
        )
        router = cli.json(
            "render", "a.gguf", "b.gguf", "--format", "flags", "--cpu", "--host", "one"
        )
        assert "[a]" in router["preset"] and "[b]" in router["preset"]
        create = ["bundle", "create", "--target", "cpu", "--no-image", "--host", "one"]
        assert cli.json(*create, file, "--name", "solo")["file"] == "solo-cpu.tar"
        assert cli.json(*create, "a.gguf", "b.gguf")["deployments"] == ["default"]
        assert "No entry is for one" in cli.fails(*create, file, "--name", "far", code=2)["message"]
        assert not [*box.home.rglob("key.pem"), *box.home.rglob("c.gguf")]
