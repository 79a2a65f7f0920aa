"""A conversation with a model, streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from httpx_sse import connect_sse

from llamadeploy.diagnose.matcher import recognise
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.ops.clients.connection import Connection
from llamadeploy.server import samples
from llamadeploy.server.client import Refused

_PATH = "/v1/chat/completions"
_MOST_IMAGE_BYTES = 50 << 20


@dataclass(frozen=True)
class Piece:
    text: str
    is_thought: bool


def read_image(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            image = file.read(_MOST_IMAGE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(
            "invalid-usage", f"{path}: {error.strerror}.", "Check the path."
        ) from None
    if not 0 < len(image) <= _MOST_IMAGE_BYTES:
        size = f"over {_MOST_IMAGE_BYTES >> 20} MiB" if image else "empty"
        raise InvalidInput("invalid-usage", f"{path} is {size}.", "Give a PNG or JPEG file.")
    return image


class Conversation:
    def __init__(self, connection: Connection, model: str, system: str | None = None) -> None:
        self.ran_out = False  # whether the last answer ended for lack of room
        self._connection = connection
        self._model = model
        self._start = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []

    def clear(self) -> None:
        self._turns.clear()

    def say(self, text: str, images: Sequence[bytes] = ()) -> Iterator[Piece]:
        """Stream the answer. A turn that fails or is cut off is left out of the conversation."""
        pictures = [
            {"type": "image_url", "image_url": {"url": samples.data_url(i)}} for i in images
        ]
        content = [*pictures, {"type": "text", "text": text}] if images else text
        question = {"role": "user", "content": content}
        said = {"reasoning_content": "", "content": ""}
        finish = None
        for choice in self._stream([*self._start, *self._turns, question]):
            finish = choice.get("finish_reason") or finish
            for field in said:
                if piece := choice["delta"].get(field):
                    said[field] += piece
                    yield Piece(piece, is_thought=field != "content")
        if not finish:
            raise self._connection.unreachable(EOFError("the answer broke off"))
        self.ran_out = finish == "length"
        # With its thinking, or the template's prompt would no longer match the server's cache.
        self._turns += [question, {"role": "assistant", **said}]

    def _stream(self, messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        connection = self._connection
        body = {"model": self._model, "messages": messages, "stream": True}
        headers = {"Authorization": f"Bearer {connection.api_key}"} if connection.api_key else {}
        try:
            with (
                # A certificate of the user's own is seldom for localhost, where we need none.
                connection.http(verify=connection.url_is_given) as http,
                connect_sse(http, "POST", _PATH, json=body, headers=headers) as stream,
            ):
                if not (reply := stream.response).is_success:
                    raise _refused(reply.status_code, reply.read().decode(errors="replace"))
                for event in stream.iter_sse():
                    if event.data not in ("", "[DONE]"):
                        if "error" in (data := event.json()):
                            raise _refused(data["error"].get("code", 500), event.data)
                        yield from data["choices"]
        except httpx.LocalProtocolError:  # its words would quote the key
            raise connection.unreachable(ValueError("HTTP can't carry the API key")) from None
        except (httpx.HTTPError, ValueError) as error:
            raise connection.unreachable(error) from error


def _refused(status: int, body: str) -> Failure:
    return recognise([body]) or Refused(_PATH, status, body)
