"""Noticing that the Docker engine stopped or restarted in the middle of our work."""

from llamadeploy.engine import Engine
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Plan
from llamadeploy.report import Reporter


class EngineWatch:
    """An engine that stops ends its containers first, which looks like a crash of the server."""

    def __init__(self, engine: Engine, plan: Plan | None, reporter: Reporter) -> None:
        self._engine = engine
        self._reporter = reporter
        self._run = engine.run_id() if plan and plan.server.runtime == "docker" else None

    def outage(self) -> Failure | None:
        """If there was one. An engine that is away is first given time to come back."""
        if self._run is None:
            return None
        try:
            if self._engine.run_id() == self._run:
                return None
        except Failure as failure:
            self._reporter.warn("Docker has stopped answering. Waiting a minute for it.")
            if not self._engine.comes_back():
                return failure
        message = "Docker was restarted, and its containers with it."
        return Failure("engine-error", message, "Run the same command again.")
