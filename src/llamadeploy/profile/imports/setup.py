"""What an import comes to: deployments, each of one model or of several on one port."""

import os
from dataclasses import dataclass, field
from typing import Any

from llamadeploy.profile import file_keys
from llamadeploy.profile.imports.imported import Imported, Remark

_SHARED = ("port", "bind", "sleep_idle")


@dataclass
class Deployment:
    name: str
    models: dict[str, Imported]  # by name
    # What a router's models share, by the names of `router`'s options. One model keeps its own.
    shared: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def router(cls, name: str, models: dict[str, Imported], at_once: int | None) -> "Deployment":
        first, *others = (model.values for model in models.values())
        if not others:
            return cls(name, models)
        keys = [k for k in _SHARED if k in first and all(o.get(k) == first[k] for o in others)]
        shared = {key: first[key] for key in keys} | ({"models_max": at_once} if at_once else {})
        for model in models.values():
            model.values = {key: value for key, value in model.values.items() if key not in keys}
        return cls(name, models, shared)


@dataclass
class Setup:
    deployments: list[Deployment]
    remarks: Imported  # on the whole of it

    @property
    def models(self) -> list[Imported]:
        return [model for each in self.deployments for model in each.models.values()]

    @property
    def warnings(self) -> list[str]:
        """One that holds for several models is given once, so that it buries no other."""
        alike: dict[str, dict[str, None]] = {}
        for part in self.models:
            for warning in part.warnings:
                text = warning.text if isinstance(warning, Remark) and self.models[1:] else warning
                alike.setdefault(text, {})[warning] = None
        return self.remarks.warnings + [
            f"{first} The same goes for {len(rest)} more." if rest else first
            for first, *rest in alike.values()
        ]

    @property
    def notes(self) -> list[str]:
        parts = (self.remarks, *self.models)
        return list(dict.fromkeys(text for part in parts for text in part.notes))

    def warn_of_missing_files(self) -> None:
        """The only sign of a path that was a container's, where the input names no container."""
        files = (file for model in self.models for file in file_keys.files(model.values))
        missing = {f.text: None for f in files if f.is_local and not os.path.exists(f.text)}  # noqa: PTH110
        if missing:
            first, *rest = missing
            more = f", and {len(rest)} more" if rest else ""
            self.remarks.warnings.append(
                f"Not on this machine: {first}{more}. If the server ran in a container or in "
                "another folder, import what starts it, or correct the paths."
            )

    def only(self) -> Imported | None:
        """Its profile, with every remark, if it has just one model."""
        first, *others = self.models
        return None if others else Imported(first.values, first.places, self.notes, self.warnings)
