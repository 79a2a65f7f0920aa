"""Private mount namespaces: a small disk, and another user's view. They need root."""

import os
import shlex
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest


@contextmanager
def _namespace(commands):
    if os.geteuid():
        pytest.skip("A mount namespace needs root.")
    script = "\n".join([*(shlex.join(map(str, each)) for each in commands), "echo ready", "cat"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield holder.pid


@contextmanager
def small_disk(folder, size):
    """`path` is the folder as it is seen `inside`, and `fill` is a command."""
    folder.mkdir(parents=True, exist_ok=True)
    with _namespace([["mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder]]) as pid:
        path = Path(f"/proc/{pid}/root{folder}")
        yield SimpleNamespace(
            inside=["nsenter", f"--mount=/proc/{pid}/ns/mnt"],
            path=path,
            fill=["sh", "-c", '! cat /dev/zero >>"$1" 2>/dev/null', "fill", path / "filler"],
            clear=(path / "filler").unlink,
        )


@contextmanager
def opened_to_others(paths):
    """Yields a command that enters a view in which anyone can reach these paths.

    The tests' own files lie in folders that only root may enter. In the view, each such folder is
    an open one that holds these paths alone.
    """
    below = {}
    for path in sorted({Path(path).resolve() for path in paths}):
        if closed := [p for p in path.parents if not p.stat().st_mode & stat.S_IXOTH]:
            below.setdefault(closed[-1], []).append(path)
    with tempfile.TemporaryDirectory() as draft:
        commands = [["umask", "022"]]
        for folder, kept in below.items():
            commands.append(["mount", "-t", "tmpfs", "-o", "mode=755", "view", draft])
            for path in kept:
                place = Path(draft, path.relative_to(folder))
                commands.append(["mkdir", "-p", place if path.is_dir() else place.parent])
                commands += [] if path.is_dir() else [["touch", place]]
                commands.append(["mount", "--bind", path, place])
            commands.append(["mount", "--move", draft, folder])
        with _namespace(commands) as pid:
            yield ["nsenter", f"--mount=/proc/{pid}/ns/mnt"]
