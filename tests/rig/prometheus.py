"""Debian's Prometheus and node exporter, on loopback."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from rig import cached
from rig.cli import free_port
from rig.tools import unpack_from_debian


@cached("prometheus")
def _unpacked(folder):
    """Not installed, which would start their services on this machine."""
    unpack_from_debian(folder, "prometheus", "prometheus-node-exporter")


def programs():
    if not shutil.which("apt-get"):
        pytest.skip("This needs Debian's or Ubuntu's packages.")
    return _unpacked() / "usr" / "bin"


@contextmanager
def _listening(program, *options):
    address = f"127.0.0.1:{free_port()}"
    command = [programs() / program, f"--web.listen-address={address}", "--log.level=error"]
    with subprocess.Popen([*command, *options]) as process:
        try:
            yield address
        finally:
            process.kill()


def exporting(folder):
    """Yields the address at which the folder's .prom files are served."""
    only = ["--collector.disable-defaults", "--collector.textfile"]
    return _listening("prometheus-node-exporter", *only, f"--collector.textfile.directory={folder}")


@contextmanager
def scraping(folder, jobs):
    """Yields a function from a query to its first value, or to 0 while there is none."""
    config = folder / "prometheus.yml"
    config.write_text(yaml.safe_dump({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    options = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'tsdb'}"]
    with _listening("prometheus", *options) as address:

        def value(query):
            with suppress(httpx.HTTPError, IndexError):
                url = f"http://{address}/api/v1/query"
                reply = httpx.get(url, params={"query": query}, trust_env=False).raise_for_status()
                return float(reply.json()["data"]["result"][0]["value"][1])
            return 0

        yield value
