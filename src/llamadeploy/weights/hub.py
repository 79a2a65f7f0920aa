"""Talking to the Hub through its own client."""

import io
import os
import re
import shutil
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from llamadeploy.errors import Failure
from llamadeploy.support import files
from llamadeploy.weights import hub_variables
from llamadeploy.weights.cache_index import Pin, RemoteFile
from llamadeploy.weights.file_names import choose_file
from llamadeploy.weights.source import HubSource, Role, is_plain, shard_names

if TYPE_CHECKING:
    from httpx2 import Response  # the client's session is of this library
    from huggingface_hub import HfFileMetadata

_FIRST_RANGE = 2 << 20  # holds any header that has no vocabulary
_RANGE = 4 << 20
_PAUSES = (0, 1, 2, 3)  # seconds before each further try, of those in a row that bring nothing
_LONGEST_PAUSE = 60  # a Hub that asks for more is not waited for


@dataclass(frozen=True)
class Listing:
    commit: str
    names: tuple[str, ...]


def resolve(source: HubSource, role: Role) -> Pin:
    """Ask which commit and files a source stands for today."""
    if source.file:
        return pin_file(source.repo, source.branch, source.file)
    listing = list_files(source)
    return pin_file(source.repo, listing.commit, choose_file(source, role, listing.names))


def list_files(source: HubSource) -> Listing:
    import huggingface_hub as hub

    with _explained(source):
        info = hub.model_info(source.repo, revision=source.branch, timeout=_timeout("ETAG"))
    names = (file.rfilename for file in info.siblings or ())
    return Listing(info.sha or source.branch, tuple(filter(is_plain, names)))


def pin_file(repo: str, revision: str, name: str) -> Pin:
    """A file's commit, with the size and hash of each of its shards."""
    found = []
    for shard in shard_names(name):
        revision, file = describe(HubSource(repo, revision, shard))
        found.append(file)
    return Pin(commit=revision, files=tuple(found))


def describe(source: HubSource) -> tuple[str, RemoteFile]:
    """One file's commit, size and hash. Listings don't always carry these; a HEAD does."""
    meta = _metadata(source)
    commit, etag = meta.commit_hash or "", meta.etag or ""
    # Both become names in the cache.
    if not (re.fullmatch(r"\w+", commit) and re.fullmatch(r"\w[\w-]*", etag)) or meta.size is None:
        raise _not_the_hub(source, "it gave no commit, size or hash")
    return commit, RemoteFile(name=source.file or "", size=meta.size, etag=etag)


def _metadata(source: HubSource) -> "HfFileMetadata":
    import huggingface_hub as hub

    with _explained(source):
        url = hub.hf_hub_url(source.repo, source.file or "", revision=source.branch)
        return hub.get_hf_file_metadata(url, timeout=_timeout("ETAG"))


@contextmanager
def open_start(source: HubSource, size: int) -> Iterator[BinaryIO]:
    """Open a Hub file to read from its start. Little more is fetched than is read."""
    with _explained(source), closing(_pieces(source, size, 0, whole=False)) as pieces:
        yield io.BufferedReader(_Stream(pieces))


def _pieces(
    source: HubSource, size: int, done: int, *, whole: bool
) -> Generator[bytes, None, None]:
    """The bytes from `done` on, asked for again wherever they break off.

    The client's `http_get` would lose up to 10 MB at each break, give up at the first 500, sleep
    for as long as a 429 says, and start over without end where ranges are ignored.
    """
    import httpx2
    from huggingface_hub.errors import HfHubHTTPError

    pauses = iter(_PAUSES)
    while done < size:
        start = done
        end = size if whole else min(done + (_RANGE if done else _FIRST_RANGE), size)
        try:
            with _request(source, start, end, size) as reply:
                # A server that ignores the range sends it all; we hang up when we have enough.
                at = start if reply.status_code == 206 else 0
                for piece in reply.iter_bytes():
                    new, at = piece[done - at : max(size - at, 0)], at + len(piece)
                    if new:
                        done += len(new)
                        yield new
            if done == start:
                return
        except (httpx2.TransportError, HfHubHTTPError) as error:
            pauses = iter(_PAUSES) if done > start else pauses
            pause, asked = next(pauses, None), _asked_pause(error)
            if pause is None or asked is None or asked > _LONGEST_PAUSE:
                raise
            time.sleep(max(pause, asked))


@contextmanager
def _request(source: HubSource, start: int, end: int, size: int) -> Iterator["Response"]:
    """Request a range on the client's session, which sees to proxies and HF_HUB_OFFLINE."""
    import huggingface_hub as hub
    from huggingface_hub import utils

    url = hub.hf_hub_url(source.repo, source.file or "", revision=source.branch)
    headers = utils.build_hf_headers(library_name="llamadeploy")  # type: ignore[attr-defined]
    headers["Accept-Encoding"] = "identity"
    if start or end < size:
        headers["Range"] = f"bytes={start}-{end - 1 if end < size else ''}"
    session = hub.get_session()
    with session.stream("GET", url, headers=headers, timeout=_timeout("DOWNLOAD")) as reply:
        utils.hf_raise_for_status(reply)  # type: ignore[attr-defined]
        # Kept, a login page would spoil the download that went on from it.
        page = reply.headers.get("Content-Type", "").startswith("text/html")
        if page and reply.headers.get("Content-Length") != str(size) and reply.status_code != 206:
            raise _not_the_hub(source, "it sent a web page")
        yield reply


def _asked_pause(error: Exception) -> float | None:
    """The seconds that the Hub asks us to wait. None if asking again can't help."""
    from huggingface_hub import errors, utils

    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    status, headers = error.response.status_code, error.response.headers
    if status < 500 and status not in (408, 429):
        return None
    limit = utils.parse_ratelimit_headers(headers)  # type: ignore[attr-defined]
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else 0


def _timeout(kind: str) -> int:
    """A timeout from the client's own variable, or else one longer than its default."""
    given = os.environ.get(f"HF_HUB_{kind}_TIMEOUT", "")
    return int(given) if given.isdecimal() and int(given) else 20


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._left = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._left or next(self._pieces, b"")
        count = min(len(buffer), len(piece))
        buffer[:count], self._left = piece[:count], piece[count:]
        return count


def download(source: HubSource, size: int, partial: Path, advance: Callable[[int], None]) -> None:
    """Append the rest of a file to `partial`.

    `hf_hub_download` throws its partial file away when it is stopped, which is too dear at 22 GB.
    """
    with files.named_in_errors(partial), _explained(source), partial.open("ab") as file:
        for piece in _pieces(source, size, file.tell(), whole=True):
            file.write(piece)
            advance(len(piece))
        if file.tell() < size:
            raise _not_the_hub(source, f"it has only {file.tell():,} of {size:,} bytes")


def needs_xet(source: HubSource, size: int) -> bool:
    """Whether a file is over the Hub's 50 GB for plain HTTP. A mirror with no Xet has no limit."""
    from huggingface_hub import constants

    if size <= constants.MAX_HTTP_DOWNLOAD_SIZE or constants.HF_HUB_DISABLE_XET:
        return False
    return _metadata(source).xet_file_data is not None


def download_by_xet(
    source: HubSource, scratch: Path, destination: Path, advance: Callable[[int], None]
) -> None:
    """The client's own download, kept out of the cache until we have checked its hash."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class Progress(tqdm):
        def __init__(self, **_: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: Any = 1) -> None:
            advance(n)

        # With these, the client makes no second bar for the bytes on the wire.
        update_transfer = set_transfer_postfix_str = lambda *_, **__: None

    shutil.rmtree(scratch, ignore_errors=True)  # what a killed command left
    try:
        with _explained(source):
            path = hub.hf_hub_download(
                source.repo,
                source.file or "",
                revision=source.branch,
                local_dir=scratch,
                cache_dir=scratch,  # or it would copy a damaged file from the real one
                etag_timeout=_timeout("ETAG"),
                tqdm_class=Progress,
            )
        Path(path).replace(destination)
    except RuntimeError as error:  # hf-xet's one type for the network and the disk
        if disk := re.search(r"IO Error: .*\(os error (\d+)\)", str(error)):
            raise OSError(int(disk[1]), os.strerror(int(disk[1])), str(destination)) from error
        fix = "Check the network and any proxy, then run it again."
        raise Failure("hub-unreachable", f"Could not fetch {source}: {error}", fix) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _explained(source: HubSource) -> Iterator[None]:
    hub_variables.require_endpoint()
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _refusal(source, error.response.status_code, error) from error
    except errors.HFValidationError as error:
        raise Failure("hub-not-found", f"{source}: {error}", "Check the name.") from error
    except errors.OfflineModeIsEnabled as error:
        message = f"{source} is not in the cache, and HF_HUB_OFFLINE is set."
        raise Failure("hub-unreachable", message, "Unset it for one `llamadeploy pull`.") from error
    except httpx2.TimeoutException as error:
        message = f"The Hub stalled: it sent nothing for too long, for {source}."
        fix = "Run the command again; downloads resume. HF_HUB_DOWNLOAD_TIMEOUT gives it longer."
        raise Failure("hub-unreachable", message, fix) from error
    except ImportError as error:
        if "socks" not in str(error).lower():
            raise
        message = f"Could not fetch {source}: the environment names a SOCKS proxy."
        fix = "Unset ALL_PROXY and give HTTPS_PROXY an http:// one, or `pip install socksio`."
        raise Failure("hub-unreachable", message, fix) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        if fault := hub_variables.fault(error):
            raise fault from None  # the error may quote a token
        if isinstance(error, OSError) and error.errno:  # the disk, not the network
            raise
        raise Failure(
            "hub-unreachable",
            f"Could not fetch {source}: {error}",
            "Check the network, any proxy and HF_ENDPOINT, then run it again; downloads resume.",
        ) from error


def _not_the_hub(source: HubSource, sign: str) -> Failure:
    message = f"What answered for {source} is not the Hub: {sign}."
    fix = "Check HF_ENDPOINT, and any proxy or login page on the way."
    return Failure("hub-unreachable", message, fix)


def _refusal(source: HubSource, status: int, error: Exception) -> Failure:
    from huggingface_hub import errors

    if status in (401, 403):
        return hub_variables.token_fault() or Failure(
            "hub-auth",
            f"The Hub refused {source} (HTTP {status}): it is gated, private, or misspelt.",
            "Check the name. Accept the model's terms on its page, and set HF_TOKEN.",
        )
    if status == 404:
        missing = "file" if source.file else "repository"
        if isinstance(error, errors.RevisionNotFoundError):
            missing = "revision"
        elif isinstance(error, errors.RepositoryNotFoundError):
            missing = "repository"
        message = f"The Hub has no such {missing}: {source}"
        return Failure("hub-not-found", message, "Check it against the repository's list of files.")
    if (pause := _asked_pause(error)) is None:
        fix = "Check HF_ENDPOINT. For a file over 50 GB, unset any HF_HUB_DISABLE_XET."
    else:
        wait = f"{pause:.0f} s" if pause else "a little"
        fix = f"Wait {wait} and run the command again; downloads resume."
    return Failure(
        "hub-unreachable",
        f"The Hub answered HTTP {status} for {source}.",
        fix + (" An HF_TOKEN raises the rate limit." if status == 429 else ""),
    )
