"""A llama-swap config. Its llama-server models become those of one router."""

import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from llamadeploy.profile.imports import programs
from llamadeploy.profile.imports.imported import Given, Imported
from llamadeploy.profile.imports.invocation import Invocation
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Deployment, Setup
from llamadeploy.profile.imports.variables import Unknowns
from llamadeploy.profile.imports.yaml_node import Node
from llamadeploy.support.userfile import MAX_BYTES

_MACRO = re.compile(r"\$\{((?:env\.)?[\w-]+)\}")
_PORT = "8080"  # llama-swap's own, unless its command line says otherwise
# Where its images look for the file.
_IN_IMAGES = ("/etc/llama-swap/config/config.yaml", "/app/config.yaml")
_WINDOWS = re.compile(r"\.exe\b|\b[A-Za-z]:\\")
_TOGETHER = ("groups", "matrix", "routing")
# What clients may miss. Any other key tunes llama-swap itself.
_LOST = {
    "filters": "nothing here changes requests. Put defaults under `sampling`",
    "apiKeys": "no profile holds a secret. `router --auth` makes a new key",
    "peers": "a router serves only this machine's models",
    "hooks": "`router` loads the first model, and the others when they are asked for",
    **dict.fromkeys(("profiles", "selectors"), "a router has no such sets of models"),
    **dict.fromkeys(_TOGETHER, "`router` works out how many models fit together"),
}
_READ = ("models", "macros", "globalTTL", "cmd", "env", "ttl", "aliases", "name", "description")


def read(path: Path) -> Setup:
    launch, remarks = Launch.at(str(path), path.parent), Imported()
    launch.mounts.beside = path.parent
    port = Given(_PORT, str(path))
    deployment = _router(path, path.stem, launch, {"port": port}, remarks)
    remarks.warn(
        port,
        f"llama-swap's own address is not in this file, so port {_PORT} is served, to this machine "
        "only. To have its address and its mounts, import what starts it.",
    )
    return Setup([deployment], remarks)


def started(launch: Launch, name: str, remarks: Imported) -> Deployment:
    """llama-swap as a unit, a container or a script starts it."""
    options, out = _options(launch.flags), launch.out
    whole = out.whole
    if launch.container and "config" not in options:
        mounted = [file for file in _IN_IMAGES if launch.mounts.programs(file)]
        options["config"] = whole.but(next(iter(mounted), _IN_IMAGES[-1]))
    if "config-dir" in options:
        raise options["config-dir"].refuse("-config-dir is not read", "Import each file in it.")
    if "tls-cert-file" in options:
        out.warn(options["tls-cert-file"], "Left out, as TLS is the gateway's.")
    path = launch.mounts.on_host(options.get("config") or whole.but("config.yaml"), out)
    listen = options.get("listen") or whole.but(f":{_PORT}")
    host, _, port = listen.value.rpartition(":")
    address = {"port": listen.but(port), "bind": listen.but(host or "0.0.0.0")}
    if launch.container:
        launch.container.publish(Invocation(out, launch.mounts, address))
    launch.swaps, launch.flags = False, []
    return _router(path, name, launch, address, remarks)


def _options(words: list[Given]) -> dict[str, Given]:
    """Its options as Go reads them: with one dash or two, and with or without `=`."""
    found = {}
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.text.lstrip("-").partition("=")
        if word.text.startswith("-") and (given := word.but(value) if equals else following):
            found[name] = given
    return found


def _router(
    path: Path, name: str, launch: Launch, address: Mapping[str, Given], remarks: Imported
) -> Deployment:
    top, models = Node.read(path), {}
    for model, node in top["models"].items():
        try:
            models[model] = _model(model, node, top, deepcopy(launch), address)
        except programs.OtherProgram as other:
            remarks.warn(node.here, f"`{model}` is left out, as {other.problem}.")
    if not models:
        failure = top["models"].refuse("no model runs llama-server", "Check each model's `cmd`.")
        failure.evidence = tuple(remarks.warnings)
        raise failure
    _say_the_rest(top, remarks)
    return Deployment.router(name, models, None if any(top[key] for key in _TOGETHER) else 1)


def _model(
    name: str, node: Node, top: Node, launch: Launch, address: Mapping[str, Given]
) -> Imported:
    launch.out.places[()] = node.here.place
    macros = _Macros(name, launch, top["macros"], node["macros"])
    for entry in map(macros.given, node["env"].each()):
        variable, _, value = entry.text.partition("=")
        launch.variables[variable] = entry.but(value)
    launch = programs.follow(macros.words(node["cmd"]), launch)
    aliases = [each["id"] if each.is_mapping else each for each in node["aliases"].each()]
    names = [name, *(macros.given(each).value for each in aliases)]
    settings = {"alias": node.here.but(",".join(names)), **address}
    ttl = macros.given(node["ttl"] if node["ttl"].value not in (None, "-1") else top["globalTTL"])
    if ttl.value and ttl.require_count():
        settings["sleep_idle"] = ttl
    if about := node["description"] or node["name"]:
        settings["description"] = about.here.but(" ".join(macros.given(about).text.split()))
    _say_the_rest(node, launch.out)
    return launch.behind_proxy(settings)


class _Macros:
    def __init__(self, model: str, launch: Launch, *tables: Node) -> None:
        self._launch = launch
        self._variables = launch.known_variables
        self._texts = {name: each.given.text for table in tables for name, each in table.items()}
        self._texts |= {"MODEL_ID": model, "PORT": _PORT}
        self._unknowns = Unknowns()

    def given(self, node: Node) -> Given:
        return self._unknowns.given(self._expanded(node), node.here.place)

    def words(self, node: Node) -> list[Given]:
        text = self._expanded(node)
        if _WINDOWS.search(text):  # where a backslash escapes only a quote or the end of a line
            text = re.sub(r'\\(?!"|[^\S\n]*(\n|\Z))', r"\\\\", text)
        return self._unknowns.words(text, node.here.place)

    def _expanded(self, node: Node) -> str:
        text = node.given.text
        for _ in range(len(self._texts) + 2):  # any more rounds mean a circle
            text = re.sub(r"(?m)^\s*#.*", "", text)
            if not _MACRO.search(text):
                return text
            if len(text := _MACRO.sub(self._value, text)) > MAX_BYTES:
                break
        raise node.refuse("a macro here holds itself", "Write its value out.")

    def _value(self, found: re.Match[str]) -> str:
        if found[1] in self._texts:
            return self._texts[found[1]]
        name = found[1].removeprefix("env.")
        given = self._variables.get(name) or Given("", "", f"{found[0]} is no macro that is set")
        if given.problem:
            return self._unknowns.mark(found[0], given.problem)
        self._launch.used.add(name)
        if name == found[1]:  # llama-swap refuses this, so something else must fill it in
            out = self._launch.out
            out.warn(out.whole, f"{found[0]} is no macro, so it is read as the variable.")
        return given.text


def _say_the_rest(node: Node, out: Imported) -> None:
    rest = {key: each for key, each in node.items() if each and key not in _READ}
    for key in [key for key in rest if key in _LOST]:
        out.warn(rest.pop(key).here.named(key), f"Left out, as {_LOST[key]}.")
    if rest:
        out.note(node.here, f"Left out, as only llama-swap needs them: {', '.join(rest)}")
