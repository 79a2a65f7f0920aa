"""Import paths from earlier releases, which keep working. Nothing in this package uses them."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A module's names are looked for in its successor, unless they have a line of their own.
_MOVED = {
    "deploy.building": "artifacts.build",
    "deploy.cluster.lifecycle:dry_run": "old_paths:_cluster_dry_run",
    "deploy.cluster.lifecycle:earlier": "old_paths:_cluster_earlier",
    "deploy.cluster.prepare": "deploy.kubernetes.prepare",
    "deploy.cluster.state": "deploy.kubernetes.state",
    "deploy.cluster.state:Home": "deploy.kubernetes.deployment:ClusterDeployment",
    "deploy.cluster.status": "deploy.kubernetes.status",
    "deploy.cluster.status:settle": "old_paths:_cluster_settle",
    "deploy.cluster.status:url_of": "old_paths:_cluster_url",
    "deploy.diagnosis": "deploy.local.diagnosis",
    "deploy.events": "deploy.state.watchdog_events",
    "deploy.export": "deploy.local.prepare.dry_run",
    "deploy.forecast:Forecast": "deploy.memory_plan:MemoryPlan",
    "deploy.forecast:forecast": "deploy.memory_plan:plan_memory",
    "deploy.lifecycle:earlier": "old_paths:_earlier",
    "deploy.prune": "artifacts.prune",
    "deploy.receipts": "artifacts.loaded_bundles",
    "deploy.receipts:Receipts": "artifacts.loaded_bundles:LoadedBundles",
    "deploy.records": "deploy.state.records",
    "deploy.router.choose": "deploy.local.router.switch",
    "deploy.router.lifecycle": "deploy.router_lifecycle",
    "deploy.router.lifecycle:dry_run": "old_paths:_router_dry_run",
    "deploy.router.lifecycle:switch": "old_paths:_router_switch",
    "deploy.settle:settle": "deploy.local.backend:recovered",
    "deploy.state:Deployment": "deploy.local.deployment:LocalDeployment",
    "deploy.state:Proof": "deploy.state.records:Proof",
    "deploy.state:Release": "deploy.local.state:LocalRelease",
    "deploy.state:State": "deploy.local.state:LocalState",
    "deploy.status": "deploy.local.status",
    "deploy.storage": "artifacts.pull",
    "deploy.storage:Leftover": "artifacts.prune:Leftover",
    "deploy.storage:prune": "artifacts.prune:prune",
    "deploy.whereabouts:on_cluster": "old_paths:_on_cluster",
    "deploy.whereabouts:refuse_cluster_options": "deploy.choose_backend:refuse_settings_of_others",
    "deploy.whereabouts:require_this_machine": "deploy.choose_backend:require_local",
    "files": "support.files",
    "ops.bundle.create": "artifacts.bundle.create",
    "ops.bundle.load": "artifacts.bundle.load",
    "ops.bundle.remove": "artifacts.bundle.load",
    "ops.provision.proxmox:survey": "ops.provision.proxmox:needed_changes",
    "ops.provision.survey:MENDS": "causes:PROVISION_MAY_MEND",
    "ops.provision.survey:survey": "ops.provision.steps:needed_changes",
    "ops.remote.box.wire": "ops.remote.agent.wire",
    "ops.remote.console": "ops.remote.runner",
    "ops.remote.group": "ops.remote.groups",
    "ops.remote.group:Outcome": "ops.remote.groups:HostOutcome",
    "ops.remote.hosts": "ops.remote.groups",
    "ops.remote.luggage:Luggage": "ops.remote.uploads:Uploads",
    "ops.tune.origin": "ops.tune.profiles",
    "ops.tune.outcome:Outcome": "ops.tune.tuner:TuneResult",
    "ops.tune.saving": "ops.tune.profiles",
    "paths": "support.paths",
    "profile.imports.deployment": "profile.imports.noxgle_env",
    "profile.loader:absolute": "support.paths:absolute",
    "userfile": "support.userfile",
    "yamlfile": "support.yamlfile",
}


class Finder:
    """Stands last in `sys.meta_path`, and makes the modules that no longer have a file."""

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        old = fullname.removeprefix(f"{__package__}.")
        if old == fullname or not any(
            f"{key}:".startswith((f"{old}.", f"{old}:")) for key in _MOVED
        ):
            return None
        return ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = getattr_for(module.__name__)


def getattr_for(module: str) -> Callable[[str], object]:
    """A module's `__getattr__`, which finds the names that have left it."""
    old = module.removeprefix(f"{__package__}.")

    def find(name: str) -> object:
        if new := _MOVED.get(f"{old}:{name}"):
            return _get(new)
        if old == "deploy.cluster.lifecycle" and name in ("up", "rollback", "verify", "down"):
            return _only_on_kubernetes(_get(f"deploy.lifecycle:{name}"))
        if old in _MOVED:
            return getattr(_get(_MOVED[old]), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _get(path: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{path}")


# These functions have no successor with just the same arguments and result.


def _only_on_kubernetes(function: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def call(*args: Any, **options: Any) -> object:
        given = inspect.signature(function).bind(*args, **options).arguments
        chosen = {"runtime": "kubernetes", "explicit": given["settings"].explicit | {"runtime"}}
        return function(**given | {"settings": given["settings"].model_copy(update=chosen)})

    return call


def _cluster(settings: Any, reporter: Any = None, *, fresh: bool = False) -> Any:
    backend = _get("deploy.kubernetes.backend:KubernetesBackend")
    return backend(settings, reporter or _get("report:SILENT"), fresh=fresh)


def _cluster_dry_run(
    loaded: Any, settings: Any, reporter: Any = None, *, switch: bool = False
) -> Any:
    backend = _cluster(settings, reporter, fresh=not switch)
    return backend.dry_run(loaded, switch=switch), backend.deployment


def _cluster_earlier(home: Any) -> Any:
    return _get("deploy.lifecycle:change_back")(_cluster(home.settings))


def _cluster_settle(settings: Any, reporter: Any = None) -> Any:
    _get("deploy.transaction:recover_if_idle")(backend := _cluster(settings, reporter))
    return backend.deployment


def _cluster_url(spec: Any, home: Any) -> Any:
    return home.url_of(spec)


def _on_cluster(settings: Any, *, fresh: bool = False) -> bool:
    return bool(_get("deploy.choose_backend:choose")(settings, fresh=fresh) == "kubernetes")


def _earlier(deployment: Any) -> Any:
    settings = _get("settings:Settings")(name=deployment.name)
    backend = _get("deploy.local.backend:LocalBackend")(settings, _get("report:SILENT"))
    change = _get("deploy.lifecycle:change_back")(backend)
    return change.plan, change.options


def _router_dry_run(
    profiles: Any,
    settings: Any,
    reporter: Any = None,
    *,
    models_max: Any = None,
    force: bool = False,
) -> Any:
    given = profiles, settings, reporter or _get("report:SILENT")
    preview = _get("deploy.router_lifecycle:preview")(*given, models_max=models_max, force=force)
    return preview.plan, preview.details["preset"]


def _router_switch(wanted: Any, settings: Any, reporter: Any = None) -> Any:
    _get("deploy.local.router.switch:require_router")(
        _get("deploy.local.backend:recovered")(settings)
    )
    return _get("deploy.lifecycle:switch")(wanted, settings, reporter or _get("report:SILENT"))
