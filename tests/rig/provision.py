"""A throwaway Debian machine to provision, in mount, network and process namespaces of its own.

apt, dpkg, sudo, the signatures, TLS and the Docker engine are real. The vendors' host names lead to
loopback, where Debian's Docker is served under Docker's package names. NVIDIA's packages and NVML
are stand-ins. systemd is not booted: `systemctl` enables units for real, and starts only Docker.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from email.utils import formatdate
from pathlib import Path

from rig import ROOT, cached, images, run

DRIVER = "550.163.01"
VENDORS = ("download.docker.com", "nvidia.github.io", "developer.download.nvidia.com")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_SYSTEMCTL = r"""#!/bin/sh
words=$(echo " $* " | sed 's/ --quiet / /; s/ --now / /')
case " $* " in *" --now "*) now=yes ;; esac
set -- $words
start() {
    [ "$1" = docker ] || { touch "/run/started-$1"; return; }
    [ ! -e /run/started-docker ] || return 0
    setsid dockerd --bridge=none --iptables=false --ip-forward=false --storage-driver=vfs \
        --data-root=/run/docker-data >/run/docker.log 2>&1 </dev/null &
    until docker version >/dev/null 2>&1; do
        kill -0 $! 2>/dev/null || { tail -n 3 /run/docker.log; return 1; }
        sleep 0.1
    done
    touch /run/started-docker
}
stop() {
    rm -f "/run/started-$1"
    [ "$1" = docker ] && [ -e /run/docker.pid ] || return 0
    kill "$(cat /run/docker.pid)"
    while [ -e /run/docker.pid ]; do sleep 0.1; done
}
case $1 in
    is-active) test -e "/run/started-$2" ;;
    is-enabled) /bin/systemctl --root=/ is-enabled --quiet "$2" ;;
    enable) /bin/systemctl --root=/ enable "$2" && { [ -z "$now" ] || start "$2"; } ;;
    start) start "$2" ;;
    restart) stop "$2"; start "$2" ;;
esac
"""
_UNIT = "[Service]\nExecStart=/bin/true\n[Install]\nWantedBy=multi-user.target\n"
_NOTHING = "#!/bin/sh\n"
_NVML = f"""
from types import SimpleNamespace
class NVMLError(Exception): pass
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 1
nvmlSystemGetDriverVersion = lambda: "{DRIVER}"
nvmlDeviceGetHandleByIndex = lambda index: index
nvmlDeviceGetCudaComputeCapability = lambda handle: (9, 0)
nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(total=80 << 30, free=79 << 30)
nvmlDeviceGetMigMode = lambda handle: [0, 0]
nvmlDeviceGetName = lambda handle: "NVIDIA H100 80GB HBM3"
nvmlDeviceGetUUID = lambda handle: "GPU-0"
nvmlDeviceGetMinorNumber = lambda handle: 0
"""
_SERVER = """
import http.server, ssl
class Vendors(http.server.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        self.directory = "/srv/" + self.headers["Host"]
        return super().translate_path(path)
    def log_message(self, *args): pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", 443), Vendors)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/srv/tls.crt", "/srv/tls.key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
print("ready", flush=True)
server.serve_forever()
"""
# Whatever of the kernel's is shared with the real machine is mounted read-only.
_BOOT = """
set -e
cd "$1"
ip link set lo up
mount -t tmpfs scratch layers
mkdir layers/upper layers/work
mount -t overlay overlay -o "lowerdir=$2,upperdir=layers/upper,workdir=layers/work" root
cp -a files/. root/
shift 2
while [ $# -gt 0 ]; do mkdir -p "root$2"; mount --bind -o ro "$1" "root$2"; shift 2; done
mount -t proc proc root/proc
mount --bind -o ro root/proc/sys root/proc/sys
mount -t tmpfs sys root/sys
mkdir -p root/sys/fs/cgroup
mount -t cgroup2 -o ro none root/sys/fs/cgroup
mount -t tmpfs -o mode=755 run root/run
mkdir -p root/run/systemd/system root/run/lock
exec chroot root sh -c '{ python /opt/server.py || echo failed; } & read -r _'
"""


def why_not():
    tools = ("debootstrap", "gpg", "openssl", "ip", "unshare", "nsenter", "dpkg-deb")
    if os.geteuid() != 0:
        return "A throwaway root needs root."
    missing = [tool for tool in tools if not shutil.which(tool)]
    return f"A throwaway root needs {', '.join(missing)}." if missing else None


def _write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(0o755 if content.startswith("#!") else 0o644)


@cached("provision-base")
def _base(folder):
    """Debian with systemd and sudo, and beside it Debian's Docker, unpacked. Needs the network."""
    root = folder / "root"
    run("cp", "-a", images.debian("runtime"), root)
    shutil.copy("/etc/resolv.conf", root / "etc/resolv.conf")
    shutil.copy("/etc/hosts", root / "etc/hosts")
    proxy = run("apt-config", "dump", "Acquire::http")
    _write(root, {"etc/apt/apt.conf.d/rig": proxy, "usr/sbin/policy-rc.d": "#!/bin/sh\nexit 101\n"})
    script = """apt-get update
        apt-get install -y --no-install-recommends systemd sudo libdevmapper1.02.1
        cd /tmp && apt-get download docker.io containerd runc
        apt-get clean && rm -r /var/lib/apt/lists/*_* /etc/apt/apt.conf.d/rig
        useradd --create-home ann"""
    env = {**os.environ, "PATH": _PATH, "DEBIAN_FRONTEND": "noninteractive", "TMPDIR": "/tmp"}
    run("unshare", "--mount", "--pid", "--fork", "chroot", root, "sh", "-ec", script, env=env)
    for package in root.glob("tmp/*.deb"):
        run("dpkg-deb", "--extract", package, folder / "docker")
        package.unlink()


@cached("provision-vendors")
def vendors(folder):
    """The three repositories, each signed by a key of its own, and a certificate for them."""
    docker, arch = _base() / "docker", run("dpkg", "--print-architecture").strip()
    names = ",".join(f"DNS:{name}" for name in VENDORS)
    request = "req -x509 -newkey rsa:2048 -nodes -days 3650 -subj /CN=rig -keyout tls.key"
    run(
        "openssl",
        *request.split(),
        "-out",
        "tls.crt",
        "-addext",
        f"subjectAltName={names}",
        cwd=folder,
    )

    def package(into, name, files=(), programs=(), depends="", version="1.0-1"):
        into.mkdir(parents=True, exist_ok=True)
        control = f"Package: {name}\nVersion: {version}\nArchitecture: {arch}\n"
        control += "Maintainer: rig\nDescription: a stand-in\n"
        control += f"Depends: {depends}\n" if depends else ""
        with tempfile.TemporaryDirectory() as scratch:
            tree = Path(scratch, "tree")
            _write(tree, {"DEBIAN/control": control, **dict(files)})
            (tree / "usr/bin").mkdir(parents=True, exist_ok=True)
            for program in programs:
                shutil.copy(next(docker.glob(f"usr/*bin/{program}")), tree / "usr/bin")
            run("dpkg-deb", "-Znone", "--build", tree, into / f"{name}_{version}.deb")

    repo = folder / "download.docker.com/linux/debian"
    plugin = '#!/bin/sh\necho \'{"SchemaVersion":"0.1.0","Vendor":"rig","Version":"v2.40.0"}\'\n'
    # It stalls on request, to be interrupted; and starts the engine, as Docker's does.
    postinst = """#!/bin/sh -e
        if [ -e /run/stall ]; then echo $$ >/run/stalled; sleep 120; fi
        groupadd -f -r docker
        systemctl enable --now docker\n"""
    engine = {"DEBIAN/postinst": postinst, "lib/systemd/system/docker.service": _UNIT}
    package(repo, "containerd.io", programs=["containerd", "runc"])
    package(repo, "docker-ce-cli", programs=["docker"])
    package(repo, "docker-ce", engine, ["dockerd"], "containerd.io, docker-ce-cli")
    for name in ("compose", "buildx"):
        files = {f"usr/libexec/docker/cli-plugins/docker-{name}": plugin}
        package(repo, f"docker-{name}-plugin", files)
    publish(repo, repo / "gpg", "dists/bookworm", f"stable/binary-{arch}/Packages")

    base = folder / "nvidia.github.io/libnvidia-container"
    programs = ("nvidia-ctk", "nvidia-container-runtime", "nvidia-container-runtime-hook")
    files = {f"usr/bin/{program}": _NOTHING for program in programs}
    package(base / f"stable/deb/{arch}", "nvidia-container-toolkit", files)
    publish(base / f"stable/deb/{arch}", base / "gpgkey")

    repo = folder / "developer.download.nvidia.com/compute/cuda/repos/debian12"
    repo /= "sbsa" if arch == "arm64" else "x86_64"
    for version in (DRIVER, "550.200.01"):
        files = {"lib/systemd/system/nvidia-fabricmanager.service": _UNIT}
        package(repo, "nvidia-fabricmanager-550", files, version=f"{version}-1")
    publish(repo, repo / "cuda-archive-keyring.gpg")


def publish(repo, key, suite=".", index="Packages"):
    def digest(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    entries = [
        f"{run('dpkg-deb', '--field', deb)}Filename: ./{deb.name}\n"
        f"Size: {deb.stat().st_size}\nSHA256: {digest(deb)}\n"
        for deb in sorted(repo.glob("*.deb"))
    ]
    folder = repo / suite
    _write(folder, {index: "\n".join(entries)})
    listed = f" {digest(folder / index)} {(folder / index).stat().st_size} {index}"
    _write(folder, {"Release": f"Date: {formatdate(0, usegmt=True)}\nSHA256:\n{listed}\n"})
    with tempfile.TemporaryDirectory() as home:
        gpg = ["gpg", "--homedir", home, "--batch", "--passphrase", ""]
        run(*gpg, "--quick-generate-key", "rig", "rsa2048", "sign", "never")
        run(*gpg, "--output", folder / "InRelease", "--clearsign", folder / "Release")
        run(*gpg, "--output", key, *([] if key.suffix == ".gpg" else ["--armor"]), "--export")
        run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


class Machine:
    """An NVSwitch host with its driver and nothing else. `ann` may use sudo."""

    def __init__(self, folder):
        for name in ("root", "layers"):
            (folder / name).mkdir(parents=True)
        libraries = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
        loader = next(libraries.glob("ld-linux*")).name
        python = Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve())
        certificate = (vendors() / "tls.crt").read_text()
        files = {
            # This checkout and its Python, with the real machine's C library.
            "usr/local/bin/python": "#!/bin/sh\nexport PYTHONHOME=/opt/python "
            "PYTHONPATH=/opt/nvml:/opt/checkout/src:/opt/site PYTHONDONTWRITEBYTECODE=1\n"
            f"exec /opt/lib/{loader} --argv0 /usr/local/bin/python "
            f'--library-path /opt/python/lib:/opt/lib /opt/python/{python} "$@"\n',
            "usr/local/bin/llamadeploy": '#!/bin/sh\nexec python -m llamadeploy "$@"\n',
            "usr/local/bin/systemctl": _SYSTEMCTL,
            "usr/bin/nvidia-smi": _NOTHING,
            "opt/nvml/pynvml.py": _NVML,
            "opt/server.py": _SERVER,
            "dev/nvidia-nvswitch0": "",
            "etc/hosts": f"127.0.0.1 localhost {os.uname().nodename} {' '.join(VENDORS)}\n",
            "etc/apt/sources.list": "",
            "etc/apt/apt.conf.d/path": f'DPkg::Path "{_PATH}";\n',
            "etc/ssl/certs/ca-certificates.crt": certificate,
            "etc/sudoers.d/ann": "ann ALL=(ALL) NOPASSWD: ALL\nDefaults logfile=/run/sudo.log\n",
        }
        _write(folder / "files", files)
        mounts = {
            vendors(): "/srv",
            libraries: "/opt/lib",
            sys.base_prefix: "/opt/python",
            sysconfig.get_path("purelib"): "/opt/site",
            ROOT / "src": "/opt/checkout/src",
            ROOT / "templates": "/opt/checkout/templates",
            ROOT / "profiles": "/opt/checkout/profiles",
            ROOT / "docker": "/opt/checkout/docker",
        }
        apart = ["--mount", "--net", "--ipc", "--cgroup", "--pid", "--fork", "--kill-child"]
        words = [folder, _base() / "root", *(word for pair in mounts.items() for word in pair)]
        self._boot = subprocess.Popen(
            ["unshare", *apart, "sh", "-c", _BOOT, "boot", *words],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._boot.stdout.readline() == "ready\n"
        self._init = Path(f"/proc/{self._boot.pid}/task/{self._boot.pid}/children").read_text()

    def start(self, script, user="ann"):
        """`ann` is always in the login that she began with: one without the docker group."""
        enter = ["--mount", "--net", "--ipc", "--cgroup", "--pid", "--root", "--wd"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return subprocess.Popen(
            ["nsenter", "--target", self._init.strip(), *enter, *become, "sh", "-ec", script],
            env={
                "PATH": _PATH,
                "HOME": "/root" if user == "root" else f"/home/{user}",
                "SSL_CERT_FILE": "/srv/tls.crt",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, script, user="ann", code=0):
        process = self.start(script, user)
        out, self.said = process.communicate(timeout=300)
        assert process.returncode == code, f"{script}\n{out}\n{self.said}"
        return out

    def json(self, arguments, code=0):
        return json.loads(self(f"llamadeploy {arguments} --json", code=code))

    def snapshot(self):
        """Changes if a file does, if the engine is restarted, or if sudo is used."""
        files = "find /etc /usr /var/lib -xdev -printf '%p %C@\\n'"
        return self(f"{files}; cat /run/docker.pid /run/sudo.log || true", "root")

    def close(self):
        self._boot.communicate(timeout=60)  # its first process ends, and every other with it
