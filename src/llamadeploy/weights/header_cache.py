"""Parsed headers, kept on disk: a large vocabulary takes a third of a second to walk through."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from llamadeploy import __version__
from llamadeploy.support import files, paths
from llamadeploy.weights.header import Header, Tensor

_FORMAT = 2  # entries of the first lack a long chat template
_KEPT = 256  # of about 60 kB each


class _Entry(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    values: dict[str, bool | int | float | str | tuple[bool | int | float, ...]]
    lengths: dict[str, int]  # of the values that are too long to keep
    tensors: list[tuple[str, tuple[int, ...], int, int]]
    data_start: int


def remembered(key: str, read: Callable[[], Header]) -> Header:
    """A header, read once for a `key` that changes with the file. A bad cache only costs time."""
    name = files.short_hash(f"{__version__} {_FORMAT} {key}".encode(errors="replace"), 32)
    path = paths.cache_dir() / "headers" / f"{name}.json"
    slot, lock = _in_memory(path)
    with lock:  # profiles that are ranked side by side may share a file
        if not slot:
            try:
                slot.append(_load(path))
            except (OSError, ValueError):
                slot.append(read())
                with suppress(OSError, ValueError):
                    _save(path, slot[0])
    return slot[0]


@lru_cache(_KEPT)
def _in_memory(path: Path) -> tuple[list[Header], threading.Lock]:
    return [], threading.Lock()


def _load(path: Path) -> Header:
    entry = _Entry.model_validate_json(path.read_bytes())
    metadata: dict[str, Any] = {key: range(count) for key, count in entry.lengths.items()}
    tensors = tuple(Tensor(*row) for row in entry.tensors)
    return Header(metadata | entry.values, tensors, entry.data_start)


def _save(path: Path, header: Header) -> None:
    items = header.metadata.items()
    entry = _Entry(
        values={key: value for key, value in items if not isinstance(value, range)},
        lengths={key: len(value) for key, value in items if isinstance(value, range)},
        tensors=[(t.name, t.shape, t.offset, t.size) for t in header.tensors],
        data_start=header.data_start,
    )
    files.write_atomic(path, entry.model_dump_json())
    for old in sorted(path.parent.glob("*.json"), key=lambda p: p.stat().st_mtime)[:-_KEPT]:
        old.unlink(missing_ok=True)
