"""Finding the server's image and the gateway's Caddy for a machine that is not this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from llamadeploy.artifacts.bundle.manifest import ImageFacts
from llamadeploy.artifacts.bundle.target import target_named
from llamadeploy.deploy.device import wants_gpu
from llamadeploy.deploy.local.prepare.obtain_server import ServerFinder
from llamadeploy.deploy.local.prepare.options import resolve
from llamadeploy.deploy.local.router.shared_keys import common_profile
from llamadeploy.deploy.selection import Selection
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host.detect import detect
from llamadeploy.host.docker_engine import Engine, Image
from llamadeploy.image import choose, conda, targets
from llamadeploy.image.targets import Target
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings

_ELF_MACHINES = {"amd64": 62, "arm64": 183}


def finders_for(
    selection: Selection, settings: Settings, driver: int | None, *, with_image: bool
) -> dict[str, ServerFinder]:
    """One for each entry, by its name. With an image, they all find the same."""
    entries, finders, uses_gpu = selection.entries, {}, False
    if not settings.target:
        selection.require_same(lambda e: e.settings.target, "differ in `target`", "Pass --target.")
    machine = {"target": settings.target or entries[0].settings.target, "cpu": None, "gpus": None}
    for entry in entries:
        with selection.about(entry):
            profile = common_profile(entry.models, entry.settings, SILENT)
            finder = finder_for(profile, entry.settings.model_copy(update=machine), driver)
        finders[entry.name], uses_gpu = finder, uses_gpu or profile.gpu != "off"
    if (target := finder.target).archs and not uses_gpu:
        what = "The profile has" if selection.is_profile else "Every model has"
        message = f"{what} `gpu: off`, so it would leave an {target.name} GPU unused."
        fix = f"Pass --target cpu-{target.cpu_arch}, or add --set gpu=auto."
        raise InvalidInput("invalid-usage", message, fix)
    if with_image:
        selection.require_same(
            lambda entry: finders[entry.name].choices.image or finders[entry.name].ref,
            "run different builds of llama.cpp, and a bundle holds one image",
            "Choose one for all with --image or --llama-ref, or pick an entry with --name.",
        )
    return finders


def finder_for(profile: Profile, settings: Settings, driver: int | None) -> ServerFinder:
    if not settings.target:
        fix = "Pass --target, such as sm_87 or cpu; `llamadeploy targets` lists them."
        raise InvalidInput("invalid-usage", "Which machine is the bundle for?", fix)
    host = detect()
    target = target_named(settings.target, host)
    choices = resolve(settings, profile, None, switch=False).choices
    if not target.archs:
        wants_gpu(choices.model_copy(update={"cpu": True}), profile, host)  # or it refuses
    # That machine's driver counts, never this one's. A Jetson's comes with L4T, and numbers apart.
    host = replace(host, driver=str(driver) if driver and not target.jetpack else None, jetson=None)
    targets.require_driver(target.cuda[0], host.driver_major)
    registry, github = settings.registry, settings.github_url
    return ServerFinder(choices, target, host, Engine(), registry, elsewhere=True, github=github)


def require_engine(engine: Engine) -> None:
    """Check that Docker answers. Nothing is run, so it needs no Compose and may be remote."""
    with _suggesting_no_image():
        _ = engine.info


def preview_image(finder: ServerFinder) -> tuple[str, int]:
    """The image's name, and its size if it is here."""
    image = finder.local_image()
    if not image:
        return finder.assume("docker", look_around=False).location, 0
    _require_fit(image, finder)
    return image.name, image.size


def obtain_image(finder: ServerFinder, reporter: Reporter) -> Image:
    with _suggesting_no_image():
        image = finder.image(reporter)
    _require_fit(image, finder)
    reporter.step(f"Taking the image {image.name}")
    return image


def image_facts(image: Image, finder: ServerFinder) -> ImageFacts:
    return ImageFacts(
        id=image.id,
        architecture=image.architecture,
        labels=image.labels,
        size=finder.engine.unpacked_size(image),
        published_as=image.name if image.name in finder.published() else None,
    )


@contextmanager
def _suggesting_no_image() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        failure.fix = failure.fix.replace("--runtime native", "--no-image")
        raise


def _require_fit(image: Image, finder: ServerFinder) -> None:
    target = finder.target
    try:
        choose.require_image_fits(image, target, finder.host.driver_major)
    except Failure as failure:
        failure.fix = f"Pass an --image for {target.name} on {target.platform}, or leave it out."
        raise


def obtain_caddy(finder: ServerFinder, settings: Settings, reporter: Reporter) -> Path:
    """The gateway's one static program. conda-forge's has this machine's arch, and no other."""
    target = finder.target
    if not settings.caddy_bin and target.cpu_arch == finder.host.cpu_arch:
        conda.install_caddy(reporter)
    program = settings.caddy_bin or conda.caddy_path()
    if not _runs_on(program, target):
        problem = f"{program} is not one" if settings.caddy_bin else "there is none here"
        raise Failure(
            "gateway-missing",
            f"{target.name} needs a Caddy for {target.platform}, and {problem}.",
            "Download it from Caddy's releases, 2.10.1 or later, and pass --caddy-bin.",
        )
    return program


def _runs_on(program: Path, target: Target) -> bool:
    if not program.is_file():
        return False
    with program.open("rb") as file:
        header = file.read(20)
    machine = int.from_bytes(header[18:], "little")
    return header.startswith(b"\x7fELF") and machine == _ELF_MACHINES[target.cpu_arch]
