"""chat."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import clients, options, output
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.support import paths

if TYPE_CHECKING:
    from llamadeploy.ops.clients.conversation import Conversation, Piece

app = typer.Typer()

_HINT = "/image FILE adds a picture, /clear starts over, and Ctrl-D leaves"


@app.command()
@options.with_settings(clients.CONNECTION)
def chat(
    context: typer.Context,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="One question. Whatever is piped in is added."),
    ] = None,
    pictures: Annotated[
        list[Path] | None,
        typer.Option("--image", metavar="FILE", help="A picture for the first question."),
    ] = None,
    system: Annotated[
        str | None, typer.Option("--system", metavar="TEXT", help="The system message.")
    ] = None,
    model: clients.Model = None,
) -> None:
    """Talk to the model."""
    from llamadeploy.ops.clients import models
    from llamadeploy.ops.clients.conversation import Conversation, read_image
    from llamadeploy.ops.clients.launch import reached

    images = [read_image(path) for path in pictures or ()]
    found = clients.connection_from(context)
    chosen = models.choose(found, model, output.reporter, *["vision"] * bool(images))
    models.require_generates(chosen, "`chat`")
    question = _question(prompt)
    with reached(found, output.reporter) as here:
        conversation = Conversation(here, chosen.name, system)
        if question:
            _answer(conversation, question, images)
        else:
            output.reporter.step(f"Talking to {chosen.name}. {_HINT}")
            _converse(conversation, images)


def _question(prompt: str | None) -> str | None:
    """The one question to ask, or None if questions are to be typed."""
    from llamadeploy.support import userfile

    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    if at_terminal and prompt is None:
        return None
    piped = b"" if at_terminal or sys.stdin is None else sys.stdin.buffer.read()
    try:
        parts = [(prompt or "").encode().decode(), "".join(userfile.decode([piped], "strict"))]
    except UnicodeError:
        fix = "Convert it to UTF-8. A picture goes in --image."
        raise InvalidInput("invalid-usage", "The question is not UTF-8 text.", fix) from None
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        fix = "Give a prompt, pipe one in, or run `chat` on a terminal."
        raise InvalidInput("invalid-usage", "There is nothing to ask.", fix)
    return question


def _converse(conversation: "Conversation", images: list[bytes]) -> None:
    from llamadeploy.ops.clients.conversation import read_image

    with suppress(ImportError):  # some builds of Python have none
        import_module("readline")  # which gives `input` editing and a history
    while line := _next_line():
        word, _, rest = line.partition(" ")
        try:
            if line == "/clear":
                conversation.clear()
                images = []
            elif word == "/image" and rest:
                images.append(read_image(paths.expand(rest.strip())))
            else:
                sent, images = images, []
                _answer(conversation, line, sent)
        except Failure as failure:
            output.failure(failure, as_json=False)
        except KeyboardInterrupt:
            pass  # it ends the answer, not the conversation


def _next_line() -> str | None:
    with suppress(EOFError):
        while not (line := input("> ").strip()):
            pass
        return line
    output.result("")
    return None


def _answer(conversation: "Conversation", question: str, images: Sequence[bytes]) -> None:
    """Print the answer as it comes, and any thinking to stderr."""
    last = None
    try:
        for piece in conversation.say(question, images):
            if last and last.is_thought != piece.is_thought:
                _end_line(last)
            _write(piece.text, piece.is_thought)
            last = piece
    finally:
        if last:
            _end_line(last)
    if conversation.ran_out:
        output.reporter.warn("The answer was cut off, at the context's end or the server's limit.")


def _end_line(last: "Piece") -> None:
    if not last.text.endswith("\n"):
        _write("\n", last.is_thought)


def _write(text: str, is_thought: bool) -> None:
    if is_thought:
        shown = output.plain(text)
        typer.secho(shown, err=True, nl=False, dim=None if os.environ.get("NO_COLOR") else True)
    elif sys.stdout.isatty():
        typer.echo(output.plain(text), sys.stdout, nl=False)
    else:
        output.verbatim(text)
