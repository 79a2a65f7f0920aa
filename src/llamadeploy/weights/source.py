"""Where a model file comes from: a local path, Ollama's store, or a repository on the Hub."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qs, unquote

from llamadeploy.weights import ollama

Role = Literal["model", "mmproj", "draft"]

# The one safetensors file that we convert ourselves, so that a first run needs only its publisher.
SMOLLM = (
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    "@12fd25f77366fa6b3b4b768ec3050bf629380bac/model.safetensors"
)

_HUB = re.compile(
    r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/:\s]+))?"
    r"(/(?P<file>.+)|:(?P<quant>[\w.-]+))?"
)
_LINK = re.compile(
    r"(?i:https?://(?:www\.)?(?:huggingface|hf)\.co)/(?P<repo>[^/?#]+/[^/?#]+)"
    r"(?:/(?P<view>resolve|blob|raw|tree)/(?P<revision>refs/pr/\d+|[^/?#]+)(?:/(?P<file>[^?#]+))?)?"
    r"/?(?:\?(?P<query>[^#]*))?(?:#.*)?"
)
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class HubSource:
    repo: str
    revision: str | None = None
    file: str | None = None
    quant: str | None = None

    def __str__(self) -> str:
        parts = zip("@/:", (self.revision, self.file, self.quant), strict=True)
        return f"hf://{self.repo}" + "".join(mark + part for mark, part in parts if part)

    @property
    def commit(self) -> str | None:
        return self.revision if re.fullmatch("[0-9a-f]{40}", self.revision or "") else None

    @property
    def names_only_a_repo(self) -> bool:
        return not (self.file or self.quant)

    @property
    def branch(self) -> str:
        """The revision as the Hub's client takes it; `refs/pr/1` is written `refs%2Fpr%2F1`."""
        return unquote(self.revision or "main")


Source = HubSource | Path


def parse_source(text: str) -> Source:
    """Parse a path, a link, hf:// or ollama://. A ValueError is worded to follow a key's name."""
    if text.startswith(ollama.SCHEME):
        return ollama.model_file(text)
    if "://" not in text:
        source: Source = Path(text)
        name = text
    else:
        source = _hub_source(text.strip())
        name = source.file or ""
    if name.endswith(".safetensors") and str(source) != SMOLLM:
        fix = "Convert it with llama.cpp's convert_hf_to_gguf.py, or use a GGUF of the same model."
        raise ValueError(f"llama-server reads only GGUF. {fix}")
    return source


def _hub_source(text: str) -> HubSource:
    if link := _LINK.fullmatch(text):
        text = str(_linked(link))
    match = _HUB.fullmatch(text.rstrip("/"))
    source = HubSource(**match.groupdict()) if match else None
    if not (source and is_plain(source.branch) and is_plain(source.file or "any")):
        raise ValueError(
            "should be a path, hf://owner/repo@COMMIT/file.gguf, hf://owner/repo:Q4_K_M "
            "or a model's link on huggingface.co"
        )
    return source


def _linked(link: re.Match[str]) -> HubSource:
    file = unquote(link["file"] or "")
    # The Hub's viewer opens over a repository's page, or a folder's.
    if viewed := parse_qs(link["query"] or "").get("show_file_info"):
        file = viewed[0]
    elif file and link["view"] == "tree" and not file.endswith(".gguf"):
        raise ValueError("is a folder's link: open a .gguf file in it, and copy that link")
    revision = link["revision"] and link["revision"].replace("/", "%2F")
    return HubSource(link["repo"], revision, file or None)


def is_gguf(path: Path) -> bool:
    """By its first bytes, whatever its name."""
    with suppress(OSError, ValueError):
        if path.is_file():  # a pipe would lose them
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def is_plain(name: str) -> bool:
    """Whether a revision or a file's name is safe as a path in the cache."""
    odd = re.search(r"[\x00-\x1f]|\s\Z", name)
    return not (odd or {"", ".", ".."} & set(name.split("/")))


def shard_names(name: str) -> list[str]:
    """Every file of a split model, first shard first. Just `name` if it is not split."""
    shard = _SHARD.fullmatch(name)
    if not shard or not int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{n:05}-of-{shard['count']}.gguf" for n in numbers]
