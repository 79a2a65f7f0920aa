"""Telling what a file is by what it holds, and reading it as that."""

import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from llamadeploy.profile import catalog
from llamadeploy.profile.imports import (
    command,
    compose,
    dockerfile,
    envfile,
    llama_swap,
    modelfile,
    noxgle_env,
    preset,
    programs,
    systemd_unit,
)
from llamadeploy.profile.imports.imported import CAUSE, Given, Imported
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Deployment, Setup
from llamadeploy.support import userfile
from llamadeploy.weights.source import is_gguf


def read(path: Path) -> Setup:
    if is_gguf(path):
        fix = f"It needs no import: run `llamadeploy up {path}`."
        raise Given("", str(path)).refuse("this is a model", fix)
    text = userfile.read_text(systemd_unit.file_of(path), CAUSE)
    if "\0" in text:  # as in UTF-16 with no mark
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Given("", f"{path}:{line}").refuse(*userfile.NOT_UTF8)
    lines = [line.strip() for line in text.splitlines()]
    first = next((line for line in lines if line and line[0] not in "#;"), "")
    if text.startswith("#!"):
        return command.read(text, file=path)
    if first.startswith("[") and {"[Service]", "[Container]"} & set(lines):
        return systemd_unit.read(path)
    statements = re.sub(r'(?s)""".*?"""', "", text)
    if re.match(r"(FROM|ARG)\s", first) and dockerfile.TELLTALE.search(statements):
        return _of_dockerfile(path)
    if (word := re.match(r"(\w+)\s+[^=\s]", first)) and word[1].upper() in modelfile.INSTRUCTIONS:
        return modelfile.read(path)
    if re.search(r"""(?m)^(services|\{? *"services"):""", text):
        return compose.read(path)
    if re.search(r"""(?m)^(models|\{? *"models"):""", text):
        return llama_swap.read(path)
    if any(preset.HEADER.fullmatch(line) and line[1] not in " [" for line in lines):
        return _of_preset(path)
    if catalog.is_env_file(path.name) or _only_assigns(text):
        return _of_variables(path)
    return command.read(text, file=path)


def read_env(path: Path) -> Imported:
    """A .env file that is given where a profile may be."""
    if imported := _of_variables(path).only():
        return imported
    fix = f"`llamadeploy profiles import {path}` writes a profile for each."
    raise Given("", str(path)).refuse("this starts a router with several models", fix)


def _only_assigns(text: str) -> bool:
    lines = [each for each in parse_stream(io.StringIO(text)) if each.key or each.error]
    runs = re.search(r"(?m)^\w+=\S* +(\S+ +)*(\S*llama-server|docker run) ", text)
    return bool(lines) and not runs and all(each.value is not None for each in lines)


def _of_dockerfile(path: Path) -> Setup:
    launch, stage = Launch.at(str(path), path.parent), dockerfile.read(path, path.parent, {})
    stage.begin(launch)
    return command.setup(programs.in_container(stage.command, launch), path.parent.name)


def _of_preset(path: Path) -> Setup:
    launch = Launch.at(str(path), Path.cwd())
    if path.match("configs/router-preset.ini"):
        launch.mounts = noxgle_env.mounts_of(path)
    launch.flags = [Given(f"--models-preset={path}", str(path))]
    return Setup([launch.deployment(path.stem)], Imported())


def _of_variables(path: Path) -> Setup:
    name, file = catalog.name_of(path), envfile.read(path)
    assigned = dict(file.assignments)
    servers = next((key for key in assigned if key.startswith("LLAMA_ARG_")), None)
    if not servers:
        return Setup([Deployment(name, {name: noxgle_env.read(path)})], Imported())
    if "MODEL" in assigned.keys() - file.referred_to:
        problem = f"llama-server reads {servers} but not MODEL, so a script must combine the two"
        fix = "Import that script, or write LLAMA_ARG_MODEL or LLAMA_ARG_HF_REPO for MODEL."
        raise assigned["MODEL"].refuse(problem, fix)
    launch = Launch.at(str(path), path.parent)
    launch.variables, launch.used = assigned, file.referred_to
    return Setup([launch.deployment(name)], Imported())
