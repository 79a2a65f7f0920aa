"""A Compose file. Each service that runs llama-server becomes a deployment."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from llamadeploy.profile.imports import command, docker_run, envfile, variables
from llamadeploy.profile.imports.imported import OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.invocation import read_gpus
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Setup
from llamadeploy.profile.imports.yaml_node import Node

_READ = "image|entrypoint|command|environment|env_file|volumes|ports|working_dir|network_mode|gpus"
# llamadeploy has its own way to do what these do.
_MANAGED = re.compile(
    r"container_name|restart|healthcheck|logging|networks|labels|depends_on|runtime|user|init|tty"
    r"|stdin_open|pull_policy|hostname|expose|profiles|ulimits|read_only|stop_\w+|deploy|x-.*"
)
_MERGE_FIRST = "Run `docker compose config > merged.yaml`, and import that."


def read(path: Path) -> Setup:
    project, remarks = _Project(path), Imported()
    top = project.top
    if top["include"]:
        raise top["include"].refuse("this takes services from other files", _MERGE_FIRST)
    if (override := path.with_suffix(f".override{path.suffix}")).exists():
        raise Given("", str(override)).refuse("Compose adds this file", _MERGE_FIRST)
    deployments = []
    for name, service in top["services"].items():
        if service["extends"]:
            raise service["extends"].refuse("this builds on another service", _MERGE_FIRST)
        if not re.search(r"(?i)llama|gguf|/server\b|'-hf\b", f"{name} {service.value}"):
            remarks.note(service.here, f"`{name}` is left out, as it is not llama-server.")
            continue
        try:
            launch = project.launch(service)
        except command.OtherProgram as other:
            likely = re.search(r"(?i)llama.?(cpp|server|swap)", f"{name} {service['image'].value}")
            say = remarks.warn if likely else remarks.note
            say(service.here, f"`{name}` is left out, as {other.problem}.")
        else:
            deployments.append(launch.deployment(name))
    if not deployments:
        fix = f"If a script or llama-swap starts it, import that file. {OR_RUNNING}"
        failure = top["services"].refuse("no service runs llama-server itself", fix)
        failure.evidence = tuple(remarks.warnings)
        raise failure
    return Setup(deployments, remarks)


class _Project:
    def __init__(self, path: Path) -> None:
        self.top, self.folder = Node.read(path), path.parent
        has_file = (self.folder / ".env").is_file()
        self.file = envfile.read(self.folder / ".env") if has_file else envfile.EnvFile()
        self.unknowns = variables.Unknowns()

    def launch(self, service: Node) -> Launch:
        launch = Launch.at(service.here.place, self.folder)
        container = docker_run.begin(launch)
        container.image = self._given(service["image"]) if service["image"] else None
        container.entry_point = self._words(service["entrypoint"])
        missing = self._environment(service, launch)
        if service["working_dir"]:
            launch.mounts.workdir = self._given(service["working_dir"]).value
        # Before the mounts and ports, which need not be readable if this is another program.
        launch = command.in_container(self._words(service["command"]), launch)
        assert launch.container
        if missing:
            raise missing[0].refuse(f"{missing[0].text} does not exist", "Put it back first.")
        for volume in service["volumes"].each():
            self._mount(volume, launch)
        launch.container.published = [self._port(port) for port in service["ports"].each()]
        if self._given(service["network_mode"]).value == "host":
            docker_run.option("--network", self._given(service["network_mode"]), launch, {})
        self._gpus(service, launch.out)
        _say_the_rest(service, launch.out)
        return launch

    def _lookup(self, name: str) -> str | None:
        return os.environ[name] if name in os.environ else self.file.lookup(name)

    def _interpolated(self, node: Node) -> str:
        def value(found: re.Match[str]) -> str:
            try:
                return variables.expand(found[0], self._lookup)
            except variables.Unexpandable as error:
                return self.unknowns.mark(found[0], f"{error}, here or in the .env beside the file")

        return re.sub(rf"\$\$|{variables.REFERENCE}", value, node.given.text)

    def _given(self, node: Node) -> Given:
        return self.unknowns.given(self._interpolated(node), node.here.place)

    def _words(self, node: Node) -> list[Given]:
        if isinstance(node.value, list):
            return [self._given(each) for each in node.each()]
        return self.unknowns.words(self._interpolated(node), node.here.place)

    def _environment(self, service: Node, launch: Launch) -> list[Given]:
        """Read its variables, and return the files of them that should be there and are not."""
        missing = []
        for file in service["env_file"].each():
            given = self._given(file["path"] if file.is_mapping else file)
            path = launch.mounts.here(given)
            optional = file.is_mapping and self._given(file["required"]).truth is False
            if path.is_file():
                launch.variables |= dict(envfile.read(path).assignments)
            elif not optional:
                missing.append(given.but(str(path)))
        node, outside = service["environment"], dict(self.file.assignments)
        if node.is_mapping:
            entries = [_entry(name, each, self._given) for name, each in node.items()]
        else:
            entries = [self._given(each) for each in node.each()]
        for entry in entries:
            docker_run.option("--env", entry, launch, outside)
        return missing

    def _mount(self, node: Node, launch: Launch) -> None:
        if node.is_mapping:
            source, inside = self._given(node["source"]), self._given(node["target"]).value
        else:
            given = self._given(node)
            text, _, rest = given.value.partition(":")
            source, inside = given.but(text if rest else ""), rest.partition(":")[0]
        if re.fullmatch(r"\w[\w.-]*", source.value):
            source = source.but(self._volume(source.text))
        docker_run.mount(source, inside, launch)

    def _volume(self, key: str) -> str:
        """The name that Docker knows it by, or the folder that it stands for."""
        declared = self.top["volumes"][key]
        if "bind" in self._given(declared["driver_opts"]["o"]).value:
            return self._given(declared["driver_opts"]["device"]).value
        if declared["name"] or declared["external"].value in ("true", "True"):
            return self._given(declared["name"]).value or key
        project = self._lookup("COMPOSE_PROJECT_NAME") or self._given(self.top["name"]).value
        return f"{project or re.sub(r'[^a-z0-9_-]', '', self.folder.name.lower())}_{key}"

    def _port(self, node: Node) -> Given:
        if not node.is_mapping:
            return self._given(node)
        parts = [self._given(node[key]).value for key in ("host_ip", "published", "target")]
        return node.here.but(":".join(parts).lstrip(":"))

    def _gpus(self, service: Node, out: Imported) -> None:
        resources = service["deploy"]["resources"]
        for node in (*resources["reservations"]["devices"].each(), *service["gpus"].each()):
            count = self._given(node["count"] if node.is_mapping else node).text
            chosen = node.is_mapping and node["device_ids"]
            read_gpus(node.here.but("some" if chosen else count or "all"), out)
        if resources["limits"]:
            out.warn(resources["limits"].here, "Left out, as a profile sets no such limits.")


def _entry(name: str, node: Node, expand: Callable[[Node], Given]) -> Given:
    given = expand(node)
    return given.but(name if node.value is None else f"{name}={given.text}")


def _say_the_rest(service: Node, out: Imported) -> None:
    rest = [key for key, _ in service.items() if not re.fullmatch(_READ, key)]
    if managed := [key for key in rest if _MANAGED.fullmatch(key)]:
        names = ", ".join(managed)
        out.note(service.here, f"Left out, as llamadeploy sets up its own container: {names}")
    if others := [key for key in rest if key not in managed]:
        out.warn(service.here, f"Left out, as a profile has no such keys: {', '.join(others)}")
