"""What a deployment was asked to be, and the exact values that it came to."""

from collections.abc import Sequence
from pathlib import Path

from llamadeploy.deploy.options import TLS, layered
from llamadeploy.deploy.state.inputs import Inputs, ModelInputs, stamp
from llamadeploy.deploy.state.records import Release
from llamadeploy.plan.plan import Plan
from llamadeploy.profile.file_keys import Values
from llamadeploy.profile.loader import Loaded
from llamadeploy.settings import LOOPBACK, Choices, ClusterChoices, Settings
from llamadeploy.support import paths

# The settings that make another server. The rest say only how a change is carried out.
SHAPING = {*Choices.model_fields, *ClusterChoices.model_fields, "registry"} - {"overlap"}
_OFF_BY_DEFAULT = ("gateway", "tls", "cpu")
# The chosen keys that depend on how much memory happened to be free.
_BY_FREE_MEMORY = (
    *("context", "parallel", "shared_context", "batch", "ubatch", "cache_type_k", "cache_type_v"),
    *("load_mode", "cache_ram", "context_checkpoints"),
)


def record(
    models: Sequence[Loaded], settings: Settings, serving: Release | None, **options: int | None
) -> Inputs:
    """`options` are a router's."""
    if settings.declared:
        file: str | None = settings.declared.file
        keys = SHAPING | settings.explicit - {"name", "profile_dirs"}
        kept = {}
    else:  # the release keeps what was typed, and what a file once gave stays until `down`
        earlier = serving.inputs if serving and serving.inputs else Inputs(models=())
        file, keys = earlier.file, SHAPING - settings.explicit | {"registry"}
        kept = {key: value for key, value in earlier.settings.items() if key not in SHAPING}
    return Inputs(
        models=tuple(map(_record_model, models)),
        settings=kept | settings.model_dump(mode="json", include=keys, exclude_none=True),
        file=file,
        **options,
    )


def _record_model(loaded: Loaded) -> ModelInputs:
    profile = loaded.profile
    named = [*profile.local_sources().values(), *(file.path for file in profile.other_files())]
    return ModelInputs(
        name=loaded.name,
        values=profile.as_values(),
        wishes=tuple(sorted(loaded.wishes)),
        built_in=loaded.built_in,
        overridden=tuple(map(dotted, loaded.overridden)),
        profile_files={str(path): stamp(path) for path in loaded.files},
        named_files={str(path): stamp(path) for path in named},
    )


def settings_of(release: Release) -> Values:
    """The settings that it runs with, from whichever source."""
    return tidied(release.inputs.settings if release.inputs else {}, release.kept_options)


def build_pin(release: Release) -> Values:
    """The setting that would get another machine the same llama.cpp."""
    server = release.plan.server
    if server.binary:
        fetched = (paths.state_dir(), paths.cache_dir())
        if not any(map(Path(server.binary).is_relative_to, fetched)):
            return {"server_bin": server.binary}
    return {"llama_ref": f"b{release.build}"} if release.build else {}


def size_pins(part: Plan) -> Values:
    """The chosen values that another machine like this one might not choose again."""
    return {key: value for key, value in part.chosen.items() if key in _BY_FREE_MEMORY}


def tidied(*layers: Values) -> Values:
    """Merge settings, less those that say what would be so anyway."""
    merged = layered(*layers)
    needless = {key for key in _OFF_BY_DEFAULT if not merged.get(key)}
    needless |= {"gateway"} if any(map(merged.get, TLS)) else set()
    defaults = {"runtime": "auto", "bind": LOOPBACK}
    return {k: v for k, v in merged.items() if k not in needless and v != defaults.get(k)}


def dotted(key: Sequence[object]) -> str:
    return ".".join(map(str, key))
