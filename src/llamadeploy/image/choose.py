"""The order in which images are tried: ours, the registry's, upstream's, and then a build."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.engine import Engine, Image
from llamadeploy.errors import Failure
from llamadeploy.image import labels, replaced
from llamadeploy.image.targets import Target
from llamadeploy.process import Finished
from llamadeploy.report import Reporter

LOCAL_REPOSITORY = "llamadeploy"
_UPSTREAM = "ghcr.io/ggml-org/llama.cpp"
_EMULATORS = Path("/proc/sys/fs/binfmt_misc")


@dataclass(frozen=True)
class _Flavour:
    tag: str
    machine_code: tuple[int, ...]  # any other GPU would get PTX, and a minute's wait at each start
    driver: int  # its base image refuses to start on an older one


_UPSTREAM_CUDA = (
    _Flavour("server-cuda", (86, 89, 120), 570),
    _Flavour("server-cuda13", (86, 89, 120, 121), 610),
)


def tag_for(target: Target, ref: str, repository: str | None = None) -> str:
    tag = re.sub(r"[^\w.-]", "-", f"{target.name}-{ref}")
    return f"{repository or LOCAL_REPOSITORY}:{tag}"


def upstream_image(target: Target, ref: str, driver: int | None) -> str | None:
    """Upstream's image for this very build, if it holds machine code that the machine can run."""
    if not re.fullmatch(r"b\d+", ref) or target.jetpack:
        return None
    if not target.archs:
        return f"{_UPSTREAM}:server-{ref}"
    for flavour in _UPSTREAM_CUDA:
        if set(target.archs) <= set(flavour.machine_code) and (driver or 0) >= flavour.driver:
            return f"{_UPSTREAM}:{flavour.tag}-{ref}"
    return None


def published_images(
    target: Target, ref: str, driver: int | None, registry: str | None
) -> list[str]:
    ours = tag_for(target, ref, registry) if registry and target.archs else None
    return [name for name in (ours, upstream_image(target, ref, driver)) if name]


def local_image(
    engine: Engine, target: Target, driver: int | None, ref: str | None, *, portable: bool = False
) -> Image | None:
    """The newest image of ours that suits the machine. `portable` skips `build --native`'s."""
    return next(
        (
            image
            for image in engine.images_labelled(labels.ARCH)
            if image.architecture == target.cpu_arch
            and labels.suits(image.labels, target, driver, ref)
            and not replaced.is_spare_tag(image.name)
            and not (portable and image.name.endswith("-native"))
        ),
        None,
    )


def pull_foreign(
    engine: Engine, name: str, target: Target, reporter: Reporter
) -> tuple[Finished, Image | None]:
    """Pull for another CPU arch. A tag that was here stays on the image that runs here."""
    before = engine.image(name)
    try:
        result = engine.pull(name, reporter, target.platform)
        return result, engine.image(name, target.cpu_arch) if result.ok else None
    finally:
        if before and "@" not in name:
            engine.tag(before.id, name)


def require_emulator(target: Target, host_arch: str) -> None:
    """Docker Desktop has one in its own VM; on Linux the kernel lists them."""
    qemu = {"arm64": "aarch64", "amd64": "x86_64"}[target.cpu_arch]
    if sys.platform == "linux" and not any(_EMULATORS.glob(f"*{qemu}*")):
        raise Failure(
            "platform-mismatch",
            f"No image for {target.name} is to be had, and building one for {target.cpu_arch} "
            f"on this {host_arch} machine needs QEMU.",
            f"On an {target.cpu_arch} machine, run `llamadeploy build --target {target.name} "
            "--registry REPO --push`, and pass that --registry here. Or install qemu-user-static, "
            "and allow many hours.",
        )


def require_image_fits(image: Image, target: Target, driver: int | None) -> None:
    if image.architecture != target.cpu_arch:
        raise Failure(
            "platform-mismatch",
            f"{image.name} is built for {image.architecture}, not for {target.cpu_arch}.",
            "Leave out --image, or run `llamadeploy build` on this machine.",
        )
    labels.require_fit(image.name, image.labels, target, driver)
