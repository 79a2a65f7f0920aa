"""All that starts one server, frozen. What runs and what is exported both come from it."""

import ipaddress
import re
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from llamadeploy.profile.values import Use
from llamadeploy.server.probes import Probe
from llamadeploy.server.router import value_in
from llamadeploy.settings import LOOPBACK
from llamadeploy.support.files import short_hash
from llamadeploy.weights.weight import Weight

RuntimeName = Literal["docker", "native"]
LaneName = Literal["a", "b", "aside"]
CONTAINER_PORT = 8080  # the one that upstream's images check for health
# A server with no key lets everyone in. With this one, an emptied key file lets nobody in.
_UNKNOWABLE_KEY = "/proc/sys/kernel/random/uuid"


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Device(Frozen):
    target: str = "cpu"
    count: int | None = 0  # None: all that there are, on a machine that we can't see
    ids: tuple[str, ...] = ()  # indexes or UUIDs, where only some are wanted
    names: tuple[str, ...] = ()
    jetson: bool = False
    groups: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.count != 0

    @property
    def kind(self) -> str:
        return "cuda" if self.is_gpu else "cpu"

    def __str__(self) -> str:
        return (", ".join(self.names) or self.target) if self.is_gpu else "the CPU"


class ServerOrigin(Frozen):
    """Where a server that is not here yet would come from."""

    source: str
    location: str
    version: str | None
    size: int | None = None  # to download
    compile_time: str | None = None


class Server(Frozen):
    runtime: RuntimeName
    location: str  # an image's name, or a binary's path
    id: str = ""  # the image's id, or the binary's size and time
    entrypoint: str | None = None
    origin: ServerOrigin | None = Field(default=None, exclude=True)  # only in a dry run

    @property
    def binary(self) -> str | None:
        return self.location if self.runtime == "native" else None


class GatewaySpec(Frozen):
    """Caddy, holding the public port while the servers behind it come and go."""

    caddy: str  # the binary's path
    hold_seconds: float
    # With TLS: our copies of the user's certificate and key, or the names for Caddy's own CA.
    certificate: tuple[Path, Path] | None = None
    tls_names: tuple[str, ...] = ()

    @property
    def tls(self) -> bool:
        return bool(self.certificate or self.tls_names)


class Lane(Frozen):
    """A place for a server, so that two of one deployment can run at once.

    Behind a gateway, old and new take turns in `a` and `b`. In `aside`, no client is ever sent.
    """

    name: LaneName
    port: int | None  # on loopback; None in a network of containers, where it is dialled by name


class Endpoint(Frozen):
    """Where clients reach the deployment."""

    bind: str
    port: int
    key_file: Path | None = None
    host_network: bool = False
    gateway: GatewaySpec | None = None

    @property
    def loopback(self) -> bool:
        return ipaddress.ip_address(self.bind).is_loopback

    @property
    def url(self) -> str:
        """Where to reach it from this machine."""
        if not (self.gateway and self.gateway.tls):
            return _url("http", self.bind, self.port)
        by_name = self.bind in ("0.0.0.0", LOOPBACK)  # a certificate is chosen by the name
        return _url("https", "localhost" if by_name else self.bind, self.port)


class Mount(Frozen):
    source: Path
    target: str
    # A `file` or a `folder` is any other that the profile names for the server to read.
    kind: Literal["weights", "template", "key", "slots", "preset", "file", "folder"]

    @property
    def is_users(self) -> bool:
        return self.kind in ("file", "folder")


class Expectations(Frozen):
    probes: tuple[Probe, ...] | None = None  # None: the standard ones
    use: Use = "chat"  # also in an earlier version's plan that embeds, whose batch may be too small
    embeddings: bool = False  # or reranks: it generates nothing
    pooled: bool = True  # else an embedding is a vector for each token
    min_tok_s: float | None = None
    partial_offload: bool = False  # the profile itself keeps layers on the CPU
    ubatch: int | None = None  # a large one, which a start must show that the GPU has room for


class Footprint(Frozen):
    """The memory that a server was predicted to take, and what was chosen to fit it in."""

    gpu_mib: int
    ram_mib: int
    cpu_expert_layers: int | None = None  # what `experts: auto` came to
    tensor_split: tuple[int, ...] = ()  # the layers that it gave to each of several GPUs
    chosen: dict[str, JsonValue] = {}  # by profile key
    movable_mib: int = 0  # the part of `gpu_mib` that is experts which could be in RAM instead
    refused: bool = False  # it is sure not to fit, and starts only by force
    basis: str = ""  # a digest of all that those followed from, bar the free memory
    correction_mib: int = 0  # the part of `gpu_mib` that comes from earlier starts on this GPU


class RoutedModel(Frozen):
    """One of a router's models."""

    name: str  # in the API
    flags: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    profile: str = ""
    device: Device = Device()
    weights: tuple[Weight, ...] = ()
    env: dict[str, str] = {}  # its own share; every model gets all of the router's
    expectations: Expectations = Expectations()
    footprint: Footprint | None = None
    growth_mib: int | None = None  # RAM that its caches may add; None: unknown, or without limit


class Plan(Frozen):
    name: str
    profile: str
    server: Server
    device: Device
    endpoint: Endpoint
    weights: tuple[Weight, ...]
    flags: tuple[str, ...]  # the profile's; `args` adds the endpoint's
    env: dict[str, str] = {}
    files: tuple[Mount, ...] = ()  # natively, each target is its source
    user: str | None = None
    memlock: bool = False
    expectations: Expectations = Expectations()
    models: tuple[RoutedModel, ...] = ()  # only a router has any
    footprint: Footprint | None = None  # None: unknown
    lane: Lane | None = None

    @property
    def digest(self) -> str:
        """The server's identity, whatever its lane and its predicted memory.

        Defaults are left out, so that a field added later leaves old plans' digests alone.
        """
        predicted = {"footprint", "growth_mib"}
        # Natively the flags name these already, and earlier versions did not list them.
        native = self.server.runtime == "native"
        named = {n for n, mount in enumerate(self.files) if native and mount.is_users}
        models = tuple(map(_once_started, self.models))
        text = _once_started(self.model_copy(update={"models": models})).model_dump_json(
            exclude_defaults=True,
            exclude={
                "lane": True,
                "footprint": True,
                "models": {"__all__": predicted},
                "files": named,
            },
        )
        return short_hash(text)

    @property
    def models_max(self) -> int:
        """How many models may be loaded at once."""
        return int(self.flags[self.flags.index("--models-max") + 1]) if self.models else 1

    @property
    def parts(self) -> list["Plan"]:
        """A plan for each model that it serves."""
        return [self.part(model.name) for model in self.models] or [self]

    def part(self, name: str) -> "Plan":
        """One of a router's models, as if it were served alone: to be read, not started."""
        model = next(model for model in self.models if model.name == name)
        own = ("profile", "device", "weights", "flags", "env", "expectations", "footprint")
        return self.model_copy(update={key: getattr(model, key) for key in own} | {"models": ()})

    @property
    def chosen(self) -> dict[str, JsonValue]:
        """What was chosen to fit it in, with the number that `experts: auto` came to."""
        found = self.footprint
        return {**found.chosen, "experts": found.cpu_expert_layers} if found else {}

    @property
    def shares_cache(self) -> bool:
        """Whether all slots use one KV cache, as they do unless their number is given."""
        flags = set(self.flags)
        return bool({"--kv-unified", "-kvu"} & flags or not {"--parallel", "-np"} & flags)

    @property
    def fits_itself(self) -> bool:
        """Whether llama.cpp's --fit would shrink it, if a GPU had too little to spare."""
        return self.device.is_gpu and value_in(self.flags, "--fit", "-fit") != "off"

    @property
    def has_grammar(self) -> bool:
        """Whether an answer must follow a grammar or a schema, unless its request brings one."""
        named = r"--(grammar|json[-_]schema)([-_]file)?|-jf?"
        return any(re.fullmatch(named, flag) for flag in self.flags)

    @property
    def may_sleep(self) -> bool:
        return "--sleep-idle-seconds" in self.flags

    @property
    def bridged(self) -> bool:
        return self.server.runtime == "docker" and not self.endpoint.host_network

    @property
    def listens_on(self) -> tuple[str, int]:
        """The server's own address and port, which are not the clients' in a container or lane."""
        if self.bridged:
            return "0.0.0.0", CONTAINER_PORT
        if self.lane and self.lane.port:
            return LOOPBACK, self.lane.port
        return self.endpoint.bind, self.endpoint.port

    @property
    def own_url(self) -> str:
        """Where the server is reached from beside it: in its container, if it has one."""
        return _url("http", *self.listens_on)

    @property
    def args(self) -> tuple[str, ...]:
        bind, port = self.listens_on
        key = [arg for mount in self._key_mounts for arg in ("--api-key-file", mount.target)]
        if key and self.server.runtime == "docker":  # which restarts it without us
            key += ["--api-key-file", _UNKNOWABLE_KEY]
        return ("--host", bind, "--port", str(port), *key, *self.flags)

    @property
    def mounts(self) -> tuple[Mount, ...]:
        return (*self.files, *self._key_mounts)

    @property
    def _key_mounts(self) -> list[Mount]:
        if not (source := self.endpoint.key_file):
            return []
        target = "/config/api-key" if self.server.runtime == "docker" else str(source)
        return [Mount(source=source, target=target, kind="key")]

    def bare(self, *, memlock: bool = False) -> "Plan":
        """The plan for asking the binary about itself: without files, which may not exist yet."""
        keyless = self.at(self.endpoint.model_copy(update={"key_file": None}))
        return keyless.model_copy(update={"files": (), "memlock": memlock})

    def spelt_as(self, other: "Plan") -> "Plan":
        """With the other's sources for the same files, since pinning a model changes no server."""
        theirs = {(weight.role, weight.files): weight for weight in other.weights}

        def respelt(served: "_Served") -> "_Served":
            weights = tuple(theirs.get((each.role, each.files), each) for each in served.weights)
            return served.model_copy(update={"weights": weights})

        return respelt(self).model_copy(update={"models": tuple(map(respelt, self.models))})

    def at(self, endpoint: Endpoint) -> "Plan":
        return self.model_copy(update={"endpoint": endpoint, "lane": None})


_Served = TypeVar("_Served", Plan, RoutedModel)


def _once_started(served: _Served) -> _Served:
    """Without what only its start must show, which makes no other server of it."""
    expectations = served.expectations.model_copy(update={"ubatch": None})
    return served.model_copy(update={"expectations": expectations})


def _url(scheme: str, bind: str, port: int) -> str:
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(bind, bind)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
