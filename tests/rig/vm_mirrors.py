"""All that a virtual machine can reach: mirrors of what a first `up` and `provision` download.

Docker's repository holds Debian's engine and conda-forge's Compose under Docker's package names.
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from packaging.requirements import Requirement

from llamadeploy.ops.remote.program import this_program
from rig import CACHE, ROOT, cached, github, images, llama, provision, run, tools, vm_disk
from rig.hub import Hub

ADDRESS = "10.0.2.2"  # QEMU's name for the loopback of the network that it runs in
DOCKER = "download.docker.com"
_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_PYTHON = {"python_version": "3.11", "python_full_version": "3.11.2"}  # Debian 12's


@cached("vm-apt")
def _apt(folder):
    debian, docker = folder / "debian", folder / "linux/debian"
    shutil.copytree(vm_disk.system() / "packages", debian)
    docker.mkdir(parents=True)
    for old, new in (("docker.io", "docker-ce"), ("containerd", "containerd.io")):
        (package,) = debian.glob(f"{old}_*.deb")
        with _package(docker, new) as tree:
            run("dpkg-deb", "--raw-extract", package, tree)
            fields = run("dpkg-deb", "--field", package, "Version", "Depends", "Recommends")
            (tree / "DEBIAN/control").write_text(
                re.sub(r"containerd [^,]*", "containerd.io", fields)
            )
        package.unlink()
    tools.install()
    with _package(docker, "docker-compose-plugin") as tree:
        plugins = tree / "usr/libexec/docker/cli-plugins"
        plugins.mkdir(parents=True)
        shutil.copy(CACHE / "tools/bin/docker-compose", plugins)
    for within_debians_engine in ("docker-ce-cli", "docker-buildx-plugin"):
        with _package(docker, within_debians_engine):
            pass
    provision.publish(debian, debian / "key.gpg")
    provision.publish(docker, docker / "gpg", "dists/bookworm", "stable/binary-amd64/Packages")
    request = f"req -x509 -newkey rsa:2048 -nodes -days 3650 -subj /CN={DOCKER} -keyout tls.key"
    names = f"subjectAltName=DNS:{DOCKER}"
    run("openssl", *request.split(), "-out", "tls.crt", "-addext", names, cwd=folder)


@contextmanager
def _package(repository, name):
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        tree.mkdir()
        yield tree
        control = tree / "DEBIAN/control"
        control.parent.mkdir(exist_ok=True)
        fields = control.read_text() if control.exists() else "Version: 1.0\n"
        ours = f"Package: {name}\nArchitecture: amd64\nMaintainer: rig\nDescription: a stand-in\n"
        control.write_text(ours + fields)
        run("dpkg-deb", "-Znone", "--build", tree, repository / f"{name}.deb")


@cached("vm-wheels-{}")
def _wheels(folder, _pins):
    """For the guest's Python, whichever runs the tests."""
    needs = [Requirement(line.partition("--hash")[0]) for line in this_program().requirements]
    wanted = [f"{n.name}{n.specifier}" for n in needs if not n.marker or n.marker.evaluate(_PYTHON)]
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    run(*pip, "--python-version", _PYTHON["python_full_version"], "--dest", folder, *wanted)


@cached("vm-base-image")
def _registry(folder):
    """Debian stands in for the Ubuntu that our image is made on."""
    repository = folder / "library/ubuntu"
    for part in ("blobs", "manifests"):
        (repository / part).mkdir(parents=True)

    def store(part, kind, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        (repository / part / digest).write_bytes(content)
        return {"mediaType": kind, "digest": digest, "size": len(content)}

    # An emulated machine takes minutes to unpack the thousands of files that nothing will open.
    left_out = ("./usr/share/*", "gconv", "perl-base", "./var/lib/dpkg/info/*.*", "./var/cache/*")
    tar = ["tar", "-c", *(f"--exclude={each}" for each in left_out)]
    files = subprocess.check_output([*tar, "-C", images.debian("runtime"), "."])
    layer = store(
        "blobs", "application/vnd.docker.image.rootfs.diff.tar.gzip", gzip.compress(files)
    )
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(files).hexdigest()}"]}
    facts = {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": layers}
    config = store("blobs", "application/vnd.docker.container.image.v1+json", _json(facts))
    manifest = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": config, "layers": [layer]}
    digest = store("manifests", _MANIFEST, _json(manifest))["digest"]
    for tag in ("22.04", "24.04"):
        (repository / "manifests" / tag).symlink_to(digest)


def _json(value):
    return json.dumps(value).encode()


@cached(f"vm-archive-{llama.SOURCE_REF}")
def _portable(folder):
    env = {**os.environ, "LLAMA_REF": llama.SOURCE_REF, "CPU_CODE": "portable", "CUDA_ARCH": ""}
    run("sh", ROOT / "docker/compile.sh", llama.source(), folder / "bin", env=env)
    github.pack(folder / "bin", folder / github.cpu_archive().name)


def _archive():
    """The tests' own build uses all that this CPU has, and QEMU emulates no more than AVX2."""
    if re.search("avx512|avx_vnni", Path("/proc/cpuinfo").read_text()):
        return _portable() / github.cpu_archive().name
    return github.cpu_archive()


class _Files(SimpleHTTPRequestHandler):
    def guess_type(self, path):
        return _MANIFEST if "/manifests/" in path else super().guess_type(path)

    def log_message(self, *args):
        pass


def _serve(stack, network, folder, port, tls=None):
    handler = partial(_Files, directory=folder)
    server = network.call(lambda: ThreadingHTTPServer(("127.0.0.1", port), handler))
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.server_close)
    stack.callback(server.shutdown)


@contextmanager
def serving(network, folder):
    """Yields the files that point a guest at the mirrors."""
    apt = _apt()
    pins = hashlib.sha256((ROOT / "requirements.txt").read_bytes()).hexdigest()[:8]
    folder.mkdir()
    (folder / "debian").symlink_to(apt / "debian")
    (folder / "wheels").symlink_to(_wheels(pins))
    (folder / "v2").symlink_to(_registry())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(apt / "tls.crt", apt / "tls.key")
    model = (llama.models() / "minilm.gguf").read_bytes()
    with ExitStack() as stack:
        _serve(stack, network, folder, 80)
        _serve(stack, network, apt, 443, tls)
        hub = network.call(Hub)
        stack.callback(hub.close)
        for repository in ("rig/first", "rig/second"):
            hub.publish(repository, {"minilm.gguf": model})
        releases = network.call(lambda: github.GitHub(folder / "github"))
        stack.callback(releases.close)
        archives = releases.publish_upstream(_archive())
        variables = f"HF_ENDPOINT={hub.url}\nLLAMADEPLOY_GITHUB_URL={releases.url}\n"
        yield {
            "etc/apt/sources.list": f"deb http://{ADDRESS}/debian ./\n",
            "etc/apt/trusted.gpg.d/rig.gpg": (apt / "debian/key.gpg").read_bytes(),
            "etc/hosts": f"127.0.0.1 localhost guest\n{ADDRESS} {DOCKER}\n",
            "etc/ssl/certs/ca-certificates.crt": (apt / "tls.crt").read_text(),
            "etc/pip.conf": f"[global]\nno-index = true\nfind-links = http://{ADDRESS}/wheels/\n"
            f"trusted-host = {ADDRESS}\n",
            "etc/environment": variables.replace("127.0.0.1", ADDRESS),
            "etc/docker/daemon.json": _json({"registry-mirrors": [f"http://{ADDRESS}"]}),
            "home/ann/checkout/src/llamadeploy/image/archives.json": archives.read_text(),
        }
