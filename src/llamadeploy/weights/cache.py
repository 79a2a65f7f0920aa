"""The layout of the ordinary Hugging Face cache, which other tools share with us."""

from pathlib import Path

from llamadeploy.errors import Failure
from llamadeploy.weights.cache_index import Pin, RemoteFile
from llamadeploy.weights.file_names import choose_file
from llamadeploy.weights.hub_variables import require_readable
from llamadeploy.weights.source import HubSource, Role, shard_names

PARTIAL = ".llamadeploy.incomplete"


def root() -> Path:
    require_readable()
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def folder_name(repo: str) -> str:
    return f"models--{repo.replace('/', '--')}"


def _folder(repo: str, other: Path | None = None) -> Path:
    """A repository's folder in our cache, or in the one whose root is `other`."""
    return (other or root()) / folder_name(repo)


def link_path(repo: str, commit: str, name: str = "", other: Path | None = None) -> Path:
    return _folder(repo, other) / "snapshots" / commit / name


def blob_path(repo: str, file: RemoteFile) -> Path:
    return _folder(repo) / "blobs" / file.etag


def partial_path(repo: str, file: RemoteFile) -> Path:
    return _folder(repo) / "blobs" / (file.etag + PARTIAL)


def xet_folder(repo: str, file: RemoteFile) -> Path:
    """Where the Hub's client works. Named as a partial file is, so that `prune` finds it."""
    return _folder(repo) / "blobs" / f"{file.etag}.xet{PARTIAL}"


def commit_of(source: HubSource, other: Path | None = None) -> str | None:
    """The commit that this revision stood for when some tool last asked."""
    ref = _folder(source.repo, other) / "refs" / source.branch
    return source.commit or (ref.read_text().strip() if ref.is_file() else None)


def listing(repo: str, commit: str, other: Path | None = None) -> list[str]:
    snapshot = link_path(repo, commit, other=other)
    return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]


def pin_of(repo: str, commit: str, name: str, other: Path | None = None) -> Pin | None:
    """A file's pin from the cache alone, if every shard is there. A blob is named by its hash."""
    links = {shard: link_path(repo, commit, shard, other) for shard in shard_names(name)}
    if not all(link.is_file() and link.is_symlink() for link in links.values()):
        return None
    found = [
        RemoteFile(name=shard, size=link.stat().st_size, etag=link.readlink().name)
        for shard, link in links.items()
    ]
    return Pin(commit=commit, files=tuple(found))


def find_pin(source: HubSource, role: Role, other: Path | None = None) -> Pin | None:
    """What a source stands for, as far as a cache alone can say."""
    commit = commit_of(source, other)
    if not (commit and commit.isalnum()):  # it becomes a folder's name
        return None
    try:
        name = source.file or choose_file(source, role, listing(source.repo, commit, other))
    except Failure:
        return None
    return pin_of(source.repo, commit, name, other)
