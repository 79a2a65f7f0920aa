"""conda-forge's llama.cpp and Caddy, installed with no conda present."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from llamadeploy import paths
from llamadeploy.errors import Failure
from llamadeploy.image.targets import Target
from llamadeploy.report import Reporter

# Not every version has a build for every machine. None is newer than the one we test.
_VERSIONS = ">=7700,<=9222"


def server_path(target: Target) -> Path:
    return paths.cache_dir() / "conda" / _variant(target) / "bin" / "llama-server"


def install_server(target: Target, reporter: Reporter) -> Path:
    fix = "Build one with `llamadeploy build --runtime native`, or pass --server-bin."
    if target.jetpack:
        raise Failure("server-missing", "conda-forge has no llama.cpp for Jetson.", fix)
    server = server_path(target)
    try:
        install([f"llama.cpp {_VERSIONS} {_variant(target)}*"], server.parents[1], reporter)
    except Exception as error:  # rattler's errors share no other base
        message = f"Could not install llama.cpp from conda-forge: {error}"
        raise Failure("server-missing", message, f"Check the network. {fix}") from error
    return server


def caddy_path() -> Path:
    return paths.cache_dir() / "conda" / "caddy" / "bin" / "caddy"


def install_caddy(reporter: Reporter) -> None:
    try:
        install(["caddy >=2.10.1,<3"], caddy_path().parents[1], reporter)
    except Exception as error:
        message = f"Could not install Caddy from conda-forge: {error}"
        fix = "Check the network, or set `caddy_bin` to a Caddy of version 2.10.1 or later."
        raise Failure("gateway-missing", message, fix) from error


def marker(prefix: Path) -> Path:
    """What says that an installation is whole."""
    return prefix / ".installed"


def install(specs: Sequence[str], prefix: Path, reporter: Reporter) -> None:
    done = marker(prefix)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not done.exists():
            reporter.step(f"Installing {specs[0].split()[0]} from conda-forge (once)")
            import asyncio

            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(specs, prefix))
            done.touch()


async def _install(specs: Sequence[str], prefix: Path) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


def _variant(target: Target) -> str:
    return "cuda" if target.archs else "cpu"
