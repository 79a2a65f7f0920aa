"""Real clients on what `launch` and `connect` give them, with an empty home and environment.

The clients and the server are in a network namespace that has nothing else in it. Needs root.
"""

import json
import re
import shlex
import subprocess
from contextlib import contextmanager
from functools import partial

import httpx
import pytest
from rig import ROOT, clients, llama, run, tools
from rig.cli import Cli, wait_for
from rig.network import namespace

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
# How each is asked one question, without a terminal.
ONCE = {
    "aider": ["--no-git", "--no-check-update", "--no-analytics", "--message", QUESTION],
    "claude": ["--print", QUESTION],
    "cline": ["--auto-approve", "false", QUESTION],
    "codex": ["exec", "--strict-config", "--skip-git-repo-check", QUESTION],
    "continue": ["--print", QUESTION],
    "opencode": ["run", QUESTION],
}
# Settings for another server, which `launch` must overrule and leave as they are.
ELSEWHERE = "http://127.0.0.1:9"
USERS_OWN = {
    "aider": (".aider.conf.yml", f"model: gpt-4o\nopenai-api-base: {ELSEWHERE}\n"),
    "claude": (
        ".claude/settings.json",
        json.dumps({"env": {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_API_KEY": "theirs"}}),
    ),
    "cline": (".cline/data/settings/providers.json", '{"version": 1, "providers": {}}'),
    "codex": (".codex/config.toml", 'model = "gpt-5"\nmodel_provider = "openai"\n'),
    "continue": (".continue/config.yaml", "name: theirs\nversion: 1.0.0\nschema: v1\n"),
    "opencode": (
        ".config/opencode/opencode.json",
        json.dumps({"$schema": "https://opencode.ai/config.json", "model": "openai/gpt-5"}),
    ),
}


@pytest.fixture(scope="module")
def network():
    with namespace("clients") as made:
        yield made


@contextmanager
def deployed(network, folder, *command):
    """A Cli in that network, with no variable of the user's, whose deployment has TLS and a key."""
    cli = Cli(folder)
    cli.program = [*network.inside, *cli.program]
    ours = {name: value for name, value in cli.env.items() if name.startswith("LLAMADEPLOY_")}
    cli.env = ours | {"PATH": clients.path(), "PYTHONPATH": str(ROOT / "src"), "HOME": str(folder)}
    options = ["--server-bin", llama.november(), "--cpu", "--tls", "--auth"]
    cli(*command, *options, LLAMADEPLOY_CADDY_BIN=str(tools.caddy()))
    yield cli
    cli("down")


@pytest.fixture(scope="module")
def served(network, tmp_path_factory, models):
    cli = Cli(tmp_path_factory.mktemp("served"))
    small = {"context": 256, "parallel": 1, "threads": 1}
    profiles = [
        cli.profile("embed", model=models.minilm, **small),
        cli.profile("rerank", model=models.reranker, **small),
        cli.profile("toy", **clients.says_paris()),
    ]
    with deployed(network, cli.folder, "router", *profiles) as cli:
        yield cli


@pytest.fixture
def home(tmp_path):
    (tmp_path / "user/project").mkdir(parents=True)
    return tmp_path / "user"


def start(network, home, script, **options):
    """A shell script, as a user with that home would run it."""
    env = {"PATH": clients.path(), "HOME": str(home)}
    command = [*network.inside, "sh", "-ec", script]
    return subprocess.Popen(
        command, env=env, cwd=home / "project", stdin=subprocess.DEVNULL, text=True, **options
    )


def launch(cli, home, client, *args):
    done = subprocess.run(
        [*cli.program, "launch", client, "--", *args],
        env=cli.env | {"HOME": str(home)},
        cwd=home / "project",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("client", ONCE)
def test_launch_gets_an_answer_and_leaves_no_key_behind(served, home, client):
    assert "Paris" in launch(served, home, client, *ONCE[client])
    key = (served.deployment / "api-key").read_bytes().strip()
    assert [file for file in home.rglob("*") if file.is_file() and key in file.read_bytes()] == []


@pytest.mark.parametrize("client", ONCE)
def test_launch_overrules_the_users_settings_and_leaves_them_alone(served, home, client):
    name, text = USERS_OWN[client]
    (home / name).parent.mkdir(parents=True, exist_ok=True)
    (home / name).write_text(text)
    assert "Paris" in launch(served, home, client, *ONCE[client])
    assert (home / name).read_text() == text


@pytest.mark.parametrize("client", ONCE)
def test_what_connect_prints_works_where_it_says(network, served, home, client):
    said = served.json("connect", client)
    if file := re.search(r"~/(\S+\.(json|toml|yaml))", said["where"]):
        (home / file[1]).parent.mkdir(parents=True)
        (home / file[1]).write_text(said["text"])
    before = said["where"].partition("Before you start it: ")[2] if file else said["text"]
    named = re.search("`(.*)`", said["where"])
    program = named[1] if named else {"cline": "cline", "continue": "cn"}[client]
    script = f"{before}\n{program} {shlex.join(ONCE[client])}"
    with start(network, home, script, stdout=subprocess.PIPE) as running:
        assert "Paris" in running.communicate(timeout=1800)[0] and running.returncode == 0


def test_the_agents_know_the_size_of_the_context(served, home):
    said = json.loads(launch(served, home, "claude", "--output-format=json", *ONCE["claude"]))
    assert said["modelUsage"]["toy"]["contextWindow"] == clients.CONTEXT
    last = json.loads(launch(served, home, "cline", "--json", *ONCE["cline"]).splitlines()[-1])
    assert last["model"]["info"]["contextWindow"] == clients.CONTEXT
    listed = launch(served, home, "opencode", "models", "llamadeploy", "--verbose")
    assert f'"context": {clients.CONTEXT}' in listed
    launch(served, home, "codex", *ONCE["codex"])
    (session,) = home.glob(".codex/sessions/**/*.jsonl")
    assert f'"model_context_window":{clients.CONTEXT * 95 // 100}' in session.read_text()


def test_a_real_model_answers_through_launch(network, models, home, tmp_path):
    """Its context has no room for the agents' own instructions, so it gets a short one."""
    brief, template = "Answer briefly.", llama.template("Qwen-Qwen2.5-7B-Instruct")
    keys = {"context": 8192, "parallel": 1, "threads": 1, "sampling": {"temperature": 0}}
    smol = Cli(tmp_path).profile("smol", model=models.smollm, chat_template_file=template, **keys)
    (home / "brief.md").write_text(brief)
    (home / "project/opencode.json").write_text(
        json.dumps({"agent": {"build": {"prompt": brief, "permission": {"*": "deny"}}}})
    )
    shorter = {
        "claude": ["--bare", "--tools=", f"--system-prompt={brief}"],
        "codex": ["-c", f"model_instructions_file={home}/brief.md"],
        "opencode": ["--title=Capitals"],
    }
    with deployed(network, tmp_path, "up", smol, "--port", 8090) as cli:
        for client, options in shorter.items():
            assert "Paris" in launch(cli, home, client, *ONCE[client], *options), client


def test_litellm_passes_each_kind_of_request_on(network, served, home):
    (home / "project/litellm.yaml").write_text(served("connect", "litellm").stdout)
    script = "LITELLM_MASTER_KEY=sk-test exec litellm --config litellm.yaml --host 127.0.0.1"

    def post(path, **body):
        url, key = f"http://127.0.0.1:4000/v1/{path}", {"Authorization": "Bearer sk-test"}
        send = partial(httpx.post, url, json=body, headers=key, timeout=120, trust_env=False)
        reply = network.call(send)
        assert reply.is_success, reply.text
        return reply.json()

    with start(network, home, script) as proxy:
        try:
            wait_for(lambda: ":4000 " in run(*network.inside, "ss", "-ltn"), "LiteLLM", 300)
            messages = [{"role": "user", "content": QUESTION}]
            answer = post("chat/completions", model="toy", messages=messages)
            assert "Paris" in answer["choices"][0]["message"]["content"]
            assert len(post("embeddings", model="embed", input="Hi")["data"][0]["embedding"]) == 384
            documents = ["Bees make honey.", "Paris is the capital of France."]
            ranked = post("rerank", model="rerank", query=QUESTION, documents=documents)
            assert ranked["results"][0]["index"] == 1
        finally:
            proxy.terminate()
