"""From several profiles to a router's Plan. Every model is checked before any is fetched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llamadeploy.deploy import device as devices
from llamadeploy.deploy.local.deployment import Context, LocalDeployment
from llamadeploy.deploy.local.prepare import gateway, memory, preflight
from llamadeploy.deploy.local.prepare.dry_run import assume_model
from llamadeploy.deploy.local.prepare.prefetch import prefetching
from llamadeploy.deploy.local.prepare.steps import CheckedProfile, Setup, check, mended_template
from llamadeploy.deploy.local.router.models_max import RouterMemory, warn_if_unqueued
from llamadeploy.plan import cors, dialect
from llamadeploy.plan.auto import rules
from llamadeploy.plan.auto.choose import Choice
from llamadeploy.plan.make import Site
from llamadeploy.plan.plan import Device, Plan, Server
from llamadeploy.plan.router import make_router, naming
from llamadeploy.profile.audit import require_files
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import Prefixed, Reporter
from llamadeploy.weights import store


@dataclass(frozen=True)
class _Placed:
    name: str
    located: list[store.Located]
    device: Device
    choice: Choice


@dataclass(frozen=True)
class CheckedRouter:
    """A router that lacks only its models' weights to become a Plan."""

    models: Sequence[CheckedProfile]
    models_max: int
    deployment: LocalDeployment

    def fetch(self, reporter: Reporter) -> Plan:
        parts = []
        for model in self.models:
            with naming(model.name):
                parts.append(model.fetch(reporter))
        plan = make_router(parts, self.models[0].dialect, self.models_max, self._keep)
        routed = [
            model.model_copy(update={"growth_mib": checked.choice.growth_mib})
            for model, checked in zip(plan.models, self.models, strict=True)
        ]
        return plan.model_copy(update={"models": tuple(routed)})

    def smaller(self, cause: str, share: float) -> "CheckedRouter":
        return replace(self, models=[model.smaller(cause, share) for model in self.models])

    def _keep(self, preset: str) -> Path:
        return self.deployment.keep(preset.encode(), ".ini")


@dataclass(frozen=True)
class Preparation:
    context: Context
    profiles: Sequence[Loaded]
    setup: Setup
    models_max: int | None  # None: as many as fit
    force: bool
    unseen: bool = False  # the machine is known only by its --target

    def check(self) -> CheckedRouter:
        setup, deployment, reporter = self.setup, self.context.deployment, self.context.reporter
        placed = [self._place(loaded, record=True) for loaded in self.profiles]
        if setup.endpoint.gateway:
            gateway.provide(setup.endpoint.gateway, setup.finder.choices, deployment, reporter)
        checked, host = [], setup.finder.host
        on_compile = partial(prefetching, [each.located for each in placed], reporter)
        server = setup.finder.obtain(setup.runtime, reporter, on_compile)
        for each, site in zip(placed, self._sites(placed, server), strict=True):
            with naming(each.name):
                context = self._context_of(each.name)
                checked.append(check(context, each.name, each.choice, each.located, site, host))
        count = self._sketch(checked, lambda text: Path()).models_max
        return CheckedRouter(checked, count, deployment)

    def dry_run(self) -> tuple[Plan, str]:
        """The plan and its preset, with nothing fetched but the weights' headers."""
        placed = [self._place(loaded, record=False) for loaded in self.profiles]
        server = self.setup.finder.preview(self.setup.runtime, self.context.reporter)
        return self._assume(placed, server, lambda text: Path("PRESET.ini"), write=False)

    def export(self, *, write: bool = True) -> tuple[Plan, str]:
        """The same for `render`. The plan names the place at which the preset would be kept."""
        deployment = self.context.deployment
        placed = [self._expect(loaded) for loaded in self.profiles]
        server = self.setup.finder.assume(self.setup.runtime, look_around=not self.unseen)
        return self._assume(
            placed, server, lambda text: deployment.kept_as(text.encode(), ".ini"), write=write
        )

    def _assume(
        self,
        placed: Sequence[_Placed],
        server: Server,
        path_of: Callable[[str], Path],
        *,
        write: bool,
    ) -> tuple[Plan, str]:
        """Make the plan without starting the server. `write` keeps any mended template."""
        models = []
        for each, site in zip(placed, self._sites(placed, server), strict=True):
            template = mended_template(self._context_of(each.name), each.choice, write=write)
            models.append(
                CheckedProfile(each.name, each.choice, each.located, site, dialect.ANY, template)
            )
        runtime = self.context.deployment.runtime(server.runtime)
        flags = preflight.assume_dialect(
            runtime, models[0].sketch(), self.setup.finder.ref, self.context.reporter
        )
        texts = []

        def keep_nothing(text: str) -> Path:
            texts.append(text)
            return path_of(text)

        plan = self._sketch([replace(each, dialect=flags) for each in models], keep_nothing)
        return plan, texts[0]

    @property
    def _share(self) -> float:
        return rules.GROWTH_IN_ROUTER / len(self.profiles)

    @property
    def _memory(self) -> RouterMemory:
        return RouterMemory(self.setup.device, self.setup.finder.host, self.context.deployment)

    def _place(self, loaded: Loaded, *, record: bool) -> _Placed:
        profile, finder = loaded.profile, self.setup.finder
        reporter = Prefixed(loaded.name, self.context.reporter)
        with naming(loaded.name):
            require_files(profile)
            # A profile with `gpu: off` stays on the CPU, beside the others on the GPU.
            on_gpu = devices.wants_gpu(finder.choices, profile, finder.host)
            device = self.setup.device if on_gpu else Device()
            here = (device, finder.host, self.context.deployment, reporter)
            loaded = memory.settle(loaded, *here, record=record)
            located = store.locate(
                loaded.profile.sources(), reporter, optional=loaded.optional, record=record
            )
            choice = memory.fit(loaded, located, *here, force=self.force, share=self._share)
        return _Placed(loaded.name, located, device, choice)

    def _expect(self, loaded: Loaded) -> _Placed:
        """Like `_place`, for a machine or weights that may be out of sight."""
        on_cpu = loaded.profile.gpu == "off" and not self.setup.finder.choices.gpus
        setup = replace(self.setup, device=Device()) if on_cpu else self.setup
        with naming(loaded.name):
            context = self._context_of(loaded.name)
            choice, located = assume_model(context, loaded, setup, share=self._share)
        return _Placed(loaded.name, located, setup.device, choice)

    def _context_of(self, model: str) -> Context:
        return self.context.reporting_to(Prefixed(model, self.context.reporter))

    def _sites(self, placed: Sequence[_Placed], server: Server) -> list[Site]:
        weights = [item.weight for each in placed for item in each.located]
        site = self.setup.site(self.context, server, weights)
        if any(cors.chosen_by(each.choice.profile) for each in placed):  # for the whole router
            site = replace(site, limit_origins=False)
        return [
            replace(site, device=each.device, folder=f"/router/{number}")
            for number, each in enumerate(placed, 1)
        ]

    def _sketch(self, models: Sequence[CheckedProfile], keep: Callable[[str], Path]) -> Plan:
        """Make the plan with no weights, so that what the preset can't hold costs no download."""
        parts = []
        for model in models:
            with naming(model.name):
                parts.append(model.sketch())
        count = self._count(parts)
        plan = make_router(parts, models[0].dialect, count, keep)
        warn_if_unqueued(plan, models[0].dialect, self.context.reporter)
        return plan

    def _count(self, parts: Sequence[Plan]) -> int:
        reporter = self.context.reporter
        if not self.unseen:
            return self._memory.models_max(parts, self.models_max, reporter)
        if not self.models_max:
            reporter.step("One model loaded at a time, as the memory is unknown (--models-max)")
        return min(self.models_max or 1, len(parts))
