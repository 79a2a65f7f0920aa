"""Reading a GGUF's header and nothing else.

The gguf library's reader builds an array for every token in the vocabulary, which takes seconds:
too slow for a check on every `up`.
"""

import struct
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO

MAX_KEYS = 65_536
MAX_TENSORS = 1_048_576
MAX_ITEMS = 4_194_304  # in all arrays together; the largest vocabularies come to a third of it
MAX_NAME_BYTES = 65_535  # the format's own limit on a key
MAX_HEADER_BYTES = 256 << 20

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # GGUF's types, for `struct`
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 4096  # names and per-layer values are kept; vocabularies are not
_CHAT_TEMPLATE, _LONGEST_TEMPLATE = "tokenizer.chat_template", 256 << 10
_CHUNK = 1 << 20


class BadHeader(Exception):
    """A file is no sound GGUF. The message is worded to follow the file's name."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    offset: int
    size: int  # 0 for a type newer than the gguf library


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]
    data_start: int

    @property
    def architecture(self) -> str:
        name = self.metadata.get("general.architecture")
        return name if isinstance(name, str) else ""

    @property
    def file_size(self) -> int:
        """The least that the whole file can be."""
        return max((self.data_start + t.offset + t.size for t in self.tensors), default=0)

    @property
    def chat_template(self) -> str | None:
        """The one that llama.cpp uses. None also if it has a second one for requests with tools."""
        text = self.metadata.get(_CHAT_TEMPLATE)
        alone = f"{_CHAT_TEMPLATE}.tool_use" not in self.metadata
        return text if isinstance(text, str) and alone else None

    def require_whole(self, size: int) -> None:
        if size < self.file_size:
            raise BadHeader(f"is truncated: it has {size:,} of {self.file_size:,} bytes")

    def parameter(self, name: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}")


def read_header(file: BinaryIO) -> Header:
    start = file.read(512)
    if not start.startswith(b"GGUF"):
        raise BadHeader(_what_it_is(start))
    cursor = _Cursor(file, start[4:], position=4)
    version, tensor_count, key_count = cursor.unpack("IQQ")
    if version not in (2, 3):
        raise BadHeader(f"is GGUF version {version}, which llama.cpp does not read")
    if tensor_count > MAX_TENSORS or key_count > MAX_KEYS:
        raise BadHeader(f"is damaged: it claims {tensor_count} tensors and {key_count} keys")
    metadata = dict(cursor.entry() for _ in range(key_count))
    if len(metadata) < key_count:
        raise BadHeader("is damaged: it holds a key twice")
    tensors = tuple(_tensor(cursor) for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise BadHeader("is damaged: its alignment is not a positive number")
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment)


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file that it points to"
    if start.lstrip().startswith(b"<"):
        return "is an HTML page, not a model"
    if start[8:10] == b'{"':
        return "is safetensors; convert it with llama.cpp's convert_hf_to_gguf.py"
    return "is not a GGUF file"


def _tensor(cursor: "_Cursor") -> Tensor:
    from gguf import GGML_QUANT_SIZES

    # Zeros, as in a download that was given its full size first, read as nameless tensors.
    if not (name := cursor.name()):
        raise BadHeader("is damaged: a tensor has no name")
    (dimensions,) = cursor.unpack("I")
    if dimensions > 4:
        raise BadHeader(f"is damaged: a tensor has {dimensions} dimensions")
    *shape, kind, offset = cursor.unpack(f"{dimensions}QIQ")
    block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
    return Tensor(name, tuple(shape), offset, prod(shape) // block * block_bytes)


class _Cursor:
    def __init__(self, file: BinaryIO, buffer: bytes, position: int) -> None:
        self._file = file
        self._buffer = buffer
        self._at = 0
        self._items = 0
        self.position = position

    def take(self, count: int) -> bytes:
        self.position += count
        if self._at + count > len(self._buffer):
            if self.position > MAX_HEADER_BYTES:
                raise BadHeader(f"is damaged: its header passes {MAX_HEADER_BYTES >> 20} MiB")
            self._buffer = self._buffer[self._at :] + self._file.read(max(count, _CHUNK))
            self._at = 0
            if count > len(self._buffer):
                raise BadHeader("is truncated: it ends inside its header")
        self._at += count
        return self._buffer[self._at - count : self._at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def name(self) -> str:
        (length,) = self.unpack("Q")
        if length > MAX_NAME_BYTES:
            raise BadHeader(f"is damaged: it claims a name of {length} bytes")
        return self.take(length).decode(errors="replace")

    def entry(self) -> tuple[str, Any]:
        key, (kind,) = self.name(), self.unpack("I")
        if kind == _STRING:
            text = self.take(*self.unpack("Q")).decode(errors="replace")
            longest = _LONGEST_TEMPLATE if key == _CHAT_TEMPLATE else _LONGEST_KEPT
            return key, text if len(text) <= longest else range(len(text))
        if kind == _ARRAY:
            return key, self._array(*self.unpack("IQ"))
        return key, self.unpack(self._layout(kind))[0]

    def _array(self, kind: int, count: int) -> Any:
        """Short arrays of numbers as tuples; any other as a `range`, which keeps its length."""
        self._items += count
        if self._items > MAX_ITEMS:
            raise BadHeader(f"is damaged: it claims {self._items} items in its arrays")
        if kind == _STRING:
            take = self.take
            for _ in range(count):
                take(int.from_bytes(take(8), "little"))
            return range(count)
        layout = self._layout(kind)
        data = self.take(count * struct.calcsize(f"<{layout}"))
        keep = count <= _LONGEST_KEPT
        return struct.unpack(f"<{count}{layout}", data) if keep else range(count)

    @staticmethod
    def _layout(kind: int) -> str:
        if kind not in _SCALARS:
            raise BadHeader(f"is damaged: it holds a value of unknown type {kind}")
        return _SCALARS[kind]
