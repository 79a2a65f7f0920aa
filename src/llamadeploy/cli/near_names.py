"""Naming the deployments that exist, for every command whose --name finds none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llamadeploy.cli import output
from llamadeploy.errors import Failure, InvalidInput, suggest

_MAY_BE_NEW = ("up", "router up", "plan", "render", "pull")
# Given this parameter, the command needs no deployment.
_IN_ITS_PLACE = {"diagnose": "file", "bench": "url", "tune": "profile"}
_ALL_BY_DEFAULT = ("watchdog run", "export")


def attach(context: Any, _: object, name: str | None) -> str | None:
    """The callback of --name, whether or not that is given."""
    context.command.callback = _with_hint(context)(context.command.callback)
    # It may stand before a subcommand: `key --name rag rotate` must leave `default` alone.
    return context.parent.params.get("name") if name is None and context.parent else name


def warn(name: str | None) -> str | None:
    """Warn if there is no such deployment, though there are others. Returns the advice."""
    from llamadeploy.deploy import listing
    from llamadeploy.settings import load_settings

    try:
        name = load_settings(name=name).name
    except InvalidInput:
        return None  # the command reports that
    known = listing.names()
    if not known or name in known or name in listing.with_a_server():
        return None
    advice = suggest(name, known, f"--name chooses one of: {', '.join(known)}.")
    output.reporter.warn(f"There is no deployment `{name}`. {advice}")
    return advice


@contextmanager
def _with_hint(context: Any) -> Iterator[None]:
    advice = warn(context.params["name"]) if _needs_one_here(context) else None
    try:
        yield
    except Failure as failure:
        # A script reads no warnings, and nor does a client's --host.
        if advice and context.params.get("as_json"):
            failure.fix += f" {advice}"
        raise


def _needs_one_here(context: Any) -> bool:
    words, given = context.command_path.partition(" ")[2], context.params
    if context.invoked_subcommand or context.meta["hosts"] or words in _MAY_BE_NEW:
        return False
    if words in _ALL_BY_DEFAULT:
        return given["name"] is not None
    return given.get(_IN_ITS_PLACE.get(words)) is None
