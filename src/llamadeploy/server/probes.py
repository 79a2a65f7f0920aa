"""Questions with known answers. A server is proven when it gets them right."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from llamadeploy import causes
from llamadeploy.errors import Failure
from llamadeploy.server import samples
from llamadeploy.server.client import Client, Refused, slot_context

_CAPITALS = {"France": "Paris", "Japan": "Tokyo"}
_COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}  # not white: a blind model guesses that
ANSWER_TOKENS, THINKING_TOKENS, _SPEED_TOKENS = 64, 4096, 32
_FILL_TOKENS, _FILL_SPARE = 8, 16  # to generate, and to leave for special tokens and a draft
_SLOWEST_TOK_S = 5
# At temperature 0 a server's default penalties would still change which token is the likeliest.
NO_SAMPLERS = {"samplers": ["top_k"], "top_k": 1}
GREEDY: dict[str, Any] = {"temperature": 0, "cache_prompt": False, **NO_SAMPLERS}
# A request can't turn the server's own grammar off, only bring another.
ANY_TEXT = {"grammar": "root ::= .*"}
_ENDLESS_TEXT = {"grammar": r'root ::= .* "\U0010FFFF"'}  # as `ignore_eos` is refused with one
# The error that comes in place of an answer that is not even UTF-8, in older and newer words.
_UNPARSED = re.compile("Failed to parse input|output that does not match the expected")
_CHECK_THE_MODEL = "Check the model file and the chat template, or try another quant or build."


class Tool(BaseModel):
    """A function that the model may call."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, JsonValue] = {"type": "object", "properties": {}}  # a JSON schema


class Probe(BaseModel):
    """A question of the profile's own."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    kind: Literal["chat", "completion", "tool", "embedding", "rerank"] = "chat"
    """`completion` suits base models, which have no chat template."""
    prompt: str = Field(min_length=1)
    """What to send."""
    expect: str = Field(min_length=1)
    """Text that the answer or call must hold, in any case. With `unlike`, the text that suits."""
    unlike: str | None = None
    """For `embedding` and `rerank`: a text that must suit the prompt less well than `expect`."""
    image: Path | None = None
    """For `chat`: an image file to send with the prompt."""
    tools: tuple[Tool, ...] = ()
    """For `tool`: functions, each with a `name`, a `description` and a schema of `parameters`."""

    @model_validator(mode="after")
    def _fits_kind(self) -> "Probe":
        if (self.kind in ("embedding", "rerank")) != bool(self.unlike):
            raise ValueError("needs `unlike` if its kind is embedding or rerank, and only then")
        if (self.kind == "tool") != bool(self.tools):
            raise ValueError("needs `tools` if its kind is tool, and only then")
        if self.image and self.kind != "chat":
            raise ValueError("can have an `image` only if its kind is chat")
        return self


Capability = Literal["chat", "completion", "vision", "tools", "agent", "embeddings", "rerank"]


class Answer(BaseModel, frozen=True):
    question: str
    answer: str
    proves: Capability | None = None


def prove_text(client: Client, context: int) -> list[Answer]:
    answers = []
    # Or a careful model would answer that the text does not say.
    preamble = f"{samples.long_preamble(context)}\n\nNow a general knowledge question. ".lstrip()
    for country, capital in _CAPITALS.items():
        question = f"What is the capital of {country}?"
        answer = _chat(client, preamble + question, free=True)
        if not _says(answer, capital):
            raise Failure(
                "gibberish-output",
                f"The model did not answer {question!r} with {capital}.",
                f"{_CHECK_THE_MODEL} A base or non-English model needs `probes` of its own.",
                [f"It said: {answer[:200]!r}"],
            )
        answers.append(Answer(question=question, answer=answer, proves="chat"))
        preamble = ""  # once is enough, and short prompts take other kernels
    return answers


def prove_vision(client: Client) -> list[Answer]:
    """Ask about two images in a row: some builds get the first right and corrupt the second."""
    answers: list[Answer] = []
    question = "What color is this image? Answer in one word."
    for name, colour in _COLOURS.items():
        try:
            answer = _chat(client, question, samples.solid_png(colour), free=True)
        except Failure as failure:
            if failure.cause != causes.REQUEST_REFUSED or answers:
                raise
            raise _wrong_mmproj("The server refused an image.", failure.evidence) from failure
        if not _says(answer, name) or any(_says(answer, c) for c in _COLOURS if c != name):
            said = [f"It said: {answer[:200]!r}"]
            if answers and is_gibberish(answer):
                raise Failure(
                    "gibberish-output",
                    "The model saw the first image, then answered the second with garbage.",
                    "That is a fault of this llama.cpp build; try another with --llama-ref.",
                    said,
                )
            raise _wrong_mmproj(f"The model did not see that an image is {name}.", said)
        asked = f"What color is this ({name}) image?"
        answers.append(Answer(question=asked, answer=answer, proves="vision"))
    return answers


def prove_custom(client: Client, probe: Probe) -> Answer:
    """A profile's own question, which the model must answer in words."""
    proves: Capability = "vision" if probe.image else "chat"
    if probe.kind == "completion":
        proves = "completion"
        body = {"prompt": probe.prompt, "n_predict": ANSWER_TOKENS, **GREEDY}
        answer = _generate(client, "/completion", body)["content"]
    else:
        answer = _chat(client, probe.prompt, probe.image.read_bytes() if probe.image else None)
    # Damaged weights may give only control tokens, which have no text.
    garbage = is_gibberish(answer) or not answer
    if probe.expect.casefold() not in answer.casefold() or (garbage and probe.kind == "chat"):
        raise Failure(
            "gibberish-output" if garbage else "wrong-answer",
            f"The model did not answer {probe.prompt!r:.80} with {probe.expect!r}.",
            "Check the model file, and that the profile's `probes` suit this model.",
            [f"It said: {answer[:200]!r}"],
        )
    return Answer(question=probe.prompt, answer=answer, proves=proves)


def fill_context(client: Client, *, shared: bool) -> Answer:
    """Fill every slot at once, or just one if they are all `shared` views of one cache.

    Start-up reserves memory for the usual case; the last tokens take more.
    """
    props = client.get("/props")
    length = slot_context(props) - _FILL_TOKENS - _FILL_SPARE
    slots = 1 if shared else props["total_slots"]
    tokens = filler(client, length + slots)

    def fill(slot: int) -> int:
        return _send_tokens(
            client, tokens[slot : slot + length], slot, patience_for(slots * length)
        )

    with ThreadPoolExecutor(slots) as pool:
        held = sum(pool.map(fill, range(slots)))
    if held < slots * length:
        message = f"The server took only {held:,} of {slots * length:,} tokens."
        raise Failure("request-refused", message, "Lower `context`.")
    return Answer(question="Does the whole context fit?", answer=f"It held {held:,} tokens.")


def fill_batch(client: Client, ubatch: int, context: int) -> None:
    """Send a prompt that fills one batch, as some of its GPU memory is taken only on first use."""
    # A hybrid model keeps a prompt's last few tokens for a batch of their own.
    length = min(ubatch + _FILL_SPARE, context - _FILL_TOKENS - _FILL_SPARE)
    _send_tokens(client, filler(client, length), 0, patience_for(length))


def filler(client: Client, length: int) -> list[int]:
    """That many tokens of plain text."""
    tokens = client.post("/tokenize", {"content": samples.long_preamble(4096)})["tokens"]
    return list(islice(cycle(tokens), length))


def patience_for(tokens: int) -> float:
    """The seconds that the slowest machine may take to read that many."""
    return 60 + tokens / _SLOWEST_TOK_S


def measure_speed(client: Client, prompt: str) -> float:
    """Generated tokens a second, by the server's own clock."""
    body = {"prompt": prompt, "n_predict": _SPEED_TOKENS, **_endless(client)}
    return float(client.post("/completion", body)["timings"]["predicted_per_second"])


def is_gibberish(text: str) -> bool:
    """Whether a text is plainly garbage: one piece over and over, or bytes that aren't text."""
    repeats = re.search(r"(\S.{0,11}?)\1{11,}", text[:2000], re.DOTALL)
    return bool(repeats) or text.count("\ufffd") > 3


def _send_tokens(client: Client, prompt: list[int], slot: int, timeout: float) -> int:
    """Returns how many tokens the slot then held."""
    body = {"prompt": prompt, "n_predict": _FILL_TOKENS, "id_slot": slot, **_endless(client)}
    timings = client.post("/completion", body, timeout)["timings"]
    return int(timings["prompt_n"] + timings["predicted_n"])


def _endless(client: Client) -> dict[str, Any]:
    """What makes an answer go on for as many tokens as are asked for."""
    return {**GREEDY, **(_ENDLESS_TEXT if client.has_grammar else {"ignore_eos": True})}


def _says(answer: str, word: str) -> bool:
    return bool(re.search(rf"\b{word}\b", answer, re.IGNORECASE)) and not is_gibberish(answer)


def _wrong_mmproj(message: str, evidence: Sequence[str]) -> Failure:
    fix = "Use the mmproj published with this very model, or remove `mmproj`."
    return Failure("mmproj-mismatch", f"{message} Its mmproj is likely another's.", fix, evidence)


def chat_body(content: Any) -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": content}],
        "chat_template_kwargs": {"enable_thinking": False},
        **GREEDY,
    }


def _generate(client: Client, path: str, body: dict[str, Any]) -> Any:
    try:
        return client.post(path, body)
    except Refused as refused:
        if not any(map(_UNPARSED.search, refused.evidence)):
            raise
        message = "The model's answer is so garbled that the server could not parse it."
        raise Failure("gibberish-output", message, _CHECK_THE_MODEL, refused.evidence) from refused


def _chat(client: Client, prompt: str, image: bytes | None = None, *, free: bool = False) -> str:
    """The final answer, without any thinking. A `free` one is not held to the server's grammar."""
    content = samples.with_images(prompt, [image] if image else [])
    body = chat_body(content) | (ANY_TEXT if free and client.has_grammar else {})
    # Some models think regardless. Only they get the long budget, so that garbage fails fast.
    for budget in (ANSWER_TOKENS, THINKING_TOKENS):
        reply = _generate(client, "/v1/chat/completions", {**body, "max_tokens": budget})
        choice = reply["choices"][0]
        thought, _, answer = (choice["message"].get("content") or "").rpartition("</think>")
        if "<think>" in answer:
            thought, answer = answer, ""
        thought = choice["message"].get("reasoning_content") or thought
        if choice["finish_reason"] != "length" or not thought or is_gibberish(thought):
            break
    return answer.strip()
