"""One start of llama-server, however it was written down, and the deployment that it comes to."""

import os
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from llamadeploy.profile.imports import preset
from llamadeploy.profile.imports.container import Container
from llamadeploy.profile.imports.imported import Given, Imported
from llamadeploy.profile.imports.invocation import Invocation
from llamadeploy.profile.imports.mounts import Mounts
from llamadeploy.profile.imports.setup import Deployment
from llamadeploy.profile.imports.translate import translate
from llamadeploy.support import paths

_NEWER_PORT = "9931"  # the default of recent builds, except in upstream's images
_CONFIG_FILES = ("/etc/llama.cpp/config.ini", "~/.config/llama.cpp/config.ini")


@dataclass
class Launch:
    out: Imported
    mounts: Mounts
    variables: dict[str, Given] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # the variables that other values refer to
    flags: list[Given] = field(default_factory=list)
    container: Container | None = None
    # The variables around it, which its own values may refer to but which are not imported.
    outside: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    swaps: bool = False  # the program is llama-swap, and the flags are its
    depth: int = 0  # of the scripts that were followed

    @classmethod
    def at(cls, place: str, folder: Path) -> "Launch":
        return cls(Imported(places={(): place}), Mounts(folder))

    @property
    def known_variables(self) -> dict[str, Given]:
        """Its own, over those around it."""
        return {name: Given(text, name) for name, text in self.outside.items()} | self.variables

    def deployment(self, name: str) -> Deployment:
        invocation = self._listening(self._invocation())
        settings = invocation.settings
        if settings.keys() & {"model", "repo"} or not settings.keys() & preset.ROUTER_SETTINGS:
            return Deployment(name, {name: translate(invocation)})
        models = {}
        for model in preset.models(invocation, self.out):
            each = self._listening(self._invocation(model.variables, model.flags(self.flags)))
            each.settings["alias"] = model.aliases()
            for setting in preset.ROUTER_SETTINGS:
                each.settings.pop(setting, None)
            models[model.name.text] = translate(each)
        at_once = None
        if most := settings.get("models_max"):  # 0 is no limit
            at_once = min(most.require_count() or len(models), len(models))
        return Deployment.router(name, models, at_once)

    def behind_proxy(self, settings: Mapping[str, Given]) -> Imported:
        """Its profile, where another program gives it its address and these settings."""
        invocation = self._invocation()
        invocation.settings.pop("bind", None)
        invocation.settings |= settings
        return translate(invocation)

    def _invocation(
        self, variables: Mapping[str, Given] | None = None, flags: Sequence[Given] = ()
    ) -> Invocation:
        invocation = Invocation(deepcopy(self.out), self.mounts)
        if self.container:
            self.container.read_image(invocation)
        else:
            for file in filter(os.path.exists, map(paths.expand, _CONFIG_FILES)):
                text = "Recent builds take defaults from this file, which is not read."
                invocation.out.warn(Given("", str(file)), text)
        invocation.read_variables({**self.variables, **(variables or {})}, self.used)
        invocation.read_flags([*flags, *self.flags])
        return invocation

    def _listening(self, invocation: Invocation) -> Invocation:
        if "port" not in invocation.settings:  # so that its clients still find it
            whole = Given("8080", f"{self.out.place(())}: llama-server's default port")
            published = self.container.published if self.container else ()
            if any(re.search(rf":{_NEWER_PORT}(/tcp)?$", each.text) for each in published):
                whole = whole.but(_NEWER_PORT)
            elif not self.container:
                invocation.out.note(
                    whole, f"Taken to be 8080. The newest builds have {_NEWER_PORT}."
                )
            invocation.set("port", whole)
        if self.container:
            self.container.publish(invocation)
        return invocation
