"""Telling what may be a secret among a profile's variables and arguments."""

import re
from typing import Any

_SECRET = re.compile(
    r"(^|[-_])((api)?keys?|token|secrets?|pass(word|wd)?|auth|credentials?|connect.code|servers.json)"
    r"($|[-_])|^-hft$",
    re.IGNORECASE,
)
# A login in a link, or a key in JSON such as that of --ui-config.
_HOLDS_A_SECRET = re.compile(r'://[^/\s]*@|api_?key\\?"\s*:|\bBearer\s|\bhf_\w{20}', re.IGNORECASE)


def is_secret(name: str, *values: str) -> bool:
    return bool(_SECRET.search(name) or any(map(_HOLDS_A_SECRET.search, values)))


def without_secrets(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A profile's values less those, and the names of the variables and flags that held them."""
    env = values.get("env") or {}
    groups: list[list[str]] = []  # each flag with its values
    for word in values.get("extra_args") or ():
        if word.startswith("-") or not groups:
            groups.append([])
        groups[-1].append(word)
    variables = [name for name, value in env.items() if is_secret(name, value)]
    flags = [group for group in groups if group[1:] and is_secret(*group)]
    kept = {
        "env": {name: value for name, value in env.items() if name not in variables},
        "extra_args": [word for group in groups if group not in flags for word in group],
    }
    left = values | {key: value for key, value in kept.items() if key in values}
    return left, [*variables, *(group[0] for group in flags)]
