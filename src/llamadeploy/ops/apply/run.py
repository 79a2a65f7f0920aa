"""Making the deployments match a file: check all of it, and then change one at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from llamadeploy.ops.apply.here import Here, Options
from llamadeploy.ops.apply.hosts import OnHost, earlier_hosts
from llamadeploy.ops.apply.outcome import Outcome
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.runner import Console, Remote
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.deployments.read import read
from llamadeploy.profile.loader import reported
from llamadeploy.report import SILENT, Prefixed, Reporter
from llamadeploy.settings import load_settings


class Application:
    def __init__(
        self,
        path: Path,
        options: Options,
        reporter: Reporter = SILENT,
        *,
        default_hosts: Sequence[str] = (),
        connect: Callable[[str], Remote] = Remote,
        console: Callable[[], Console] = Console,
    ) -> None:
        """`default_hosts` stand in for this machine, for the entries that name no `host`."""
        file, known = read(path), load_settings().host_groups
        by_host: dict[str | None, list[Entry]] = {} if default_hosts else {None: []}
        for entry in file.entries:
            for model in entry.models:
                reported(model, Prefixed(entry.name, reporter))
            with entry.named_in_errors():
                hosts: Sequence[str | None] = groups.expand(entry.hosts or default_hosts, known)
            for host in hosts or [None]:
                by_host.setdefault(host, []).append(entry)
        # With --host, what other hosts were given is left alone. Else those that are no longer
        # named come last, so that an entry which has moved serves before its old self stops.
        for host in groups.expand(default_hosts, known) or earlier_hosts(file.identity):
            if options.prune or default_hosts:
                by_host.setdefault(host, [])
            elif host not in by_host:
                reporter.warn(f"The file no longer names {host}. --prune stops what it made there.")
        self._machines = [
            OnHost(file.identity, entries, options, connect(host), console)
            if host
            else Here(file.identity, entries, options, reporter)
            for host, entries in by_host.items()
        ]

    def check(self, *, quiet: bool = False) -> list[Outcome]:
        """What would be done, with `removed` for all that could be pruned. It touches nothing.

        A fault in the file is raised. One that concerns a single entry is that entry's outcome.
        """
        return [outcome for each in self._machines for outcome in each.check(quiet=quiet)]

    def apply(self) -> Iterator[Outcome]:
        """Do what `check` found. An entry that fails is restored, and the others go on."""
        for machine in self._machines:
            yield from machine.apply()
