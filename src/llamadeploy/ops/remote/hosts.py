"""From what followed `--host` to ssh's destinations."""

import re
from collections.abc import Iterator, Mapping, Sequence

from llamadeploy.errors import InvalidInput

Groups = Mapping[str, Sequence[str]]

# Nothing that ssh could take for an option, nor a ProxyCommand's shell for a command.
_DESTINATION = re.compile(r"(ssh://)?(\w[\w.+@-]*@)?[\w\[:][\w.:%\[\]-]*")


def expand(names: Sequence[str], groups: Groups) -> list[str]:
    """In the order given, each once. A group may hold groups."""
    return list(dict.fromkeys(_members(names, groups)))


def require_valid(host: str) -> None:
    if not _DESTINATION.fullmatch(host):
        fix = "Give [user@]box, ssh://[user@]box:port, a Host of ssh's config, or a group."
        raise InvalidInput("invalid-usage", f"{host!r} is not a host's name.", fix)


def _members(names: Sequence[str], groups: Groups) -> Iterator[str]:
    """Each group is opened once, however many others hold it."""
    waiting: list[tuple[str, tuple[str, ...]]] = [(name, ()) for name in reversed(names)]
    opened = set()
    while waiting:
        name, within = waiting.pop()
        if name not in groups or name in within:  # a group may be named after one of its boxes
            require_valid(name)
            yield name
        elif not groups[name]:
            fix = "List its hosts under `host_groups` in the config file."
            raise InvalidInput("invalid-config", f"The group `{name}` is empty.", fix)
        elif name not in opened:
            opened.add(name)
            waiting += [(member, (*within, name)) for member in reversed(groups[name])]
