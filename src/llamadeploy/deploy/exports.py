"""What `render` prints of one entry: a server of this machine's kind, for the user to run."""

from dataclasses import dataclass, replace

from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prepare import dry_run
from llamadeploy.deploy.local.router.prepare import Preparation
from llamadeploy.deploy.local.router.shared_keys import common_profile
from llamadeploy.image.targets import Target
from llamadeploy.plan.plan import Plan, RuntimeName
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.report import SILENT, Reporter


@dataclass(frozen=True)
class Export:
    plan: Plan
    preset: str | None = None  # a router's

    def write_preset(self) -> str | None:
        """Put the preset where the plan says that it is, and return that path."""
        if not self.preset:
            return None
        return str(LocalDeployment(self.plan.name).keep(self.preset.encode(), ".ini"))


def export(entry: Entry, runtime: RuntimeName, reporter: Reporter = SILENT) -> Export:
    """With a `target`, this needs no GPU, engine or network."""
    if not entry.is_router:
        return Export(dry_run.export(entry.models[0], entry.settings, runtime, reporter))
    preparation = _preparation(entry, runtime, reporter)
    plan, preset = preparation.export()
    dry_run.provide_for_export(preparation.context, plan)
    return Export(plan, preset)


def require_routable(entry: Entry, target: Target) -> None:
    """Refuse models that no router for that target could serve together. It writes nothing."""
    machine = {"target": target.name if target.archs else "cpu", "cpu": None, "gpus": None}
    there = replace(entry, settings=entry.settings.model_copy(update=machine))
    _preparation(there, "docker", SILENT).export(write=False)


def _preparation(entry: Entry, runtime: RuntimeName, reporter: Reporter) -> Preparation:
    context = Context(LocalDeployment(entry.name), entry.settings, reporter)
    common = common_profile(entry.models, entry.settings, reporter)
    setup, unseen = dry_run.export_setup(context, common, runtime), bool(entry.settings.target)
    return Preparation(context, entry.models, setup, entry.models_max, force=True, unseen=unseen)
