"""What coding agents send: tools, their results, late instructions, schemas and long talks.

The template is judged by the prompt that it makes, and the parser by a call that the grammar
forces. What fails after those two is the model's own weakness.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llamadeploy.errors import Failure
from llamadeploy.report import Reporter
from llamadeploy.server.chat_apis import (
    Api,
    Call,
    ChatCompletions,
    Messages,
    Reply,
    Request,
    Responses,
)
from llamadeploy.server.client import Client, Refused
from llamadeploy.server.probes import Answer, Probe, Tool

_SYSTEM = "You are a helpful assistant. Use a tool when you need one, and keep answers short."
_CITY, _DEGREES = "Oslo", "17"
_QUESTION = f"What is the weather in {_CITY} right now?"
_RESULT = f"The temperature in {_CITY} is {_DEGREES} degrees."
_LATE, _FOLLOW_UP = "Now tell the user the temperature, in plain English.", "Is that warm?"
_SAMPLE_ANSWER = Reply("It is mild.")
_CACHE_TRIES = 3  # another client may take the slot between two of our requests


def _object_of(name: str, **kind: Any) -> dict[str, Any]:
    properties = {name: {"type": "string", **kind}}
    closed = {"required": [name], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_WEATHER = Tool(
    name="get_weather",
    description="Get the current weather in a city.",
    parameters=_object_of("city", description="The name of the city."),
)
_SKIES = ["clear", "cloudy"]
_SCHEMA = _object_of("sky", enum=_SKIES)
_REPORT = Tool(name="report_sky", description="Report how the sky looks.", parameters=_SCHEMA)

_OWN_TEMPLATE = "Give the model's own tool-calling template as `chat_template_file`"
_OTHER_BUILD = "try another llama.cpp with --llama-ref"


def prove_agent(client: Client, reporter: Reporter) -> list[Answer]:
    chat = ChatCompletions(client)
    _require_template(chat, reporter)
    answers = []
    for api in (chat, Messages(client), Responses(client)):
        reporter.step(f"Acting as an agent on {api.path}")
        answers += _converse(api, reporter)
        answers += _prove_schema(api, reporter)
    return answers


def prove_tool(client: Client, probe: Probe) -> Answer:
    """A profile's own question, which the model must answer with a call."""
    api = ChatCompletions(client)
    request = Request("", [api.said("user", probe.prompt)], probe.tools)
    _require_tools_shown(api, request)
    calls = ", ".join(map(str, _get_call(api, request).calls))
    if probe.expect.casefold() not in calls.casefold():
        raise Failure(
            "wrong-answer",
            f"The model answered {probe.prompt!r:.80} with no call that holds {probe.expect!r}.",
            "Check the model file, and that the profile's `probes` suit this model.",
            [f"It called: {calls[:200]}"],
        )
    return Answer(question=probe.prompt, answer=calls, proves="tools")


def drops_thinking(client: Client) -> bool:
    """Whether the template shows a turn's thinking, and drops it once the user speaks again."""
    api, thought = ChatCompletions(client), "The tool will know."
    turn = _sample_turn(api, thought)
    later = _followed_up(api, turn, _SAMPLE_ANSWER)
    with suppress(Refused):
        return thought in api.prompt(turn) and thought not in api.prompt(later)
    return False


def _require_template(api: ChatCompletions, reporter: Reporter) -> None:
    turn = _sample_turn(api)
    _require_tools_shown(api, replace(turn, items=turn.items[:1]))
    if (lost := _lost_from(api, turn, _RESULT)) is not None:
        message = "The chat template does not pass a tool's result on to the model."
        raise Failure("tool-result-lost", message, f"{_OWN_TEMPLATE}.", lost)
    for _, request in _late_messages(api, turn, _SAMPLE_ANSWER):
        if (lost := _lost_from(api, request, _LATE)) is not None:
            raise _late_message_lost("The chat template", lost)
        if _RESULT in api.prompt(request).partition(_LATE)[2]:
            reporter.warn(
                "The chat template moves a late system message to the front, so the whole "
                "conversation is read again after each. One that is in `extra_args` is not mended."
            )


def _require_tools_shown(api: ChatCompletions, request: Request) -> None:
    if (lost := _lost_from(api, request, request.tools[0].name)) is not None:
        raise Failure(
            "template-lacks-tools",
            "The chat template does not show tools to the model, so it can call none.",
            f"{_OWN_TEMPLATE}, if it has one, and leave `jinja` on. Or use a model made for tools.",
            lost,
        )


def _lost_from(api: ChatCompletions, request: Request, text: str) -> Sequence[str] | None:
    """None if the text reaches the prompt. Otherwise the server's words, if it refused."""
    try:
        return None if text in api.prompt(request) else ()
    except Refused as refused:
        if refused.status not in (400, 500):
            raise
        return refused.evidence


def _converse(api: Api, reporter: Reporter) -> list[Answer]:
    first = Request(_SYSTEM, [api.said("user", _QUESTION)], [_WEATHER])
    called = _get_call(api, first)
    call = called.calls[0]
    if _CITY.casefold() not in str(json.loads(call.arguments).get("city")).casefold():
        raise _weak(api, f"called {call!s:.100} when it was asked about {_CITY}", called)
    results = [api.result(each, _RESULT) for each in called.calls]
    second = replace(first, items=[*first.items, *api.replied(called), *results])
    answered = api.ask(second)
    cached = _require_cache(api, (first, second), called.prompt_tokens, answered.cached_tokens)
    reuse = f"It reused {cached} of {answered.prompt_tokens} tokens."
    if _DEGREES not in answered.text:
        answered = api.ask(replace(second, items=[*second.items, api.said(api.system_role, _LATE)]))
        if _DEGREES not in answered.text:
            raise _weak(api, "did not use the tool's result in its answer", answered)
        reporter.warn(f"On {api.path} the model used a tool's result only when it was told to.")
    _require_late_message(api, second, replace(answered, calls=[]))
    answers = [
        Answer(question=f"{api.path}: {_QUESTION}", answer=str(call), proves="tools"),
        Answer(question=f"{api.path}: {_RESULT}", answer=answered.text.strip(), proves="tools"),
    ]
    if cached < called.prompt_tokens / 2:
        reporter.warn(f"On {api.path}, other clients kept the prompt cache from being judged.")
        return answers
    question = f"{api.path}: Is a second turn cached?"
    return [*answers, Answer(question=question, answer=reuse, proves="agent")]


def _get_call(api: Api, request: Request) -> Reply:
    """A reply with a well-formed call, or else the reason why there is none."""
    reply = api.ask(request)
    if reply.calls and not reply.cut_off:
        _require_parsed(api, request, reply)
        return reply
    if not reply.cut_off and any(f'"{tool.name}"' in reply.text for tool in request.tools):
        raise _unparsed(api, "The model wrote a call, and it came back as text", reply)
    if not request.must_call:
        _get_call(api, replace(request, must_call=True))
        raise _weak(api, "calls a tool only when it is forced to", reply)
    if reply.cut_off:  # the grammar kept it from ending without a call
        raise _weak(api, "went on and on, and finished no call", reply)
    raise _unparsed(api, "A call was required, and the answer was prose", reply)


def _require_parsed(api: Api, request: Request, reply: Reply) -> None:
    names = [tool.name for tool in request.tools]
    for call in reply.calls:
        if not (call.id and call.name in names and isinstance(_json(call.arguments), dict)):
            raise _unparsed(api, "A call came back with no id, a wrong name or bad JSON", reply)


def _require_cache(api: Api, turns: tuple[Request, Request], shared: int, cached: int) -> int:
    """The tokens that the second turn reused, which must be most of the `shared` ones."""
    for _ in range(_CACHE_TRIES - 1):
        if cached < shared / 2:
            cached = [api.send(turn, 1) for turn in turns][-1].cached_tokens
    if cached < shared / 2 and not api.client.requests_in_flight():
        raise Failure(
            "cache-not-reused",
            f"On {api.path}, a second turn reused {cached} of the first one's {shared} tokens, "
            "so an agent would wait for its whole conversation to be read at every step.",
            "Take --no-cache-prompt out of `extra_args`. A hybrid or sliding-window model needs "
            f"`context_checkpoints` above 0. Otherwise {_OTHER_BUILD}.",
        )
    return cached


def _require_late_message(api: Api, turn: Request, answer: Reply) -> None:
    """Count the prompt's tokens, since whether a model obeys says little of what it was sent."""
    for without, with_one in _late_messages(api, turn, answer):
        before = api.send(without, 1).prompt_tokens
        try:
            after = api.send(with_one, 1).prompt_tokens
        except Refused as refused:
            raise _late_message_lost(api.path, refused.evidence) from refused
        if after <= before:
            raise _late_message_lost(api.path, ())


def _prove_schema(api: Api, reporter: Reporter) -> list[Answer]:
    question = "The sky is cloudy. Report how the sky looks."
    request = Request(_SYSTEM, [api.said("user", question)])
    if isinstance(api, Messages):
        text = _get_call(api, replace(request, tools=[_REPORT], must_call=True)).calls[0].arguments
    else:
        text = api.ask(replace(request, schema=_SCHEMA)).text
    if _json(text) in [{"sky": sky} for sky in _SKIES]:
        return [Answer(question=f"{api.path}: {question}", answer=text.strip(), proves="agent")]
    message = f"An answer on {api.path} did not keep to its JSON schema."
    if isinstance(api, Responses):  # older builds have no `text.format`, and agents work on them
        reporter.warn(f"{message} Only `codex exec --output-schema` needs that: {_OTHER_BUILD}.")
        return []
    fix = f"{_OWN_TEMPLATE}, or {_OTHER_BUILD}."
    raise Failure("schema-ignored", message, fix, [f"It said: {text[:200]!r}"])


def _sample_turn(api: Api, thinking: str = "") -> Request:
    """A question, a call and its result, as they would be if all went well."""
    call = Call("call00001", _WEATHER.name, json.dumps({"city": _CITY}))  # Mistral's ids have 9
    called = api.replied(Reply(thinking=thinking, calls=[call]))
    items = [api.said("user", _QUESTION), *called, api.result(call, _RESULT)]
    return Request(_SYSTEM, items, [_WEATHER])


def _followed_up(api: Api, turn: Request, answer: Reply) -> Request:
    return replace(turn, items=[*turn.items, *api.replied(answer), api.said("user", _FOLLOW_UP)])


def _late_messages(api: Api, turn: Request, answer: Reply) -> Iterator[tuple[Request, Request]]:
    """Requests without and with one: after a turn like Claude Code, and at the start like Codex."""
    late = api.said(api.system_role, _LATE)
    for request in (_followed_up(api, turn, answer), replace(turn, items=turn.items[:1])):
        yield request, replace(request, items=[*request.items[:-1], late, request.items[-1]])


def _json(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return None


def _late_message_lost(by: str, refusal: Sequence[str]) -> Failure:
    return Failure(
        "system-message-lost",
        f"{by} {'refuses' if refusal else 'drops'} a system message that is not the first "
        "message. Claude Code and Codex send those.",
        "Give a template that takes them as `chat_template_file`. One that is given in "
        "`extra_args` or `env` is not mended.",
        refusal,
    )


def _unparsed(api: Api, what: str, reply: Reply) -> Failure:
    message = f"{what}, on {api.path}. The template or llama.cpp's parser does not suit the model."
    return Failure(
        "tool-call-unparsed", message, f"{_OWN_TEMPLATE}, or {_OTHER_BUILD}.", _of(reply)
    )


def _weak(api: Api, what: str, reply: Reply) -> Failure:
    return Failure(
        "model-too-weak",
        f"On {api.path} the model {what}. Its template is sound, so it is too weak for tools.",
        "Use a larger model or quant that is trained for tools, with an f16 or q8_0 cache.",
        _of(reply),
    )


def _of(reply: Reply) -> list[str]:
    return [f"It said: {reply.text[:200]!r}", *(f"It called: {c!s:.200}" for c in reply.calls[:3])]
