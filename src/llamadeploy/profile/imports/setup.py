"""What an import comes to: deployments, each of one model or of several on one port."""

from dataclasses import dataclass, field
from typing import Any

from llamadeploy.profile.imports.imported import Imported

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
        parts = (self.remarks, *self.models)
        return list(dict.fromkeys(text for part in parts for text in part.warnings))

    @property
    def notes(self) -> list[str]:
        parts = (self.remarks, *self.models)
        return list(dict.fromkeys(text for part in parts for text in part.notes))

    def only(self) -> Imported | None:
        """Its profile, with every remark, if it has just one model."""
        first, *others = self.models
        return None if others else Imported(first.values, first.places, self.notes, self.warnings)
