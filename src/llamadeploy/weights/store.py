"""From sources to checked files: find them all, read their headers, and only then fetch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llamadeploy import causes
from llamadeploy.errors import Failure
from llamadeploy.report import Reporter
from llamadeploy.support.files import require_free
from llamadeploy.weights import cache, cache_index, hub, smollm
from llamadeploy.weights.cache_index import Pin, RemoteFile
from llamadeploy.weights.check import check_file, check_headers, check_weights, require_file
from llamadeploy.weights.fetch import bytes_to_fetch, fetch_file
from llamadeploy.weights.header import BadHeader, Header, read_header
from llamadeploy.weights.header_cache import remembered
from llamadeploy.weights.source import SMOLLM, HubSource, Role, Source, shard_names
from llamadeploy.weights.weight import Weight, WeightFile

_SPARE_DISK = 200_000_000

PinFinder = Callable[[HubSource, Role], Pin | None]
Resolver = Callable[[HubSource, Role], Pin]


@dataclass(frozen=True)
class Located:
    """A weight that is known to exist, though perhaps not yet on this machine."""

    weight: Weight
    source: Source
    pin: Pin | None = None

    @property
    def exact_source(self) -> Source:
        """The source that can mean no other file."""
        if isinstance(self.source, Path) or not self.pin:
            return self.source
        return HubSource(self.source.repo, self.pin.commit, self.pin.files[0].name)

    @property
    def bytes_to_fetch(self) -> int:
        if isinstance(self.source, Path):
            return 0
        if not self.pin:
            return 0 if self.weight.path.exists() else smollm.DISK_NEEDED
        return sum(bytes_to_fetch(self.source.repo, file) for file in self.pin.files)


def locate(
    sources: Mapping[Role, Source],
    reporter: Reporter,
    *,
    optional: Role | None = None,
    update: bool = False,
    record: bool = True,
    check_disk: bool = True,
    resolve: Resolver = hub.resolve,
    offline: PinFinder = cache.find_pin,
) -> list[Located]:
    """Find every file, and check that there is disk space for it, downloading nothing.

    `resolve` is asked only about sources never seen before, or all of them with `update`.
    If it can't reach the Hub, `offline` is.
    """
    found = []
    for role, source in sources.items():
        if isinstance(source, Path):
            found.append(Located(_local(role, source), source))
        elif str(source) == SMOLLM:
            found.append(Located(expected(role, source), source))
        elif (pin := _pin(source, role, optional == role, update, record, resolve, offline)).files:
            found.append(pinned(role, source, pin))
        else:
            reporter.warn(f"The {role} file is gone from the Hub, so it is left out: {source}")
    check_weights([item.weight for item in found if isinstance(item.source, Path)])
    if check_disk:
        require_disk_space(sum(item.bytes_to_fetch for item in found))
    return found


def headers(located: Sequence[Located]) -> dict[Role, tuple[Header, ...]]:
    """Each shard's header, checked as the whole file will be. Nothing else is downloaded."""
    found = {item.weight.role: headers_of(item) for item in located}
    check_headers([(item.weight, found[item.weight.role][0]) for item in located])
    return found


def fetch(located: Sequence[Located], reporter: Reporter) -> tuple[Weight, ...]:
    weights = tuple(_fetch(item, reporter) for item in located)
    if not all(isinstance(item.source, Path) for item in located):
        check_weights(weights)
    return weights


def expected(role: Role, source: Source) -> Weight:
    """Where a weight is or will be, as far as can be said with no network.

    `commit` stays empty for a branch or a `:QUANT` that has never been resolved.
    """
    commit = None
    if isinstance(source, Path):
        paths = [source.with_name(name) for name in shard_names(source.name)]
    elif str(source) == SMOLLM:
        commit, paths = source.commit, [smollm.path()]
    elif (pin := known_pin(role, source)) and pin.files:
        return pinned(role, source, pin).weight
    else:
        commit = source.commit if source.file else None
        names = shard_names(source.file or f"{source.quant or role}.gguf")
        paths = [cache.link_path(source.repo, source.branch, name) for name in names]
    files = tuple(WeightFile(path=path) for path in paths)
    return Weight(role=role, source=str(source), commit=commit, files=files)


def known_pin(role: Role, source: Source) -> Pin | None:
    return cache_index.read().pins.get(_key(source, role))


def known_gone(role: Role, source: Source) -> bool:
    pin = known_pin(role, source)
    return bool(pin and not pin.files)


def _key(source: Source, role: Role) -> str:
    return f"{role} {source}"  # `repo:Q8_0` is another file for a model than for its mmproj


def _local(role: Role, path: Path) -> Weight:
    shards = [file.path for file in expected(role, path).files]
    for shard in shards:
        require_file(shard, role, split=len(shards) > 1)
    files = [
        WeightFile(path=p, size=p.stat().st_size, modified_ns=p.stat().st_mtime_ns) for p in shards
    ]
    return Weight(role=role, source=str(path), files=tuple(files))


def pinned(role: Role, source: HubSource, pin: Pin) -> Located:
    files = [
        WeightFile(path=cache.link_path(source.repo, pin.commit, file.name), size=file.size)
        for file in pin.files
    ]
    weight = Weight(role=role, source=str(source), commit=pin.commit, files=tuple(files))
    return Located(weight, source, pin)


def _pin(
    source: HubSource,
    role: Role,
    optional: bool,
    update: bool,
    record: bool,
    resolve: Resolver,
    offline: PinFinder,
) -> Pin:
    pin = None if update else known_pin(role, source)
    if pin and (pin.files or optional):
        return pin
    # A commit and a name can mean only one file, so a cache that another tool filled will do.
    if not update and source.commit and source.file and (pin := cache.find_pin(source, role)):
        return pin
    try:
        pin = resolve(source, role)
    except Failure as failure:
        if optional and failure.cause == causes.HUB_NOT_FOUND:
            pin = Pin(commit=source.branch, files=())
        elif (
            update
            or failure.cause not in causes.HUB_NOT_ASKED
            or not (pin := offline(source, role))
        ):
            raise
    if record:
        with cache_index.editing() as index:
            index.pins[_key(source, role)] = pin
    return pin


def require_disk_space(needed: int, what: str = "The download") -> None:
    if needed:
        fix = "Run `llamadeploy prune`, or point HF_HOME at a larger disk."
        require_free(cache.root(), needed, what, fix, _SPARE_DISK)


def _fetch(item: Located, reporter: Reporter) -> Weight:
    source, pin = item.source, item.pin
    if isinstance(source, Path):
        return item.weight
    if pin:
        files = tuple(fetch_file(source.repo, pin.commit, file, reporter) for file in pin.files)
    else:
        files = (smollm.fetch(source, reporter),)
    return item.weight.model_copy(update={"files": files})


def headers_of(item: Located) -> tuple[Header, ...]:
    source, pin = item.source, item.pin
    if isinstance(source, Path):
        return tuple(check_file(file.path) for file in item.weight.files)
    if not pin:
        return (smollm.header(),)
    return tuple(_hub_header(source.repo, pin.commit, file) for file in pin.files)


def _hub_header(repo: str, commit: str, file: RemoteFile) -> Header:
    with suppress(FileNotFoundError, Failure):  # a damaged copy is for the download to mend
        return check_file(cache.blob_path(repo, file))
    source = HubSource(repo, commit, file.name)
    key = f"{repo} {file.etag} {file.size}"
    return remembered(key, lambda: _read_hub_header(source, file.size))


def _read_hub_header(source: HubSource, size: int) -> Header:
    fix = "Take another file, or tell its publisher. If it is sound there, suspect the mirror."
    try:
        with hub.open_start(source, size) as stream:
            header = read_header(stream)
        header.require_whole(size)
    except BadHeader as error:
        raise Failure("model-corrupt", f"{source} {error}.", fix) from error
    return header
