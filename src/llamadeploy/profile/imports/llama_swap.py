"""A llama-swap config. Its llama-server models become those of one router."""

import os
import re
from pathlib import Path

from llamadeploy.profile.imports import command
from llamadeploy.profile.imports.imported import Given, Imported
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Deployment, Setup
from llamadeploy.profile.imports.variables import Unknowns
from llamadeploy.profile.imports.yaml_node import Node
from llamadeploy.support.userfile import MAX_BYTES

_MACRO = re.compile(r"\$\{((?:env\.)?[\w-]+)\}")
_PORT = "8080"  # llama-swap's own, unless its command line says otherwise
_TOGETHER = ("groups", "matrix", "routing")
# What clients may miss. Any other key tunes llama-swap itself.
_LOST = {
    "filters": "nothing here changes requests. Put defaults under `sampling`",
    "apiKeys": "no profile holds a secret. `router --auth` makes a new key",
    "peers": "a router serves only this machine's models",
    "hooks": "`router` loads the first model, and the others when they are asked for",
    "profiles": "a router has no such sets of models",
    **dict.fromkeys(_TOGETHER, "`router` works out how many models fit together"),
}
_READ = ("models", "macros", "globalTTL", "cmd", "env", "ttl", "aliases", "name", "description")


def read(path: Path) -> Setup:
    top, remarks = Node.read(path), Imported()
    models = {}
    for name, node in top["models"].items():
        try:
            models[name] = _model(name, node, top, path.parent)
        except command.OtherProgram as other:
            remarks.warn(node.here, f"`{name}` is left out, as {other.problem}.")
    if not models:
        failure = top["models"].refuse("no model runs llama-server", "Check each model's `cmd`.")
        failure.evidence = tuple(remarks.warnings)
        raise failure
    _say_the_rest(top, remarks)
    remarks.warn(
        top.here,
        f"llama-swap's own address is not in this file, so port {_PORT} is served, to this machine "
        "only. --port and --bind change that.",
    )
    at_once = None if any(top[key] for key in _TOGETHER) else 1
    return Setup([Deployment.router(path.stem, models, at_once)], remarks)


def _model(name: str, node: Node, top: Node, folder: Path) -> Imported:
    macros = _Macros(name, top["macros"], node["macros"])
    launch = Launch.at(node.here.place, folder)
    for entry in map(macros.given, node["env"].each()):
        variable, _, value = entry.text.partition("=")
        launch.variables[variable] = entry.but(value)
    launch = command.follow(macros.words(node["cmd"]), launch)
    aliases = [each["id"] if each.is_mapping else each for each in node["aliases"].each()]
    names = [name, *(macros.given(each).value for each in aliases)]
    settings = {"alias": node.here.but(",".join(names)), "port": top.here.but(_PORT)}
    ttl = macros.given(node["ttl"] if node["ttl"].value not in (None, "-1") else top["globalTTL"])
    if ttl.value and ttl.require_count():
        settings["sleep_idle"] = ttl
    if about := node["description"] or node["name"]:
        settings["description"] = about.here.but(" ".join(macros.given(about).text.split()))
    _say_the_rest(node, launch.out)
    return launch.behind_proxy(settings)


class _Macros:
    def __init__(self, model: str, *tables: Node) -> None:
        self._texts = {name: each.given.text for table in tables for name, each in table.items()}
        self._texts |= {"MODEL_ID": model, "PORT": _PORT}
        self._texts |= {f"env.{name}": value for name, value in os.environ.items()}
        self._unknowns = Unknowns()

    def given(self, node: Node) -> Given:
        return self._unknowns.given(self._expanded(node), node.here.place)

    def words(self, node: Node) -> list[Given]:
        return self._unknowns.words(self._expanded(node), node.here.place)

    def _expanded(self, node: Node) -> str:
        text = node.given.text
        for _ in self._texts:  # more rounds than there are macros means a circle
            text = re.sub(r"(?m)^\s*#.*", "", text)
            if not _MACRO.search(text):
                return text
            if len(text := _MACRO.sub(self._value, text)) > MAX_BYTES:
                break
        raise node.refuse("a macro here holds itself", "Write its value out.")

    def _value(self, found: re.Match[str]) -> str:
        if found[1] in self._texts:
            return self._texts[found[1]]
        return self._unknowns.mark(found[0], f"{found[0]} is no macro that is set")


def _say_the_rest(node: Node, out: Imported) -> None:
    rest = {key: each for key, each in node.items() if each and key not in _READ}
    for key in [key for key in rest if key in _LOST]:
        out.warn(rest.pop(key).here.named(key), f"Left out, as {_LOST[key]}.")
    if rest:
        out.note(node.here, f"Left out, as only llama-swap needs them: {', '.join(rest)}")
