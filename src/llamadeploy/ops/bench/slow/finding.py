"""One reason why a server is slow."""

from typing import Literal

from pydantic import BaseModel

Kind = Literal[
    "layers-on-cpu",
    "attention-on-cpu",
    "cache-converted",
    "ptx-compiled",
    "vector-instructions",
    "cache-misses",
    "draft-rejected",
    "gpu-throttled",
    "power-mode",
    "swapping",
]


class Finding(BaseModel, frozen=True):
    kind: Kind
    message: str
    fix: str
    model: str | None = None  # one of a router's

    @property
    def what(self) -> str:
        return f"{self.model}: {self.message}" if self.model else self.message
