"""Put llama.cpp's server on NVIDIA machines, and prove that it answers.

The names in `__all__` are the public API, which docs/python.md describes. The rest is internal.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from llamadeploy import old_paths

__version__ = "0.1.0"
__all__ = [
    "Failure",
    "Interrupted",
    "InvalidInput",
    "Loaded",
    "MemoryPlan",
    "Proof",
    "Reporter",
    "Settings",
    "Status",
    "down",
    "load",
    "load_settings",
    "ls",
    "plan",
    "restart",
    "rollback",
    "status",
    "switch",
    "up",
    "verify",
]

sys.meta_path.append(old_paths.Finder())

if TYPE_CHECKING:
    from llamadeploy.deploy.lifecycle import down, restart, rollback, status, switch, up, verify
    from llamadeploy.deploy.listing import ls
    from llamadeploy.deploy.memory_plan import MemoryPlan
    from llamadeploy.deploy.memory_plan import plan_memory as plan
    from llamadeploy.deploy.results import Status
    from llamadeploy.deploy.state.records import Proof
    from llamadeploy.errors import Failure, Interrupted, InvalidInput
    from llamadeploy.profile.loader import Loaded, load
    from llamadeploy.report import Reporter
    from llamadeploy.settings import Settings, load_settings
else:
    _MODULES = {
        "deploy.lifecycle": ("up", "switch", "restart", "rollback", "status", "verify", "down"),
        "deploy.listing": ("ls",),
        "deploy.memory_plan": ("MemoryPlan",),
        "deploy.results": ("Status",),
        "deploy.state.records": ("Proof",),
        "errors": ("Failure", "Interrupted", "InvalidInput"),
        "profile.loader": ("Loaded", "load"),
        "report": ("Reporter",),
        "settings": ("Settings", "load_settings"),
    }

    def __getattr__(name: str) -> object:
        """Import a name when it is first used, so that `--help` loads none of them."""
        if name == "plan":
            return import_module(f"{__name__}.plan")  # a package too, and callable
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
