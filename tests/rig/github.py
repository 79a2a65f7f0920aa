"""GitHub's release downloads and git clones on loopback, with archives made from the real build."""

import hashlib
import json
import platform
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from llamadeploy.image import archives
from rig import ROOT, cached, llama, run

CPU_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
RELEASE = f"ggml-org/llama.cpp/releases/download/{llama.SOURCE_REF}"
_WITH_PINS = (
    "import pathlib; from llamadeploy.image import archives; archives.PINS = pathlib.Path({!r}); "
    "from llamadeploy.cli.main import main; main()"
)


def pack(folder, archive):
    """With the command of upstream's release workflow."""
    top = re.match(r"llama-b\d+|cudart.*(?=\.tar)", archive.name)[0]
    run("tar", "-czf", archive, "--transform", f"s,^\\.,{top},", "-C", folder, ".")
    return archive


@cached(f"archive-{llama.SOURCE_REF}")
def _cpu_archive(folder):
    pack(llama.november().parent, folder / f"llama-{llama.SOURCE_REF}-bin-ubuntu-x64.tar.gz")


def cpu_archive():
    return next(_cpu_archive().iterdir())


class GitHub:
    """Serves `folder`. `cut` ends each reply after so many bytes; `ranges` can be turned off."""

    def __init__(self, folder, port=0):
        self.folder = folder
        self.requests = []
        self.cut = None
        self.ranges = True
        folder.mkdir(parents=True, exist_ok=True)
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.github = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def publish_upstream(self, *files, pins=None, **facts):
        """As the default build's archive. Returns a table of pins, to stand for the shipped one."""
        (self.folder / RELEASE).mkdir(parents=True, exist_ok=True)
        listed = []
        for file in files or [cpu_archive()]:
            content = shutil.copy(file, self.folder / RELEASE / file.name).read_bytes()
            sha256 = hashlib.sha256(content).hexdigest()
            listed.append({"name": file.name, "size": len(content), "sha256": sha256})
        table = json.loads(archives.PINS.read_text())
        archive = {"cpu_arch": CPU_ARCH, "glibc": "2.35", "files": listed, **facts}
        table[llama.SOURCE_REF]["archives"] = [archive]
        pins = pins or self.folder / "pins.json"
        pins.write_text(json.dumps(table))
        return pins

    def publish_ours(self, repository, target, app):
        """As our workflow does, from what an image has in /app."""
        ref = llama.SOURCE_REF
        folder = self.folder / repository / "releases/download" / f"llama-{ref}"
        folder.mkdir(parents=True, exist_ok=True)
        archive = folder / f"llama-{ref}-{target}.tar.gz"
        run("sh", ROOT / "docker/archive.sh", app, archive)
        return archive

    def publish_source(self, source, ref=llama.SOURCE_REF):
        """Returns git's variables for cloning it: a shallow clone needs more than plain files."""
        clone = shutil.copytree(source, self.folder / "git/ggml-org/llama.cpp", symlinks=True)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-C", clone]
        for words in (["init"], ["add", "--force", "."], ["commit", "-m", ref], ["tag", ref]):
            run(*git, *words)
        return {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{(self.folder / 'git').as_uri()}.insteadOf",
            "GIT_CONFIG_VALUE_0": self.url,
        }

    def serve(self, cli, pins=None):
        """Have that llamadeploy use this server, and trust these pins."""
        cli.env["LLAMADEPLOY_GITHUB_URL"] = self.url
        if pins:
            cli.program = [sys.executable, "-c", _WITH_PINS.format(str(pins))]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        github = self.server.github
        # GitHub sends each download on to another address.
        if not self.path.startswith("/assets/"):
            return self._reply(302, Location=f"/assets{self.path}")
        name = self.path.removeprefix("/assets/")
        start = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(start[1]) if start and github.ranges else 0
        github.requests.append((self.command, name.rpartition("/")[2], start))
        path = github.folder / name
        if not path.is_file():
            return self._reply(404)
        size = path.stat().st_size - start
        self._reply(206 if start else 200, size)
        if self.command == "GET" and size > 0:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, github.cut or size)
        return None

    do_HEAD = do_GET

    def _reply(self, status, size=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
