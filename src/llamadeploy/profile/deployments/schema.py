"""The JSON Schema of a file of deployments, for editors."""

from typing import Any

from llamadeploy.profile import audit
from llamadeploy.profile.deployments.keys import (
    NAME,
    SETTINGS,
    Named,
    OwnKeys,
)
from llamadeploy.settings import Settings


def json_schema() -> dict[str, Any]:
    profile, settings, own = (
        audit.json_schema(),
        Settings.model_json_schema(),
        OwnKeys.model_json_schema(),
    )
    in_place = {key: profile[key] for key in ("type", "additionalProperties", "anyOf")}
    in_place["properties"] = profile["properties"] | Named.model_json_schema()["properties"]
    one = {"anyOf": [{"type": "string"}, in_place]}
    keys = {key: settings["properties"][key] for key in SETTINGS} | profile["properties"]
    keys |= own["properties"]
    keys["profile"] = keys["profile"] | one
    keys["models"] = keys["models"] | {"anyOf": [{"type": "array", "items": one, "minItems": 1}]}
    keys["gpus"] = {"type": ["string", "integer", "array"]}  # YAML reads `gpus: 0` as a number
    entry = {
        "type": ["object", "string"],
        "properties": keys,
        "additionalProperties": False,
        "anyOf": [{"required": [key]} for key in ("profile", "models", "model", "extends")],
    }
    return {
        "$schema": profile["$schema"],
        "$defs": profile["$defs"],
        "title": NAME,
        "type": "object",
        "properties": {"deployments": {"type": ["object", "null"], "additionalProperties": entry}},
        "patternProperties": {"^x-": {}},
        "additionalProperties": False,
        "required": ["deployments"],
    }
