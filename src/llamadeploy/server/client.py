"""The part of llama-server's HTTP API that we use."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import httpx
from httpx_sse import EventSource

from llamadeploy.errors import Failure
from llamadeploy.support import network

_SEE_LOG = "See its log: `llamadeploy logs`, with --failed if it has been replaced."
_JSON = {"Content-Type": "application/json"}


class Refused(Failure):
    def __init__(self, path: str, status: int, body: str) -> None:
        message = f"The server answered {path} with HTTP {status}."
        super().__init__("request-refused", message, _SEE_LOG, [body[:400]])
        self.status = status


class Client:
    def __init__(
        self,
        url: str,
        key: str | None = None,
        timeout: float = 600,
        *,
        socket: str | None = None,
        verify: bool = True,
    ) -> None:
        """A client of the server at `url`, or of the one behind the Unix `socket`."""
        self.url = url
        self.slot: int | None = None  # set it to keep our requests in one slot
        self.model: str | None = None  # set it to speak to one of a router's models
        self.autoload: bool | None = None  # whether that may load it; None is the router's choice
        self.has_grammar = False  # set it if the server holds every answer to a grammar of its own
        self.with_key(key)
        self._timeout = timeout
        self._socket = socket
        self._verify = verify

    @cached_property
    def http(self) -> httpx.Client:
        """The connection. No proxy variable diverts it, and it never holds a server's thread."""
        checked = self._verify and self.url.startswith("https")  # authorities are slow to load
        transport = httpx.HTTPTransport(
            uds=self._socket,
            verify=checked and network.trusted(),
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        return httpx.Client(
            base_url=self.url,
            auth=self._add_key,
            timeout=self._timeout,
            trust_env=False,
            transport=transport,
        )

    def with_key(self, key: str | None) -> "Client":
        """This same client, which from now on sends that key, or none."""
        self._key = key
        return self

    def health(self, path: str = "/health") -> str:
        """`ready`, `loading` or `unreachable`."""
        try:
            self._send(path, None, timeout=5)
        except Failure as failure:
            loading = isinstance(failure, Refused) and failure.status == 503
            return "loading" if loading else "unreachable"
        return "ready"

    def get(self, path: str, timeout: float = 30, autoload: bool | None = False) -> Any:
        return self._parsed(path, self.get_text(path, timeout, autoload))

    def get_text(self, path: str, timeout: float = 30, autoload: bool | None = False) -> str:
        """The text at a path. It loads a router's model only with `autoload`."""
        if self.model:
            path = _with_query(path, model=self.model, autoload=autoload)
        return self._send(path, None, timeout)

    def post(self, path: str, body: dict[str, Any], timeout: float | None = None) -> Any:
        target = _with_query(path, autoload=self.autoload)
        reply = self._send(target, self._addressed(body), timeout or self._timeout)
        return self._parsed(path, reply)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """The events of a streamed answer, as they come. One that reports an error is raised."""
        target, content = _with_query(path, autoload=self.autoload), self._addressed(body)
        with (
            self._naming_errors(path),
            self.http.stream("POST", target, content=content, headers=_JSON) as reply,
        ):
            if not reply.is_success:
                raise Refused(path, reply.status_code, reply.read().decode(errors="replace"))
            for sent in EventSource(reply).iter_sse():
                if sent.data and sent.data != "[DONE]":
                    event = self._parsed(path, sent.data)
                    if sent.event == "error" or "error" in event:
                        raise Refused(path, 500, sent.data)
                    yield event

    def requests_in_flight(self) -> int:
        try:
            return sum(bool(slot["is_processing"]) for slot in self.get("/slots"))
        except Failure:
            return 0  # dead, hung or started with --no-slots: nothing to wait for

    def has_web_ui(self) -> bool:
        """Whether it serves a page. A build that could not download one has none."""
        try:
            return self.http.head("/", timeout=5).is_success
        except httpx.HTTPError:
            return False

    def _add_key(self, request: httpx.Request) -> httpx.Request:
        if self._key:
            request.headers.update({b"Authorization": f"Bearer {self._key}".encode()})
        return request

    def _addressed(self, body: dict[str, Any]) -> str:
        given = {"model": self.model, "id_slot": self.slot}
        return json.dumps({key: value for key, value in given.items() if value is not None} | body)

    def _send(self, path: str, body: str | None, timeout: float) -> str:
        method, headers = ("POST", _JSON) if body else ("GET", {})
        with self._naming_errors(path):
            reply = self.http.request(method, path, content=body, headers=headers, timeout=timeout)
        if not reply.is_success:
            raise Refused(path, reply.status_code, reply.text)
        return reply.text

    @contextmanager
    def _naming_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException as error:
            raise Failure(
                "server-hung",
                f"The server did not answer {path} in time.",
                "If the machine is only slow or busy, raise LLAMADEPLOY_PROBE_TIMEOUT.",
            ) from error
        except httpx.LocalProtocolError:  # its words would quote the key
            raise self._no_answer(path, "the API key holds a character that HTTP forbids") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise self._no_answer(path, error) from error

    def _parsed(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            raise self._no_answer(path, error) from error

    def _no_answer(self, path: str, error: Exception | str) -> Failure:
        message = f"The server at {self.url} gave no answer to {path}: {error}"
        return Failure("server-unreachable", message, _SEE_LOG)


def slot_context(props: Any) -> int:
    """The tokens that one slot holds, from a server's answer to /props."""
    return int(props["default_generation_settings"]["n_ctx"])


def _with_query(path: str, **values: str | bool | None) -> str:
    given = httpx.QueryParams({key: value for key, value in values.items() if value is not None})
    return f"{path}{'&' if '?' in path else '?'}{given}" if given else path
