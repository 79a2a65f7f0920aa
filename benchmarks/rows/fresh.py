"""From a bare checkout to a proven server, with every download on loopback."""

import hashlib
import os
import shutil
import sys
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download
from rig import ROOT, llama, run, ssh
from rig.cli import free_port
from rig.github import GitHub

from benchmarks.mirror import Mirror
from benchmarks.table import Row, seconds, shown
from llamadeploy.image import archives

_GOAL = 30


def first_up(stage):
    github, mirror = GitHub(stage.folder / "github"), Mirror(stage)
    stage.callback(github.close)
    pins = github.publish_upstream()
    repo, commit = llama.SMOLLM
    wanted = ["*.json", "model.safetensors"]
    files = list(Path(snapshot_download(repo, revision=commit, allow_patterns=wanted)).glob("*.*"))
    for file in files:
        mirror.offer(file)
    mirror.publish(repo, {file.name: file for file in files}, commit)
    wheels = ssh.wheels(hashlib.sha256((ROOT / "requirements.txt").read_bytes()).hexdigest()[:8])
    # With no llama-server on it, which would be taken as it is.
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(f for f in folders if not shutil.which("llama-server", path=f))

    times = {"launcher": [], "up": []}
    for number in range(stage.rounds(3)):
        cli = stage.cli(f"round-{number}")
        checkout = cli.folder / "checkout"
        for name in run("git", "-C", ROOT, "ls-files").splitlines():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name)
        shutil.copy(pins, checkout / "src/llamadeploy/image" / archives.PINS.name)
        cli.program = [sys.executable, str(checkout / "llamadeploy")]
        cli.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PYTHONPATH": ""}
        cli.env |= {"HF_ENDPOINT": mirror.url, "PATH": path}
        github.serve(cli)
        times["launcher"].append(seconds(cli, "--version"))
        times["up"].append(seconds(cli, "up", "smollm", "--cpu", "--port", free_port()))
        assert "builds" in cli.json("down")["server"]

    whole = [sum(pair) for pair in zip(*times.values(), strict=True)]
    method = (
        f"Wall time, with empty caches: the launcher {shown(times['launcher'], 's')}, then `up` "
        f"{shown(times['up'], 's')}. Wheels come from a folder, and the rest from loopback."
    )
    ours = shown(whole, "s")
    measure = "`./llamadeploy up smollm`, from nothing to a proven server"
    yield Row(measure, ours, "", ours, f"≤ {_GOAL} s", median(whole) <= _GOAL, method)
