"""A bare llama-server, for tests of what is asked of one."""

import subprocess
from contextlib import contextmanager

from llamadeploy.server.client import Client
from rig.cli import free_port, wait_for


@contextmanager
def serving(binary, model, *flags):
    """Yields its client."""
    port = free_port()
    command = [binary, "--model", model, "--port", port, "--no-warmup", *flags]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        client = Client(f"http://127.0.0.1:{port}")
        try:
            wait_for(lambda: process.poll() is not None or client.health() == "ready", "a server")
            assert process.poll() is None, f"{command} exited"
            yield client
        finally:
            process.kill()
