"""From parsed parameters back to a command line, with local files turned into uploads."""

import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperArgument, TyperOption

from llamadeploy.cli import output
from llamadeploy.cli.options import PROFILES_OR_FILE
from llamadeploy.errors import InvalidInput
from llamadeploy.ops.remote.job import HUB_VARIABLES, Job, variables_to_send
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.settings import Settings
from llamadeploy.support import paths

Parameter = TyperArgument | TyperOption

# Any other is taken to change the host, which is the safe mistake.
_ONLY_LOOK = {"status", "logs", "verify", "doctor", "diagnose", "plan", "render", "bench"}
_ONLY_LOOK |= {
    "ls",
    "export",
    "profiles",
    "profiles show",
    "profiles check",
    "key",
    "slots",
    "watchdog",
}
_ENDLESS = ("follow", "watch", "loop")
# Paths that are the host's own: its programs, its source trees, and files that it is to write.
_PATHS_THERE = {"server_bin", "source", "doctor file"}
# Local files that are typed as text, as they may be `-`.
_TEXT_PATHS = {"diagnose file", "bundle load file"}
_FILE_VARIABLES = ("tls_cert", "tls_key")


class Command:
    def __init__(self, context: typer.Context) -> None:
        self._levels: list[Any] = [context]
        while parent := self._levels[0].parent:
            self._levels.insert(0, parent)
        self.name = " ".join(level.info_name for level in self._levels[1:])
        # An option may stand before a subcommand, or after it.
        self.values = {k: v for level in self._levels for k, v in level.params.items() if v}
        self.as_json = "as_json" in self.values
        self.may_ask = "yes" in context.params and "dry_run" not in self.values

    def job(self, settings: Settings, stack: ExitStack) -> Job:
        """The job to send. Whatever can be found wrong on this machine is found here."""
        dry_run = "dry_run" in self.values
        looks = self.name in _ONLY_LOOK or self.name.endswith((" list", " status"))
        # What `render` prints names the copies, so they must be whole, and stay.
        uploads = Uploads(output.reporter, for_a_look=dry_run or (looks and self.name != "render"))
        leaf = self._levels[-1]
        takes_profiles = any(map(_is_profile, leaf.command.params))
        variables = variables_to_send(
            *(HUB_VARIABLES if takes_profiles else ()),
            *(["LLAMADEPLOY_BENCH_KEY"] if self.name == "bench" else ()),
        )
        for key in _FILE_VARIABLES:
            name = f"LLAMADEPLOY_{key.upper()}"
            if key in leaf.params and key not in self.values and os.environ.get(name):
                variables[name] = _pack_path(os.environ[name], uploads, stays=True)
        given = [_given(level) for level in self._levels]
        _pack_profiles(given[-1], settings, uploads, leaf.meta["hosts"], self.values.get("name"))
        stdin = None
        for param, values in given[-1].items():
            if not self._is_local_file(param):
                continue
            if values == ["-"]:
                stdin = _pack_stdin(uploads, stack)
            else:
                # A setting is remembered with the deployment, and read again at each switch.
                stays = param.name in Settings.model_fields
                values[:] = [_pack_path(value, uploads, stays=stays) for value in values]
        args: list[str] = []
        for level, params in zip(self._levels, given, strict=True):
            args += [level.info_name] if level.parent else []
            args += _words(level, params)
        return Job(
            args,
            variables,
            uploads,
            stdin,
            changes=not (looks or dry_run),
            endless=any(key in self.values for key in _ENDLESS),
            spare_days=self._spare_days(),
        )

    def _spare_days(self) -> float:
        if self.name == "uninstall":  # which takes the copies only with --weights
            return math.inf
        return 0 if self.name == "prune" and "yes" in self.values else Job.spare_days

    def _is_local_file(self, param: Parameter) -> bool:
        names = {param.name, f"{self.name} {param.name}"}
        is_path = param.type_descriptor.is_path or bool(names & _TEXT_PATHS)
        return is_path and not names & _PATHS_THERE


def _given(level: Any) -> dict[Parameter, list[str]]:
    found = {}
    for param in level.command.params:
        source = level.get_parameter_source(param.name)
        if param.name in level.params and source and source.name == "COMMANDLINE":
            value = level.params[param.name]
            values = value if isinstance(value, list | tuple) else [value]
            found[param] = [str(v.value if isinstance(v, Enum) else v) for v in values]
    return found


def _words(level: Any, given: dict[Parameter, list[str]]) -> Iterator[str]:
    """The parameters as words, in forms in which no value can be taken for an option."""
    arguments = []
    for param, values in given.items():
        if isinstance(param, TyperArgument):
            arguments += values
        elif param.is_flag:
            yield (param.opts if level.params[param.name] else param.secondary_opts)[0]
        else:
            yield from (f"{max(param.opts, key=len)}={value}" for value in values)
    yield from ["--", *arguments] if arguments else ()


def _is_profile(param: Parameter) -> bool:
    return isinstance(param, TyperArgument) and "PROFILE" in (param.metavar or "")


def _pack_profiles(
    given: dict[Parameter, list[str]],
    settings: Settings,
    uploads: Uploads,
    hosts: Sequence[str],
    name: str | None,
) -> None:
    specs = next((values for param, values in given.items() if _is_profile(param)), [])
    overrides = next((values for param, values in given.items() if "--set" in param.opts), [])
    if not (specs or overrides):
        return
    from llamadeploy.deploy.selection import file_among, from_file  # slow to import
    from llamadeploy.ops.remote.entries import pack_file
    from llamadeploy.ops.remote.profiles import pack

    if any(param.metavar == PROFILES_OR_FILE for param in given) and (path := file_among(specs)):
        specs[:] = [pack_file(from_file(path, name), hosts, settings.host_groups, uploads)]
    else:
        specs[:], overrides[:] = pack(specs, overrides, settings.profile_dirs, uploads)


def _pack_path(text: str, uploads: Uploads, *, stays: bool) -> str:
    if not uploads.is_here(text, Path.cwd()):
        return text
    return uploads.add_file(paths.expand(text), stays=stays)


def _pack_stdin(uploads: Uploads, stack: ExitStack) -> str:
    """Upload stdin by way of a file, since each host of a group needs all of it."""
    if sys.stdin.isatty():
        raise InvalidInput("invalid-usage", "stdin is a terminal.", "Pipe the file in, or name it.")
    paths.cache_dir().mkdir(parents=True, exist_ok=True)
    # Not under /tmp, which may be in RAM: this may be a bundle.
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir=paths.cache_dir()))
    with Path(folder, "input").open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return uploads.add_file(Path(folder, "input"), stays=False, name="stdin")
