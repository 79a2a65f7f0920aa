"""Replacing a server so that it ends with the new one proven, or with the old one back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from llamadeploy.deploy import fitting, guard
from llamadeploy.deploy.claim import port_claimed
from llamadeploy.deploy.gateway import in_lane, on_free_port
from llamadeploy.deploy.outage import EngineWatch
from llamadeploy.deploy.records import Proof, Release, State
from llamadeploy.deploy.servers import Servers
from llamadeploy.deploy.state import Deployment
from llamadeploy.deploy.way_back import protect, require_startable, require_way_back
from llamadeploy.errors import Failure, Interrupted, as_failure
from llamadeploy.host.detect import detect
from llamadeploy.host.facts import Host
from llamadeploy.plan.plan import Plan
from llamadeploy.report import Reporter
from llamadeploy.settings import Choices, Settings

_NO_ENGINE = ("docker-not-running", "docker-permission")


class Transaction:
    """The caller holds the deployment's lock.

    Each step is written to the state before it is taken, so `recover` can follow a crash anywhere.
    """

    def __init__(
        self, deployment: Deployment, settings: Settings, host: Host, reporter: Reporter
    ) -> None:
        self.deployment = deployment
        self.settings = settings
        self.host = host
        self.reporter = reporter
        self.force = False  # stop the old server even if it could not be brought back
        self.servers = Servers(deployment, settings, host, reporter)

    def replace(
        self,
        plan: Plan,
        options: Choices,
        keys: Sequence[str] | None = None,
        once_proven: Callable[[], None] = lambda: None,
    ) -> None:
        """With `keys`, the new server gets those, and it does not count as a change of plan.

        If `once_proven` fails, the switch is undone.
        """
        before = self.deployment.read()
        old = before.serving.plan if before.serving else None
        require_startable(plan, self.deployment, self.reporter)
        plan = in_lane(plan, old)
        self.deployment.reserve.claim()
        watch = EngineWatch(self.deployment.engine, old or plan, self.reporter)
        with port_claimed(plan.endpoint, self.deployment), self._guarded(plan, old):
            with self._undone_on_failure(before, watch):
                proof = self._bring_up(plan, old, keys)
                once_proven()
                self.servers.admit(plan)
                same = before.current and before.current.plan.digest == plan.digest
                if before.current and same:
                    self._warn_if_slower(proof, before.current)
                release = Release(plan=plan, proof=proof, latest_proof=proof, options=options)
                self._commit(
                    State(
                        current=release,
                        previous=before.previous if same or keys else before.current,
                        retiring=old if self.deployment.read().old_untouched else None,
                    )
                )
            self._conclude(release, watch)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For `try_out`. Whatever happens inside, what served before serves again after it."""
        before = self.deployment.read()
        old = before.serving.plan if before.serving else None
        if old:
            require_way_back(old, self.deployment, self.reporter)
        self.deployment.reserve.claim()
        watch = EngineWatch(self.deployment.engine, old, self.reporter)
        with self._guarded(old):
            with self._undone_on_failure(before, watch):
                yield
            if problem := self._undo(before, keep_log=False).get("restore_error"):
                message = f"What served before did not come back: {problem}"
                raise Failure("server-crashed", message, "Run `llamadeploy up` again.")

    @contextmanager
    def try_out(self, plan: Plan) -> Iterator[Proof]:
        """Run a plan that has no gateway, with the machine to itself, and record nothing."""
        state = self.deployment.read()
        if state.serving and not state.pending:
            old = state.serving.plan
            self._make_way(plan, old, hold=self.deployment.caddy.stands_before(old))
        self.deployment.update(pending=plan)
        try:
            yield self.servers.start(plan)
        finally:
            self.servers.stop(plan)

    def recover(self) -> dict[str, object] | None:
        """End a switch that was cut off, by `kill -9` or a power cut, and say how that went."""
        self.deployment.mend_state(self.reporter)
        state = self.deployment.read()
        if state.pending:
            self.reporter.warn(f"The switch to {state.pending.profile} was cut off; undoing it.")
            with self._guarded(*state.plans):
                return self._undo(state)
        self._finish()
        return None

    def restart(self, release: Release) -> None:
        """Start a sick server afresh. It must reach its old speed, and is not waited for."""
        plan = release.plan
        self.deployment.keys.settle()
        self.servers.keep_log(plan)
        with self._guarded(plan):
            try:
                if plan.lane:  # on record, so that a crash can't leave requests waiting
                    with suppress(OSError):  # a full disk must not keep it from healing
                        self.deployment.update(pending=plan)
                        self.deployment.caddy.hold()
                self.servers.stop(plan)
                plan = on_free_port(plan)
                proof = self.servers.start(plan)
                self.servers.prover(plan).require_speed(proof, release)
                self.servers.admit(plan)
                release = release.model_copy(update={"latest_proof": proof})
            except BaseException as error:
                failure = as_failure(error)
                self.servers.keep_log(plan)
                self.servers.give_up(plan, failure)
                latest = release.latest_proof.failed(failure)
                release = release.model_copy(update={"latest_proof": latest})
                raise
            finally:
                current = release.model_copy(update={"plan": plan})
                with suppress(OSError):
                    self.deployment.update(current=current, pending=None)

    def prove_again(self, release: Release, *, deep: bool = False) -> None:
        if release.plan.lane:
            self.deployment.caddy.require_open(release.plan)
        prover = self.servers.prover(release.plan)
        with self._noting_failure():
            prover.wait_until_ready()
        self.deployment.require_key(release.plan)
        with self._noting_failure():
            proof = prover.prove_again(release, deep=deep)
        self.deployment.require_same_files(release.plan)
        self.deployment.update(current=release.model_copy(update={"latest_proof": proof}))

    def stop(self, plan: Plan) -> None:
        self._close(plan)
        self.servers.drain(plan)
        self.servers.stop(plan)
        self.servers.stop_gateway(plan)

    def _bring_up(self, plan: Plan, old: Plan | None, keys: Sequence[str] | None) -> Proof:
        overlap, caddy = self.settings.overlap, self.deployment.caddy
        seamless = bool(old and caddy.stands_before(old) and caddy.stands_before(plan))
        beside = bool(old and seamless and self.deployment.is_running(old)) and (
            fitting.fits_beside(plan, detect()) if overlap is None else overlap
        )
        if beside:
            self.deployment.update(pending=plan, old_untouched=True)
        else:
            protect(plan, self.servers, force=self.force)
            self._make_way(plan, old or plan, hold=seamless)
        if keys:
            self.deployment.keys.change(keys)
        try:
            return self.servers.start(plan)
        except Failure as failure:
            if not (old and beside and failure.cause.endswith("-oom")):
                raise
        self.reporter.warn(f"{plan.profile} does not fit beside {old.profile} after all.")
        self.servers.stop(plan)
        protect(plan, self.servers, force=self.force, may_fit=False)
        self._make_way(plan, old, hold=True)
        return self.servers.start(plan)

    def _make_way(self, plan: Plan, old: Plan, *, hold: bool) -> None:
        """Stop the old server. With `hold`, its gateway stays, and keeps new requests waiting."""
        if hold:
            self.deployment.update(pending=plan, old_untouched=True)
            self.reporter.step("Holding new requests")
            self._hold(old)
        elif self.deployment.caddy.stands_before(old):
            self.deployment.update(pending=plan, old_untouched=True)
            self.reporter.warn("The gateway itself changes, so clients see a gap this once.")
            self._close(old)
        self.servers.drain(old)
        # From here on the old server may have been told to stop, so undoing means starting it.
        self.deployment.update(pending=plan, old_untouched=False)
        self.servers.stop(old)
        if not hold:
            self.servers.stop_gateway(old)

    def _commit(self, state: State) -> None:
        try:
            self.deployment.write(state)
        except KeyboardInterrupt:
            if self.deployment.read().pending:
                raise
            self.deployment.write(state)  # it is on record, so it is too late to undo

    def _conclude(self, release: Release, watch: EngineWatch) -> None:
        """The new server is proven and serves, so what goes wrong now is no reason to undo."""
        try:
            self._finish()
        except KeyboardInterrupt:
            self.reporter.warn("Cutting off the requests that the old server still has.")
            self._finish(drain=False)
        except (Failure, OSError):
            self.deployment.reserve.release()
            outage = watch.outage()
            if outage and outage.cause in _NO_ENGINE:
                raise
            self._finish(drain=False)
            if outage:
                self.servers.reopen(release.plan)
                self.prove_again(release)

    def _finish(self, *, drain: bool = True) -> None:
        """What is left once the new server is on record."""
        self.deployment.keys.settle()
        if retiring := self.deployment.read().retiring:
            if drain:
                self.servers.drain(retiring)
            self.servers.stop(retiring)
            self.deployment.update(retiring=None)

    def _hold(self, plan: Plan) -> None:
        if plan.lane:
            self.deployment.caddy.hold()

    def _close(self, plan: Plan) -> None:
        if plan.lane:
            self.deployment.caddy.close()

    def _guarded(self, *plans: Plan | None) -> AbstractContextManager[None]:
        behind_gateway = any(plan and plan.lane for plan in plans)
        return guard.standing_by(self.deployment.name) if behind_gateway else nullcontext()

    def _warn_if_slower(self, proof: Proof, before: Release) -> None:
        if slower := proof.collapse_from(before.proof):
            self.reporter.warn(f"{slower} That is now the speed to hold it against.")

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.deployment.note_failed_proof(failure)
            raise

    @contextmanager
    def _undone_on_failure(self, before: State, watch: EngineWatch) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            failure = as_failure(error)
            try:
                if (outage := watch.outage()) and not isinstance(failure, Interrupted):
                    failure = outage
                failure.details |= self._undo(before, failure)
            except KeyboardInterrupt:
                guard.take_over(self.deployment.name)
                status = self.deployment.command("status")
                raise Interrupted(
                    f"It is being undone in the background; see `{status}`."
                ) from error
            if failure is error:
                raise
            raise failure from error

    def _undo(
        self, before: State, failure: Failure | None = None, *, keep_log: bool = True
    ) -> dict[str, object]:
        """Returns what a report of the failure should add. Only a second Ctrl-C escapes it."""
        state = self.deployment.read()
        if not (failed := state.pending):
            return {}
        details = self.servers.keep_log(failed, failure) if keep_log else {}
        old = before.serving.plan if before.serving else None
        self.deployment.reserve.release()
        second = None
        try:
            self.deployment.keys.revert()
            if not (old and state.old_untouched and self._go_back(failed, old)):
                proof = self._restore(failed, old)
                if proof and before.current and before.current.latest_proof.fault:
                    current = before.current.model_copy(update={"latest_proof": proof})
                    before = before.model_copy(update={"current": current})
            details["restored"] = old.profile if old else None
        except (Failure, OSError) as error:
            second = as_failure(error)
            details |= {"restored": None, "restore_error": second.in_words}
            if old and old.lane and state.old_untouched and second.cause in _NO_ENGINE:
                with suppress(OSError):  # it may well be running, or come back with the engine
                    self.deployment.caddy.send_to(old.lane)
            elif not (old and state.old_untouched and second.cause in _NO_ENGINE):
                self.servers.give_up(old or failed, second)
            if second.cause in (*_NO_ENGINE, "disk-full"):
                return details  # left pending, so that the next command tries again
        with suppress(OSError):
            self.deployment.write(
                before.model_copy(update={"pending": None, "old_untouched": False})
            )
        if old and second:
            self.deployment.note_failed_proof(second)
        return details

    def _go_back(self, failed: Plan, old: Plan) -> bool:
        """To the old server as it runs, if it still does, and answers rightly."""
        serving = self.deployment.read().serving
        if not self.deployment.is_running(old) or (
            serving and self.servers.answers_wrongly(serving)
        ):
            return False
        try:
            self.servers.reopen(old)
        except Failure:
            return False
        try:
            self.servers.drain(failed)  # it may have been given clients just before the end
            self.servers.stop(failed)
        except Failure as failure:  # no reason to give up on a server that works
            self.reporter.warn(f"{failed.profile} is still there: {failure.in_words}")
        return True

    def _restore(self, failed: Plan, old: Plan | None) -> Proof | None:
        try:
            self._hold(failed)
            if failed.lane:
                self.servers.drain(failed)
            self.servers.stop(failed)
            if not (old and self.deployment.caddy.stands_before(old)):
                self._close(failed)
                self.servers.stop_gateway(failed)
        except Failure:
            # A dead engine must not keep a native server from coming back.
            if not old or old.server.runtime == failed.server.runtime:
                raise
        if not old:
            return None
        self.reporter.step(f"Restoring {old.profile}")
        self._hold(old)
        self.servers.stop(old)
        require_startable(old, self.deployment, self.reporter)
        proof = self.servers.start(old)
        self.servers.admit(old)
        return proof
