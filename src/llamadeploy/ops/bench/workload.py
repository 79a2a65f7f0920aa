"""What a benchmark sends. Requests differ, so that no cache or draft can answer for the model."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from llamadeploy.errors import InvalidInput
from llamadeploy.server import samples

Content = str | list[dict[str, Any]]

DEFAULT_SIZES = (512, 128)  # the tokens of a prompt and of an answer
_SENTENCES = re.split(r"(?<=\.) ", samples.long_preamble(4096))
FILLER_WORDS = len(" ".join(_SENTENCES).split())  # in one round of them
_SPARE = 24  # tokens of context, since a prompt's length is only aimed at
_FEWEST_TOKENS = 8
# A server remembers earlier answers, in an n-gram draft and in an expert cache, so each request
# asks for another text. It is a long one, as a model that is forced past its end starts to loop.
_TASK = "Now write a very long {}, in many parts, about {} in {}."
_FORMS = ("story", "essay", "lecture", "report", "letter", "guide", "play", "interview")
_SUBJECTS = (
    "trade war music farming medicine crime travel schools sport banking cooking law weather "
    "marriage mining religion"
)
_PLACES = "Rome Japan Egypt Brazil India Canada Spain Kenya China Mexico Norway Greece"


@dataclass(frozen=True)
class Workload:
    """What to send. A size that is None takes its default, or what the context allows."""

    prompt_tokens: int | None = None
    tokens: int | None = None
    runs: int | None = None
    clients: int = 1
    image_size: tuple[int, int] | None = None  # with one, each request is a camera's cycle

    def sizes(
        self, context: int | None, defaults: tuple[int, int] = DEFAULT_SIZES
    ) -> tuple[int, int]:
        """The tokens of the prompt and of the answer, for a request with this much context."""
        prompt, answer = self.prompt_tokens or defaults[0], self.tokens or defaults[1]
        if context is None:
            return prompt, answer
        usable = context - _SPARE - context // 50
        answer = self.tokens or min(answer, usable // 3, usable - (self.prompt_tokens or 0))
        prompt = self.prompt_tokens or min(prompt, usable - answer)
        if prompt + answer > usable or prompt < 1 or answer < (self.tokens or _FEWEST_TOKENS):
            raise InvalidInput(
                "invalid-usage",
                f"The prompt and the answer must fit in {max(usable, 0):,} tokens together.",
                "Ask for fewer tokens or clients, or raise the profile's `context`.",
            )
        return prompt, answer


def text(words: int) -> str:
    # A number of a fixed length, which takes the same tokens each time.
    head = f"{random.randrange(10**8, 10**9)}."
    task = _TASK.format(*map(random.choice, (_FORMS, _SUBJECTS.split(), _PLACES.split())))
    return " ".join([head, *islice(_filler(), words), task])


def _filler() -> Iterator[str]:
    """Words without end. Each round has another order, since a model would carry a cycle on."""
    order = random.Random(0)
    while True:
        yield from " ".join(order.sample(_SENTENCES, len(_SENTENCES))).split()


def frame(size: tuple[int, int]) -> Content:
    red, green, blue = random.randbytes(3)
    image = samples.solid_png((red, green, blue), *size)
    return samples.with_images("Describe this image in detail.", [image])
