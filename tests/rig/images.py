"""Images made from this machine's own files, since the tests pull nothing from a registry."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from rig import cached, cuda, llama, run

_RUNTIME_PACKAGES = "ca-certificates,curl,libgomp1"
_BUILD_PACKAGES = f"{_RUNTIME_PACKAGES},cmake,g++,git,libssl-dev,ninja-build"


def exists(name):
    return subprocess.run(["docker", "image", "inspect", name], capture_output=True).returncode == 0


def import_folder(folder, name, *changes):
    tar = subprocess.Popen(["tar", "--create", "--directory", folder, "."], stdout=subprocess.PIPE)
    run("docker", "import", *(f"--change={c}" for c in changes), "-", name, stdin=tar.stdout)
    assert tar.wait() == 0


def server_image():
    """The November llama-server, laid out as in upstream's image."""
    binary = llama.november()
    name = f"llamadeploy-test/server:{binary.stat().st_mtime_ns}"
    if not exists(name):
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            root.chmod(0o755)
            shutil.copytree(binary.parent, root / "app", symlinks=True)
            tools = {f"/bin/{tool}": shutil.which(tool) for tool in ("sh", "curl", "sleep")}
            needed = re.findall(r"(/\S+) \(0x", run("ldd", binary, *tools.values()))
            libraries = {path: path for path in needed if Path(path).parent != binary.parent}
            for inside, outside in (tools | libraries).items():
                (root / inside[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(outside, root / inside[1:])
            import_folder(root, name, 'ENTRYPOINT ["/app/llama-server"]', "ENV PATH=/bin")
    return name


def derive(base, name, *instructions, files=None):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "Dockerfile").write_text("\n".join([f"FROM {base}", *instructions]))
        for file, content in (files or {}).items():
            Path(scratch, file).write_bytes(content)
        run("docker", "build", "--tag", name, scratch)
    return name


@cached("debian-{}", "Bootstrapping Debian for a {} image")
def debian(folder, kind):
    """Needs root and debootstrap."""
    packages = _BUILD_PACKAGES if kind == "build" else _RUNTIME_PACKAGES
    run("debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", folder)
    for package in folder.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    for listing in folder.glob("var/lib/apt/lists/*_*"):
        listing.unlink()


def can_make_bases():
    return os.geteuid() == 0 and shutil.which("debootstrap")


def debian_base(kind):
    name = f"llamadeploy-test/debian:{kind}"
    if not exists(name):
        import_folder(debian(kind), name)
    return name


def cuda_base(version):
    """Stands in for nvidia/cuda's devel image: Debian, with a real toolkit less cuBLAS."""
    name = f"llamadeploy-test/cuda:{version}-devel"
    if not exists(name):
        prefix = cuda.toolkit(version)
        with tempfile.TemporaryDirectory() as scratch:
            toolkit = Path(scratch, "cuda")
            left_out = shutil.ignore_patterns("libcublas*", "libnvblas*", "libnvrtc*", "*ptxcomp*")
            # NVIDIA's own layout, from conda's.
            for part in ("bin", "nvvm", "targets/x86_64-linux/include", "targets/x86_64-linux/lib"):
                shutil.copytree(
                    prefix / part, toolkit / part, ignore=left_out, symlinks="lib" in part[-3:]
                )
            (toolkit / "targets/x86_64-linux/nvvm").symlink_to("../../nvvm")
            (toolkit / "include").symlink_to("targets/x86_64-linux/include")
            (toolkit / "lib64").symlink_to("targets/x86_64-linux/lib")
            dockerfile = f"FROM {debian_base('build')}\nCOPY cuda /usr/local/cuda\n"
            Path(scratch, "Dockerfile").write_text(dockerfile)
            run("docker", "build", "--tag", name, scratch)
    return name
