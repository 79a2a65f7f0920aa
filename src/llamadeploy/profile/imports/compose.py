"""A Compose file. Each service that runs llama-server becomes a deployment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import command, docker_run, dockerfile, envfile, mounts, programs
from llamadeploy.profile.imports.imported import OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.invocation import read_gpus
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Setup
from llamadeploy.profile.imports.variables import Unknowns
from llamadeploy.profile.imports.yaml_node import Node
from llamadeploy.support import paths

_READ = re.compile(
    r"image|build|entrypoint|command|environment|env_file|volumes|ports|working_dir|network_mode"
    r"|gpus|extends"
)
# llamadeploy has its own way to do what these do.
_MANAGED = re.compile(
    r"container_name|restart|healthcheck|logging|networks|labels|depends_on|runtime|user|init|tty"
    r"|stdin_open|pull_policy|hostname|expose|profiles|ulimits|read_only|stop_\w+|deploy|x-.*"
)
_USUAL_NAME = re.compile(r"(docker-)?compose\.ya?ml")
_OVERRIDES = [f"{a}compose.override.{b}" for a in ("", "docker-") for b in ("yml", "yaml")]
_DEEPEST = 10  # services that extend one another


def read(path: Path) -> Setup:
    project, remarks = _Project(path), Imported()
    deployments = []
    for name, service in project.services():
        try:
            launch = project.launch(service)
        except programs.OtherProgram as other:
            likely = programs.LLAMA_IMAGE.search(f"{name} {service['image'].value}")
            say = remarks.warn if likely or ".sh`" in other.problem else remarks.note
            say(service.here, f"`{name}` is left out, as {other.problem}.")
        else:
            deployments.append(command.deployment(launch, name, remarks))
    for top in project.tops:
        if top["include"]:
            remarks.warn(top["include"].here, "These files are not read. Import each by itself.")
    if project.file.lookup("COMPOSE_FILE"):
        fix = "For them all, run `docker compose config > merged.yaml`, and import that."
        remarks.warn(Given("", "COMPOSE_FILE"), f"The files that it names are not read. {fix}")
    if not deployments:
        failure = project.tops[0]["services"].refuse("no service runs llama-server", OR_RUNNING)
        failure.evidence = tuple(remarks.warnings or remarks.notes)
        raise failure
    return Setup(deployments, remarks)


@dataclass
class _Service:
    """Its parts: what it extends, its own keys, and those of the override file."""

    parts: list[tuple[Node, Path]]  # each with the folder that its paths count from

    @property
    def here(self) -> Given:
        return self.parts[-1][0].here

    def __getitem__(self, key: str) -> Node:
        """A key of which the last value counts."""
        nodes = [node[key] for node, _ in self.parts]
        return next((node for node in reversed(nodes) if node.value is not None), nodes[0])

    def each(self, key: str) -> list[tuple[Node, Path]]:
        """A key whose lists add up."""
        return [(item, folder) for node, folder in self.parts for item in node[key].each()]


class _Project:
    def __init__(self, path: Path) -> None:
        self.folder, self.unknowns = path.parent, Unknowns()
        overrides = [file for name in _OVERRIDES if (file := self.folder / name).is_file()]
        added = overrides[:1] if _USUAL_NAME.fullmatch(path.name) else []
        self.tops = [Node.read(file) for file in (path, *added)]
        file = self.folder / ".env"
        found = envfile.read(file, first=os.environ.get) if file.is_file() else envfile.EnvFile()
        self.file = envfile.EnvFile(found.assignments, first=os.environ.get)
        self.outside = dict(found.assignments) | {k: Given(v, k) for k, v in os.environ.items()}

    def services(self) -> Iterator[tuple[str, _Service]]:
        found: dict[str, _Service] = {}
        for top in self.tops:
            for name, node in top["services"].items():
                found.setdefault(name, _Service([])).parts += self._parts(node, top, self.folder)
        return iter(found.items())

    def _parts(self, node: Node, top: Node, folder: Path) -> list[tuple[Node, Path]]:
        parts = [(node, folder)]
        while extends := node["extends"]:
            if extends.is_mapping and extends["file"]:
                file = folder / self._given(extends["file"]).value
                top, folder = Node.read(file), file.parent
            name = self._given(extends["service"] if extends.is_mapping else extends).value
            node = top["services"][name]
            if not node or len(parts) > _DEEPEST:
                raise extends.refuse(f"`{name}` is no service that it can extend", "Correct it.")
            parts.insert(0, (node, folder))
        return parts

    def launch(self, service: _Service) -> Launch:
        launch = Launch.at(service.here.place, self.folder)
        launch.mounts.beside = self.folder
        faults: list[InvalidInput] = []  # which don't matter if this is another program
        words = self._program(service, launch, faults)
        assert launch.container
        for file, folder in service.each("env_file"):
            with _noting(faults):
                self._env_file(file, folder, launch)
        for node, _ in service.parts:
            for entry in self._entries(node["environment"]):
                docker_run.option("--env", entry, launch, self.outside)
        for volume, folder in service.each("volumes"):
            with _noting(faults):
                self._mount(volume, folder, launch)
        launch = programs.in_container(words, launch)
        assert launch.container
        if launch.container.own_entry_point and not _says_it_serves(service, launch):
            raise programs.OtherProgram(service.here.place, "nothing shows that it is the server")
        launch.used |= self.file.referred_to
        if faults:
            raise faults[0]
        launch.container.published = [self._port(port) for port, _ in service.each("ports")]
        if self._given(service["network_mode"]).value == "host":
            docker_run.option("--network", self._given(service["network_mode"]), launch, {})
        self._gpus(service, launch.out)
        _say_the_rest(service, launch.out)
        return launch

    def _program(
        self, service: _Service, launch: Launch, faults: list[InvalidInput]
    ) -> list[Given]:
        """Begin its container, and return the words that follow its entry point."""
        docker_run.begin(launch)
        words: list[Given] = []
        with _noting(faults):
            if stage := self._built(service, launch.out):
                stage.begin(launch)
                words = stage.command
        container = launch.container
        assert container
        container.image = self._given(service["image"]) if service["image"] else None
        if service["entrypoint"].value is not None:
            container.entry_point, words = self._words(service["entrypoint"]), []
        if service["working_dir"]:
            with _noting(faults):
                launch.mounts.workdir = self._given(service["working_dir"]).value
        return words if service["command"].value is None else self._words(service["command"])

    def _built(self, service: _Service, out: Imported) -> dockerfile.Stage | None:
        keys = {"context": ".", "dockerfile": "Dockerfile", "target": ""}
        arguments: dict[str, Given] = {}
        base = None
        for node, folder in service.parts:
            if (build := node["build"]).is_mapping:
                keys |= {key: self._given(build[key]).value for key in keys if build[key]}
                pairs = ((each, each.text.partition("=")) for each in self._entries(build["args"]))
                arguments |= {name: each.but(text) for each, (name, sign, text) in pairs if sign}
            elif build:
                keys["context"] = self._given(build).value
            base = folder if build else base
        if not base:
            return None
        context = base / keys["context"]
        if not os.path.isfile(file := context / keys["dockerfile"]):  # noqa: PTH113
            out.warn(service["build"].here, "Its Dockerfile is not here, so what it sets is lost.")
            return None
        return dockerfile.read(file, context, arguments, keys["target"])

    def _interpolated(self, node: Node) -> str:
        where = ", here or in the .env beside the file"
        return self.unknowns.expand(node.given.text, self.file.lookup, where)

    def _given(self, node: Node) -> Given:
        return self.unknowns.given(self._interpolated(node), node.here.place)

    def _words(self, node: Node) -> list[Given]:
        if isinstance(node.value, list):
            return [self._given(each) for each in node.each()]
        return self.unknowns.words(self._interpolated(node), node.here.place)

    def _entries(self, node: Node) -> list[Given]:
        """A mapping or a list, as `NAME=VALUE` or `NAME` alone."""
        if not node.is_mapping:
            return [self._given(each) for each in node.each()]
        found = [(name, each.value is None, self._given(each)) for name, each in node.items()]
        return [given.but(name if bare else f"{name}={given.text}") for name, bare, given in found]

    def _env_file(self, node: Node, folder: Path, launch: Launch) -> None:
        given = self._given(node["path"] if node.is_mapping else node)
        path = folder / paths.expand(given.value)
        if os.path.isfile(path):  # noqa: PTH113
            earlier = envfile.EnvFile(list(launch.variables.items()), first=self.file.lookup)
            raw = node.is_mapping and node["format"].value == "raw"
            file = envfile.read(path, expands=not raw, first=earlier.lookup)
            launch.variables |= dict(file.assignments)
        elif not (node.is_mapping and self._given(node["required"]).truth is False):
            raise given.refuse(f"{path} does not exist", "Put it back first.")

    def _mount(self, node: Node, folder: Path, launch: Launch) -> None:
        if node.is_mapping:
            source, inside = self._given(node["source"]), self._given(node["target"]).value
        else:
            source, inside = docker_run.split_volume(self._given(node))
        if re.fullmatch(r"\w[\w.-]*", source.value):
            below = self._given(node["volume"]["subpath"]).value if node.is_mapping else ""
            source = source.but(str(self._volume(source.text) / below))
        launch.mounts.base = folder
        docker_run.mount(source, inside, launch)

    def _volume(self, key: str) -> Path:
        found = [top["volumes"][key] for top in self.tops]
        declared = next(filter(None, reversed(found)), found[0])
        if "bind" in self._given(declared["driver_opts"]["o"]).value:
            return self.folder / self._given(declared["driver_opts"]["device"]).value
        if declared["name"] or declared["external"].value in ("true", "True"):
            return mounts.volume(self._given(declared["name"]).value or key)
        project = (
            self.file.lookup("COMPOSE_PROJECT_NAME") or self._given(self.tops[0]["name"]).value
        )
        project = project or re.sub(r"[^a-z0-9_-]", "", self.folder.name.lower())
        return mounts.volume(f"{project}_{key}")

    def _port(self, node: Node) -> Given:
        if not node.is_mapping:
            return self._given(node)
        ip, port, inside = (self._given(node[k]).value for k in ("host_ip", "published", "target"))
        return node.here.but(f"{ip or '0.0.0.0'}:{port}:{inside}")

    def _gpus(self, service: _Service, out: Imported) -> None:
        resources = service["deploy"]["resources"]
        for node in (*resources["reservations"]["devices"].each(), *service["gpus"].each()):
            count = self._given(node["count"] if node.is_mapping else node).text
            chosen = node.is_mapping and node["device_ids"]
            read_gpus(node.here.but("some" if chosen else count or "all"), out)
        if resources["limits"]:
            out.warn(resources["limits"].here, "Left out, as a profile sets no such limits.")


@contextmanager
def _noting(faults: list[InvalidInput]) -> Iterator[None]:
    try:
        yield
    except InvalidInput as fault:
        faults.append(fault)


def _says_it_serves(service: _Service, launch: Launch) -> bool:
    """Other programs have a `-m` too, and may share the server's `env_file`."""
    assert launch.container
    text = " ".join([*(word.text for word in launch.flags), str(service["environment"].value)])
    named = programs.LLAMA_IMAGE.search(launch.container.origin)
    return bool(
        named or re.search(r"\.gguf|(^| )-(hf|ngl|-hf-repo|-ctx-size|-models-)|LLAMA_ARG_", text)
    )


def _say_the_rest(service: _Service, out: Imported) -> None:
    keys = dict.fromkeys(key for node, _ in service.parts for key, _ in node.items())
    rest = [key for key in keys if not _READ.fullmatch(key)]
    if managed := [key for key in rest if _MANAGED.fullmatch(key)]:
        names = ", ".join(managed)
        out.note(service.here, f"Left out, as llamadeploy sets up its own container: {names}")
    if others := [key for key in rest if key not in managed]:
        out.warn(service.here, f"Left out, as a profile has no such keys: {', '.join(others)}.")
