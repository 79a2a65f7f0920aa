"""One conversation in the three APIs that agents speak, each streamed as their clients do."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from llamadeploy.errors import Failure
from llamadeploy.server.client import Client, Refused
from llamadeploy.server.probes import NO_SAMPLERS, THINKING_TOKENS, Tool, is_gibberish

Item = dict[str, Any]  # of a conversation, in one API's form

_REPLY_TOKENS = 160  # for a call, and a few sentences that announce it
_THOUGHT_TOKENS = 48  # for a model whose thinking can't be turned off
_STEADY = {"temperature": 0, **NO_SAMPLERS, "chat_template_kwargs": {"enable_thinking": False}}


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass
class Reply:
    text: str = ""
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)
    prompt_tokens: int = 0  # the cached ones among them
    cached_tokens: int = 0
    tokens: int = 0
    cut_off: bool = False


@dataclass(frozen=True)
class Request:
    system: str
    items: Sequence[Item]
    tools: Sequence[Tool] = ()
    must_call: bool = False
    schema: dict[str, Any] | None = None


class Api(ABC):
    path: ClassVar[str]
    system_role: ClassVar[str] = "system"  # of an instruction in mid-conversation

    def __init__(self, client: Client) -> None:
        self.client = client

    def ask(self, request: Request) -> Reply:
        reply = self.send(request, _REPLY_TOKENS + _THOUGHT_TOKENS)
        # llama.cpp can't end every model's thinking at the budget.
        if reply.cut_off and reply.thinking and not is_gibberish(reply.thinking):
            reply = self.send(request, THINKING_TOKENS)
        return reply

    def send(self, request: Request, tokens: int) -> Reply:
        body = {**self._body(request, tokens), **_STEADY, "stream": True}
        try:
            reply = self._read(self.client.stream(self.path, body))
        except Refused as refused:
            if refused.status != 404:
                raise
            raise self._broken("The server has no", refused.evidence) from refused
        except (LookupError, TypeError, AttributeError) as error:
            raise self._broken("A client could not read the events of", [repr(error)]) from error
        if not reply.tokens:
            raise self._broken("The last event is missing from the stream of", [])
        reply.cut_off = reply.tokens >= tokens
        return reply

    def said(self, role: str, text: str) -> Item:
        return {"role": role, "content": text}

    @abstractmethod
    def replied(self, reply: Reply) -> list[Item]: ...

    @abstractmethod
    def result(self, call: Call, text: str) -> Item: ...

    @abstractmethod
    def _body(self, request: Request, tokens: int) -> dict[str, Any]: ...

    @abstractmethod
    def _read(self, events: Iterable[Any]) -> Reply: ...

    def _broken(self, what: str, evidence: Sequence[str]) -> Failure:
        fix = "That is a fault of this llama.cpp build; try another with --llama-ref."
        return Failure("api-broken", f"{what} {self.path}.", fix, evidence)


class ChatCompletions(Api):
    """OpenAI's, which OpenCode, Cline, Continue and Aider use."""

    path = "/v1/chat/completions"

    def replied(self, reply: Reply) -> list[Item]:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in reply.calls
        ]
        more = _given(reasoning_content=reply.thinking, tool_calls=calls)
        return [self.said("assistant", reply.text) | more]

    def result(self, call: Call, text: str) -> Item:
        return self.said("tool", text) | {"tool_call_id": call.id}

    def prompt(self, request: Request) -> str:
        """What the chat template makes of a request. It generates nothing."""
        return str(self.client.post("/apply-template", self._body(request, 1) | _STEADY)["prompt"])

    def _body(self, request: Request, tokens: int) -> dict[str, Any]:
        schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.schema}}
        system = [self.said("system", request.system)] if request.system else []
        return _given(
            messages=[*system, *request.items],
            tools=[{"type": "function", "function": tool.model_dump()} for tool in request.tools],
            tool_choice=request.must_call and "required",
            response_format=request.schema and schema,
            max_tokens=tokens,
            thinking_budget_tokens=_THOUGHT_TOKENS,
            stream_options={"include_usage": True},
        )

    def _read(self, events: Iterable[Any]) -> Reply:
        reply, calls = Reply(), dict[int, Call]()
        for event in events:
            for delta in (choice["delta"] for choice in event["choices"]):
                reply.text += delta.get("content") or ""
                reply.thinking += delta.get("reasoning_content") or ""
                for part in delta.get("tool_calls") or ():
                    call = calls.setdefault(part["index"], Call())
                    call.id = part.get("id") or call.id
                    call.name += part["function"].get("name", "")
                    call.arguments += part["function"].get("arguments", "")
            if usage := event.get("usage"):
                reply.prompt_tokens = usage["prompt_tokens"]
                reply.tokens = usage["completion_tokens"]
                reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        reply.calls = list(calls.values())
        return reply


class Messages(Api):
    """Anthropic's, which Claude Code uses. Its clients get a schema by a call that must be made."""

    path = "/v1/messages"

    def replied(self, reply: Reply) -> list[Item]:
        thinking = {"type": "thinking", "thinking": reply.thinking, "signature": ""}
        blocks: list[Item] = [thinking] if reply.thinking else []
        blocks += [{"type": "text", "text": reply.text}] if reply.text else []
        blocks += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(c.arguments)}
            for c in reply.calls
        ]
        return [{"role": "assistant", "content": blocks}]

    def result(self, call: Call, text: str) -> Item:
        block = {"type": "tool_result", "tool_use_id": call.id, "content": text}
        return {"role": "user", "content": [block]}

    def _body(self, request: Request, tokens: int) -> dict[str, Any]:
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        return _given(
            system=request.system,
            messages=list(request.items),
            tools=tools,
            tool_choice=request.must_call and {"type": "any"},
            max_tokens=tokens,
            thinking={"type": "enabled", "budget_tokens": _THOUGHT_TOKENS},
            extra_params=NO_SAMPLERS,
        )

    def _read(self, events: Iterable[Any]) -> Reply:
        reply, calls = Reply(), dict[int, Call]()
        for event in events:
            match event["type"]:
                case "message_start":
                    usage = event["message"]["usage"]
                    reply.cached_tokens = usage["cache_read_input_tokens"]
                    reply.prompt_tokens = usage["input_tokens"] + reply.cached_tokens
                case "content_block_start" if event["content_block"]["type"] == "tool_use":
                    block = event["content_block"]
                    calls[event["index"]] = Call(block["id"], block["name"])
                case "content_block_delta" if "partial_json" in event["delta"]:
                    calls[event["index"]].arguments += event["delta"]["partial_json"]
                case "content_block_delta":
                    reply.text += event["delta"].get("text", "")
                    reply.thinking += event["delta"].get("thinking", "")
                case "message_delta":
                    reply.tokens = event["usage"]["output_tokens"]
        reply.calls = list(calls.values())
        return reply


class Responses(Api):
    """OpenAI's newer one, which Codex uses."""

    path = "/v1/responses"
    system_role = "developer"

    def replied(self, reply: Reply) -> list[Item]:
        thought = [{"type": "reasoning_text", "text": reply.thinking}]
        text = [{"type": "output_text", "text": reply.text}]
        items: list[Item] = []
        items += [{"type": "reasoning", "summary": [], "content": thought}] * bool(reply.thinking)
        items += [{"type": "message", "role": "assistant", "content": text}] * bool(reply.text)
        return items + [
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
            for c in reply.calls
        ]

    def result(self, call: Call, text: str) -> Item:
        return {"type": "function_call_output", "call_id": call.id, "output": text}

    def _body(self, request: Request, tokens: int) -> dict[str, Any]:
        schema = {"type": "json_schema", "name": "reply", "schema": request.schema}
        return _given(
            instructions=request.system,
            input=list(request.items),
            tools=[{"type": "function", **tool.model_dump()} for tool in request.tools],
            tool_choice=request.must_call and "required",
            text=request.schema and {"format": schema},
            max_output_tokens=tokens,
            thinking_budget_tokens=_THOUGHT_TOKENS,
        )

    def _read(self, events: Iterable[Any]) -> Reply:
        reply = Reply()
        for event in events:
            match event["type"]:
                case "response.output_text.delta":
                    reply.text += event["delta"]
                case "response.reasoning_text.delta":
                    reply.thinking += event["delta"]
                case "response.output_item.done" if event["item"]["type"] == "function_call":
                    item = event["item"]
                    reply.calls.append(Call(item["call_id"], item["name"], item["arguments"]))
                case "response.completed" | "response.incomplete":
                    usage = event["response"]["usage"]
                    reply.prompt_tokens = usage["input_tokens"]
                    reply.tokens = usage["output_tokens"]
                    reply.cached_tokens = usage["input_tokens_details"]["cached_tokens"]
        return reply


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
