"""What a bundle says that it holds. Every name here becomes a path or a tag, so each is checked."""

import hashlib
import json
import re
from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host.docker_engine import short_id
from llamadeploy.profile import file_keys
from llamadeploy.settings import ImageName, Name, matching
from llamadeploy.weights.source import shard_names

# A bundle is written in the earliest format that can hold it.
OF_A_PROFILE, OF_DEPLOYMENTS = 1, 2
FORMAT = OF_DEPLOYMENTS
MANIFEST, CHECKSUMS = "bundle.json", "SHA256SUMS"
IMAGE, CADDY = "image", "caddy"  # the parts that the profile does not name

# Not one that `up` would take for a file.
_PROFILE_NAME = r"\w[\w.-]{0,99}(?<!\.yaml)(?<!\.yml)(?i:(?<!\.gguf)(?<!\.safetensors))"
# A second model's part of the same kind is `model.2`.
_PART = r"(model|mmproj|draft|template|(probe|lora|file|folder)-\d{1,5})(\.\d{1,5})?|image|caddy"
_ODD_CHARACTER = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff]")


def is_safe(name: str) -> bool:
    """Whether a path stays in its folder, and can stand in a list of checksums."""
    steps = name.split("/")
    if _ODD_CHARACTER.search(name) or {"", ".", ".."} & set(steps):
        return False
    return len(name) <= 1000 and all(len(step.encode()) <= 255 for step in steps)


def require_name(name: str) -> str:
    if not re.fullmatch(_PROFILE_NAME, name):
        fix = "Give --as a name of letters, digits, `.`, `-` and `_`, with no file's suffix."
        raise InvalidInput("invalid-usage", f"`{name}` can't be a profile's name.", fix)
    return name


def _safe(name: str) -> str:
    if not is_safe(name):
        raise ValueError("should be a plain path that stays in its folder")
    return name


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class File(_Frozen):
    name: Annotated[str, AfterValidator(_safe)]
    size: Annotated[int, Field(ge=0, lt=2**60)]
    sha256: Annotated[str, matching("[0-9a-f]{64}", "a SHA-256")]


class HubPin(_Frozen):
    repo: Annotated[str, matching(r"\w[\w.-]*/\w[\w.-]*", "owner/repo")]
    commit: Annotated[str, matching("[0-9a-f]{40}", "a commit")]


class Part(_Frozen):
    """One file, the shards of one model or a folder's files, in a folder of the archive."""

    folder: Annotated[str, matching(_PART, "a known part")]
    files: Annotated[tuple[File, ...], Field(min_length=1)]
    hub: HubPin | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Part":
        names = [file.name for file in self.files]
        if self.hub and self.folder.partition(".")[0] not in file_keys.WEIGHTS:
            raise ValueError("only weights come from the Hub")
        if self.is_tree:
            folders = {str(parent) for name in names for parent in PurePosixPath(name).parents}
            if len(set(names) - folders) < len(names):
                raise ValueError("a name is listed twice")
            return self
        if not self.hub and any("/" in name for name in names):
            raise ValueError("only a file from the Hub may be in a folder")
        if names not in (shard_names(names[0]), names[:1]):
            raise ValueError("should hold one file, or the shards of one model")
        return self

    @property
    def is_tree(self) -> bool:
        return self.folder.startswith("folder-")

    def path(self, file: File | None = None) -> str:
        """A file's path in the archive, or with no `file`, the part's as the profile names it."""
        if self.is_tree and not file:
            return self.folder
        return f"{self.folder}/{(file or self.files[0]).name}"


class ImageFacts(_Frozen):
    id: Annotated[str, matching("sha256:[0-9a-f]{64}", "an image's id")]
    architecture: str
    labels: dict[str, str]
    size: Annotated[int, Field(ge=0, lt=2**60)]  # unpacked
    published_as: ImageName | None = None  # the name that `up` would pull it by

    @property
    def tag(self) -> str:
        """A tag that never moves, so that a rollback finds the image that it was proven on."""
        return f"llamadeploy-bundle:{short_id(self.id)}"


class Model(_Frozen):
    name: str
    profile: dict[str, Any]  # its files are given as paths in the archive
    adjustable: tuple[str, ...] = ()


class Deployment(_Frozen):
    """An entry of a file of deployments."""

    models: Annotated[tuple[Model, ...], Field(min_length=1)]
    router: bool = False
    models_max: Annotated[int, Field(ge=1)] | None = None
    settings: dict[str, Any] = {}

    @model_validator(mode="after")
    def _consistent(self) -> "Deployment":
        if not self.router and (self.models[1:] or self.models_max):
            raise ValueError("only a router has several models")
        return self


class Manifest(_Frozen):
    format: int = OF_A_PROFILE
    llamadeploy: str
    created: datetime
    name: Annotated[str, matching(_PROFILE_NAME, "a profile's name")]
    target: Annotated[str, matching(r"[a-z][a-z0-9_+-]{0,79}", "a target")]
    profile: dict[str, Any] = {}  # as a `Model`'s
    adjustable: tuple[str, ...] = ()  # the profile's key; here, earlier versions pass it over
    deployments: dict[Name, Deployment] = {}  # in place of those two
    image: ImageFacts | None = None
    parts: tuple[Part, ...]

    @model_validator(mode="after")
    def _consistent(self) -> "Manifest":
        folders = [part.folder for part in self.parts]
        if len(set(folders)) < len(folders):
            raise ValueError("a part is listed twice")
        if (IMAGE in folders) != bool(self.image):
            raise ValueError("the image is half listed")
        held = {part.path() for part in self.parts if part.folder not in (IMAGE, CADDY)}
        if self.deployments and (self.profile or self.format != OF_DEPLOYMENTS):
            raise ValueError(f"deployments belong in format {OF_DEPLOYMENTS}, with no profile")
        named: set[str] = set()
        for profile in (model.profile for model in self.models):
            named |= {"extends"} & profile.keys()
            # An argument's file may be in the image, or in an earlier version's, on the machine.
            named |= {f.text for f in file_keys.files(profile) if not f.flag or f.text in held}
        if named != held:
            raise ValueError("the profile should name the bundle's files, and no others")
        return self

    @property
    def models(self) -> list[Model]:
        found = [model for each in self.deployments.values() for model in each.models]
        return found or [Model(name=self.name, profile=self.profile, adjustable=self.adjustable)]

    def text(self) -> bytes:
        unused = {"profile", "adjustable"} if self.deployments else {"deployments"}
        return self.model_dump_json(indent=2, exclude=unused).encode() + b"\n"

    @property
    def members(self) -> list[tuple[Part, File]]:
        return [(part, file) for part in self.parts for file in part.files]

    @property
    def size(self) -> int:
        return sum(file.size for _, file in self.members)

    def checksums(self, own_text: bytes) -> bytes:
        """The list of checksums, as `sha256sum --check` reads it."""
        lines = [f"{hashlib.sha256(own_text).hexdigest()}  {MANIFEST}\n"]
        lines += [f"{file.sha256}  {part.path(file)}\n" for part, file in self.members]
        return "".join(lines).encode()


def parse(text: bytes) -> Manifest:
    try:
        if (number := json.loads(text)["format"]) > FORMAT:
            raise Failure(
                "bundle-too-new",
                f"A newer llamadeploy made this bundle: its format is {number}, and this one "
                f"reads up to {FORMAT}.",
                "Upgrade llamadeploy here, or make the bundle with this version.",
            )
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        raise damaged(f"its {MANIFEST} is not valid", problems(error)) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(f"its {MANIFEST} can't be read") from error


def problems(error: ValidationError) -> list[str]:
    found = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:5]]
    return [f"{key}: {why.removeprefix('Value error, ')}".lstrip(": ") for key, why in found]


def damaged(why: str, evidence: list[str] | None = None) -> Failure:
    fix = "Copy it again, or make it again with `llamadeploy bundle create`."
    return Failure("bundle-damaged", f"The bundle is refused: {why}.", fix, evidence or ())
