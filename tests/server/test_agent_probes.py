"""The proof for agents, on real servers: with a model that answers by rule, and a real one."""

import json
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from rig import llama, scripted
from rig.scripted import agent, json_call, xml_call
from rig.servers import serving

from llamadeploy.deploy.proof import questions
from llamadeploy.errors import Failure
from llamadeploy.plan.chat_template import mend
from llamadeploy.plan.plan import Device, Expectations
from llamadeploy.report import Reporter
from llamadeploy.server import agent_probes
from llamadeploy.server.load import read_load
from llamadeploy.server.probes import Probe

QWEN, QWEN35 = "Qwen-Qwen2.5-7B-Instruct", "Qwen3.5-4B"
PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
TOOL_PROBE = {
    "prompt": "What is the weather in Oslo right now?",
    "expect": "Oslo",
    "tools": [{"name": "get_weather", "parameters": {"type": "object"}}],
}
CALL = json_call("get_weather", city="Oslo")


class Warnings(Reporter, list):
    def warn(self, text):
        self.append(text)


@pytest.fixture
def server(tmp_path):
    @contextmanager
    def start(rules=None, template=QWEN, flags=(), edit=("", ""), build=llama.november):
        text = llama.template(template).read_text()
        assert edit[0] in text
        model = scripted.write(tmp_path / "model.gguf", rules or agent(), text.replace(*edit))
        with serving(build(), model, "-c", 4096, "-t", 1, *flags) as client:
            yield client

    return start


def failure_of(client):
    with pytest.raises(Failure) as caught:
        agent_probes.prove_agent(client, Reporter())
    return caught.value


@pytest.mark.parametrize(("build", "warned"), [(llama.november, 0), (llama.b9222, 1)])
def test_each_api_is_proven(server, build, warned):
    warnings = Warnings()
    with server(build=build) as client:
        answers = agent_probes.prove_agent(client, warnings)
    calls = [each for each in answers if each.answer.startswith("get_weather(")]
    assert [each.question.partition(":")[0] for each in calls] == PATHS
    assert {each.proves for each in answers} == {"tools", "agent"}
    assert len(answers) == 12 - warned  # the older build has no schemas on /v1/responses
    assert ["/v1/responses did not keep" in text for text in warnings] == [True] * warned


@pytest.mark.parametrize(
    ("given", "cause", "words"),
    [
        ({"template": "microsoft-Phi-3.5-mini-instruct"}, "template-lacks-tools", "show tools"),
        ({"flags": ["--no-jinja"]}, "template-lacks-tools", "show tools"),
        ({"edit": ('message.role == "tool" %}', "false %}")}, "tool-result-lost", "result"),
        ({"template": QWEN35}, "system-message-lost", "template refuses"),
        ({"template": "MiniMax-M2"}, "system-message-lost", "template drops"),
        ({"flags": ["--skip-chat-parsing"]}, "tool-call-unparsed", "came back as text"),
        ({"rules": agent(weather=[CALL[12:-13]])}, "tool-call-unparsed", "came back as text"),
        (
            {"flags": ["--skip-chat-parsing"], "rules": agent(weather=["Cold."])},
            "tool-call-unparsed",
            "required",
        ),
        ({"rules": agent(weather=[CALL.replace("Oslo", "Rome")])}, "model-too-weak", "Rome"),
        ({"rules": agent(weather=["Cold."])}, "model-too-weak", "finished no call"),
        ({"rules": [*agent(weather=["Cold."]), ("Cold.", CALL)]}, "model-too-weak", "forced"),
        ({"rules": agent(result=["It is cold."])}, "model-too-weak", "did not use"),
        ({"flags": ["--no-cache-prompt"]}, "cache-not-reused", "reused 0 of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_has_its_own_cause(server, given, cause, words):
    with server(**given) as client:
        failure = failure_of(client)
    assert failure.cause == cause and words in failure.message


def test_a_template_that_moves_a_late_message_draws_a_warning(server):
    moving = "{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    said = Warnings()
    with server(edit=("{%- if tools %}", moving + "{%- if tools %}")) as client:
        agent_probes.prove_agent(client, said)
    assert any("moves a late system message" in warning for warning in said)


def test_what_is_restored_serves_even_if_it_fails_agents(server):
    expected = Expectations(use="agent", probes=(Probe(kind="tool", **TOOL_PROBE),))
    plan, said = SimpleNamespace(expectations=expected, flags=(), device=Device()), Warnings()
    with server(flags=["--no-cache-prompt"]) as client:
        ask = partial(questions.ask, plan, client, client.get("/props"), said, brief=False)
        assert [answer.proves for answer in ask(restoring=True)] == ["tools"]
        with pytest.raises(Failure, match="second turn reused"):
            ask(restoring=False)
    assert "not proven for agents" in said[0]


class Faulty(httpx.HTTPTransport):
    """Changes the requests to one path or their answers, as a build with a bug would."""

    def __init__(self, path, sent=lambda body: body, got=lambda text: text, status=None):
        super().__init__()
        self.path, self.sent, self.got, self.status = path, sent, got, status

    def handle_request(self, request):
        if request.url.path != self.path:
            return super().handle_request(request)
        body = self.sent(json.loads(request.content))
        reply = super().handle_request(httpx.Request("POST", request.url, json=body))
        kind = {"Content-Type": reply.headers["Content-Type"]}
        text = self.got(reply.read().decode())
        return httpx.Response(self.status or reply.status_code, headers=kind, text=text)


def without_system_messages(body):
    return body | {"messages": [each for each in body["messages"] if each["role"] != "system"]}


def test_a_fault_of_one_api_is_laid_at_that_api(server):
    chat, messages, responses = PATHS
    faults = [
        (Faulty(chat, sent=lambda body: body | {"response_format": {}}), "schema-ignored"),
        (Faulty(chat, got=lambda text: text + 'data: {"error": {}}\n\n'), "request-refused"),
        (Faulty(chat, got=lambda text: text.replace('Oslo\\"', "Oslo")), "tool-call-unparsed"),
        (Faulty(messages, sent=without_system_messages), "system-message-lost"),
        (Faulty(messages, got=lambda text: text.replace('"tool_use"', '"text"')), "api-broken"),
        (Faulty(responses, got=lambda text: text.replace(".completed", ".x")), "api-broken"),
        (Faulty(responses, status=404), "api-broken"),
    ]
    with server() as client:
        for fault, cause in faults:
            client.http = httpx.Client(base_url=client.url, transport=fault, trust_env=False)
            failure = failure_of(client)
            assert failure.cause == cause and fault.path in failure.message


@pytest.mark.parametrize(
    "build", [llama.november, pytest.param(llama.b9222, marks=pytest.mark.slow)]
)
def test_a_model_that_never_stops_thinking_is_proven_in_few_tokens(tmp_path, build):
    text = mend(llama.template(QWEN35).read_text()).text
    always = text.replace("enable_thinking is defined and enable_thinking is false", "false")
    model = scripted.write(tmp_path / "model.gguf", agent(xml_call), always, thinks=True)
    with serving(build(), model, "-c", 4096, "-t", 1, "--metrics") as client:
        assert agent_probes.prove_agent(client, Reporter())
        generated = read_load(client, may_sleep=False).tokens_generated
    assert 200 < generated < 500


@pytest.mark.parametrize(("template", "drops"), [(QWEN, False), (QWEN35, True)])
def test_a_template_that_drops_earlier_thinking_is_noticed(server, template, drops):
    with server(template=template) as client:
        assert agent_probes.drops_thinking(client) == drops


def test_a_profiles_own_probe_can_ask_for_a_call(server):
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"name": "get_weather", "parameters": city}]
    probe = Probe(kind="tool", prompt="The weather in Oslo?", expect="OSLO", tools=tools)
    with server() as client:
        answer = agent_probes.prove_tool(client, probe)
        assert (answer.answer, answer.proves) == ('get_weather({"city": "Oslo"})', "tools")
        with pytest.raises(Failure) as caught:
            agent_probes.prove_tool(client, probe.model_copy(update={"expect": "Rome"}))
        assert caught.value.cause == "wrong-answer"
