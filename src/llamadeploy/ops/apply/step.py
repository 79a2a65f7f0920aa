"""One entry, with what its dry run showed. It goes through the same functions as `up` does."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llamadeploy.deploy import lifecycle, router_lifecycle
from llamadeploy.deploy.choose_backend import LOCAL, backend_for, choose
from llamadeploy.deploy.results import Difference, Preview
from llamadeploy.deploy.state.records import Release
from llamadeploy.ops.apply.outcome import Action, Outcome
from llamadeploy.plan.plan import Plan
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.report import SILENT, Reporter


@dataclass(frozen=True)
class Step:
    entry: Entry
    preview: Preview
    serving: Release | None
    changes: tuple[Difference, ...]

    @classmethod
    def of(cls, entry: Entry, reporter: Reporter = SILENT) -> "Step":
        """Make its dry run. Whether it fits is judged later, with the others."""
        settings = entry.settings
        if entry.is_router:
            options: dict[str, Any] = {"models_max": entry.models_max, "force": True}
            preview = router_lifecycle.preview(entry.models, settings, reporter, **options)
        else:
            preview = lifecycle.preview_up(entry.models[0], settings, reporter)
        backend = backend_for(settings, fresh=True)
        serving, changes = backend.deployment.read().serving, list(preview.differences or ())
        if serving:
            found = backend.status(repeated=True)
            if found.phase not in ("serving", "sleeping") or serving.latest_proof.fault:
                now = "failed its last proof" if found.running else found.phase
                changes.append(Difference(key="state", old=now, new="serving"))
            elif found.problem and not changes:  # such as a replica that is gone
                changes.append(
                    Difference(key="state", old=found.problem.rstrip("."), new="serving")
                )
        return cls(entry, preview, serving, tuple(changes))

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def plan(self) -> Plan:
        return self.preview.plan

    @cached_property
    def is_local(self) -> bool:
        return choose(self.entry.settings, fresh=True) == LOCAL

    @property
    def action(self) -> Action:
        return "created" if not self.serving else "changed" if self.changes else "unchanged"

    def expected(self) -> Outcome:
        facts: dict[str, Any] = {"profile": self.plan.profile, "url": self.preview.url}
        return Outcome(name=self.name, action=self.action, changes=self.changes, **facts)

    def take(self, reporter: Reporter, *, force: bool) -> Outcome:
        """Serve it, or prove it again if it serves already."""
        entry = self.entry.declaring(leaving=frozenset())
        if entry.is_router:
            options: dict[str, Any] = {"models_max": entry.models_max, "force": force}
            found = router_lifecycle.up(entry.models, entry.settings, reporter, **options)
        else:
            found = lifecycle.up(entry.models[0], entry.settings, reporter, force=force)
        for warning in found.warnings:
            reporter.warn(warning)
        now = backend_for(entry.settings).deployment.require_running()
        kept = self.serving and self.serving.proof.at == now.proof.at  # that of its start
        action = "changed" if self.action == "unchanged" and not kept else self.action
        return self.expected().model_copy(update={"action": action, "url": found.url})
