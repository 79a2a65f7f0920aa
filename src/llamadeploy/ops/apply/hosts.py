"""The entries of another machine. It is sent a file of its own, and applies that itself."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llamadeploy.errors import CALLER_REPORTS, Failure, Interrupted, InvalidInput
from llamadeploy.ops.apply.here import Options
from llamadeploy.ops.apply.outcome import Outcome
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.job import HUB_VARIABLES, Job, variables_to_send
from llamadeploy.ops.remote.profiles import pack_entry
from llamadeploy.ops.remote.runner import Console, Remote
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.deployments.keys import NAME, ORIGIN_KEY, Origin
from llamadeploy.support import files, paths, yamlfile

_HOSTS = TypeAdapter(list[str])
_OF_AN_UNDO = ("restored", "restore_error")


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

    def check(self) -> list[Outcome]:
        """As `Here.check`. A host that can't be reached fails its own entries, and no others."""
        self._remote.reporter.step(f"Checking {self._host}")
        uploads = Uploads(self._remote.reporter, for_a_look=True)
        console = self._console() if self._options.dry_run else Console()
        flags = ["--dry-run", *["--prune"] * self._options.prune]
        ended = self._run(flags, uploads, console, changes=False)
        self._unreached = ended.failure
        if not ended.failure and "deployments" not in ended.facts():
            raise self._failure(ended)
        unlisted = ended.facts().get("unlisted", ())
        removed = [Outcome(name=name, action="removed", host=self._host) for name in unlisted]
        return [*self._outcomes(ended, uploads, console), *removed]

    def apply(self, *, prune: bool) -> Iterator[Outcome]:
        console, uploads = self._console(), Uploads()
        if self._unreached and self._options.force and not self._entries:
            self._remote.reporter.warn(f"{self._unreached.message} What runs there is left.")
            _note(self._file, self._host, is_named=False)
            return
        if self._unreached:
            yield from self._all_failed(self._unreached, console)
            return
        # One that only --host names is not the file's to prune later.
        if is_named := any(entry.hosts for entry in self._entries):
            _note(self._file, self._host, is_named=True)
        flags = ["--yes"] * self._options.yes + ["--prune"] * prune
        ended = self._run(flags, uploads, console, changes=True)
        if not (is_named or ended.code or ended.facts().get("unlisted")):
            _note(self._file, self._host, is_named=False)
        yield from self._outcomes(ended, uploads, console)

    def _run(
        self, flags: list[str], uploads: Uploads, console: Console, *, changes: bool
    ) -> groups.HostOutcome:
        copy = uploads.add_text(NAME, self._text(uploads))
        args = ["apply", "--json", *flags, *["--force"] * self._options.force, "--", copy]
        variables = variables_to_send(*HUB_VARIABLES) | {CALLER_REPORTS: "1"}
        with closing(self._remote):
            ended = groups.attempt(
                self._remote, Job(args, variables, uploads, changes=changes), console
            )
        if self._remote.interrupts or ended.code == Interrupted.exit_code:
            said, interrupted = ended.facts(), Interrupted()
            interrupted.fix = said.get("fix") or interrupted.fix
            interrupted.details |= {key: said[key] for key in _OF_AN_UNDO if key in said}
            raise interrupted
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

    def _outcomes(
        self, ended: groups.HostOutcome, uploads: Uploads, console: Console
    ) -> list[Outcome]:
        if ended.failure or "deployments" not in (facts := ended.facts()):
            return self._all_failed(ended.failure or self._failure(ended), console)
        for change in (change for each in facts["deployments"] for change in each["changes"]):
            if isinstance(change["new"], str):
                change["new"] = uploads.original_of(change["new"])
        return [Outcome.model_validate(e | {"host": self._host}) for e in facts["deployments"]]

    def _all_failed(self, failure: Failure, console: Console) -> list[Outcome]:
        if not self._entries:
            forget = "If it is gone for good, `llamadeploy apply --prune --force` forgets it."
            fix = f"{forget} {failure.fix}"
            failure = Failure(failure.cause, failure.message, fix, failure.evidence)
        console.failure(failure)
        names = [entry.name for entry in self._entries] or ["pruning"]
        return [Outcome.failed(name, failure, host=self._host) for name in names]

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


def _note(file: str, host: str, *, is_named: bool) -> None:
    hosts = [each for each in earlier_hosts(file) if each != host] + [host] * is_named
    files.write_atomic(_record(file), _HOSTS.dump_json(hosts))


def _record(file: str) -> Path:
    return paths.state_dir() / "applied" / f"{files.short_hash(file)}.json"
