"""Every model's checks, and only then every model's download."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llamadeploy.deploy import device as devices
from llamadeploy.deploy import gateway, preflight
from llamadeploy.deploy.fitting import Fitted
from llamadeploy.deploy.head_start import head_start
from llamadeploy.deploy.prepare import Checked, Survey, check, require_files
from llamadeploy.deploy.router.about import About
from llamadeploy.deploy.router.room import Room, warn_if_unqueued
from llamadeploy.deploy.state import Deployment
from llamadeploy.plan import dialect, origins
from llamadeploy.plan.make import Site
from llamadeploy.plan.plan import Device, Plan, Server
from llamadeploy.plan.router import make_router, naming
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import Reporter
from llamadeploy.weights import store


@dataclass(frozen=True)
class _Placed:
    name: str
    located: list[store.Located]
    device: Device
    fitted: Fitted
    growth_mib: int | None


@dataclass(frozen=True)
class Preparation:
    profiles: Sequence[Loaded]
    found: Survey
    deployment: Deployment
    reporter: Reporter
    models_max: int | None  # None: as many as fit
    force: bool

    def prepare(self) -> Plan:
        found, deployment, reporter = self.found, self.deployment, self.reporter
        placed = [self._place(loaded, record=True) for loaded in self.profiles]
        if found.endpoint.gateway:
            gateway.provide(found.endpoint.gateway, found.supplier.choices, deployment, reporter)
        checked, host = [], found.supplier.host
        meanwhile = partial(head_start, [each.located for each in placed], reporter)
        server = found.supplier.obtain(found.runtime, reporter, meanwhile)
        for each, site in zip(placed, self._sites(placed, server), strict=True):
            with naming(each.name):
                about = About(each.name, reporter)
                checked.append(
                    check(each.name, each.fitted, each.located, site, deployment, host, about)
                )
        count = self._sketch(checked, lambda text: Path()).models_max
        parts = []
        for model in checked:
            with naming(model.name):
                parts.append(model.fetch(reporter))
        plan = make_router(
            parts, checked[0].dialect, count, lambda text: deployment.keep(text.encode(), ".ini")
        )
        models = [
            model.model_copy(update={"growth_mib": each.growth_mib})
            for model, each in zip(plan.models, placed, strict=True)
        ]
        return plan.model_copy(update={"models": tuple(models)})

    def foresee(self) -> tuple[Plan, str]:
        """The plan and its preset, with nothing fetched but the weights' headers."""
        supplier = self.found.supplier
        placed = [self._place(loaded, record=False) for loaded in self.profiles]
        server = supplier.preview(self.found.runtime, self.reporter)
        models = [
            Checked(each.name, each.fitted, each.located, site, dialect.ANY)
            for each, site in zip(placed, self._sites(placed, server), strict=True)
        ]
        runtime = self.deployment.runtime(server.runtime)
        flags = preflight.foresee_dialect(runtime, models[0].sketch(), supplier.ref, self.reporter)
        texts = []

        def keep_nothing(text: str) -> Path:
            texts.append(text)
            return Path("PRESET.ini")

        plan = self._sketch([replace(each, dialect=flags) for each in models], keep_nothing)
        return plan, texts[0]

    @property
    def _room(self) -> Room:
        return Room(self.found.device, self.found.supplier.host, self.deployment)

    def _place(self, loaded: Loaded, *, record: bool) -> _Placed:
        profile, supplier = loaded.profile, self.found.supplier
        about = About(loaded.name, self.reporter)
        with naming(loaded.name):
            require_files(profile)
            # A profile with `gpu: off` stays on the CPU, beside the others on the GPU.
            on_gpu = devices.wants_gpu(supplier.choices, profile, supplier.host)
            device = self.found.device if on_gpu else Device()
            located = store.locate(
                profile.sources(), about, optional=loaded.optional, record=record
            )
            fitted = self._room.fit(profile, located, device, about, force=self.force)
        growth = self._room.growth_mib(fitted.profile, located, device)
        return _Placed(loaded.name, located, device, fitted, growth)

    def _sites(self, placed: Sequence[_Placed], server: Server) -> list[Site]:
        weights = [item.weight for each in placed for item in each.located]
        site = self.found.site(server, weights, self.deployment, self.reporter)
        if any(origins.chosen_by(each.fitted.profile) for each in placed):  # for the whole router
            site = replace(site, limit_origins=False)
        return [
            replace(site, device=each.device, folder=f"/router/{number}")
            for number, each in enumerate(placed, 1)
        ]

    def _sketch(self, models: Sequence[Checked], keep: Callable[[str], Path]) -> Plan:
        """What the preset can't hold shows here, before it has cost a download."""
        parts = []
        for model in models:
            with naming(model.name):
                parts.append(model.sketch())
        count = self._room.models_max(parts, self.models_max, self.reporter)
        plan = make_router(parts, models[0].dialect, count, keep)
        warn_if_unqueued(plan, models[0].dialect, self.reporter)
        return plan
