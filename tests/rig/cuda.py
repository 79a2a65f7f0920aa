"""CUDA toolkits from conda-forge. They compile for a GPU without needing one."""

import os

from llamadeploy.image import conda
from llamadeploy.report import SILENT
from rig import cached

VERSIONS = ("12.4", "12.6", "13.0")


@cached("cuda-{}", "Installing the CUDA {} compiler from conda-forge")
def _toolkit(folder, version):
    packages = ["cuda-nvcc-impl", "cuda-cuobjdump", "cuda-driver-dev", "libcublas-dev"]
    conda.install([*packages, f"cuda-version {version}.*"], folder / "env", SILENT)


def toolkit(version):
    return _toolkit(version) / "env"


def environment(version):
    prefix = toolkit(version)
    path = os.pathsep.join([str(prefix / "bin"), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "CUDAToolkit_ROOT": str(prefix / "targets/x86_64-linux")}
