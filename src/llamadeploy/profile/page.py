"""The reference page of profile keys, from the schema: python -m llamadeploy.profile.page FILE"""

import sys
from pathlib import Path
from typing import Any

from llamadeploy.profile.schema import Profile

_INTRO = """\
<!-- Generated from src/llamadeploy/profile/schema.py. -->
# Profile keys

A key with no default here leaves llama-server's own in force. [Profiles](profiles.md) shows how
they are used.
"""
_WORDS = {"integer": "number", "string": "text", "array": "list", "object": "mapping"}


def page() -> str:
    schema = Profile.model_json_schema()
    sections = {
        "The profile": schema,
        "In `draft`": schema["$defs"]["Draft"],
        "In `sampling`": schema["$defs"]["Sampling"],
        "In each of `lora`": schema["$defs"]["Adapter"],
        "In each of `probes`": schema["$defs"]["Probe"],
    }
    parts = [_INTRO]
    for title, section in sections.items():
        rows = [_row(key, field, section) for key, field in section["properties"].items()]
        header = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
        parts.append("\n".join([f"## {title}", "", *header, *rows, ""]))
    return "\n".join(parts)


def _row(key: str, field: dict[str, Any], section: dict[str, Any]) -> str:
    default = f"`{field['default']}`".lower() if field.get("default") else ""
    if key in section.get("required", ()):
        default = "required"
    takes = ", ".join(dict.fromkeys(_takes(field)))
    return f"| `{key}` | {takes} | {default} | {field['description']} |"


def _takes(field: dict[str, Any]) -> list[str]:
    if "anyOf" in field:
        return [word for option in field["anyOf"] for word in _takes(option)]
    if words := field.get("enum") or ([field["const"]] if "const" in field else None):
        return [f"`{word}`" for word in words]
    kind = field.get("type", "object")
    return [] if kind == "null" or "pattern" in field else [_WORDS.get(kind, kind)]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
