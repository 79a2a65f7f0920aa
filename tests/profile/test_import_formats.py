"""Other programs' files, Ollama's store, and servers that are running."""

import hashlib
import json
import os
import shlex
import subprocess
import uuid
from pathlib import Path

import httpx
import psutil
import pytest
from rig import faults, images, llama, run, shapes
from rig.cli import free_port, wait_for
from rig.ggufs import projector, tiny

from llamadeploy.deploy.local.prepare.dry_run import export
from llamadeploy.errors import InvalidInput
from llamadeploy.host.facts import Host
from llamadeploy.ops.remote.agent.wire import PLACEHOLDER
from llamadeploy.ops.remote.profiles import pack
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.plan import dialect, render
from llamadeploy.profile.deployments.read import read as read_deployments
from llamadeploy.profile.imports import formats, mounts, running, spellings
from llamadeploy.profile.imports.setup import Setup
from llamadeploy.profile.loader import Loaded, load
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT
from llamadeploy.settings import load_settings
from llamadeploy.weights import projectors

SECRET = "s3cr3t-value"
STOCK = "ghcr.io/ggml-org/llama.cpp:server-cuda"


@pytest.fixture
def read(tmp_path):
    """No file's name says what it is."""

    def read(text, name="input", **beside):
        for file, content in {name: text, **beside}.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(content)
        return formats.read(tmp_path / name)

    return read


def said(setup: Setup):
    return "\n".join(setup.warnings)


@pytest.mark.parametrize(
    "text",
    [
        f"services:\n a:\n  image: {STOCK}\n  volumes: [/w:/x]\n  command: -m /x/a\n   -c 640",
        "[Service]\nExecStart=/bin/llama-server -m /w/a \\\n  -c 640",
        f"[Container]\nImage={STOCK}\nVolume=/w:/x:Z\nExec=-m /x/a -c 640",
        "[*]\nc = 640\n[a]\nmodel = /w/a",
        "models:\n a:\n  cmd: |\n   llama-server --port ${PORT}\n   -m /w/a\n   -c 640",
        "# mine\nfrom /w/a\nparameter num_ctx 640",
        "LLAMA_ARG_MODEL=/w/a\nexport LLAMA_ARG_CTX_SIZE=640",
        "LLAMA_ARG_CTX_SIZE=640 llama-server -m /w/a",
        "MODEL=/w/a.gguf\nCTX=640\nANOTHER_PROJECTS=1",
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_each_format_is_known_by_its_content_and_gains_no_setting(read, text, line_end):
    values = read(text.replace("\n", line_end)).only().values
    assert values.pop("model").startswith("/w/a") and values.pop("context") == 640
    assert values.pop("auto") is False and values.keys() <= {"port", "alias", "mmproj"}


def test_a_split_over_two_gpus_is_rendered_for_both(read):
    profile = Profile.model_validate(read("llama-server -m /w/a -ts 2,1").only().values)
    options = load_settings(target="sm_86")
    flags = render.flags(export(Loaded("p", profile), options, "native", host=Host(cores=4)))
    assert "-ts 2,1" in flags and "--device CUDA0,CUDA1" in flags


def test_a_compose_file(read, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERS", "5")
    setup = read(
        f"""
name: mine
x-server: &server
  image: {STOCK}
  restart: always
services:
  page: {{image: other/page, environment: {{URL: "http://llama:1", K: "${{NOT_SET}}"}}}}
  chat:
    <<: *server
    env_file: [more.env, {{path: absent.env, required: false}}]
    environment:
      LLAMA_ARG_BATCH: 96
      LLAMA_ARG_THREADS:
    command: -m '/w/my model.gguf' -c ${{WINDOW:-1}} -ngl $LAYERS --api-key ${{NOT_SET}} -a $$x
    volumes: [{{type: bind, source: ./weights, target: /w}}]
    ports: [{{target: 8080, published: "9001", host_ip: 127.0.0.1}}]
    deploy: {{resources: {{reservations: {{devices: [{{device_ids: ["1"]}}]}}}}}}
  embed:
    <<: *server
    entrypoint: [sh, -c]
    environment: [FILE=e.gguf, HF_TOKEN={SECRET}]
    command: ["cd /v && exec /app/llama-server -m $$FILE --embeddings --port 80"]
    volumes: ["kept:/v:ro"]
    ports: ["9002:80"]
""",
        **{
            ".env": "WINDOW=2048\nLAYERS=1\nLLAMA_ARG_THREADS=3",
            "more.env": "LLAMA_ARG_BATCH=1\nLLAMA_ARG_UBATCH=32",
        },
    )
    chat, embed = (model.values for model in setup.models)
    assert chat == {
        **{"model": f"{tmp_path}/weights/my model.gguf", "alias": "$x", "auto": False},
        **{"context": 2048, "gpu_layers": 5, "batch": 96, "ubatch": 32, "threads": 3},
        **{"port": 9001, "bind": "127.0.0.1"},
    }
    assert embed == {
        **{"model": f"{mounts.volume('mine_kept')}/e.gguf", "embeddings": True, "auto": False},
        **{"port": 9002, "bind": "0.0.0.0"},
    }
    assert "does not choose GPUs" in said(setup) and "page" not in said(setup)
    (file := tmp_path / "llamadeploy.yaml").write_text(setup.as_file()[1])
    first, second = read_deployments(file).entries
    assert (second.name, second.settings.port, second.settings.bind) == ("embed", 9002, "0.0.0.0")
    assert first.models[0].profile.context == 2048 and SECRET not in file.read_text()


def test_services_that_publish_no_port_get_one_each_in_the_file(read):
    service = "{image: ghcr.io/ggml-org/llama.cpp:server, command: -hf a/b:Q8_0}"
    setup = read(f"services:\n  One: {service}\n  two: {service}\n")
    values, text = setup.as_file()
    ports = {name: entry["port"] for name, entry in values["deployments"].items()}
    assert ports == {"one": 8080, "two": 8089} and "# warning: two gets port 8089" in text


def test_a_unit_with_its_drop_in_and_its_file_of_variables(read, tmp_path):
    setup = read(
        f"""[Unit]
Description=100% mine
[Service]
User=someone
WorkingDirectory=/srv
Environment="MORE=--keep 3 -a 'a b'" WINDOW=1 GGML_X=%i
EnvironmentFile={tmp_path}/variables
EnvironmentFile=-/absent
CPUAffinity=0-3
ExecStart=/bin/false
""",
        "llama@big.service",
        **{
            "variables": "WINDOW=4096\nGGML_Y=$WINDOW",
            "llama@big.service.d/a.conf": "[Service]\nExecStart=\nExecStart=-/bin/llama-server \\\n"
            '# -ngl 1 \\\n -m %i.gguf --ctx-size=${WINDOW} $MORE --some "a\\x41$$ $WINDOW" %h',
        },
    )
    assert setup.only().values == {
        **{"model": "/srv/big.gguf", "alias": "a b", "context": 4096, "auto": False, "port": 8080},
        "env": {"GGML_X": "big", "GGML_Y": "$WINDOW"},
        "extra_args": ["--keep", "3", "--some", "aA$ $WINDOW", "/root"],
    }
    assert len(setup.warnings) == 2 and "CPUAffinity" in said(setup) and "/absent" in said(setup)


def test_an_instance_is_read_from_its_template_and_variables_as_systemd_has_them(read, tmp_path):
    files = {
        "big.env": '; all of it\nMORE="-c 640 \\\n  -ngl 3"\nLLAMA_ARG_BATCH=many',
        "llama@.service": f"[Service]\nEnvironmentFile={tmp_path}/%i.env\n"
        "ExecStart=/bin/llama-server -m %S/%i.gguf $MORE\n[Install]\nWantedBy=multi-user.target",
    }
    with pytest.raises(InvalidInput, match="%i is not known"):
        read(files.pop("llama@.service"), "llama@.service", **files)
    with pytest.raises(InvalidInput, match=r"big\.env:4: LLAMA_ARG_BATCH"):
        formats.read(tmp_path / "llama@big.service")
    (tmp_path / "llama@.service.d").mkdir()
    (tmp_path / "llama@.service.d/a.conf").write_text("[Service]\nUnsetEnvironment=LLAMA_ARG_BATCH")
    wanted = {"model": "/var/lib/big.gguf", "context": 640, "gpu_layers": 3}
    assert wanted.items() <= formats.read(tmp_path / "llama@big.service").only().values.items()


def test_a_service_is_made_of_what_it_extends_its_own_keys_and_its_override(read, tmp_path):
    setup = read(
        """
services:
  a:
    extends: {file: common/base.yaml, service: base}
    env_file: more.env
    environment: {LLAMA_ARG_THREADS: 2}
    command: -m /x/a -c 1
    network_mode: host
""",
        "docker-compose.yaml",
        **{
            "common/base.yaml": f"services:\n base:\n  image: {STOCK}\n  volumes: [./w:/x]\n"
            "  environment: [LLAMA_ARG_THREADS=1, LLAMA_ARG_UBATCH=32]",
            "compose.override.yml": "services:\n a:\n  command: -m /x/b -a ${A:-${B:-${C:-c}}}",
            ".env": "SIZE=96\nALONE",
            "more.env": "LLAMA_ARG_BATCH=${SIZE:-1}",
        },
    )
    assert setup.only().values == {
        **{"model": f"{tmp_path}/common/w/b", "alias": "c", "auto": False},
        **{"threads": 2, "ubatch": 32, "batch": 96, "port": 8080, "bind": "0.0.0.0"},
    }


def test_a_services_neighbours_are_not_taken_for_the_server(read):
    setup = read(
        f"""
services:
  llm: {{image: "{STOCK}", env_file: .env}}
  llama-page: {{image: mine/llama-page, env_file: [.env, absent], volumes: ["$NOT_SET:/x"]}}
  api: {{image: mine/api, entrypoint: /app/server, depends_on: [llm]}}
  fetch: {{image: curl, entrypoint: [sh, -c, "curl -H ${{NOT_SET}} -o /w/a.gguf link"]}}
  files: {{image: python, command: -m http.server}}
""",
        **{".env": "LLAMA_ARG_MODEL=/w/a.gguf"},
    )
    assert [each.name for each in setup.deployments] == ["llm"] and not setup.remarks.warnings


@pytest.mark.parametrize(
    "text",
    [
        "FROM C:\\w\\a.gguf",
        "llama-server.exe -m C:\\w\\a.gguf",
        "models:\n a:\n  cmd: C:\\bin\\llama-server.exe -m C:\\w\\a.gguf",
        f"services:\n a:\n  image: {STOCK}\n  volumes: ['C:\\w:/x:ro']\n  command: -m /x/a.gguf",
    ],
)
def test_a_windows_path_is_read_as_wsl_has_it(read, text):
    assert read(text).only().values["model"] == "/mnt/c/w/a.gguf"


def test_a_router_in_a_container_with_a_preset_and_a_folder(read, tmp_path):
    (tmp_path / "w/seeing").mkdir(parents=True)
    for name in ("plain.gguf", "seeing/s.gguf", "seeing/mmproj-s.gguf", "notes.txt"):
        (tmp_path / "w" / name).touch()
    preset = """version = 1
[*]
ot = a=CPU ; for all
kvu = 1
no-mmap = true
threads = 9
port = 1
[plain]
override-tensor = b=CPU
kv-unified = false
swa-full = off
mg = 1
LLAMA_ARG_CACHE_RAM = 0
[o/r:Q8_0]
alias = short
mmap = on
load-on-startup = true
"""
    start = f"docker run -v {tmp_path}:/x -p 127.0.0.1:81:8080 {STOCK} -t 2 --models-max 2"
    setup = read(
        f"{start} --models-dir /x/w --models-preset /x/p --sleep-idle-seconds 60", p=preset
    )
    (router,) = setup.deployments
    assert next(iter(router.models)) == "o/r:Q8_0"  # which a router loads at its start
    assert router.shared == {"port": 81, "bind": "127.0.0.1", "sleep_idle": 60, "models_max": 2}
    common = {"auto": False, "threads": 2, "load_mode": "none", "override_tensors": ["a=CPU"]}
    common["extra_args"] = ["--kv-unified"]
    assert {name: model.values for name, model in router.models.items()} == {
        "plain": common
        | {"model": f"{tmp_path}/w/plain.gguf", "alias": "plain", "override_tensors": ["b=CPU"]}
        | {"cache_ram": 0, "extra_args": ["--no-kv-unified", "--main-gpu", "1"]},
        "seeing": common
        | {"model": f"{tmp_path}/w/seeing/s.gguf", "alias": "seeing"}
        | {"mmproj": f"{tmp_path}/w/seeing/mmproj-s.gguf"},
        "o/r:Q8_0": common
        | {"model": "hf://o/r:Q8_0", "alias": ["o/r:Q8_0", "short"], "load_mode": "mmap"},
    }


def test_a_section_with_no_model_is_left_out_and_sets_nothing_for_the_others(read):
    setup = read("[global]\nthreads = 2\n[a]\nmodel = /a")
    assert "threads" not in setup.only().values and "`global` is left out" in said(setup)


def test_a_presets_keys_are_the_flags_of_real_builds():
    for binary in (llama.november(), llama.b9222()):
        options = dialect.from_help("real", run(binary, "--help")).options
        for flag in options.keys() - spellings.TAKES_VALUE.keys() - spellings.SWITCHES.keys():
            ours = spellings.flag_of(flag.lstrip("-"))
            is_rare = not flag.islower() or flag in ("-h", "-cl", "-dr", "-mv") or "-hf" in flag
            assert is_rare or options[ours] == options[flag], flag
            assert ours not in spellings.BARE or not options[flag].takes_value, flag


def test_a_llama_swap_config(read, monkeypatch):
    monkeypatch.setenv("WEIGHTS", "/w")
    setup = read(
        f"""
globalTTL: 90
apiKeys: [{SECRET}]
macros:
  window: 1024
  start: |
    # not -c 1
    /opt/llama-server-abc123 --port ${{PORT}} --host 0.0.0.0 -c ${{window}}
models:
  "a:1":
    macros: {{window: 2048}}
    cmd: ${{start}} -m ${{env.WEIGHTS}}/a.gguf -a unseen
    aliases: [other]
    env: [GGML_X=1, CUDA_VISIBLE_DEVICES=0]
  b:
    ttl: 0
    env: [CUDA_VISIBLE_DEVICES=1]
    cmd: docker run -p ${{PORT}}:8080 -v /w:/x {STOCK} -m /x/${{MODEL_ID}}.gguf
    filters: {{stripParams: top_k}}
  speech:
    cmd: whisper-server -m a.bin
"""
    )
    assert setup.deployments[0].shared == {"port": 8080, "models_max": 1}
    assert [model.values for model in setup.models] == [
        {"model": "/w/a.gguf", "alias": ["a:1", "other"], "context": 2048, "sleep_idle": 90}
        | {"env": {"GGML_X": "1"}, "auto": False},
        {"model": "/w/b.gguf", "alias": "b", "auto": False},
    ]
    assert all(word in said(setup) for word in ("`speech` is left out", "apiKeys", "filters"))
    assert said(setup).count("choose GPUs") == 1 and SECRET not in said(setup)


@pytest.mark.parametrize(
    ("text", "line", "telltale"),
    [
        (f"services:\n a:\n  image: {STOCK}\n  command: -m /a -c $NOT_SET", 4, "$NOT_SET is not"),
        (f"services:\n a:\n  image: {STOCK}\n  env_file: absent", 4, "absent does not exist"),
        (f"services:\n a:\n  image: {STOCK}\n  command: {{m: a}}", 4, "should be text"),
        ("services:\n a:\n  extends: b", 3, "no service that it can extend"),
        ("services:\n a:\n  image: vllm/x\n  command: --model a.gguf", 1, "no service runs"),
        ("services: [a]", 1, "should be keys and values"),
        ("[Service]\nExecStart=/opt/start.sh", 2, "start.sh`, which is not on this machine"),
        ("[Service]\nExecStart=llama-server -m /a\n  -c 1", 3, "systemd ignores this line"),
        ("[Service]\nExecStart=llama-server -m /%i.gguf", 2, "%i is not known"),
        ("[Service]\nExecStart=llama-server -m '/a", 2, "not closed"),
        ("[Service]\nUser=a\0", 2, "not UTF-8"),
        ("[a]\nctx-size = 1", 1, "names no model"),
        ("[a]\nmodel = /a\njinja", 3, "neither"),
        ("[a]\nmodel = /a\nswa-full = perhaps", 3, "on or off"),
        ("macros: {a: '${a}'}\nmodels:\n m:\n  cmd: ${a}", 4, "holds itself"),
        ("models:\n m:\n  cmd: llama-server -m ${NOT_SET}/a", 3, "no macro"),
        ("FROM debian\nCMD make", 2, "does not name llama-server"),
        ("[Service]\nExecStart=env -C /w llama-server -m a", 2, "changes the server's folder"),
        ("[Service]\nUser=no-one\nExecStart=sh -c 'llama-server -m ~/a'", "3:1", "$HOME is not"),
        ('FROM /a\nSYSTEM """open\nPARAMETER num_ctx 1', 2, "not an instruction"),
        ("LLAMA_ARG_CTX_SIZE=1\nMODEL=o/r:Q8_0", 2, "but not MODEL"),
    ],
)
def test_what_cant_be_read_exactly_is_refused_with_its_line(read, text, line, telltale):
    with pytest.raises(InvalidInput) as raised:
        read(text)
    assert f"input:{line}: " in raised.value.message and telltale in raised.value.message


def hold(store, name, **layers):
    """Put a model in a store, as `ollama pull` leaves it."""
    manifest, files = store / "manifests/registry.ollama.ai/library" / name, {}
    for folder in (store / "blobs", manifest.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        files[kind] = store / f"blobs/sha256-{hashlib.sha256(content).hexdigest()}"
        files[kind].write_bytes(content)
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": file.name.replace("-", ":")}
        for kind, file in files.items()
    ]
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return files


def test_a_modelfile_builds_on_what_ollama_holds(read, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    text = 'FROM base\nSYSTEM """a "b"\nPARAMETER top_k 1\n"""\nPARAMETER temperature 0.2\n'
    text += 'PARAMETER stop "<e>"\rPARAMETER stop -x\nPARAMETER use_mmap false\nADAPTER ./l.gguf'
    assert "does not hold" in said(read(text))
    with pytest.raises(InvalidInput, match="ollama pull base"):
        load("ollama://base")
    parameters = b'{"top_p": 0.5, "temperature": 1, "stop": ["replaced"]}'
    files = hold(tmp_path, "base/latest", model=tiny(), projector=projector(), params=parameters)
    setup = read(text)
    assert setup.only().values == {
        **{"model": "ollama://base", "mmproj": str(files["projector"]), "auto": False},
        **{"sampling": {"temperature": 0.2, "top_p": 0.5}, "load_mode": "none"},
        "lora": [{"path": f"{tmp_path}/l.gguf"}],
        "extra_args": ["--reverse-prompt", "<e>", "--reverse-prompt", "-x"],
    }
    assert "SYSTEM" in said(setup)
    for spec in ("ollama://Base:latest", str(files["model"])):
        assert load(spec).profile.sources() == {"model": files["model"]}
    assert projectors.find_offline(files["model"], SILENT) == files["projector"]


def test_a_box_is_sent_what_ollama_holds_here_and_else_asked_for_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "here"))
    hold(tmp_path / "here", "mine/1.5b", model=tiny(), projector=projector())
    theirs = hold(tmp_path / "there", "theirs/latest", model=tiny())["model"]
    (tmp_path / "a.yaml").write_text("model: ollama://mine:1.5b\ndraft: {model: ollama://theirs}")
    uploads = Uploads()
    specs = ["ollama://mine:1.5b", "ollama://theirs", str(tmp_path / "a.yaml")]
    specs, _ = pack(specs, [], [], uploads)
    _, overrides = pack([], ["model=ollama://mine:1.5b"], [], uploads)
    box = tmp_path / "box"
    for (key, name), source in uploads.sources.items():
        (box / key).mkdir(parents=True)
        (box / key / name).write_bytes(source if isinstance(source, bytes) else source.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "there"))
    mine, its_own, both = (load(spec.replace(PLACEHOLDER, f"{box}/")) for spec in specs)
    assert (mine.name, its_own.name) == ("mine:1.5b", "theirs")
    assert its_own.profile.model == both.profile.draft.model == str(theirs)
    assert overrides[0].replace(PLACEHOLDER, f"{box}/") == f"model={mine.profile.model}"
    for sent in (mine, both):
        files = sent.profile.local_sources()
        assert files["model"].is_relative_to(box) and files["mmproj"].read_bytes() == projector()


def test_a_gguf_is_known_by_its_first_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("weights", "qwen", "a.yaml"):
        Path(name).write_bytes(tiny())
        assert load(f"./{name}").profile.model == str(tmp_path / name)
    assert load("weights").path is None and load("qwen").path
    with pytest.raises(InvalidInput, match="this is a model"):
        formats.read(tmp_path / "weights")


def test_a_file_of_the_servers_variables_works_as_a_profile(tmp_path):
    (tmp_path / "a.env").write_text("LLAMA_ARG_HF_REPO=o/r:Q8_0\nLLAMA_ARG_CACHE_TYPE_K=q8_0")
    wanted = {"model": "hf://o/r:Q8_0", "cache_type_k": "q8_0", "auto": False, "port": 8080}
    assert load(str(tmp_path / "a.env")).profile.as_values() == wanted


def test_a_published_port_shows_which_default_the_server_had(read):
    for inside in (8080, 9931):
        assert read(f"docker run -p 81:{inside} {STOCK} -m /a").only().values["port"] == 81


def answers(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_a_running_process_is_read_exactly_and_its_secrets_stay(monkeypatch):
    port, toy = free_port(), faults.toy()
    words = [llama.november(), "-m", toy.name, "-t", "1", "--port", str(port), "--api-key", SECRET]
    variables = {"LLAMA_ARG_CTX_SIZE": "256", "HF_TOKEN": SECRET, "OTHER": SECRET}
    with subprocess.Popen(
        words, cwd=toy.parent, env=os.environ | variables, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(lambda: answers(port), "the server")
            imported = running.read(str(server.pid)).only()
            ours = [psutil.Process(), psutil.Process(server.pid)]
            monkeypatch.setattr(psutil, "process_iter", lambda: ours)
            assert running.read(None).only() == imported
        finally:
            server.kill()
    wanted = {"model": str(toy), "threads": 1, "context": 256, "port": port, "auto": False}
    assert wanted.items() <= imported.values.items()
    assert SECRET not in imported.as_yaml() and "--api-key" in imported.as_yaml()
    for which, telltale in ((server.pid, "no process"), (os.getpid(), "not llama-server")):
        with pytest.raises(InvalidInput, match=telltale):
            running.read(str(which))


@pytest.mark.engine
@pytest.mark.parametrize("through_a_script", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_running_container_is_read_with_its_mounts_and_ports(through_a_script):
    port, name, toy, image = free_port(), uuid.uuid4().hex, faults.toy(), images.server_image()
    options = ["-v", f"{toy.parent}:/w:ro", "-p", f"127.0.0.1:{port}:9931"]
    options += ["-e", "LLAMA_ARG_CTX_SIZE=256", "-e", f"LLAMA_API_KEY={SECRET}"]
    words = ["-m", f"/w/{toy.name}", "--host", "0.0.0.0", "-t", "1"]
    if through_a_script:
        (server,) = json.loads(run("docker", "inspect", "-f", "{{json .Config.Entrypoint}}", image))
        options += ["--entrypoint", "sh"]
        words = ["-c", f"{server} {shlex.join(words[:-1])} $((3 - 2)); true"]
    try:
        run("docker", "run", "-d", "--name", name, *options, image, *words)
        wait_for(lambda: answers(port), "the server")
        imported = running.read(name).only()
        pid = run("docker", "top", name, "-o", "pid").split()[-1]
        assert running.read(pid).only() == imported
    finally:
        run("docker", "rm", "--force", name)
    wanted = {"model": str(toy), "context": 256, "threads": 1, "port": port, "bind": "127.0.0.1"}
    assert wanted.items() <= imported.values.items() and SECRET not in imported.as_yaml()


@pytest.mark.slow
def test_the_printed_file_serves_every_model_and_ollamas_file_serves_in_place(cli):
    cli.env["OLLAMA_MODELS"] = str(store := cli.folder / "store")
    blob = hold(store, "toy/1", model=faults.toy().read_bytes())["model"]
    small = "-c 256 -np 1 -t 1"
    models = {name: {"cmd": f"llama-server -m {blob} {small}", "ttl": 60} for name in ("a", "b")}
    cli.profile("swap", models=models)
    (entry,) = cli.json("profiles", "import", "swap.yaml")["deployments"].values()
    here = {"server_bin": llama.november(), "cpu": True, "port": free_port()}
    cli.profile("llamadeploy", deployments={"default": entry | here | {"probes": [shapes.PROBE]}})
    cli("apply")
    assert [model["name"] for model in cli.json("status")["served"]] == ["a", "b"]
    options = ["--set", f"probes={json.dumps([shapes.PROBE])}"]
    assert cli.json("up", "ollama://toy:1", "--set", "threads=1", *options)["profile"] == "toy:1"
    assert str(blob) in json.dumps(cli.state())
