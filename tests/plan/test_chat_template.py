"""Mending chat templates, judged by llama-server's own engine on those in llama.cpp's source."""

import pytest
from rig import llama, scripted
from rig.servers import serving

from llamadeploy.plan.chat_template import mend
from llamadeploy.server.client import Refused

TOOL = {
    "name": "search",
    "description": "Search the code.",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string", "description": "."}},
    },
}
CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "search", "arguments": "{}"}}
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [
    {"role": "user", "content": "Where is main?"},
    {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "found in app.py", "tool_call_id": CALL["id"]},
    {"role": "assistant", "content": "In one file.", "reasoning_content": "Say so."},
    {"role": "user", "content": [{"type": "text", "text": "Rename it, «please»."}]},
]
TALK = [TURNS[0], *TURNS[3:]]
ORDINARY = [
    [*opening, *rest]
    for opening in ([], [SYSTEM])
    for rest in (TURNS[:1], TURNS[:3], TURNS, TALK, TALK[:2])
]
NOTE = "The user left for lunch"
LATE = [
    {"role": "system", "content": NOTE},
    {"role": "developer", "content": [{"type": "text", "text": NOTE}]},
]
# Each conversation, and a place in it.
PLACES = [(TALK, 1), (TALK, 2), (TALK, 3), ([SYSTEM, *TURNS], 4), ([SYSTEM, *TALK], 1)]


def prompts(build, folder, text):
    """What the server makes of the ordinary conversations, and whether it keeps late messages."""
    model = scripted.write(folder / "model.gguf", scripted.agent(), text)
    with serving(build(), model, "-c", 256, "-t", 1) as client:

        def prompt(messages, tools):
            offered = {"tools": [{"type": "function", "function": TOOL}]} if tools else {}
            try:
                return client.post("/apply-template", {"messages": messages, **offered})["prompt"]
            except Refused:
                return None

        caps = client.get("/props")["chat_template_caps"]
        faults = []
        for messages, place in PLACES:
            tools, before = TURNS[1] in messages, messages[place - 1]["content"]
            before = before if isinstance(before, str) else before[0]["text"]
            if messages[0] is SYSTEM and not caps["supports_system_role"]:
                continue
            for late in LATE if before in (prompt(messages, tools) or "") else ():
                found = prompt([*messages[:place], late, *messages[place:]], tools) or ""
                if NOTE not in (
                    found if messages[place - 1] is SYSTEM else found.partition(before)[2]
                ):
                    faults.append((late["role"], place))
        return [caps, *(prompt(each, tools) for each in ORDINARY for tools in (0, 1))], faults


def assert_mended(build, folder, text):
    before, faults = prompts(build, folder, text)
    assert faults and any(before[1:])
    assert prompts(build, folder, mend(text).text) == (before, [])


@pytest.mark.parametrize(
    "build", [llama.november, pytest.param(llama.b9222, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Mistral-Small-3.2-24B-Instruct-2506"])
def test_a_template_that_refuses_is_mended(tmp_path, build, name):
    assert_mended(build, tmp_path, llama.template(name).read_text())


@pytest.mark.slow
def test_every_template_with_the_fault_is_mended_and_no_other_is_touched(tmp_path, subtests):
    for path in sorted(llama.template("any").parent.glob("*.jinja")):
        with subtests.test(path.stem):
            if mend(text := path.read_text()):
                assert_mended(llama.november, tmp_path, text)
            elif not path.stem.endswith(("-tts", "translategemma-4b-it")):  # which hold no talk
                assert prompts(llama.november, tmp_path, text)[1] == []


def test_qwens_changes_by_one_line_and_gives_the_message_a_system_turn():
    text = llama.template("Qwen3.5-4B").read_text()
    mended = mend(text)
    pairs = zip(text.splitlines(), mended.text.splitlines(), strict=True)
    ((old, new),) = [(old, new) for old, new in pairs if old != new]
    assert "must be at the beginning" in old and r'"<|im_start|>system\n"' in new
    assert "refuses a system message" in str(mended)
    assert mend(mended.text) is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{% if",
        "{{ raise_exception('never') }}",
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    ],
)
def test_one_that_is_sound_or_makes_no_sense_is_left_alone(text):
    assert mend(text) is None
