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
        is_users = file.identity == str(path.resolve())
        by_host: dict[str | None, list[Entry]] = {} if default_hosts else {None: []}
        for entry in file.entries:
            for model in entry.models if is_users else ():  # or else its sender has warned
                reported(model, Prefixed(entry.name, reporter))
            with entry.named_in_errors():
                hosts: Sequence[str | None] = groups.expand(entry.hosts or default_hosts, known)
            for host in hosts or [None]:
                by_host.setdefault(host, []).append(entry)
        # With --host, what other hosts were given is left alone.
        for host in groups.expand(default_hosts, known) or earlier_hosts(file.identity):
            if options.prune or default_hosts:
                by_host.setdefault(host, [])
            elif host not in by_host:
                reporter.warn(f"The file no longer names {host}. --prune stops what it made there.")
        self._machines = {
            host: OnHost(file.identity, entries, options, connect(host), console)
            if host
            else Here(file.identity, entries, options, reporter)
            for host, entries in by_host.items()
        }
        self._names = {host: {entry.name for entry in by_host[host]} for host in by_host}
        self._prune, self._reporter = options.prune, reporter
        self._removed: list[Outcome] = []

    def check(self) -> list[Outcome]:
        """What would be done, with `removed` for all that could be pruned.

        A fault in the file is raised. One that concerns a single entry is that entry's outcome.
        Unless this is a dry run, a switch that was cut off is undone first.
        """
        found = [outcome for each in self._machines.values() for outcome in each.check()]
        self._removed = [each for each in found if each.action == "removed" and self._prune]
        return found

    def apply(self) -> Iterator[Outcome]:
        """Do what `check` found. An entry that fails is restored, and the others go on.

        One that has moved is pruned after it serves in its new place, unless two trade places.
        """
        waiting = dict(self._names)
        failed: set[str] = set()
        while waiting:
            to_come = set().union(*waiting.values())
            ready = (host for host in waiting if to_come.isdisjoint(self._leaving(host)))
            del waiting[host := next(ready, next(iter(waiting)))]
            where = host or "this machine"
            if host or (any(self._names) and (self._names[host] or self._leaving(host))):
                self._reporter.step(f"== on {where}")
            if stuck := sorted(failed & self._leaving(host)):
                self._reporter.warn(
                    f"Nothing is pruned on {where}, as `{stuck[0]}` failed to move."
                )
            for outcome in self._machines[host].apply(prune=self._prune and not stuck):
                if outcome.action == "failed":
                    failed.add(outcome.name)
                yield outcome

    def _leaving(self, host: str | None) -> set[str]:
        return {each.name for each in self._removed if each.host == host}
