"""The Docker engine: its API for inspecting, and its CLI for Compose and builds."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import TypeAdapter

from llamadeploy import process
from llamadeploy.errors import Failure
from llamadeploy.report import Reporter

if TYPE_CHECKING:
    import docker


@dataclass(frozen=True)
class Image:
    name: str
    id: str
    architecture: str
    labels: dict[str, str]
    env: dict[str, str]
    entrypoint: tuple[str, ...]
    made: datetime  # built or tagged: a build from the cache keeps its old date, but is tagged anew
    size: int = 0  # unpacked


class Engine:
    """The engine that the `docker` command would use: DOCKER_HOST, else the current context."""

    @cached_property
    def _client(self) -> "docker.DockerClient":
        import docker

        def connect(version: str) -> docker.DockerClient:
            client = docker.from_env(timeout=60, version=version)
            client.api.trust_env = False  # or HTTP_PROXY would take a tcp:// engine's requests
            return client

        # Left to itself, the client would ask for the version before we could tell it that.
        with closing(connect("1.41")) as first:
            return connect(first.api.version(api_version=False)["ApiVersion"])

    @contextmanager
    def api(self) -> Iterator["docker.APIClient"]:
        """The engine's API, with its errors turned into failures."""
        from docker.errors import APIError, DockerException

        try:
            yield self._client.api
        except APIError as error:
            raise Failure(
                "engine-error",
                f"Docker refused a request: {error.explanation}",
                "See the engine's log: journalctl -u docker",
            ) from error
        except (DockerException, OSError) as error:
            raise _unreachable(error) from error

    @cached_property
    def info(self) -> dict[str, Any]:
        with self.api() as api:
            return dict(api.info())

    @property
    def rootless(self) -> bool:
        return any("rootless" in option for option in self.info.get("SecurityOptions") or ())

    def run_id(self) -> str:
        """Changes when the engine restarts its containers, as it then makes its bridge anew."""
        # On a new connection, since an engine that is stopping still answers on old ones.
        with Engine().api() as api, closing(api):
            found = api.networks(names=["bridge"])
        return "".join(network["Id"] for network in found if network["Name"] == "bridge")

    def comes_back(self, seconds: float = 60) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(Failure):
                self.run_id()
                return True
            time.sleep(0.2)
        return False

    def problem(self) -> Failure | None:
        """Why this engine can't run a deployment, if it can't."""
        address = urlsplit(os.environ.get("DOCKER_HOST", ""))
        if address.hostname and address.hostname not in ("localhost", "127.0.0.1", "::1"):
            return Failure(
                "docker-remote",
                f"DOCKER_HOST names {address.hostname}, which can't mount this machine's weights.",
                "Run llamadeploy on that machine, or unset DOCKER_HOST.",
            )
        try:
            _ = self.info
        except Failure as failure:
            return failure
        if not process.run(["docker", "compose", "version"]).ok:
            return Failure(
                "compose-missing",
                "Docker answers, but `docker compose` does not run.",
                "Install the Compose plugin (docker-compose-plugin or docker-compose-v2).",
            )
        return None

    def image(self, name: str) -> Image | None:
        from docker.errors import NotFound

        with self.api() as api:
            try:
                found = api.inspect_image(name)  # type: ignore[no-untyped-call]
            except NotFound:
                return None
        config = found["Config"] or {}
        return Image(
            name=name,
            id=found["Id"],
            architecture=found["Architecture"],
            labels=config.get("Labels") or {},
            env=dict(entry.partition("=")[::2] for entry in config.get("Env") or ()),
            entrypoint=tuple(config.get("Entrypoint") or ()),
            made=max(map(parse_time, [found["Created"], found["Metadata"].get("LastTagTime")])),
            size=found.get("Size") or 0,
        )

    def images_labelled(self, label: str) -> list[Image]:
        """Tagged images with that label, newest first."""
        with self.api() as api:
            found = api.images(filters={"label": label})
        tags = [[t for t in image["RepoTags"] or () if t != "<none>:<none>"] for image in found]
        images = [image for names in tags if names and (image := self.image(names[0]))]
        return sorted(images, key=lambda image: image.made, reverse=True)

    def pull(self, name: str, reporter: Reporter, platform: str | None = None) -> process.Finished:
        """Through the CLI, which knows the user's credential helpers."""
        lines: list[str] = []

        def on_line(line: str) -> None:
            lines.append(line)
            reporter.output(line)

        options = [f"--platform={platform}"] if platform else []
        code = process.stream(["docker", "pull", *options, name], on_line)
        return process.Finished(code, "\n".join(lines))

    def image_ids(self) -> set[str]:
        with self.api() as api:
            return {image["Id"] for image in api.images(all=True)}

    def tag(self, image: str, name: str) -> None:
        from docker.utils import parse_repository_tag

        with self.api() as api:
            api.tag(image, *parse_repository_tag(name), force=True)

    def remove_image(self, name: str) -> None:
        """A tag, and with its last tag the image."""
        with self.api() as api:
            api.remove_image(name)

    def save(self, image: str) -> Iterator[bytes]:
        """As `docker save` writes it. Given an id, the archive holds no tag."""
        with self.api() as api:
            # Not `get_image`: a large image is silent for longer than the client's timeout.
            url = f"{api.base_url}/v{api.api_version}/images/{image}/get"
            with api.get(url, stream=True, timeout=None) as reply:
                if not reply.ok:
                    cause = "disk-full" if "no space left" in reply.text else "engine-error"
                    message = f"Docker could not save the image: {reply.text.strip()}"
                    raise Failure(cause, message, "Check the room under its data folder.")
                yield from reply.iter_content(1 << 20)

    def load(self, archive: Path) -> process.Finished:
        """Out of Ctrl-C's reach, since the engine would go on loading without its client."""
        with archive.open("rb") as file:
            done = subprocess.run(
                ["docker", "load", "--quiet"],
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return process.Finished(done.returncode, done.stdout.decode(errors="replace"))


def parse_time(text: str | None) -> datetime:
    return TypeAdapter(datetime).validate_python(text or "1970-01-01T00:00:00Z")


def _unreachable(error: Exception) -> Failure:
    if "permission denied" in str(error).lower():
        return Failure(
            "docker-permission",
            "This user may not use the Docker socket.",
            "Run `sudo usermod -aG docker $USER`, then log in again.",
        )
    where = os.environ.get("DOCKER_HOST")
    return Failure(
        "docker-not-running",
        f"No Docker engine answers{f' at {where}' if where else ''}.",
        "Start it with `sudo systemctl start docker`, or pass --runtime native.",
    )
