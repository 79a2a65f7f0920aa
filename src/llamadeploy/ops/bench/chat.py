"""One streamed answer, timed at the client."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx
from httpx_sse import SSEError, connect_sse

from llamadeploy.errors import Failure
from llamadeploy.ops.bench.workload import Content
from llamadeploy.server.client import Client

_PATH = "/v1/chat/completions"
# Beyond OpenAI's API. Most servers obey or ignore them; a strict one is asked again without.
_EXTENSIONS = {"ignore_eos": True, "cache_prompt": False}
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")

Message = dict[str, Content]


@dataclass(frozen=True)
class Sample:
    first_s: float  # from the request's start
    last_s: float
    pieces: int  # events that held text
    tokens: int
    prompt_tokens: int | None  # None: the server sent no `usage`, and `tokens` is `pieces`
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    text: tuple[str, ...] = ()  # piece by piece, thinking included

    @property
    def loops(self) -> bool:
        """Whether it says the same over and over: half of its runs of three pieces came before."""
        runs = list(zip(self.text, self.text[1:], self.text[2:], strict=False))
        return 0 < len(set(runs)) <= len(runs) / 2

    @property
    def generation_tok_s(self) -> float | None:
        """The pace after the first token, which comes of reading the prompt. None for one piece."""
        timed = self.pieces > 1 and self.tokens > 1 and self.last_s > self.first_s
        return (self.tokens - 1) / (self.last_s - self.first_s) if timed else None


def mostly_loop(samples: Sequence[Sample]) -> bool:
    return sum(sample.loops for sample in samples) > len(samples) / 2


class Chat:
    def __init__(self, client: Client, *, greedy: bool = True) -> None:
        """Unless `greedy`, the server samples as it does for a client that has no wishes."""
        self.client = client
        self._sampling = {"temperature": 0} if greedy else {}
        self._http = client.http  # made now, and not while a request is timed
        self._extensions = _EXTENSIONS

    def ask_first(self, content: Content) -> Sample:
        """The first request, which loads a sleeping model and finds out what the server takes."""
        try:
            return self.ask(content, 1)
        except _Refusal as refusal:
            if refusal.status not in (400, 422):
                raise
        self._extensions = {}
        return self.ask(content, 1)

    def ask(self, content: Content, tokens: int) -> Sample:
        return self._send([{"role": "user", "content": content}], tokens, self._extensions)

    def go_on(self, messages: Sequence[Message], tokens: int) -> Sample:
        """Continue a conversation, of which llama-server may have the start in its cache."""
        return self._send(messages, tokens, self._extensions | {"cache_prompt": True})

    def _send(self, messages: Sequence[Message], tokens: int, extra: dict[str, bool]) -> Sample:
        body = {
            **({"model": self.client.model} if self.client.model else {}),
            "messages": messages,
            "max_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._sampling,
            **extra,
        }
        url = self.client.url
        try:
            return self._time(body)
        except httpx.TimeoutException as error:
            fix = "If it is only slow, or the prompt long, raise LLAMADEPLOY_PROBE_TIMEOUT."
            raise Failure("server-hung", f"{url} did not answer in time.", fix) from error
        except SSEError as error:
            raise _not_a_stream(url) from error
        except httpx.HTTPError as error:
            fix = "Check the address, and that the server still runs."
            raise Failure("server-unreachable", f"{url} gave no answer: {error}", fix) from error
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError) as error:
            raise _not_a_stream(url) from error

    def _time(self, body: dict[str, Any]) -> Sample:
        arrivals: list[float] = []
        text: list[str] = []
        finished = None
        usage: dict[str, Any] = {}
        timings: dict[str, Any] = {}
        start = time.perf_counter()
        for event in self._events(body):
            now = time.perf_counter() - start
            usage, timings = event.get("usage") or usage, event.get("timings") or timings
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                if piece := next(filter(None, map(delta.get, _TEXT_FIELDS)), None):
                    arrivals.append(now)
                    text.append(str(piece))
                # Not the last text: a token that ends the answer is counted, and has none.
                if choice.get("finish_reason") and finished is None:
                    finished = now
        if finished is None:
            raise _not_a_stream(self.client.url)
        return Sample(
            first_s=arrivals[0] if arrivals else finished,
            last_s=finished,
            pieces=len(arrivals),
            tokens=int(usage.get("completion_tokens") or len(arrivals)),
            prompt_tokens=int(usage.get("prompt_tokens") or 0) or None,
            cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
            drafted=int(timings.get("draft_n") or 0),
            accepted=int(timings.get("draft_n_accepted") or 0),
            text=tuple(text),
        )

    def _events(self, body: dict[str, Any]) -> Iterator[Any]:
        with connect_sse(self._http, "POST", _PATH, json=body) as stream:
            if not (reply := stream.response).is_success:
                raise _Refusal(reply.status_code, reply.read().decode(errors="replace"))
            for message in stream.iter_sse():
                if message.data.strip() not in ("", "[DONE]"):
                    event = message.json()
                    if event.get("error"):
                        raise _Refusal(None, message.data.strip())
                    yield event


def key_refused(status: int | None) -> Failure | None:
    if status not in (401, 403):
        return None
    fix = "Put a valid one in LLAMADEPLOY_BENCH_KEY, or in a file given with --key-file."
    return Failure("request-refused", f"The server wants another API key (HTTP {status}).", fix)


class _Refusal(Failure):
    def __init__(self, status: int | None, body: str) -> None:
        self.status = status
        if about_key := key_refused(status):  # with no evidence, which might quote the key
            super().__init__(about_key.cause, about_key.message, about_key.fix)
            return
        message = f"The server answered {_PATH} with {f'HTTP {status}' if status else 'an error'}."
        fix = "Check the model's name, that the prompt fits its context, and the server's log."
        super().__init__("request-refused", message, fix, [body[:400]])


def _not_a_stream(url: str) -> Failure:
    return Failure(
        "unmeasurable",
        f"{url} did not stream a whole chat completion, as OpenAI's API does.",
        "Check the address, and the server's log.",
    )
