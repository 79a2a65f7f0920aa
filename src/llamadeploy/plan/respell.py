"""A stored plan's settings, in the flags of another build of llama-server.

A plan outlives its profile, which may have changed since, so only the flags say what was proven.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from llamadeploy.plan import cors
from llamadeploy.plan.dialect import Dialect
from llamadeploy.plan.flags import OLD_LOAD_MODES, SPEC_TYPES
from llamadeploy.plan.plan import Plan, Server
from llamadeploy.plan.router import make_router
from llamadeploy.server.router import value_in

Flags = tuple[str, ...]

_RENAMED = {
    "--spec-draft-n-max": "--draft-max",
    "--spec-draft-n-min": "--draft-min",
    "--spec-draft-p-min": "--draft-p-min",
}
_LOAD_SWITCHES = {flag for flags in OLD_LOAD_MODES.values() for flag in flags}
_SIMPLE_DRAFT = ("--spec-type", SPEC_TYPES["simple"])
_VERBOSE = ("--verbosity", "4")


def on_server(plan: Plan, server: Server, dialect: Dialect, keep: Callable[[str], Path]) -> Plan:
    """The same plan for another server. `keep` stores a router's preset, and says where."""
    moved = plan.model_copy(update={"server": server, "lane": None})
    if not plan.models:
        return moved.model_copy(update={"flags": respell(plan.flags, dialect)})
    files = tuple(mount for mount in plan.files if mount.kind != "preset")
    parts = [
        part.model_copy(update={"flags": respell(part.flags, dialect), "files": files})
        for part in moved.parts
    ]
    router = make_router(parts, dialect, plan.models_max, keep)
    models = tuple(
        model.model_copy(update={"flags": part.flags})
        for model, part in zip(plan.models, parts, strict=True)
    )
    return moved.model_copy(update={"flags": router.flags, "files": router.files, "models": models})


def respell(flags: Flags, dialect: Dialect) -> Flags:
    """Undo and redo what `write_flags` did by the dialect. Any other flag stays as it is."""
    for newer, older in _RENAMED.items():
        known = newer if dialect.knows(newer) else older
        flags = tuple(known if flag in (newer, older) else flag for flag in flags)
    if not dialect.knows(cors.FLAG):
        flags = _replaced(flags, (cors.FLAG, cors.OWN_PAGE), ())
    return _verbosity(_draft_type(_load_mode(flags, dialect), dialect), dialect)


def _load_mode(flags: Flags, dialect: Dialect) -> Flags:
    if not dialect.knows("--load-mode=mmap+mlock"):
        for mode, switches in OLD_LOAD_MODES.items():
            flags = _replaced(flags, ("--load-mode", mode), switches)
        return flags
    given = [flag for flag in flags if flag in _LOAD_SWITCHES]
    for mode, switches in OLD_LOAD_MODES.items():
        if given and set(given) == set(switches):
            in_place = _replaced(flags, given[:1], ("--load-mode", mode))
            return tuple(flag for flag in in_place if flag not in _LOAD_SWITCHES)
    return flags


def _draft_type(flags: Flags, dialect: Dialect) -> Flags:
    if not dialect.knows("=".join(_SIMPLE_DRAFT)):
        return _replaced(flags, _SIMPLE_DRAFT, ())
    implied = "--model-draft" in flags and "--spec-type" not in flags
    return (*flags, *_SIMPLE_DRAFT) if implied else flags


def _verbosity(flags: Flags, dialect: Dialect) -> Flags:
    if not dialect.knows("--spec-draft-n-max"):
        return _replaced(flags, _VERBOSE, ())
    given = value_in(flags, "--verbosity")
    return flags if given else _replaced(flags, ["--metrics"], ("--metrics", *_VERBOSE))


def _replaced(flags: Flags, old: Sequence[str], new: Sequence[str]) -> Flags:
    """The flags, with the first run of the words `old` replaced."""
    for start in range(len(flags)):
        if flags[start : start + len(old)] == tuple(old):
            return (*flags[:start], *new, *flags[start + len(old) :])
    return flags
