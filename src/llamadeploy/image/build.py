"""Running a recipe, in a container or on this machine. Both use the scripts in docker/."""

import json
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llamadeploy import files, paths, process
from llamadeploy.engine import Engine
from llamadeploy.errors import Failure
from llamadeploy.image import labels, replaced
from llamadeploy.image.recipe import Recipe, find_nvcc
from llamadeploy.image.targets import Target
from llamadeploy.report import Reporter

_LABELS_FILE = "labels.json"
_LEFT_OUT_OF_SOURCE = {".git", "node_modules"}


@dataclass(frozen=True)
class Built:
    location: str  # an image's tag, or a binary's path
    log: Path


def build(recipe: Recipe, reporter: Reporter) -> Built:
    name = f"{recipe.tag.rpartition(':')[2]}-{time.strftime('%Y%m%d-%H%M%S')}"
    log = paths.state_dir() / "build-logs" / f"{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    reporter.step(f"Building llama.cpp {recipe.ref} for {recipe.target.name}: {recipe.duration}")
    reporter.step(f"Its log is {log}")
    paths.cache_dir().mkdir(parents=True, exist_ok=True)
    # Not under /tmp, which may be in the RAM that the compiler needs.
    with tempfile.TemporaryDirectory(prefix="build-", dir=paths.cache_dir()) as scratch:
        if recipe.in_container:
            with replaced.kept(Engine(), recipe.tag):
                _run(docker_command(recipe, _context(recipe, Path(scratch))), None, log, reporter)
            return Built(recipe.tag, log)
        return Built(str(_build_here(recipe, Path(scratch), name, log, reporter)), log)


def docker_command(recipe: Recipe, context: Path) -> list[str]:
    dockerfile = context / (recipe.target.dockerfile or "")
    args = [f"--build-arg={name}={value}" for name, value in recipe.build_args.items()]
    options = [f"--file={dockerfile}", f"--platform={recipe.target.platform}", "--force-rm"]
    return ["docker", "build", *options, f"--tag={recipe.tag}", *args, str(context)]


def push(built: Built, reporter: Reporter) -> None:
    reporter.step(f"Pushing {built.location}")
    try:
        _run(["docker", "push", built.location], None, built.log, reporter)
    except Failure as failure:
        message = f"{built.location} was built, but could not be pushed."
        fix = "Log in with `docker login`, then run `docker push` on it."
        raise Failure("push-failed", message, fix, failure.evidence) from failure


def native_builds() -> list[Path]:
    """The binaries that we have built here, newest first."""
    found = (paths.state_dir() / "builds").glob(f"*/{_LABELS_FILE}")
    newest = sorted(found, key=lambda path: -path.stat().st_mtime_ns)
    return [path.with_name("llama-server") for path in newest]


def labels_of(binary: Path) -> dict[str, str]:
    try:
        return dict(json.loads(binary.resolve().with_name(_LABELS_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def native_build(target: Target, driver: int | None, ref: str | None) -> Path | None:
    return next(
        (b for b in native_builds() if labels.suits(labels_of(b), target, driver, ref)), None
    )


def _context(recipe: Recipe, scratch: Path) -> Path:
    shipped = paths.shipped_dir()
    shutil.copy(shipped / (recipe.target.dockerfile or ""), scratch)
    shutil.copytree(shipped / "docker", scratch / "docker", ignore=shutil.ignore_patterns("source"))
    if recipe.source:
        _copy_source(recipe.source, scratch / "docker" / "source")
    return scratch


def _copy_source(source: Path, destination: Path) -> None:
    def left_out(folder: str, names: list[str]) -> list[str]:
        return [
            name
            for name in names
            if name in _LEFT_OUT_OF_SOURCE
            or name.endswith((".gguf", ".safetensors"))
            or Path(folder, name, "CMakeCache.txt").exists()  # someone's earlier build
        ]

    shutil.copytree(source, destination, symlinks=True, ignore=left_out)


def _build_here(recipe: Recipe, scratch: Path, name: str, log: Path, reporter: Reporter) -> Path:
    nvcc = find_nvcc()
    path = os.pathsep.join(
        [os.environ.get("PATH", ""), *([str(Path(nvcc).parent)] if nvcc else [])]
    )
    tools = ["cmake", "c++"] + ([] if recipe.source else ["git"])
    tools += ["nvcc", "cuobjdump"] if recipe.target.archs else []
    if missing := [tool for tool in tools if not shutil.which(tool, path=path)]:
        raise Failure(
            "build-tools-missing",
            f"A build with no container needs {', '.join(missing)}.",
            "Run `sudo apt install build-essential cmake git`; a GPU also needs the CUDA toolkit.",
        )
    if recipe.source:
        _copy_source(recipe.source, scratch / "source")
    script = paths.shipped_dir() / "docker" / "compile.sh"
    env = {**os.environ, **recipe.build_args, "PATH": path}
    _run(["sh", script, scratch / "source", scratch / "out"], env, log, reporter)
    # A folder for each build, so that a rollback still finds the binary that it was proven on.
    folder = paths.state_dir() / "builds" / name
    folder.parent.mkdir(exist_ok=True)
    shutil.move(scratch / "out", folder)
    files.write_atomic(folder / _LABELS_FILE, json.dumps(recipe.labels), mode=0o644)
    return folder / "llama-server"


def _run(
    command: process.Command, env: Mapping[str, str] | None, log: Path, reporter: Reporter
) -> None:
    errors: deque[str] = deque(maxlen=4)
    last: deque[str] = deque(maxlen=4)
    with log.open("a", buffering=1) as file:

        def on_line(line: str) -> None:
            file.write(line + "\n")
            last.append(line)
            if "error" in line.lower() or "fatal" in line.lower():
                errors.append(line[:300])
            if "llamadeploy warning: " in line:
                reporter.warn(line.partition("llamadeploy warning: ")[2])
            reporter.output(line)

        code = process.stream(command, on_line, env=env)
    if code:
        failure = _explain(log.read_text(errors="replace"), list(errors or last))
        failure.details["log"] = str(log)
        raise failure


_BUILD_FAULTS = (
    ("no space left on device", "disk-full", "Free 20 GB; `docker system prune` may do it."),
    ("killed signal terminated", "host-oom", "Stop what holds memory, or pass --jobs 1."),
    ("died due to signal 9", "host-oom", "Stop what holds memory, or pass --jobs 1."),
    ("exec format error", "platform-mismatch", "Build on the target's CPU arch, or install QEMU."),
    ("holds no code for", "arch-mismatch", "Check that the source honours CMake's CUDA archs."),
    ("unsupported gpu architecture", "arch-mismatch", "Build on a toolkit that knows this GPU."),
    ("but the toolkit here is", "build-failed", "Say which CUDA the base holds with --cuda."),
    ("could not fetch llama.cpp", "build-failed", "Check --llama-ref, or build with --source DIR."),
    ("manifest unknown", "image-not-found", "Name other images: --base-image, --runtime-image."),
)


def _explain(log: str, evidence: list[str]) -> Failure:
    text = log.lower()
    cause, fix = next(
        ((cause, fix) for sign, cause, fix in _BUILD_FAULTS if sign in text),
        ("build-failed", "Read the log. With no network, pass --source and a local --base-image."),
    )
    return Failure(cause, "The build failed.", fix, evidence)
