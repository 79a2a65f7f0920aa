"""The models that Ollama holds on this machine. Its files are only ever read."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from llamadeploy.support import paths

SCHEME = "ollama://"
_PART = r"\w[\w.-]*"
NAME = re.compile(
    rf"(?:(?:(?P<host>{_PART}(?::\d+)?)/)?(?P<owner>{_PART})/)?(?P<model>{_PART})(?::(?P<tag>{_PART}))?"
)
_OWN_HOST = "registry.ollama.ai"
_SERVICES_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")


class NotHeld(ValueError):
    """Ollama has no such model on this machine. Another machine may have it."""


class _Layer(BaseModel):
    kind: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256[:-][0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer]


@dataclass(frozen=True)
class Held:
    store: Path
    manifest: _Manifest

    def files(self, kind: str) -> list[Path]:
        """Its `model`, `projector`, `adapter` or `params` files."""
        return [
            self.store / "blobs" / layer.digest.replace(":", "-")
            for layer in self.manifest.layers
            if layer.kind == f"application/vnd.ollama.image.{kind}"
        ]

    def parameters(self) -> dict[str, Any]:
        try:
            return {
                k: v for f in self.files("params") for k, v in json.loads(f.read_text()).items()
            }
        except (OSError, AttributeError) as error:
            raise ValueError("Ollama's record of its parameters can't be read") from error


def find(source: str) -> Held:
    """What `ollama://name:tag` names. A ValueError is worded to follow a key's name."""
    name = NAME.fullmatch(source.removeprefix(SCHEME))
    if not name:
        raise ValueError("should be ollama://name:tag, as `ollama list` shows it")
    parts = name["host"] or _OWN_HOST, name["owner"] or "library", name["model"], name["tag"]
    wanted = "/".join(part or "latest" for part in parts).lower()
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [
        paths.expand(each)
        for each in ([chosen] if chosen else ["~/.ollama/models", *_SERVICES_STORES])
    ]
    for store in stores:
        for path in _manifests(store):
            if str(path.relative_to(store / "manifests")).lower() == wanted:
                return _held(store.resolve(), path)
    raise NotHeld(
        f"Ollama holds no such model where you may read: {', '.join(map(str, stores))}. "
        f"Run `ollama pull {name[0]}`, or set OLLAMA_MODELS"
    )


def model_file(source: str) -> Path:
    files = find(source).files("model")
    if len(files) != 1:
        raise ValueError("Ollama does not hold it as one GGUF file")
    return files[0]


def projector_of(blob: Path) -> Path | None:
    """The projector that goes with a file, if it is one of Ollama's and its models agree on one."""
    found = set()
    if blob.parent.name == "blobs":
        for path in _manifests(store := blob.parents[1]):
            with suppress(ValueError):
                held = _held(store, path)
                found |= set(held.files("projector") if blob in held.files("model") else ())
    return found.pop() if len(found) == 1 else None


def _manifests(store: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from (store / "manifests").glob("*/*/*/*")


def _held(store: Path, manifest: Path) -> Held:
    try:
        return Held(store, _Manifest.model_validate_json(manifest.read_bytes()))
    except (OSError, ValidationError) as error:
        raise ValueError(f"Ollama's record of it can't be read: {manifest}") from error
