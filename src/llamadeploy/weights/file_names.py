"""What the names of a repository's files say: which are models, and which are side files."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath

from llamadeploy.errors import Failure
from llamadeploy.weights.convert import refuse_unconverted
from llamadeploy.weights.source import HubSource, Role, shard_names

_QUANT = re.compile(
    r"(?<![a-z0-9])((ud|i1)-)?([it]?q\d(_[a-z0-9]+)*|b?fp?(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_SHARD_AND_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
# As llama.cpp's converter names them, or in a folder of that name.
_MTP = re.compile(r"(^|/)mtp[-/]")
_OTHER_DRAFT = re.compile(r"(^|/)(eagle3|dflash|dspark)[-/]")
_NO_WEIGHTS = re.compile(r"(^|/)(ple|ggml-vocab)-")
# Side files have these words in their names, but so do some models, such as a merged LoRA.
_SIDE_WORDS = re.compile(
    r"(?<![a-z])(adapters?|dflash|drafts?|dspark|eagle3|imatrix|loras?|mtp|no-ple|projector)(?![a-z])"
)


def choose_file(source: HubSource, role: Role, listing: Collection[str]) -> str:
    """The one file in a repository that `:QUANT`, or the lack of it, can mean."""
    found = matching(source, role, listing)
    if len(found) > 1:
        raise ambiguous(source, role, found)
    return found[0]


def matching(source: HubSource, role: Role, listing: Collection[str]) -> list[str]:
    """Every file that a source can mean, by its first shard. It fails if there is none."""
    refuse_unconverted(source, listing)
    candidates = of_role(role, listing)
    if role == "draft" and not candidates:  # a small ordinary model can draft too
        candidates = of_role("model", listing)
        candidates = candidates or [n for n in _ggufs(listing) if _OTHER_DRAFT.search(n.lower())]
    quant = re.compile(rf"(^|[-./_]){re.escape(source.quant or '')}[-./]", re.IGNORECASE)
    if found := [name for name in candidates if not source.quant or quant.search(name)]:
        return without_side_files(found)
    if candidates:
        message = f"{source} matches none of these files."
        raise Failure("hub-not-found", message, _name_one(source), candidates)
    raise Failure(
        "hub-not-found", f"{source} holds no GGUF {role}.", "Check the repository's name."
    )


def ambiguous(source: HubSource, role: Role, names: Sequence[str]) -> Failure:
    fix = _name_one(source)
    if role == "model" and source.names_only_a_repo and len(by_model(names)) == 1:
        fix = f"`llamadeploy plan {source} --vram SIZE` ranks them for a machine. {fix}"
    return Failure("quant-ambiguous", f"{source} could mean any of these files.", fix, names)


def of_role(role: Role, listing: Iterable[str]) -> list[str]:
    return [name for name in _ggufs(listing) if _role_of(name) == role]


def without_side_files(names: Sequence[str]) -> list[str]:
    """Those with the fewest words of a side file. A word that all have belongs to the model."""
    counts = {name: len(set(_SIDE_WORDS.findall(name.lower()))) for name in names}
    fewest = min(counts.values(), default=0)
    return [name for name in names if counts[name] == fewest]


def by_model(names: Iterable[str]) -> list[list[str]]:
    """Group the quants of each model: the files whose names are alike up to the quant."""
    groups: dict[str, list[str]] = {}
    for name in names:
        stem = _SHARD_AND_SUFFIX.sub("", PurePosixPath(name).name)
        model = _QUANT.split(stem, maxsplit=1)[0]
        groups.setdefault(re.sub(r"[\W_]", "", model.lower()), []).append(name)
    return list(groups.values())


def quant_of(name: str) -> str | None:
    """Such as `UD-Q4_K_XL`."""
    return next(reversed([found[0] for found in _QUANT.finditer(name)]), None)


def named_bits(name: str) -> int | None:
    """The bits that a quant is named for: 3 for `IQ3_XS`."""
    found = re.search(r"\d+", (quant_of(name) or "").rpartition("-")[2])
    return int(found[0]) if found else None


def is_old_kind(name: str) -> bool:
    """Whether it is a quant from before the K-quants, which do more with as many bits."""
    return bool(re.search(r"(?<![it])q[45]_[01]", (quant_of(name) or "").lower()))


def shortest_source(repo: HubSource, name: str, listing: Collection[str]) -> HubSource:
    """A model's source as a user would type it: by its quant, if that means no other file."""
    by_quant = HubSource(repo.repo, repo.revision, quant=quant_of(name))
    try:
        if by_quant.quant and choose_file(by_quant, "model", listing) == name:
            return by_quant
    except Failure:
        pass
    return HubSource(repo.repo, repo.revision, name)


def _ggufs(listing: Iterable[str]) -> list[str]:
    return sorted({shard_names(name)[0] for name in listing if name.endswith(".gguf")})


def _role_of(name: str) -> Role | None:
    path = name.lower()
    base = PurePosixPath(path).name
    if "mmproj" in base:
        return "mmproj"
    if _MTP.search(path):
        return "draft"
    # With a quant in its name, it may be a model that was quantized with one.
    is_imatrix = "imatrix" in base and not quant_of(base)
    return None if is_imatrix or _OTHER_DRAFT.search(path) or _NO_WEIGHTS.search(path) else "model"


def _name_one(source: HubSource) -> str:
    return f"Name one in full: {HubSource(source.repo, source.revision)}/FILE"
