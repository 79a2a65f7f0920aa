"""Programs from conda-forge or Debian, which need no root to install."""

import os
import shutil
import tempfile
from pathlib import Path

from llamadeploy.image import conda
from llamadeploy.report import SILENT
from rig import CACHE, announced, run

# GCC 13 is the newest that CUDA 12.4 accepts.
_BASICS = {"c++": "gxx 13.*", "cmake": "cmake", "curl": "curl", "git": "git", "ninja": "ninja"}


def _install(specs, prefix):
    if not conda.marker(prefix).exists():
        with announced(f"Installing {', '.join(specs)} from conda-forge", prefix):
            conda.install(specs, prefix, SILENT)


def install():
    """What CI needs and Debian lacks, or has too old."""
    _install(["docker-compose", "actionlint"], CACHE / "tools")


def caddy():
    _install(["caddy 2.11.*"], CACHE / "caddy")
    return CACHE / "caddy" / "bin" / "caddy"


def unpack_from_debian(folder, *packages):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "lists", "partial").mkdir(parents=True)
        apt = ["apt-get", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
        run(*apt, "update")
        run(*apt, "download", *packages, cwd=scratch)
        for package in Path(scratch).glob("*.deb"):
            run("dpkg-deb", "--extract", package, folder)


def supply_basics():
    """Put whichever of the tests' everyday tools this machine lacks at the end of PATH."""
    if missing := [program for program in _BASICS if not shutil.which(program)]:
        prefix = CACHE / "-".join(["basics", *missing]).replace("+", "x")
        _install([_BASICS[program] for program in missing], prefix)
        os.environ["PATH"] += f"{os.pathsep}{prefix / 'bin'}"
