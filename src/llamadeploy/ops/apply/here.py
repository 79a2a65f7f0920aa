"""The entries that this machine deploys: on itself, or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from llamadeploy import causes
from llamadeploy.deploy import lifecycle, listing, transaction
from llamadeploy.deploy.choose_backend import backend_for
from llamadeploy.deploy.selection import require_own_ports
from llamadeploy.errors import Failure, Interrupted, InvalidInput, as_failure
from llamadeploy.host import ports
from llamadeploy.host.detect import detect
from llamadeploy.ops.apply.memory import Sharing
from llamadeploy.ops.apply.outcome import Outcome
from llamadeploy.ops.apply.step import Step
from llamadeploy.plan.plan import Endpoint, Plan
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.report import SILENT, Prefixed, Reporter
from llamadeploy.settings import DEFAULT_PORT


@dataclass(frozen=True)
class Options:
    prune: bool = False
    force: bool = False
    yes: bool = False
    dry_run: bool = False


class Here:
    def __init__(self, file: str, entries: Sequence[Entry], options: Options, reporter: Reporter):
        self._file, self._entries, self._options, self._reporter = file, entries, options, reporter
        self.steps: list[Step] = []
        self._failed: list[Outcome] = []
        self._unlisted: dict[str, Plan] = {}  # what the file once made

    def check(self) -> list[Outcome]:
        """Say what `apply` would do, and what it could prune. A fault in the file is raised."""
        self._unlisted, self._failed, steps = dict(self._made_and_unlisted()), [], []
        pruned = list(self._unlisted) if self._options.prune else []
        leaving = frozenset([*pruned, *(entry.name for entry in self._entries)])
        for entry in self._entries:
            try:
                said = _Warnings(entry.name, self._reporter if self._options.dry_run else SILENT)
                steps.append(Step.of(entry.declaring(leaving=leaving), said))
            except (Failure, OSError) as error:
                failure = as_failure(error)
                if isinstance(failure, InvalidInput) or failure.cause in causes.IN_THE_FILE:
                    with entry.named_in_errors():
                        raise
                failure.message = f"{entry.place}: {failure.message}"
                self._failed.append(Outcome.failed(entry.name, failure))
        local = [(step.entry, step.plan.endpoint) for step in steps if step.is_local]
        require_own_ports((entry, at.bind, at.port) for entry, at in local)
        sharing = Sharing(detect())
        steps = sharing.allot(steps, pruned, force=self._options.force)
        self.steps = _in_order(steps, sharing)
        removed = [Outcome(name=name, action="removed") for name in self._unlisted]
        return [*(step.expected() for step in steps), *self._failed, *removed]

    def apply(self, *, prune: bool) -> Iterator[Outcome]:
        """Carry out what `check` found.

        What is pruned goes first, to free its port and its memory. But an entry that takes over its
        port replaces it, so it serves on if that entry fails.
        """
        yield from self._failed
        kept = {name for failed in self._failed for name in self._replaced_by(failed.name)}
        pruned = {}
        for name in self._unlisted if prune else ():
            if name in kept:
                self._reporter.warn(f"`{name}` is not pruned, as the entry on its port has failed.")
            else:
                pruned[name] = self._attempt(name, partial(self._remove, name))
        for step in self.steps:
            was = step.serving.file if step.serving else None
            if was not in (None, self._file):
                self._reporter.warn(f"`{step.name}` was made by {was}, and is now this file's.")
            take = partial(step.take, self._reporter, force=self._options.force)
            outcome = self._attempt(step.name, take)
            for name in self._replaced_by(step.name) if outcome.action == "failed" else ():
                if pruned.pop(name, None):
                    outcome = outcome.model_copy(update=self._bring_back(name))
            yield outcome
        yield from pruned.values()

    def _replaced_by(self, name: str) -> list[str]:
        entry = next(each for each in self._entries if each.name == name)
        port = entry.settings.port or entry.models[0].profile.port or DEFAULT_PORT
        return [other for other, plan in self._unlisted.items() if plan.endpoint.port == port]

    def _bring_back(self, name: str) -> dict[str, str | None]:
        try:
            return {
                "restored": lifecycle.restart(listing.settings_for(name), self._reporter).profile
            }
        except Interrupted:
            raise
        except (Failure, OSError) as error:
            return {"restore_error": as_failure(error).in_words}

    def _attempt(self, name: str, work: Callable[[], Outcome]) -> Outcome:
        self._reporter.step(f"== {name}")
        try:
            return work()
        except Interrupted:
            raise
        except (Failure, OSError) as error:
            return Outcome.failed(name, as_failure(error))

    def _remove(self, name: str) -> Outcome:
        found = lifecycle.down(listing.settings_for(name), self._reporter)
        return Outcome(name=name, action="removed", profile=found.profile)

    def _made_and_unlisted(self) -> Iterator[tuple[str, Plan]]:
        """On the way, it ends any switch that an earlier `apply` left open."""
        listed = {entry.name for entry in self._entries}
        for name in listing.names():
            try:
                backend = backend_for(listing.settings_for(name), self._reporter)
                if not self._options.dry_run:
                    transaction.recover_if_idle(backend)
                release = backend.deployment.read().serving
            except (Failure, OSError) as error:
                if name not in listed:  # or else its entry fails
                    self._reporter.warn(f"`{name}` is left alone. {as_failure(error).in_words}")
                continue
            if release and release.file == self._file and name not in listed:
                yield name, release.plan


class _Warnings(Prefixed):
    def step(self, text: str) -> None:
        """A dry run of many entries says only what is to worry about."""


def _in_order(steps: Sequence[Step], sharing: Sharing) -> list[Step]:
    """Those that give up memory or a port go first. llama.cpp's --fit takes what is left, last."""

    def turn(step: Step) -> int:
        return 2 if not step.plan.footprint else 0 if sharing.growth(step) < (0, 0) else 1

    local = {step.name: step for step in steps if step.is_local}
    holders = {
        name: [
            other.name
            for other in local.values()
            if other is not step
            and other.serving
            and _clash(other.serving.plan.endpoint, step.plan.endpoint)
        ]
        for name, step in local.items()
    }
    waiting, ordered = sorted(steps, key=turn), []
    while waiting:
        names = {step.name for step in waiting}
        ready = [step for step in waiting if names.isdisjoint(holders.get(step.name, ()))]
        if not ready:
            first = waiting[0]
            message = f"`{first.name}` and `{holders[first.name][0]}` each wait for another's port."
            fix = "Move one to a free port first, and apply again."
            raise InvalidInput("port-in-use", f"{first.entry.place}: {message}", fix)
        ordered.append(ready[0])
        waiting.remove(ready[0])
    return ordered


def _clash(one: Endpoint, other: Endpoint) -> bool:
    return one.port == other.port and ports.overlap(one.bind, other.bind)
