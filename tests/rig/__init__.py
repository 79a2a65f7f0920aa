"""The real parts that the tests run on. Each is made once, and kept outside the checkout."""

import functools
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(
    os.environ.get("LLAMADEPLOY_TEST_CACHE") or platformdirs.user_cache_path("llamadeploy-tests")
)


terminal = sys.stderr  # under pytest, one that it does not capture


@contextmanager
def announced(doing, folder):
    """With a sign of life every half minute."""
    start, done = time.monotonic(), threading.Event()

    def tick():
        while not done.wait(30):
            print(
                f"  {doing}: {(time.monotonic() - start) / 60:.1f} min", file=terminal, flush=True
            )

    print(f"\nSet-up, once: {doing}, in {folder}", file=terminal, flush=True)
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def cached(name, doing=""):
    """Run the function on a new folder unless it has finished before; give back the folder."""

    def decorate(make):
        @functools.wraps(make)
        def get(*args):
            folder = CACHE / name.format(*args)
            done = Path(f"{folder}.done")
            if not done.exists():
                CACHE.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{folder}.lock"):
                    if not done.exists():
                        shutil.rmtree(folder, ignore_errors=True)
                        folder.mkdir()
                        with announced(doing.format(*args) or f"Making {folder.name}", folder):
                            make(folder, *args)
                        done.touch()
            return folder

        return get

    return decorate


def run(*command, **options):
    """Returns the output, and shows it if the command fails."""
    result = subprocess.run(
        [str(part) for part in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        **options,
    )
    if result.returncode:
        raise RuntimeError(f"{command} exited with {result.returncode}:\n{result.stdout[-4000:]}")
    return result.stdout
