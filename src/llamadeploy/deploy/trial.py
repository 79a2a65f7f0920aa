"""Trying profiles on the real server, with the deployment put back afterwards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from llamadeploy.deploy.choices import ADDRESS, resolve
from llamadeploy.deploy.gateway import private_port
from llamadeploy.deploy.lifecycle import open_transaction
from llamadeploy.deploy.prepare import prepare, survey
from llamadeploy.deploy.records import Proof
from llamadeploy.deploy.transaction import Transaction
from llamadeploy.host.detect import detect
from llamadeploy.plan.plan import Plan
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings


@dataclass(frozen=True)
class Trials:
    transaction: Transaction

    def prepare(self, loaded: Loaded) -> Plan:
        """Check and fetch as `up` would, for a port where no client will find it."""
        transaction, reporter = self.transaction, self.transaction.reporter
        deployment, settings = transaction.deployment, transaction.settings
        last = deployment.read().serving
        choices = resolve(settings, loaded.profile, last, switch=False).choices
        private = dict.fromkeys(ADDRESS - {"network"}) | {"port": private_port()}
        choices = choices.model_copy(update=private)
        found = survey(loaded.profile, choices, settings, deployment, detect(), reporter)
        return prepare(loaded, found, deployment, reporter)

    def run(self, plan: Plan) -> AbstractContextManager[Proof]:
        """Start and prove it, and stop it at the end."""
        return self.transaction.try_out(plan)

    def stop_leftover(self) -> None:
        """After a trial was cut off, which may have been while it was being stopped."""
        if pending := self.transaction.deployment.read().pending:
            self.transaction.servers.stop(pending)

    def quietly(self) -> "Trials":
        """For many in a row, which would each say what the first said."""
        loud = self.transaction
        return Trials(Transaction(loud.deployment, loud.settings, loud.host, SILENT))


@contextmanager
def trials(settings: Settings, reporter: Reporter = SILENT) -> Iterator[Trials]:
    """What serves now is stopped for the first trial, and serves again at the end."""
    with open_transaction(settings, reporter) as transaction, transaction.borrowed():
        yield Trials(transaction)
