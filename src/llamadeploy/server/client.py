"""The part of llama-server's HTTP API that we use.

It speaks through http.client, which no proxy variable can divert, and which keeps no connection
open to hold one of the server's threads. Importing httpx would also double the time of `status`.
"""

import json
import socket as sockets
import ssl
from contextlib import closing
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

from llamadeploy.errors import Failure

if TYPE_CHECKING:
    import httpx

_SEE_LOG = "See its log: `llamadeploy logs`, with --failed if it has been replaced."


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
        """With a Unix `socket`, requests go there whatever the URL's host."""
        self.url = url
        self.slot: int | None = None  # set it to keep our requests in one slot
        self.model: str | None = None  # set it to speak to one of a router's models
        self.autoload: bool | None = None  # whether that may load it; None is the router's choice
        self.with_key(key)
        self._timeout = timeout
        self._socket = socket
        self._verify = verify

    @cached_property
    def http(self) -> "httpx.Client":
        """For streaming."""
        import httpx

        return httpx.Client(
            base_url=self.url,
            headers=self._headers,
            timeout=self._timeout,
            trust_env=False,
            transport=httpx.HTTPTransport(
                uds=self._socket,
                verify=self._verify and self.url.startswith("https"),  # CAs are slow to load
                limits=httpx.Limits(max_keepalive_connections=0),
            ),
        )

    def with_key(self, key: str | None) -> "Client":
        """This same client, which from now on sends that key, or none."""
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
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
        """A look at a router's model loads it only if asked to."""
        if self.model:
            path = _with_query(path, model=self.model, autoload=autoload)
        return self._send(path, None, timeout)

    def post(self, path: str, body: dict[str, Any], timeout: float | None = None) -> Any:
        given = {"model": self.model, "id_slot": self.slot}
        where = {key: value for key, value in given.items() if value is not None}
        target = _with_query(path, autoload=self.autoload)
        reply = self._send(target, json.dumps(where | body), timeout or self._timeout)
        return self._parsed(path, reply)

    def requests_in_flight(self) -> int:
        try:
            return sum(bool(slot["is_processing"]) for slot in self.get("/slots"))
        except Failure:
            return 0  # dead, hung or started with --no-slots: nothing to wait for

    def _send(self, path: str, body: str | None, timeout: float) -> str:
        headers = self._headers | ({"Content-Type": "application/json"} if body else {})
        target = urlsplit(self.url).path.rstrip("/") + path
        try:
            with closing(self._connection(timeout)) as connection:
                connection.request("POST" if body else "GET", target, body, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except TimeoutError as error:
            raise Failure(
                "server-hung",
                f"The server did not answer {path} in time.",
                "If the machine is only slow or busy, raise LLAMADEPLOY_PROBE_TIMEOUT.",
            ) from error
        except (OSError, HTTPException) as error:
            raise self._no_answer(path, error) from error
        if response.status >= 300:
            raise Refused(path, response.status, text)
        return text

    def _connection(self, timeout: float) -> HTTPConnection:
        address = urlsplit(self.url)
        if address.scheme == "https":
            context = ssl.create_default_context() if self._verify else _trusting_context()
            return HTTPSConnection(address.netloc, timeout=timeout, context=context)
        connection = HTTPConnection(address.netloc, timeout=timeout)
        if self._socket:
            with sockets.socket(sockets.AF_UNIX) as door:
                door.settimeout(timeout)
                door.connect(self._socket)
                connection.sock = door.dup()
        return connection

    def _parsed(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            raise self._no_answer(path, error) from error

    def _no_answer(self, path: str, error: Exception) -> Failure:
        message = f"The server at {self.url} gave no answer to {path}: {error}"
        return Failure("server-unreachable", message, _SEE_LOG)


def _with_query(path: str, **values: str | bool | None) -> str:
    given = {
        key: json.dumps(value) if isinstance(value, bool) else value
        for key, value in values.items()
        if value is not None
    }
    return f"{path}{'&' if '?' in path else '?'}{urlencode(given)}" if given else path


def _trusting_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
