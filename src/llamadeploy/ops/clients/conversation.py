"""A conversation with a model, streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamadeploy.diagnose.matcher import recognise
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.ops.clients.connection import Connection, TrustingClient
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
        # A certificate of the user's own is seldom for localhost, where we need none.
        self._client = TrustingClient(connection, verify=connection.url_is_given)
        self._client.model = model
        first = "Check --url, and see" if connection.url_is_given else "See"
        self._if_silent = f"{first} `{connection.command('status')}`."
        self._start = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []

    def clear(self) -> None:
        self._turns.clear()

    def say(self, text: str, images: Sequence[bytes] = ()) -> Iterator[Piece]:
        """Stream the answer. A turn that fails or is cut off is left out of the conversation."""
        question = {"role": "user", "content": samples.with_images(text, images)}
        said = {"reasoning_content": "", "content": ""}
        finish = None
        for choice in self._stream([*self._start, *self._turns, question]):
            finish = choice.get("finish_reason") or finish
            for field in said:
                if piece := choice["delta"].get(field):
                    said[field] += piece
                    yield Piece(piece, is_thought=field != "content")
        if not finish:
            raise Failure("server-unreachable", "The answer broke off.", self._if_silent)
        self.ran_out = finish == "length"
        # With its thinking, or the template's prompt would no longer match the server's cache.
        self._turns += [question, {"role": "assistant", **said}]

    def _stream(self, messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        try:
            for event in self._client.stream(_PATH, {"messages": messages, "stream": True}):
                yield from event["choices"]
        except Refused as refused:
            raise recognise(refused.evidence) or refused from None
        except Failure as failure:
            failure.fix = self._if_silent
            raise
