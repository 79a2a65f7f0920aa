"""The keys that a file of deployments has, beside the settings and a profile's."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from llamadeploy.profile.values import Positive, Word
from llamadeploy.settings import Settings

NAME = "llamadeploy.yaml"
ORIGIN_KEY = "x-llamadeploy-origin"

# Settings that mean nothing for one deployment, and what to do instead.
NOT_AN_ENTRYS = {
    "name": "An entry's key is its name.",
    "host_groups": "Put it in config.yaml.",
    "webhook": "It is the watchdog's, and may be a secret. Put it in config.yaml.",
}
SETTINGS = tuple(key for key in Settings.model_fields if key not in (*NOT_AN_ENTRYS, "explicit"))


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Hosts = Annotated[
    tuple[Word, ...], BeforeValidator(listed, json_schema_input_type=str | list[str])
]


class OwnKeys(BaseModel):
    """The keys of an entry that are neither settings nor a profile's."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    profile: Any = None
    """A name, a path, an `hf://` source, or a profile written in place."""
    models: Annotated[tuple[Any, ...], Field(min_length=1)] | None = None
    """The models of a router, each written like `profile`."""
    models_max: Positive | None = None
    """How many of a router's models may be loaded at once."""
    host: _Hosts = ()
    """The machines or groups that it runs on, over SSH. Default: this machine."""


class Named(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    name: Word | None = None
    """What `status` calls it. Default: its alias, or the name of its parent or of its model."""


class Origin(BaseModel):
    """Where a file that was sent to a host comes from."""

    file: str | None = None
    places: dict[str, str] = {}  # each entry's line


class Whole(BaseModel):
    model_config = ConfigDict(extra="forbid")

    deployments: dict[str, Any]
