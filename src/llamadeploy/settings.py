"""What the user chose outside the profile: options, environment variables and the config file."""

import ipaddress
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)
from pydantic.fields import FieldInfo
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from llamadeploy.support import paths, userfile, yamlfile

# In a file, so that a plain `docker build` has the same default.
DEFAULT_LLAMA_REF = (paths.shipped_dir() / "docker" / "llama-ref").read_text().strip()
GITHUB = "https://github.com"
DEFAULT_PORT = 8089
LOOPBACK = "127.0.0.1"


def matching(pattern: str, wanted: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {wanted}")
        return value

    return AfterValidator(check)


def lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _address(value: str) -> str:
    try:
        # Python takes any text for an IPv6 zone, and it would go into URLs and Caddy's config.
        if not re.fullmatch(r"[\w.:%\[\]-]+", value, re.ASCII):
            raise ValueError(value)
        return LOOPBACK if value == "localhost" else str(ipaddress.ip_address(value.strip("[]")))
    except ValueError:
        raise ValueError("should be an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def _program(value: Path) -> Path:
    bare = len(value.parts) == 1 and not os.path.exists(value)  # noqa: PTH110, it never raises
    return _file(Path((bare and shutil.which(value)) or value))


def _file(value: Path) -> Path:
    if "\0" in str(value):
        raise ValueError("should hold no NUL character")
    return paths.expand(value).absolute()


def _listed(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _gpus(value: Any) -> Any:
    items = _listed(value)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return value
    return ",".join("all" if item.lower() == "all" else item for item in items)


Program = Annotated[Path, AfterValidator(_program)]
File = Annotated[Path, AfterValidator(_file)]
HostName = Annotated[str, matching(r"[\w*][\w.:-]*", "a host's name or address")]
Url = Annotated[str, matching(r"https?://\S+", "an http or https URL")]
Port = Annotated[int, Field(ge=1, le=65535)]
GroupId = Annotated[int, Field(ge=0, lt=2**31)]
Address = Annotated[str, AfterValidator(_address)]
LlamaRef = Annotated[
    str, matching(r"\w[\w./-]{0,254}", f"a llama.cpp tag or commit, such as {DEFAULT_LLAMA_REF}")
]
ImageName = Annotated[str, matching(r"[a-z0-9\[][\w.:/@\[\]-]*", "an image name, such as repo:tag")]
Name = Annotated[str, matching(r"[a-z0-9][a-z0-9_-]{0,39}", "up to 40 of a-z, 0-9, - and _")]
_GPU = r"([0-9]{1,9}|(GPU|MIG)-[0-9a-fA-F-]+)"
Gpus = Annotated[
    str,
    BeforeValidator(_gpus),
    matching(rf"all|{_GPU}(,{_GPU})*", "`all`, or indexes or UUIDs such as 0,1"),
]
_ANY_CASE = BeforeValidator(lower)
if TYPE_CHECKING:
    _Runtime = str
else:  # this machine's, and then each other backend by its name
    _Runtime = Literal[("auto", "docker", "native", *paths.other_backends())]

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
Namespace = Annotated[str, matching(_LABEL, "up to 63 of a-z, 0-9 and -")]
ObjectName = Annotated[str, matching(rf"{_LABEL}(\.{_LABEL})*", "a name of a-z, 0-9, - and .")]
NodeLabel = Annotated[str, matching(r"[\w./-]+=[\w.-]*", "KEY=VALUE")]
Quantity = Annotated[str, matching(r"[1-9]\d*(\.\d+)?[MGT]i?", "an amount such as 24Gi or 512Mi")]


class Choices(BaseModel):
    """Where and on what to serve. None means that nobody has chosen."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    port: Port | None = None
    bind: Address | None = None
    auth: bool | None = None
    network: Annotated[Literal["bridge", "host"], _ANY_CASE] | None = None
    runtime: Annotated[_Runtime, _ANY_CASE] | None = None
    image: ImageName | None = None
    server_bin: Program | None = None
    llama_ref: LlamaRef | None = None
    target: Annotated[str, _ANY_CASE] | None = None
    gpus: Gpus | None = None
    cpu: bool | None = None
    gateway: bool | None = None
    overlap: bool | None = None  # start the new server beside the old; None is "if both fit"
    tls: bool | None = None
    tls_names: Annotated[tuple[HostName, ...], BeforeValidator(_listed)] | None = None
    tls_cert: File | None = None
    tls_key: File | None = None


class ClusterChoices(BaseModel):
    """What only Kubernetes has."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kube_context: Annotated[str, Field(min_length=1)] | None = None
    namespace: Namespace | None = None
    replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    gpu_count: Annotated[int, Field(ge=1, le=16)] | None = None
    node_labels: Annotated[tuple[NodeLabel, ...], BeforeValidator(_listed)] | None = None
    runtime_class: ObjectName | None = None
    memory_limit: Quantity | None = None
    weights_claim: ObjectName | None = None
    hf_secret: ObjectName | None = None
    pull_secret: ObjectName | None = None


@dataclass(frozen=True)
class Allowance:
    """The memory that one deployment may take, in place of what is free."""

    gpu_mib: dict[int, int]  # by the GPU's index
    ram_mib: int
    may_grow: bool = True  # else it takes no more than a useful context needs


@dataclass(frozen=True)
class Declared:
    """Marks the settings of an entry in a file. They are whole, so no earlier option is kept."""

    file: str
    allowance: Allowance | None = None
    leaving: frozenset[str] = frozenset()  # deployments that will have given up their ports


class Settings(Choices, ClusterChoices):
    """Every setting. Made directly, it holds only what it is given; see `load_settings`."""

    name: Name = "default"
    registry: ImageName | None = None
    github_url: Annotated[Url, AfterValidator(lambda url: url.rstrip("/"))] = GITHUB
    profile_dirs: tuple[Path, ...] = ()
    start_timeout: float = Field(default=900, gt=0)
    probe_timeout: float = Field(default=600, gt=0, le=1e9)  # a socket takes no more
    hang_timeout: float = Field(default=180, gt=0)
    webhook: Url | None = Field(default=None, repr=False)  # its path is often a secret
    start_at_boot: bool = True
    drain_timeout: float = Field(default=60, ge=0)
    hold_timeout: float = Field(default=900, gt=0, le=86400)
    caddy_bin: Program | None = None
    # Of a Jetson that we can't look at. Its `render` group has no fixed number.
    gpu_groups: Annotated[tuple[GroupId, ...], BeforeValidator(_listed)] = ()
    host_groups: dict[str, Annotated[tuple[str, ...], BeforeValidator(_listed)]] = {}
    # Which of the above came from the command line: only those move a running deployment.
    explicit: frozenset[str] = frozenset()
    _declared: Declared | None = None

    @property
    def declared(self) -> Declared | None:
        return self._declared

    def declaring(self, declared: Declared) -> "Settings":
        copy = self.model_copy()
        copy._declared = declared
        return copy

    @field_validator("profile_dirs", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        folders = value.split(os.pathsep) if isinstance(value, str) else value
        if not isinstance(folders, list | tuple):
            return value
        named = [folder for folder in folders if folder]
        if not all(isinstance(folder, str | Path) for folder in named):
            raise ValueError("should be a list of folders")
        return [_file(paths.config_dir() / paths.expand(folder)) for folder in named]


class _Variables(EnvSettingsSource):
    """In capitals only. The library would take any case, or else the field's own."""

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self.env_vars.get(_variable(field_name)), field_name, False


class _FromSources(Settings, BaseSettings):
    """Apart from Settings, which must not read the environment each time that one is made."""

    model_config = SettingsConfigDict(
        case_sensitive=True,
        env_ignore_empty=True,
        enable_decoding=False,  # lists are written a,b or a:b, and not as JSON
        hide_input_in_errors=True,
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: Any,
        **__: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        written = {key: value for key, value in _read_config().values.items() if value is not None}
        return init_settings, _Variables(cls), InitSettingsSource(cls, written)


def load_settings(**options: Any) -> Settings:
    """Options over LLAMADEPLOY_* variables over the config file. None means not given."""
    places: dict[userfile.Key, str] = {(key,): f"--{key.replace('_', '-')}" for key in options}
    return settings_with(userfile.Document(options, places))


def settings_with(options: userfile.Document, cause: str = "invalid-config") -> Settings:
    """The same, for options that were written in a file."""
    given = {key: value for key, value in options.values.items() if value not in (None, (), [])}
    whole: dict[str, Any] = {**given, "explicit": given.keys()}
    try:
        found = _FromSources(**whole)
    except ValidationError as error:
        document = _read_config()  # the error knows the key, but not where it was set
        for key, text in _Variables(_FromSources)().items():
            document.put(key, text, _variable(key))
        for key, value in given.items():
            document.put(key, value, options.place((key,)))
        hint = "docs/commands.md lists the settings."
        raise userfile.explain(error, Settings, document, cause, hint) from error
    return Settings.model_construct(found.model_fields_set, **dict(found))


def _variable(setting: str) -> str:
    return f"LLAMADEPLOY_{setting.upper()}"


def config_files() -> list[Path]:
    """Only the first is read."""
    both = (paths.config_dir() / name for name in ("config.yaml", "config.yml"))
    return [path for path in both if path.exists()]


def _read_config() -> userfile.Document:
    found = config_files()
    return yamlfile.read(found[0], "invalid-config") if found else userfile.Document()
