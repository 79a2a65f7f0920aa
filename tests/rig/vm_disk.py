"""A Debian that boots, with Python but no pip, venv module or Docker; and packages for it."""

import os
import shutil

from rig import cached, run

_PACKAGES = (
    "ca-certificates,dbus,libpam-systemd,linux-image-cloud-amd64,openssh-server,python3,sudo,"
    "systemd-sysv,udev"
)
# What it may want later: a pip to start from, Docker, and what llama.cpp's archives link to.
_LATER = "python3-pip-whl docker.io apparmor libgomp1"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@cached("vm-system")
def system(folder):
    """`root` is the system's files, and `packages` those to serve it. Needs the network."""
    root = folder / "root"
    run("debootstrap", "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root)
    (root / "etc/apt/apt.conf.d/rig").write_text(run("apt-config", "dump", "Acquire::http"))
    shutil.copy("/etc/hosts", root / "etc/hosts")
    script = f"""apt-get update
        apt-get install -y --download-only --no-install-recommends {_LATER}
        rm -r /var/lib/apt/lists/*_* /etc/apt/apt.conf.d/rig
        useradd --create-home --shell /bin/bash --groups sudo ann"""
    env = {**os.environ, "PATH": _PATH, "TMPDIR": "/tmp"}
    run("unshare", "--mount", "--pid", "--fork", "chroot", root, "sh", "-ec", script, env=env)
    (folder / "packages").mkdir()
    for package in root.glob("var/cache/apt/archives/*.deb"):
        package.rename(folder / "packages" / package.name.replace("%3a", "."))
