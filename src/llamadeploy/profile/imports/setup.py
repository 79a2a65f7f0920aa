"""What an import comes to: deployments, each of one model or of several on one port."""

import itertools
import os
import re
from dataclasses import dataclass, field
from typing import Any

from llamadeploy.profile import file_keys
from llamadeploy.profile.deployments import write
from llamadeploy.profile.imports.imported import Imported, Remark
from llamadeploy.settings import DEFAULT_PORT
from llamadeploy.support import yamlfile

_ADDRESS = ("port", "bind")
_SHARED = (*_ADDRESS, "sleep_idle")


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

    def as_entry(self) -> dict[str, Any]:
        """Its keys in a file of deployments."""
        written = [(_plain(name), dict(model.values)) for name, model in self.models.items()]
        shared = dict(self.shared)
        if not written[1:]:
            shared |= {key: written[0][1].pop(key) for key in _ADDRESS if key in written[0][1]}
        models = [  # an alias is name enough
            values if "alias" in values else write.model_entry(name, values)
            for name, values in written
        ]
        return write.entry_values(models, shared, is_router=bool(models[1:]))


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

    def as_file(self) -> tuple[dict[str, Any], str]:
        """The values and the text of a file of deployments. It may add a warning."""
        entries: dict[str, dict[str, Any]] = {}
        for deployment in self.deployments:
            name = _plain(deployment.name) if self.deployments[1:] else "default"
            while name in entries:
                name += "_"
            entries[name] = deployment.as_entry()
        self._separate_ports(entries)
        values, remarks = {"deployments": entries}, [f"warning: {each}" for each in self.warnings]
        return values, yamlfile.dump(values, remarks + self.notes)

    def _separate_ports(self, entries: dict[str, dict[str, Any]]) -> None:
        """Containers that publish no port may all listen on one, and deployments may not."""
        wanted, taken = {e.get("port", DEFAULT_PORT) for e in entries.values()}, set()
        for name, entry in entries.items():
            port = entry.get("port", DEFAULT_PORT)
            if (entry.get("bind"), port) in taken:
                entry["port"] = next(n for n in itertools.count(DEFAULT_PORT) if n not in wanted)
                wanted.add(entry["port"])
                moved = f"{name} gets port {entry['port']}, since another has {port}."
                self.remarks.warnings.append(moved)
            taken.add((entry.get("bind"), port))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:36] or "model"
