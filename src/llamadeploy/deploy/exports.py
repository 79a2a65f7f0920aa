"""What `render` prints of one entry: a server of this machine's kind, for the user to run."""

from dataclasses import dataclass

from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prepare import dry_run
from llamadeploy.deploy.local.router.prepare import Preparation
from llamadeploy.deploy.local.router.shared_keys import common_profile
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
    context = Context(LocalDeployment(entry.name), entry.settings, reporter)
    common = common_profile(entry.models, entry.settings, reporter)
    setup = dry_run.export_setup(context, common, runtime)
    plan, preset = Preparation(context, entry.models, setup, entry.models_max, force=True).export()
    dry_run.provide_for_export(context, plan)
    return Export(plan, preset)
