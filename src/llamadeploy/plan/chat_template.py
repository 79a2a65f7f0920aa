"""Mending a chat template that has no place for a system message in mid-conversation.

Each mend is tried by rendering, and kept only if it changes no ordinary conversation. Jinja2
renders here, as it does for the template's authors; the proof then tries llama.cpp's own engine.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment

from llamadeploy.profile.schema import Profile
from llamadeploy.support import paths
from llamadeploy.weights.header import Header

Message = dict[str, Any]

_REFUSAL = re.compile(r"raise_exception\((?:[^()\n]|\([^()\n]*\))*\)")
_CHOSEN_BY_HAND = re.compile(r"(--|LLAMA_ARG_)(chat.template(.file)?|no.jinja)", re.IGNORECASE)
_GENERATION_TAG = re.compile(r"(?<=\{%)([-+]?\s*(?:end)?)generation\b")  # marks text for training
_CALL = {"name": "look", "arguments": {"path": "a.txt"}}
_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "File"}}}
_TOOL = {"name": "look", "description": "Read a file.", "parameters": _PARAMETERS}


def _said(role: str, content: str, **more: Any) -> Message:
    thought = {"reasoning_content": "Thought"} if role == "assistant" else {}
    return {"role": role, "content": content, **thought, **more}


_SYSTEM, _LATE = _said("system", "Opening-instruction"), _said("system", "Late-instruction")
_TALK = [_said("user", "Question-1"), _said("assistant", "Answer-1"), _said("user", "Question-2")]
_STEP = [
    _said("assistant", "", tool_calls=[{"id": "call00001", "type": "function", "function": _CALL}]),
    _said("tool", "Result-1", tool_call_id="call00001"),
]
_ORDINARY = [
    [*opening, *rest]
    for opening in ([], [_SYSTEM])
    for rest in (_TALK[:1], _TALK, [*_TALK, *_STEP], [_TALK[0], *_STEP, *_TALK[1:]])
]


@dataclass(frozen=True)
class Mended:
    text: str
    fault: str  # what the template did with such a message
    remedy: str  # what is done with it now

    def __str__(self) -> str:
        return (
            f"The chat template {self.fault} a system message in mid-conversation, which agents "
            f"send. This deployment uses a mended copy, which {self.remedy}."
        )


def mend_for(profile: Profile, header: Header | None) -> Mended | None:
    """The template that a profile needs in place of its own or its model's, if it is for agents."""
    by_hand = any(map(_CHOSEN_BY_HAND.fullmatch, (*profile.extra_args, *profile.env)))
    if profile.purpose != "agent" or profile.jinja is False or by_hand:
        return None
    if file := profile.chat_template_file:
        with suppress(OSError, UnicodeDecodeError):  # which are reported where it is used
            return mend(file.read_bytes().decode())
        return None
    return mend(header.chat_template) if header and header.chat_template else None


def mend(text: str) -> Mended | None:
    """The template with the smallest change that works. None if it needs none, or none works."""
    original = _Template(text)
    if not (fault := original.fault()):
        return None
    before = original.ordinary()
    for changed, remedy in _mends(original):
        trial = _Template(changed)
        if not trial.fault() and trial.ordinary() == before:
            return Mended(changed, fault, remedy)
    return None


def _mends(original: "_Template") -> Iterator[tuple[str, str]]:
    text = original.text
    if turn := _system_turn(original):
        for found in _REFUSAL.finditer(text):
            instead = f"(({turn}) if message.role == 'system' else {found[0]})"
            yield text[: found.start()] + instead + text[found.end() :], "renders it in its place"
    prelude = paths.shipped_dir() / "templates" / "late-system-messages.jinja"
    joined = prelude.read_text(encoding="utf-8").rstrip() + text
    yield joined, "keeps it in its place, as part of the turn beside it"


def _system_turn(template: "_Template") -> str | None:
    """An expression for `message` in the markup that the template gives a first system message."""
    with_one, without = template.render([_SYSTEM, _TALK[0]]), template.render(_TALK[:1])
    if not (with_one and without and with_one.endswith(without)):
        return None
    start, found, end = with_one.removesuffix(without).partition(_SYSTEM["content"])
    parts = "message.content | map(attribute='text') | join('\\n')"
    content = f"(message.content if message.content is string else {parts})"
    opening, closing = (json.dumps(markup, ensure_ascii=False) for markup in (start, end))
    return f"{opening} ~ {content} ~ {closing}" if found else None


class _Template:
    """A stranger's template, in Jinja's sandbox, with what Transformers gives it."""

    def __init__(self, text: str) -> None:
        self.text = text
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, *_, **__: json.dumps(value, default=list)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": str}
        try:
            self._compiled = environment.from_string(_GENERATION_TAG.sub(r"\1with", text))
        except (TemplateError, RecursionError, SyntaxError):
            self._compiled = environment.from_string("")

    def render(self, messages: Sequence[Message], *, tools: bool = False) -> str | None:
        """The prompt, or None if the template refuses."""
        offered = {"tools": [{"type": "function", "function": _TOOL}]} if tools else {}
        given = json.loads(json.dumps({"messages": messages, **offered}))  # which it may change
        try:
            return self._compiled.render(
                given, add_generation_prompt=True, bos_token="", eos_token="</s>"
            )
        except Exception:  # it is a program, and can fail in any way
            return None

    def ordinary(self) -> list[str | None]:
        return [self.render(each, tools=tools) for each in _ORDINARY for tools in (False, True)]

    def fault(self) -> str | None:
        """What it does wrong with a system message, at any point where one may come."""
        for messages in _ORDINARY:
            tools = _STEP[0] in messages
            if not (plain := self.render(messages, tools=tools)):
                continue
            for place in range(1, len(messages) + 1):
                # Not between a call and its result, nor after a message that it leaves out anyway.
                if messages[place - 1] is _STEP[0] or messages[place - 1]["content"] not in plain:
                    continue
                prompt = self.render([*messages[:place], _LATE, *messages[place:]], tools=tools)
                if prompt is None:
                    return "refuses"
                earlier, found, _ = prompt.partition(_LATE["content"])
                if not found:
                    return "drops"
                said = [m["content"] for m in messages[:place] if m is not _SYSTEM]
                if any(text in plain and text not in earlier for text in said):
                    return "moves"
        return None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
