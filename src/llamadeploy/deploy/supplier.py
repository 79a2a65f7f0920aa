"""Choosing the runtime, and getting the image or the binary that it will run."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.diagnose.matcher import explain
from llamadeploy.engine import Engine, Image
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.image import build, choose, conda, labels
from llamadeploy.image.recipe import BuildOptions, make_recipe
from llamadeploy.image.targets import Target
from llamadeploy.plan.plan import RuntimeName, Server
from llamadeploy.process import Finished
from llamadeploy.report import Reporter
from llamadeploy.settings import DEFAULT_LLAMA_REF, Choices


def choose_runtime(choices: Choices, engine: Engine, gpu: bool, reporter: Reporter) -> RuntimeName:
    auto = choices.runtime in (None, "auto")
    if choices.runtime == "native" or (auto and choices.server_bin and not choices.image):
        return "native"
    problem = engine.problem(gpu=gpu)
    if not problem:
        return "docker"
    has_binary = choices.server_bin or (gpu and build.native_builds())
    if not auto or ((gpu or choices.image) and not has_binary):
        raise problem
    reporter.step(f"{problem.message} Running natively.")
    return "native"


@dataclass(frozen=True)
class Supplier:
    """Finds the llama-server for one machine, in the documented order."""

    choices: Choices
    target: Target
    host: Host
    engine: Engine
    registry: str | None
    elsewhere: bool = False  # that machine is not this one, though `host` does the work

    @property
    def ref(self) -> str:
        return self.choices.llama_ref or DEFAULT_LLAMA_REF

    @property
    def _foreign(self) -> bool:
        return self.elsewhere and self.target.cpu_arch != self.host.cpu_arch

    def obtain(self, runtime: RuntimeName, reporter: Reporter) -> Server:
        """Pulls, installs or builds if it must."""
        if runtime == "native":
            return self._binary(self._local_binary() or self._new_binary(reporter))
        try:
            image = self.image(reporter)
        except Failure as failure:
            # Only where Docker was our own pick, for a first start on the CPU.
            chosen = self.choices.runtime == "docker" or self.choices.image or self.target.archs
            if chosen or failure.cause == "disk-full":
                raise
            reporter.warn(f"{failure.message} Running natively instead.")
            return self.obtain("native", reporter)
        choose.require_image_fits(image, self.target, self.host.driver_major)
        return _as_server(image)

    def foresee(self, runtime: RuntimeName, *, look_around: bool) -> Server:
        """What `obtain` would give, with nothing fetched. It has an id only if found here."""
        if runtime == "native":
            found = self._local_binary() if look_around else self.choices.server_bin
            from_conda = conda.server_path(self.target)
            if not found and look_around and not self.choices.llama_ref and from_conda.exists():
                found = from_conda
            return (
                self._binary(found) if found else Server(runtime=runtime, location="llama-server")
            )
        if look_around and not self.engine.problem() and (image := self.local_image()):
            return _as_server(image)
        names = [self.choices.image, *self.published(), choose.tag_for(self.target, self.ref)]
        return Server(runtime="docker", location=next(filter(None, names)))

    def published(self) -> list[str]:
        return choose.published_images(self.target, self.ref, self.host.driver_major, self.registry)

    def local_image(self) -> Image | None:
        arch = self.target.cpu_arch
        if self.choices.image:
            image = self.engine.image(self.choices.image)
            return None if self._foreign and image and image.architecture != arch else image
        driver, ref = self.host.driver_major, self.choices.llama_ref
        ours = choose.local_image(self.engine, self.target, driver, ref, portable=self.elsewhere)
        pulled = filter(None, map(self.engine.image, self.published()))
        return ours or next((image for image in pulled if image.architecture == arch), None)

    def _pull(self, name: str, reporter: Reporter) -> tuple[Finished, Image | None]:
        if self._foreign:
            return choose.pull_foreign(self.engine, name, self.target, reporter)
        result = self.engine.pull(name, reporter)
        return result, self.engine.image(name) if result.ok else None

    def image(self, reporter: Reporter) -> Image:
        """Pulls or builds if it must. Whether it fits is not checked."""
        if image := self.local_image():
            return image
        failure, without = None, "--no-image" if self.elsewhere else "--runtime native"
        for name in [self.choices.image] if self.choices.image else self.published():
            reporter.step(f"Pulling {name}")
            result, image = self._pull(name, reporter)
            if self.choices.image:  # one that is here for another arch is refused as such
                image = image or self.engine.image(name)
            if image:
                return image
            fix = f"Check the name and the network, or pass {without}."
            failure = explain(result.output, "image-not-found", f"Could not pull {name}.", fix)
            reporter.step(f"Could not pull {name}")
        if failure and (
            self.choices.image or not self.target.archs or failure.cause == "disk-full"
        ):
            raise failure
        if not self.target.archs:
            message = f"Upstream has CPU images only for its bN tags, not for {self.ref}."
            raise Failure("image-not-found", message, f"Pass --image, or {without}.")
        reporter.step(f"No image has machine code for {self.target.name} on this driver")
        if self._foreign:
            choose.require_emulator(self.target, self.host.cpu_arch)
        built = self._build(reporter, in_container=True)
        if not (image := self.engine.image(built)):
            message = f"{built} was built, but is not in the engine."
            raise Failure("build-failed", message, "Run `docker buildx use default`.")
        return image

    def _local_binary(self) -> Path | None:
        if self.choices.server_bin:
            return self.choices.server_bin
        ours = build.native_build(self.target, self.host.driver_major, self.choices.llama_ref)
        if ours or self.choices.llama_ref:  # only a build of ours is known to be that version
            return ours
        found = shutil.which("llama-server")
        return Path(found).absolute() if found else None

    def _new_binary(self, reporter: Reporter) -> Path:
        if self.choices.llama_ref:
            return Path(self._build(reporter, in_container=False))
        reporter.step("Using conda-forge's llama.cpp")
        return conda.install_server(self.target, reporter)

    def _build(self, reporter: Reporter, *, in_container: bool) -> str:
        options = BuildOptions(llama_ref=self.ref)
        recipe = make_recipe(
            self.target, options, self.host, in_container=in_container, for_this_host=True
        )
        return build.build(recipe, reporter).location

    def _binary(self, path: Path) -> Server:
        if not (path.is_file() and os.access(path, os.X_OK)):
            fix = "Give --server-bin the path of a llama-server."
            raise Failure("server-missing", f"{path} is not a program.", fix)
        labels.require_fit(str(path), build.labels_of(path), self.target, self.host.driver_major)
        stat = path.stat()
        return Server(runtime="native", location=str(path), id=f"{stat.st_size}-{stat.st_mtime_ns}")


def _as_server(image: Image) -> Server:
    # Upstream's `full` images start a menu script instead.
    starts_server = image.entrypoint and not image.entrypoint[0].endswith("tools.sh")
    entrypoint = None if starts_server else "/app/llama-server"
    return Server(runtime="docker", location=image.name, id=image.id, entrypoint=entrypoint)
