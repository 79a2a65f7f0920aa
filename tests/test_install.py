"""A new user's first minutes. These use the network, as that user would."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import gguf
import httpx
import numpy as np
import pytest
from packaging.requirements import Requirement
from rig import CACHE, ROOT, llama, run
from rig.cli import ask, free_port

from llamadeploy.host.detect import detect
from llamadeploy.ops.remote.program import this_program


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a repository of its own."""
    folder = tmp_path_factory.mktemp("a checkout")
    left_out = shutil.ignore_patterns(".git", ".venv", "__pycache__", ".*_cache", "source")
    shutil.copytree(ROOT, folder, ignore=left_out, dirs_exist_ok=True)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--message", "test")
    return folder


@pytest.fixture
def online(cli):
    """The real Hub, and caches that later runs reuse."""
    cli.env |= {"HF_HOME": str(CACHE / "hf"), "RATTLER_CACHE_DIR": str(CACHE / "rattler")}
    cli.env["HF_ENDPOINT"] = os.environ.get("HF_ENDPOINT", "")
    if not cli.env["HF_ENDPOINT"]:
        del cli.env["HF_ENDPOINT"]
    cli.env["PIP_CACHE_DIR"] = str(CACHE / "pip")
    return cli


def test_one_command_from_a_bare_checkout_to_a_proven_server(online, checkout):
    cli = online
    cli.program = [str(checkout / "llamadeploy")]
    folders = cli.env["PATH"].split(os.pathsep)
    cli.env["PATH"] = os.pathsep.join(
        f for f in folders if not shutil.which("llama-server", path=f)
    )
    result = cli("up", "smollm", "--port", free_port(), "--cpu")
    for said in ("Setting up", "Running natively", "conda-forge", "Converting"):
        assert said in result.stderr
    assert "Paris" in run(
        "sh",
        "-c",
        result.stdout.splitlines()[-1].replace('"messages"', '"temperature": 0, "messages"'),
    )
    if "avx2" in detect().cpu_flags:
        assert "AVX2" in result.stderr and "llamadeploy build --native" in result.stderr

    dead = "http://127.0.0.1:9"
    again = cli("up", "smollm", HF_ENDPOINT=dead, HTTPS_PROXY=dead, HTTP_PROXY=dead)
    assert "already runs" in again.stderr and "Setting up" not in again.stderr


def test_the_launcher_needs_no_ensurepip(cli, checkout, tmp_path):
    """As on Debian without python3-venv, where the module is there only to refuse."""
    (tmp_path / "ensurepip.py").write_text("raise SystemExit('ensurepip is not available')")
    venv = tmp_path / "venv"
    cli.program = [sys.executable, str(checkout / "llamadeploy")]
    env = {
        "PYTHONPATH": str(tmp_path),
        "LLAMADEPLOY_VENV": str(venv),
        "PIP_CACHE_DIR": str(CACHE / "pip"),
    }
    first = cli("profiles", **env)
    assert "qwen" in first.stdout
    for stage in ("Fetching its libraries", "Installing its libraries: ", "llamadeploy itself"):
        assert stage in first.stderr
    assert subprocess.run([venv / "bin/python", "-m", "ensurepip"], env=env).returncode == 1

    cli("uninstall", "--yes", **env)
    assert not venv.exists()


def test_the_launcher_runs_nothing_whose_hash_is_wrong(cli, checkout, tmp_path):
    copy, index = shutil.copytree(checkout, tmp_path / "copy"), tmp_path / "index"
    index.mkdir()
    with zipfile.ZipFile(index / "lib-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lib.py", "")
        wheel.writestr("lib-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lib\nVersion: 1\n")
        wheel.writestr("lib-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("lib-1.dist-info/RECORD", "")
    cli.program = [sys.executable, str(copy / "llamadeploy")]
    cli.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    (copy / "requirements.txt").write_text(f"lib==1 --hash=sha256:{'0' * 64}\n")
    report = cli.fails("profiles")
    assert report["cause"] == "setup-failed" and "not the file that was pinned" in report["fix"]
    (copy / "requirements.txt").write_text("lib==1\n")
    assert "Hashes are required" in cli.fails("profiles")["message"]
    assert not list(copy.glob(".venv/lib/*/site-packages/lib.py"))


def test_the_hashed_pins_are_the_tested_ones_and_meet_our_needs():
    hashed = [Requirement(line.partition("--hash")[0]) for line in this_program().requirements]
    lines = this_program().constraints.splitlines()
    tested = [Requirement(line) for line in lines if not line.startswith("#")]
    for pin in hashed:
        same = [each.specifier for each in tested if each.name == pin.name]
        assert not same or pin.specifier in same, pin
    for need in map(Requirement, metadata.requires("llamadeploy")):
        versions = [str(pin.specifier)[2:] for pin in hashed if pin.name == need.name]
        assert need.marker or (versions and all(map(need.specifier.contains, versions))), need


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_installed_copy_runs_up(cli, checkout, models, how, tmp_path):
    package = f"git+{checkout.as_uri()}"
    if how == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
        package = next((tmp_path / "dist").glob("*.whl"))
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install"]
    run(*pip, "--no-compile", "--constraint", ROOT / "constraints.txt", package)
    cli.program = [str(tmp_path / "venv/bin/llamadeploy")]
    options = ["--server-bin", llama.november(), "--port", free_port(), "--cpu"]
    assert "Rome" in ask(
        cli.json("up", "smollm", "--set", f"model={models.smollm}", *options)["url"]
    )
    assert "runtime: nvidia" in cli("render", "qwen", "--target", "sm_87").stdout
    (shipped,) = tmp_path.glob("venv/lib/*/site-packages/llamadeploy/shipped")
    for needed in (
        "Dockerfile.cuda12",
        "Dockerfile.cuda13",
        "Dockerfile.jetson",
        "docker/compile.sh",
    ):
        assert (shipped / needed).is_file()


def test_our_conversion_of_the_starter_matches_upstreams(online, models):
    ours = online.json("pull", "smollm")["weights"][0]["files"][0]["path"]
    tensors = [{t.name: t.data for t in gguf.GGUFReader(p).tensors} for p in (ours, models.smollm)]
    assert tensors[0].keys() == tensors[1].keys()
    assert all(np.array_equal(data, tensors[1][name]) for name, data in tensors[0].items())

    text = (
        "<|im_start|>user\nNaïve café, 12345 × 2 = ?\n\t  def f(x): return x**2 🦙 你好<|im_end|>"  # noqa: RUF001
    )
    options = ["--server-bin", llama.november(), "--port", free_port(), "--cpu"]
    results = []
    for model in (ours, models.smollm):
        url = online.json("up", model, *options)["url"]
        tokens = httpx.post(f"{url}/tokenize", json={"content": text, "add_special": True}).json()
        greedy = {"prompt": "The history of printing", "temperature": 0, "n_predict": 64}
        story = httpx.post(f"{url}/completion", json=greedy, timeout=120).json()["content"]
        results.append((tokens, story, ask(url, "Explain gravity.")))
    assert results[0] == results[1]
    assert len(results[0][0]["tokens"]) > 20 and len(results[0][1]) > 100
