"""The entries of another machine. It is sent a file of its own, and applies that itself."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llamadeploy.errors import Failure, Interrupted, InvalidInput
from llamadeploy.ops.apply.here import Options
from llamadeploy.ops.apply.outcome import Outcome
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.job import HUB_VARIABLES, Job, variables_to_send
from llamadeploy.ops.remote.profiles import pack_entry
from llamadeploy.ops.remote.runner import Console, Remote
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.deployments.keys import NAME, ORIGIN_KEY, Origin
from llamadeploy.report import SILENT
from llamadeploy.support import files, paths, yamlfile

_HOSTS = TypeAdapter(list[str])


class OnHost:
    def __init__(
        self,
        file: str,
        entries: Sequence[Entry],
        options: Options,
        remote: Remote,
        console: Callable[[], Console],
    ) -> None:
        self._file, self._entries, self._options = file, entries, options
        self._remote, self._console, self._host = remote, console, remote.host
        self._unreached: Failure | None = None

    def check(self, *, quiet: bool) -> list[Outcome]:
        """As `Here.check`. A host that can't be reached fails its own entries, and no others."""
        ended = self._run(["--dry-run"], Console() if quiet else self._console(), changes=False)
        self._unreached = ended.failure
        if not ended.failure and "deployments" not in ended.facts():
            raise self._failure(ended)
        return self._outcomes(ended, "unlisted")

    def apply(self) -> Iterator[Outcome]:
        if self._unreached:
            yield from self._all_failed(self._unreached)
            return
        self._remote.reporter.step(f"== on {self._host}")
        _note(self._file, self._host, has_entries=True)
        ended = self._run(["--yes"] * self._options.yes, self._console(), changes=True)
        if not (self._entries or ended.code or ended.facts().get("unlisted")):
            _note(self._file, self._host, has_entries=False)
        yield from self._outcomes(ended)

    def _run(self, flags: list[str], console: Console, *, changes: bool) -> groups.HostOutcome:
        uploads = Uploads(self._remote.reporter if changes else SILENT, for_a_look=not changes)
        flags += ["--prune"] * self._options.prune + ["--force"] * self._options.force
        copy = uploads.add_text(NAME, self._text(uploads))
        variables = variables_to_send(*HUB_VARIABLES)
        job = Job(["apply", "--json", *flags, "--", copy], variables, uploads, changes=changes)
        with closing(self._remote):
            ended = groups.attempt(self._remote, job, console)
        if self._remote.interrupts or ended.code == Interrupted.exit_code:
            raise Interrupted
        return ended

    def _text(self, uploads: Uploads) -> str:
        # With the host's name, so that two names for one machine don't prune each other's entries.
        file = f"{self._file} on {platform.node()}, for {self._host}"
        origin = Origin(file=file, places={entry.name: entry.place for entry in self._entries})
        packed: dict[str, Any] = {}
        for entry in self._entries:
            with entry.named_in_errors():
                packed[entry.name] = pack_entry(entry, uploads)
        return yamlfile.dump({ORIGIN_KEY: origin.model_dump(), "deployments": packed})

    def _outcomes(self, ended: groups.HostOutcome, *further: str) -> list[Outcome]:
        if ended.failure or "deployments" not in (facts := ended.facts()):
            return list(self._all_failed(ended.failure or self._failure(ended)))
        found = [*facts["deployments"]]
        found += [{"name": name, "action": "removed"} for key in further for name in facts[key]]
        return [Outcome.model_validate(each | {"host": self._host}) for each in found]

    def _all_failed(self, failure: Failure) -> Iterator[Outcome]:
        for name in [entry.name for entry in self._entries] or ["(what is to be pruned)"]:
            yield Outcome.failed(name, failure, host=self._host)

    def _failure(self, ended: groups.HostOutcome) -> Failure:
        said = ended.facts()
        kind = InvalidInput if ended.code == InvalidInput.exit_code else Failure
        message = f"On {self._host}: {said['message']}"
        return kind(said["cause"], message, said["fix"], said["evidence"])


def earlier_hosts(file: str) -> list[str]:
    """Those that the file has deployed to. It may name them no longer."""
    with suppress(FileNotFoundError, ValidationError):
        return _HOSTS.validate_json(_record(file).read_bytes())
    return []


def _note(file: str, host: str, *, has_entries: bool) -> None:
    hosts = [each for each in earlier_hosts(file) if each != host] + [host] * has_entries
    files.write_atomic(_record(file), _HOSTS.dump_json(hosts))


def _record(file: str) -> Path:
    return paths.state_dir() / "applied" / f"{files.short_hash(file)}.json"
