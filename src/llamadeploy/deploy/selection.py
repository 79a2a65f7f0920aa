"""The entries that a command's arguments name: one profile, a router's, or those of a file."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from llamadeploy.deploy.options import as_option, layered
from llamadeploy.errors import InvalidInput, suggest
from llamadeploy.host import ports
from llamadeploy.plan.router import naming
from llamadeploy.profile.deployments import read
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.deployments.keys import NAME
from llamadeploy.profile.loader import Loaded, load_and_report, reported
from llamadeploy.report import Prefixed, Reporter
from llamadeploy.settings import Settings, load_settings
from llamadeploy.support import paths


@dataclass(frozen=True)
class Selection:
    name: str  # for all of it
    entries: tuple[Entry, ...]
    file: Path | None = None

    @classmethod
    def of(cls, loaded: Loaded, settings: Settings) -> "Selection":
        return cls(loaded.name, (Entry(settings, (loaded,)),))

    @property
    def is_profile(self) -> bool:
        return not (self.file or self.entries[0].is_router)

    @contextmanager
    def about(self, entry: Entry, model: Loaded | None = None) -> Iterator[None]:
        """Makes an error name a file's entry with its line, and a router's model."""
        with (
            entry.named_in_errors() if self.file else nullcontext(),
            naming(model.name) if model and entry.is_router else nullcontext(),
        ):
            yield

    def reporter_for(
        self, entry: Entry, reporter: Reporter, model: Loaded | None = None
    ) -> Reporter:
        """One that names them in the same way."""
        reporter = Prefixed(entry.name, reporter) if self.file else reporter
        return Prefixed(model.name, reporter) if model and entry.is_router else reporter

    def require_same(self, value: Callable[[Entry], Hashable], problem: str, fix: str) -> None:
        """Refuse entries that differ in something of which the result has only one."""
        first = self.entries[0]
        if other := next((each for each in self.entries if value(each) != value(first)), None):
            message = f"{other.place}: `{other.name}` and `{first.name}` {problem}."
            raise InvalidInput("invalid-usage", message, fix)

    def require_one_machine(self) -> None:
        fix = "Pick one with --name, or give each machine a file of its own."
        self.require_same(lambda entry: frozenset(entry.hosts), "are for different machines", fix)


def require_own_ports(addresses: Iterable[tuple[Entry, str, int]]) -> None:
    """Refuse two entries on one port. Each comes with the address that it would listen on."""
    for (first, bind, port), (second, other_bind, other_port) in combinations(addresses, 2):
        if port == other_port and ports.overlap(bind, other_bind):
            message = f"`{second.name}` and `{first.name}` would both listen on port {port}."
            fix = "Give each a `port` of its own, or serve both from one router, under `models`."
            raise InvalidInput("port-in-use", f"{second.place}: {message}", fix)


def select(
    specs: Sequence[str],
    overrides: Sequence[str],
    settings: Settings,
    reporter: Reporter,
    *,
    models_max: int | None = None,
    sleep_idle: int | None = None,
) -> Selection:
    """Several profiles are a router. In a file, --name picks an entry, and options overrule it."""
    own = [
        as_option(k) for k, v in {"models_max": models_max, "sleep_idle": sleep_idle}.items() if v
    ]
    if path := file_among(specs):
        if given := ["--set or --use"] * bool(overrides) + own:
            message = f"{given[0]} does not go with a file of deployments."
            raise InvalidInput("invalid-usage", message, f"Write the key in {specs[0]}.")
        found = from_file(path, settings.name if "name" in settings.explicit else None)
        for entry in found.entries:
            for model in entry.models:
                reported(model, Prefixed(entry.name, reporter))
        return replace(found, entries=tuple(_overruled(each, settings) for each in found.entries))
    if own and not specs[1:]:
        fix = "Give several profiles. One alone takes --set sleep_idle=SECONDS."
        raise InvalidInput("invalid-usage", f"{own[0]} is only for a router.", fix)
    overrides = [*overrides, *([f"sleep_idle={sleep_idle}"] if sleep_idle else ())]
    models = tuple(load_and_report(spec, settings, reporter, overrides) for spec in specs)
    name = "-".join(model.name for model in models)
    return Selection(name, (Entry(settings, models, len(models) > 1, models_max),))


def file_among(specs: Sequence[str]) -> Path | None:
    """The file of deployments, if that is what was given."""
    if not (spec := next(filter(read.is_one, specs), None)):
        return None
    if specs[1:]:
        message = f"{spec} is a file of deployments, so nothing can stand beside it."
        raise InvalidInput("invalid-usage", message, "Give that file alone, or only profiles.")
    return paths.absolute(spec, Path.cwd())


def from_file(path: Path, name: str | None) -> Selection:
    """Its entries, or the one of that name."""
    by_name = {entry.name: entry for entry in read.read(path).entries}
    if not by_name:
        message = f"{path} lists no deployment."
        raise InvalidInput("invalid-config", message, "Add one under `deployments`.")
    if name is None:  # a file with the usual name goes by its folder's, as a Compose project does
        whole = path.parent.name if path.stem == Path(NAME).stem else path.stem
        return Selection(whole or path.stem, tuple(by_name.values()), path)
    if name not in by_name:
        fix = suggest(name, list(by_name), f"--name chooses one of: {', '.join(by_name)}.")
        raise InvalidInput("invalid-usage", f"{path} has no entry `{name}`.", fix)
    return Selection(name, (by_name[name],), path)


def _overruled(entry: Entry, settings: Settings) -> Entry:
    written = entry.settings.model_dump(include=set(entry.settings.explicit))
    given = settings.model_dump(include=set(settings.explicit))
    # --target describes the machine, on which an entry for the CPU stays one.
    if "target" in given and _stays_on_cpu(entry):
        given["target"] = "cpu"
    assert entry.settings.declared
    merged = load_settings(**layered(written, given)).declaring(entry.settings.declared)
    spellings = tuple(each for each in entry.spellings if each[0] in merged.explicit - given.keys())
    return replace(entry, settings=merged, spellings=spellings)


def _stays_on_cpu(entry: Entry) -> bool:
    own = entry.settings
    if own.cpu or own.gpus or ("target" in own.explicit):
        return bool(own.cpu or own.target == "cpu")
    return all(model.profile.gpu == "off" for model in entry.models)
