"""What the standard probes send."""

import base64
import struct
import zlib
from collections.abc import Sequence
from typing import Any

_NOTES = (
    "A lighthouse keeper climbs the stairs each evening to trim the wick and clean the glass.",
    "Bread rises because yeast feeds on sugar and fills the dough with small bubbles of gas.",
    "Rivers carry sand from the hills and leave it on the inside of every slow bend.",
    "A bicycle stays upright more easily when it moves quickly than when it stands still.",
    "Bees tell each other where the flowers are by dancing on the wall of the hive.",
    "Wool keeps a person warm even when it is wet, which is why sailors used to wear it.",
    "The moon pulls on the sea, and so the water rises and falls about twice a day.",
    "Old clocks kept time with a swinging weight, and had to be wound once a week.",
    "Some seeds lie in the ground for years and sprout only after a fire has passed.",
    "Paper was first made from rags and bark, beaten to a pulp and dried in thin sheets.",
    "A stone bridge holds itself up because each block leans on the one beside it.",
    "Owls fly almost without a sound, thanks to the soft edges of their feathers.",
    "Salt was once so precious that whole roads were built only to carry it inland.",
    "A violin sounds louder than its strings alone because its wooden body trembles too.",
    "Snow looks bright since its many tiny crystals scatter light in every direction.",
    "Trains run on steel rails because steel wheels roll on them with very little loss.",
)
_MOST_TOKENS_IN_A_NOTE = 32


def long_preamble(context: int) -> str:
    """Text that makes a prompt long: about 300 tokens, or what fits in half of `context`.

    Short prompts never reach cuBLAS, which is where a build for the wrong GPU may first fail.
    """
    return " ".join(_NOTES[: context // 2 // _MOST_TOKENS_IN_A_NOTE])


def solid_png(colour: tuple[int, int, int], width: int = 256, height: int = 64) -> bytes:
    """An image of one colour. It is wide, as tiling encoders spend thrice as long on a square."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    rows = (b"\0" + bytes(colour) * width) * height
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def with_images(text: str, images: Sequence[bytes]) -> str | list[dict[str, Any]]:
    """A message's content, in OpenAI's API."""
    # The server goes by the bytes, not by the type named here.
    urls = (f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images)
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*pictures, {"type": "text", "text": text}] if images else text
