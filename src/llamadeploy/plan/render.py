"""A Plan as a Compose file or as flags, through the Jinja templates."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import yaml

from llamadeploy.plan import caddy
from llamadeploy.plan.plan import CONTAINER_PORT, Mount, Plan
from llamadeploy.support import templating
from llamadeploy.support.files import short_hash


def compose(
    plan: Plan,
    *,
    project: str | None = None,
    labels: dict[str, str] | None = None,
    image: str | None = None,
    one_off: bool = False,
    gateway_network: str | None = None,
) -> str:
    """The Compose file. `one_off` is for a short run such as `--help`, which has no network."""
    return _compose(
        [_Service("server", plan, image or plan.server.location)],
        project or f"llamadeploy-{plan.name}",
        labels=labels,
        one_off=one_off,
        gateway_network=gateway_network,
    )


def compose_all(project: str, plans: Mapping[str, Plan], presets: Mapping[str, str]) -> str:
    """One Compose file with a service for each plan. It holds the routers' presets itself."""
    services = [
        _Service(name, plan, plan.server.location, presets.get(name))
        for name, plan in plans.items()
    ]
    return _compose(services, "llamadeploy-" + re.sub(r"[^a-z0-9_-]", "-", project.lower()))


def flags(plan: Plan) -> str:
    return templating.fill("flags.j2", plan=plan)


def commands(plans: Iterable[Plan]) -> str:
    """For each native plan, its whole command line under its name."""
    return "\n".join(templating.fill("command.j2", plan=plan) for plan in plans)


@dataclass(frozen=True)
class _Service:
    name: str
    plan: Plan
    image: str
    preset: str | None = None

    @property
    def key(self) -> str:
        """Its name, in quotes if YAML would take that for a number or the like."""
        return yaml.safe_dump(self.name).splitlines()[0]

    @property
    def volumes(self) -> list[Mount]:
        return [mount for mount in self.plan.mounts if not (self.preset and mount.kind == "preset")]

    @property
    def preset_target(self) -> str:
        return next(mount.target for mount in self.plan.mounts if mount.kind == "preset")

    @property
    def preset_name(self) -> str:
        """By its content, so that Compose makes a new container when that changes."""
        return f"preset-{self.name}-{short_hash(self.preset or '')}"

    @property
    def preset_block(self) -> str:
        """A block of YAML that Compose will not interpolate, or quotes if a block can't hold it."""
        text = (self.preset or "").replace("$", "$$")
        return yaml.safe_dump(text, default_style="|", width=2**31).rstrip("\n")


def _compose(
    services: Sequence[_Service],
    project: str,
    *,
    labels: dict[str, str] | None = None,
    one_off: bool = False,
    gateway_network: str | None = None,
) -> str:
    return templating.fill(
        "compose.yaml.j2",
        services=services,
        project=project,
        labels=labels or {},
        one_off=one_off,
        gateway_network=gateway_network,
        host_name=caddy.host_name,
        container_port=CONTAINER_PORT,
    )
