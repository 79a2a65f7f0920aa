"""`connect`, `launch` and `chat`, on a real router behind the gateway, with TLS and a key."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml
from rig import clients, faults, llama, run, shapes, tools
from rig.cli import NOWHERE, Cli, free_port, wait_for

from llamadeploy.deploy.results import ServedModel
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.ops.clients import connection, models, templates
from llamadeploy.ops.clients.conversation import Conversation
from llamadeploy.ops.clients.launch import launch
from llamadeploy.report import SILENT, Reporter
from llamadeploy.server.samples import solid_png
from llamadeploy.settings import Settings

ODD = 'it\'s "$(odd)" `a` \\ #: é🦙'
ITALY = "What is the capital of Italy?"
WEATHER = {"name": "weather", "description": "The weather in a city."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# So small a model calls a tool only after it has seen that done.
EARLIER = {"Oslo": "4 degrees", "Rome": "19 degrees", "Lima": "17 degrees"}
# In place of an agent: it tells what it was given.
TELLS = f"""#!{sys.executable}
import json, os, pathlib, re, sys
folder = re.search(r"/[^ =]*/llamadeploy-\\w+", " ".join([*sys.argv[1:], *os.environ.values()]))
files = {{str(f): f.read_text() for f in pathlib.Path(folder[0]).iterdir()}} if folder else {{}}
modes = [os.stat(f).st_mode & 0o777 for f in files]
print(json.dumps({{"args": sys.argv[1:], "env": dict(os.environ), "files": files, "modes": modes}}))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, models):
    """A Cli whose deployment `team` runs. Its commands need no --name."""
    cli = Cli(tmp_path_factory.mktemp("clients"))
    cli.env |= {"LLAMADEPLOY_CADDY_BIN": str(tools.caddy()), "LLAMADEPLOY_NAME": "team"}
    small = {"parallel": 1, "threads": 1}
    profiles = [
        cli.profile("embed", model=models.minilm, embeddings=True, context=256, **small),
        cli.profile("toy", model=faults.toy(), context=256, probes=[shapes.PROBE]),
        cli.profile(
            "text",
            model=models.smollm,
            alias=["text", "smol"],
            chat_template_file=llama.template("Qwen-Qwen2.5-7B-Instruct"),
            probes=[{"prompt": ITALY, "expect": "Rome"}],
            sampling={"temperature": 0},
            max_tokens=128,
            **small | {"context": 2048, "parallel": 2},
        ),
    ]
    cli.port = free_port()
    options = ["--server-bin", llama.november(), "--cpu", "--port", cli.port, "--tls", "--auth"]
    cli.status = cli.json("router", *profiles, *options)
    cli.key = Path(cli.status["key_file"]).read_text().strip()
    yield cli
    cli("down")


@pytest.fixture
def found(served, monkeypatch):
    monkeypatch.setenv("LLAMADEPLOY_HOME", str(served.home))
    return connection.find(Settings(name="team"), SILENT)


class Heard(Reporter):
    def __init__(self):
        self.said = []
        self.step = self.warn = self.said.append


def set_up(client, found, model="text", reporter=SILENT):
    chosen = models.choose(found, model, reporter)
    return templates.set_up(templates.find(client), found, chosen, reporter)


def printed_python(cli, client, *options):
    names = {}
    exec(cli("connect", client, *options).stdout, names)
    return names["client"], names["MODEL"]


def test_openais_sdk_makes_a_round_trip_with_a_tool(served):
    client, model = printed_python(served, "openai")
    tool = {"type": "function", "function": WEATHER | {"parameters": CITY}}
    ask = partial(client.chat.completions.create, model=model, tools=[tool])
    messages = []
    for city, degrees in EARLIER.items():
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        call = {"id": city, "type": "function", "function": function}
        messages += [
            {"role": "user", "content": f"How warm is {city}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": city, "content": degrees},
            {"role": "assistant", "content": f"It is {degrees}."},
        ]
    messages.append({"role": "user", "content": "How warm is Paris?"})
    reply = ask(messages=messages, tool_choice="required").choices[0].message
    call = reply.tool_calls[0]
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Paris"},
    )
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": "23 degrees"}]
    assert "23" in ask(messages=messages).choices[0].message.content


def test_anthropics_sdk_makes_a_round_trip_with_a_tool(served):
    client, model = printed_python(served, "anthropic")
    tool = WEATHER | {"input_schema": CITY}
    ask = partial(client.messages.create, model=model, tools=[tool], max_tokens=64)

    def used(call, degrees):
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": degrees}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]

    messages = []
    for city, degrees in EARLIER.items():
        call = {"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}}
        messages += [
            {"role": "user", "content": f"How warm is {city}?"},
            *used(call, degrees),
            {"role": "assistant", "content": f"It is {degrees}."},
        ]
    messages.append({"role": "user", "content": "How warm is Paris?"})
    call = ask(messages=messages, tool_choice={"type": "any"}).content[0]
    assert (call.name, call.input) == ("weather", {"city": "Paris"})
    assert "23" in ask(messages=[*messages, *used(call.to_dict(), "23 degrees")]).content[0].text


def test_connect_gives_a_slots_context_and_says_what_it_chose(served):
    said = served.json("connect", "claude", "--name", "team", LLAMADEPLOY_NAME="other")
    url = f"https://localhost:{served.port}"
    assert [said[key] for key in ("client", "base_url", "model")] == ["claude", url, "text"]
    assert said["context"] == 1024 and "CLAUDE_CODE_MAX_CONTEXT_TOKENS=1024" in said["text"]
    assert "Using text. --model" in served.said and "not proven for agents" in served.said
    assert served.key in said["text"] and served.key not in served.said
    with pytest.raises(Failure, match="`other` is not running"):
        connection.find(Settings(name="other"), SILENT)


def read_shell(text, home):
    show = f"{sys.executable} -c 'import json, os; print(json.dumps(dict(os.environ)))'"
    env = json.loads(run("sh", "-ec", text + show, env={"HOME": str(home), "LANG": "C.UTF-8"}))
    return [env, *(json.loads(file.read_text()) for file in home.glob(".*.json"))]


def read_toml(text, _home):
    return pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli").loads(text)


def read_python(text, _home):
    exec(text, names := {})
    client = names["client"]
    return [names["MODEL"], names["CONTEXT"], client.api_key, str(client.base_url), client.timeout]


def leaves(value):
    if isinstance(value, dict | list):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return {leaf for part in parts for leaf in leaves(part)}
    return {str(value).removesuffix("/")}


READERS = {
    **dict.fromkeys(["aider", "claude", "open-webui"], read_shell),
    **dict.fromkeys(["cline", "opencode"], lambda text, _: json.loads(text)),
    **dict.fromkeys(["continue", "litellm"], lambda text, _: yaml.safe_load(text)),
    **dict.fromkeys(["anthropic", "openai"], read_python),
    "codex": read_toml,
}


@pytest.mark.parametrize("client", sorted(templates.available()))
def test_each_clients_text_holds_the_values_whole(client, found, tmp_path):
    key, model = f"{ODD}\x85\u2028", ServedModel(name=ODD, context=256)
    setup = set_up(client, found.model_copy(update={"api_key": key, "models": (model,)}), ODD)
    values = leaves(READERS[client](setup.text, tmp_path))
    assert {key, setup.base_url} <= values and values & {ODD, f"openai/{ODD}"}
    assert values & {"256", "192"} and values & {"1800", "1800000"}  # 192 leaves room to answer
    assert str(found.ca_file) in setup.text + setup.where


def test_a_model_is_chosen_by_what_was_proven(found):
    agent = ServedModel(name="coder", context=65536, capabilities=("chat", "tools", "agent"))
    more, heard = found.model_copy(update={"models": (*found.models, agent)}), Heard()
    assert models.choose(more, None, SILENT, "agent") == agent
    assert models.choose(more, None, SILENT).name == models.choose(more, "smol", SILENT).name
    set_up("codex", more, "coder", heard)
    set_up("litellm", more, "text", heard)
    assert heard.said == []
    small = agent.model_copy(update={"context": 16384})
    set_up("codex", found.model_copy(update={"models": (small,)}), "coder", heard)
    assert "16,384 tokens" in heard.said[0]
    with pytest.raises(InvalidInput, match="no model `txt`") as raised:
        models.choose(found, "txt", SILENT)
    assert "`text`" in raised.value.fix

    listed = yaml.safe_load(set_up("continue", found).text)["models"]
    assert [(each["name"], each["roles"][0]) for each in listed] == [
        ("text", "chat"),
        ("toy", "chat"),
        ("embed", "embed"),
    ]
    with pytest.raises(InvalidInput, match="needs a model that writes text"):
        set_up("codex", found, "embed")
    exec(set_up("openai", found, "embed").text, names := {})
    vector = names["client"].embeddings.create(model=names["MODEL"], input="Hello").data[0]
    assert len(vector.embedding) == 384


def test_an_address_is_checked_as_a_client_would(found, monkeypatch):
    assert found.at("http://gpu.lan:1/v1/").url == "http://gpu.lan:1"
    for wrong in ("gpu.lan", "", "http://me:secret@gpu.lan", "http://gpu.lan:port"):
        with pytest.raises(InvalidInput, match="--url"):
            found.at(wrong)
    heard = Heard()
    found.check(heard)
    assert heard.said == []
    found.model_copy(update={"ca": None}).check(heard)
    assert "may refuse the certificate" in heard.said[0]
    found.at(NOWHERE).check(heard)
    assert "gave this machine no answer" in heard.said[1]
    with pytest.raises(Failure, match="no answer") as raised:
        list(Conversation(found.at(NOWHERE), "text").say(ITALY))
    assert "--url" in raised.value.fix
    monkeypatch.setenv("SSL_CERT_FILE", "absent.pem")
    with pytest.raises(InvalidInput, match="SSL_CERT_FILE"):
        found.check(heard)


def test_a_key_is_chosen_by_its_name(found):
    team = Settings(name="team")
    assert connection.find(team, SILENT, "default").api_key == found.api_key
    with pytest.raises(InvalidInput, match="no key of that name"):
        connection.find(team, SILENT, "laptop")


@pytest.mark.parametrize("client", ["aider", "claude", "cline", "codex", "continue", "opencode"])
def test_the_key_is_in_no_agents_arguments(client, found):
    setup = set_up(client, found)
    assert setup.command and setup.install and found.api_key not in " ".join(setup.command)
    assert found.api_key in repr([setup.env, setup.files])


def test_launch_leaves_nothing_behind(served, tmp_path):
    (tmp_path / "bin").mkdir()
    (home := tmp_path / "user").mkdir()
    served.script(tmp_path / "bin/claude", TELLS)
    env = {"PATH": f"{tmp_path}/bin", "HOME": str(home), "ANTHROPIC_API_KEY": "the user's own"}
    env |= {"no_proxy": "intranet", "https_proxy": NOWHERE}
    args = ["-p", ODD, "--json", "--model", "--"]
    said = served("launch", "claude", "--", *args, code=7, **env)
    given = json.loads(said.stdout)
    ((file, text),) = given["files"].items()
    assert given["args"] == ["--settings", file, *args] and given["modes"] == [0o600]
    assert json.loads(text)["env"]["ANTHROPIC_AUTH_TOKEN"] == served.key
    assert "ANTHROPIC_API_KEY" not in given["env"]
    assert given["env"]["NO_PROXY"] == "intranet,localhost"
    assert not Path(file).parent.exists() and list(home.iterdir()) == []
    assert "not proven for agents" in said.stderr and served.key not in said.stderr

    missing = served("launch", "codex", "--", "--json", code=1, **env)
    assert "npm install" in missing.stderr and missing.stdout == ""


def test_launch_refuses_what_is_no_terminal_agent(found):
    with pytest.raises(InvalidInput, match="not a program") as raised:
        launch(templates.find("litellm"), [], found, found.models[-1], SILENT)
    assert "connect litellm --name team" in raised.value.fix


def test_a_users_template_is_a_client_and_signals_reach_it(served, tmp_path):
    (served.home / "clients").mkdir(exist_ok=True)
    script = "trap 'exit 9' TERM; echo $FOLDER; while :; do sleep 0.05; done"
    (served.home / "clients/mine.j2").write_text(
        f"{{% set command = ['sh', '-c', {script!r}] %}}{{% set env = {{'FOLDER': folder}} %}}"
    )
    launched = served.start("launch", "mine")
    folder = Path(launched.stdout.readline().strip())
    assert folder.is_dir()
    launched.send_signal(signal.SIGINT)  # a terminal would have sent it to the client too
    launched.terminate()
    assert launched.wait(60) == 9 and not folder.exists()


@pytest.mark.parametrize(
    "text, says",
    [
        ("\n{% set where = %}", "bad.j2:2: "),
        ("{{ {'a': modle} | json }}", "'modle' is undefined"),
        ("{{ key + 1 }}", "concatenate"),
        ("{% set command = key %}", "`command`"),
        ("{% set files = {'../up': key} %}", "`files"),
    ],
)
def test_a_fault_in_a_template_is_named(found, tmp_path, text, says):
    (tmp_path / "bad.j2").write_text(text)
    with pytest.raises(InvalidInput, match=says) as raised:
        templates.set_up(tmp_path / "bad.j2", found, found.models[-1], SILENT)
    assert found.api_key not in raised.value.message


def piped(cli, *args, text):
    command = [*cli.program, *args]
    return subprocess.run(command, input=text, env=cli.env, capture_output=True, timeout=300)


def test_chat_takes_a_prompt_or_a_pipe(served):
    answer = piped(served, "chat", "What is the capital of", text="Italy?".encode("utf-16"))
    assert answer.returncode == 0 and b"Rome" in answer.stdout and answer.stdout.endswith(b"\n")
    for text, says in [(b" \n", b"nothing to ask"), (b"\x89PNG", b"not UTF-8")]:
        refused = piped(served, "chat", text=text)
        assert refused.returncode == 2 and says in refused.stderr


def test_a_conversation_remembers_only_its_whole_turns(found):
    conversation = Conversation(found, "text")

    def say(text, *images):
        return "".join(piece.text for piece in conversation.say(text, images))

    assert "Rome" in say(ITALY)
    with pytest.raises(Failure) as raised:
        say("word " * 2000)
    assert raised.value.cause == "context-overflow"
    with pytest.raises(Failure, match=r"image|mmproj"):
        say("What is this?", solid_png((255, 0, 0)))
    assert "Rome" in say("Say that again.")
    conversation.clear()
    assert "Rome" not in say("Say that again.")


@pytest.mark.slow
def test_thinking_is_kept_apart_from_the_answer(cli):
    thinker = clients.says_paris() | {"chat_template_file": llama.template("Qwen-QwQ-32B")}
    options = ["--server-bin", llama.november(), "--cpu", "--port", free_port()]
    cli("up", cli.profile("thinker", **thinker | {"context": 256}), *options)
    said = cli("chat", "Hello")  # the template has opened a thought, which the model never closes
    assert (said.stdout, said.stderr.strip()) == ("", "Paris")


@pytest.mark.slow
def test_chat_on_a_terminal_goes_on_after_an_error_and_after_ctrl_c(served):
    ours, theirs = pty.openpty()
    chat = subprocess.Popen(
        [*served.program, "chat"],
        env=served.env,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def see(wanted):
        screen = bytearray()

        def shown():
            screen.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
            return re.search(wanted, screen, re.DOTALL)

        wait_for(shown, wanted, 60)

    try:
        see(b"> ")
        os.write(ours, b"/image absent.png\n")
        see(b"No such file.*> ")
        os.write(ours, b"Write a long story about a dog.\n")
        see(rb"\n\w+ \w+")
        chat.send_signal(signal.SIGINT)
        see(b"> ")
        os.write(ours, f"{ITALY}\n".encode())
        see(b"Rome.*> ")
        os.write(ours, b"\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.slow
def test_chat_shows_the_model_a_picture(cli, models):
    keys = {"mmproj": models.mmproj_smolvlm, "context": 2048, "sampling": {"temperature": 0}}
    eyes = cli.profile("eyes", model=models.smolvlm, **keys)
    cli("up", eyes, "--server-bin", llama.november(), "--cpu", "--port", free_port())
    (cli.folder / "green.png").write_bytes(solid_png((0, 200, 0)))
    answer = cli("chat", "--image", "green.png", "What color is this image? Answer in one word.")
    assert "green" in answer.stdout.lower()
