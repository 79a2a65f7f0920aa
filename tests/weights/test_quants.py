"""Ranking a repository's quants, and serving the best of them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from rig import llama, quants, shapes
from rig.cli import NOWHERE, free_port, identity
from rig.ggufs import tiny

from llamadeploy.deploy import candidates, model_choice
from llamadeploy.plan.memory.capacity import Capacity, Card
from llamadeploy.profile.loader import load
from llamadeploy.report import SILENT
from llamadeploy.weights import store
from llamadeploy.weights.cache_index import Pin, RemoteFile
from llamadeploy.weights.check import check_file
from llamadeploy.weights.hub import Listing
from llamadeploy.weights.quants import Quants
from llamadeploy.weights.source import HubSource

REPO, SOURCE = "owner/model-GGUF", "hf://owner/model-GGUF"
FEW = ("IQ1_S", "IQ2_XS", "Q3_K_M", "Q4_0", "Q4_K_M", "Q6_K", "Q8_0", "BF16")
SMALL = {"m-Q4_K_M.gguf": tiny(size=1024), "m-Q8_0.gguf": tiny(size=2048)}


def on_cpu():
    return "--cpu", "--server-bin", llama.november(), "--port", free_port()


def ranked(tmp_path, monkeypatch, shape, vram, ram, *overrides, **options):
    """Rank local files as if they were a repository's."""
    files = quants.write(tmp_path / "quants", shape, FEW, **options)

    def pin(self, name):
        file = RemoteFile(name=name, size=files[name].stat().st_size, etag="e")
        return Pin(commit="c", files=(file,))

    def headers_of(item):
        return (check_file(files[item.pin.files[0].name]),)

    monkeypatch.setattr(Quants, "pin", pin)
    monkeypatch.setattr(store, "headers_of", headers_of)
    cards = (Card("the GPU", vram << 10, vram << 10),) if vram else ()
    repo = Quants(HubSource(REPO), Listing("c", tuple(files)), list(files))
    loaded, room = load(SOURCE, overrides), Capacity(cards, ram << 10, ram << 10)
    return candidates.rank_quants(repo, room, lambda model: loaded, SILENT)


@pytest.mark.parametrize(
    ("shape", "vram", "ram", "overrides", "best", "why"),
    [
        ("llama3-8b", 80, 64, [], "Q8_0", "BF16 is larger, for no real gain"),
        ("llama3-8b", 8, 64, [], "Q6_K", "Q8_0 would leave layers on the CPU"),
        ("llama3-8b", 5, 64, [], "Q3_K_M", "expect worse answers"),
        ("llama3-8b", 12, 64, [], "Q8_0", ""),
        ("llama3-8b", 12, 64, ["use=agent"], "Q6_K", "Q8_0 would leave less room for context"),
        ("llama3-8b", 12, 64, ["context=80k"], "Q4_K_M", "Q6_K would leave layers on the CPU"),
        ("llama3-8b", 0, 64, [], "Q4_K_M", "Q6_K would be slower"),
        # A sound quant with experts in RAM, and not a coarse one that the card would hold.
        ("qwen3-30b-a3b", 16, 64, [], "Q4_K_M", "Q6_K would be slower"),
        ("qwen3-30b-a3b", 24, 64, [], "Q4_K_M", "Q6_K would leave experts in RAM"),
    ],
)
def test_the_best_quant(tmp_path, monkeypatch, shape, vram, ram, overrides, best, why):
    found = ranked(tmp_path, monkeypatch, shape, vram, ram, *overrides)
    assert found[0].profile == f"{SOURCE}:{best}"
    assert found[0].outlook.fits and not found[0].by_size
    assert why in model_choice.reason(found)


def test_an_unknown_architecture_is_ranked_by_size_and_claims_no_fit(tmp_path, monkeypatch):
    keys = {"/general.architecture": "novel"}
    found = ranked(tmp_path, monkeypatch, "llama3-8b", 7, 4, keys=keys)
    assert (found[0].profile, found[0].outlook.fits) == (f"{SOURCE}:Q4_K_M", None)
    assert "sizes alone" in model_choice.reason(found)
    assert (found[-1].profile, found[-1].outlook.fits) == (f"{SOURCE}:BF16", False)


def test_plan_ranks_25_quants_from_few_headers(cli, hub):
    files = quants.write(cli.folder / "repo", "llama3-8b", tokenizer=True)
    hub.publish(REPO, files | {"imatrix.gguf": tiny(), "mtp-model-Q8_0.gguf": tiny()})
    machine = ("--vram", "12G", "--ram", "4G")
    report = cli.json("plan", SOURCE, *machine)
    best, *_, worst = report["candidates"]
    assert len(report["candidates"]) == 25
    assert len({path for _, path, _ in hub.downloads()}) == 2 and hub.sent < 25e6
    assert (best["profile"], best["fits"], best["header_read"]) == (f"{SOURCE}:Q8_0", True, True)
    assert (worst["profile"], worst["fits"], worst["context"]) == (f"{SOURCE}:BF16", False, None)
    assert report["fits"] and report["model"].endswith("/model-Q8_0.gguf")
    assert report["settings"]["context"]["value"] == best["context"]
    assert not (cli.home / "state/weights.json").exists()

    guessed = next(each for each in report["candidates"] if each["profile"].endswith(":Q5_K_M"))
    assert not guessed["header_read"] and guessed["estimated_tok_s"] > best["estimated_tok_s"]
    exact = cli.json("plan", guessed["profile"], *machine)
    assert exact["settings"]["context"]["value"] == pytest.approx(guessed["context"], rel=0.05)
    assert report.keys() - exact.keys() == {"candidates", "model"}


@pytest.mark.slow
def test_a_damaged_quant_is_passed_over_but_an_outage_decides_nothing(cli, hub):
    files = quants.write(cli.folder / "repo", "llama3-8b", ["Q4_K_M", "Q6_K"], layers=2)
    hub.publish(REPO, files)
    hub.mishaps = [(429, {"Retry-After": "600"})]
    assert cli.fails("pull", SOURCE, "--cpu")["cause"] == "hub-unreachable"
    assert not (cli.home / "state/weights.json").exists()
    with files["model-Q6_K.gguf"].open("r+b") as file:
        file.write(b"junk")
    shown = cli("plan", SOURCE, "--vram", "24G")
    assert "`up` would take Q4_K_M" in shown.stdout and "TOK/S (ESTIMATE)" in shown.stdout
    assert "model-Q6_K.gguf is not a GGUF file. That quant is passed over" in shown.stderr


def test_a_choice_stays_until_update_and_does_not_travel(cli, hub):
    def pulled(*args):
        return Path(cli.json("pull", SOURCE, "--cpu", *args)["weights"][0]["files"][0]["path"]).name

    hub.publish(REPO, {"m-Q3_K_M.gguf": tiny(), "m-Q8_0.gguf": tiny(size=2048)})
    assert pulled() == "m-Q8_0.gguf" and "Quant: Q8_0" in cli.said
    hub.publish(REPO, {"m-Q3_K_M.gguf": tiny(), "m-Q6_K.gguf": tiny(size=4096)})
    hub.requests.clear()
    assert pulled() == "m-Q8_0.gguf" and "Quant: Q8_0" in cli.said and not hub.requests
    assert "`up` keeps Q8_0" in cli("plan", SOURCE, "--cpu").stdout
    bundle = cli.fails("bundle", "create", SOURCE, "--target", "cpu", "--no-image")
    assert bundle["cause"] == "quant-ambiguous" and f"{SOURCE}/m-Q8_0.gguf" in bundle["fix"]
    assert pulled("--update") == "m-Q6_K.gguf"


@pytest.mark.slow
@pytest.mark.parametrize("chosen_here", [False, True])
def test_no_quant_is_chosen_for_a_machine_that_cannot_be_seen(cli, hub, chosen_here):
    hub.publish(REPO, SMALL)
    if chosen_here:
        cli("pull", SOURCE, "--cpu")
    for command in (
        ["bundle", "create", SOURCE, "--target", "sm_86", "--no-image"],
        ["render", SOURCE, "--format", "k8s", "--target", "sm_86", "--pin"],
    ):
        report = cli.fails(*command)
        assert report["cause"] == "quant-ambiguous" and f"plan {SOURCE} --vram" in report["fix"]


def test_a_pin_of_an_earlier_release_holds_with_or_without_the_hub(cli, hub):
    commit = hub.publish(REPO, {"m-Q4_K_M.gguf": SMALL["m-Q4_K_M.gguf"]})
    before = cli.json("pull", SOURCE)["weights"]
    path = cli.home / "state/weights.json"
    index = json.loads(path.read_text())
    pins = {key: {"commit": commit, "files": pin["files"]} for key, pin in index["pins"].items()}
    path.write_text(json.dumps({"format": 1, "pins": pins, "blobs": index["blobs"]}))
    hub.publish(REPO, SMALL)
    offline = cli.json("plan", SOURCE, "--vram", "8G", HF_ENDPOINT=NOWHERE)
    assert offline["weights_bytes"] == len(SMALL["m-Q4_K_M.gguf"])
    assert [each["profile"] for each in offline["candidates"]] == [SOURCE]
    assert cli.json("pull", SOURCE)["weights"] == before


@pytest.mark.slow
def test_without_the_hub_the_one_cached_quant_is_taken_aloud(cli, hub):
    source = f"hf://{REPO}@{hub.publish(REPO, SMALL)}"
    cached = cli.json("pull", f"{source}:Q4_K_M")["weights"][0]["files"]
    assert cli.json("pull", source, HF_ENDPOINT=NOWHERE)["weights"][0]["files"] == cached
    assert "means m-Q4_K_M.gguf, which is in the cache" in cli.said


def test_a_dry_run_names_the_quant_and_refuses_what_up_would(cli, hub):
    hub.publish(REPO, quants.write(cli.folder / "a", "llama3-8b", ["Q3_K_M", "Q4_K_M"], layers=2))
    shown = cli("up", SOURCE, "--dry-run", *on_cpu())
    assert "Quant: Q4_K_M" in shown.stderr and "/model-Q4_K_M.gguf" in shown.stdout
    assert not (cli.home / "state/weights.json").exists()

    hub.publish("owner/raw", {"model.safetensors": b"", "config.json": b""})
    report = cli.fails("up", "hf://owner/raw", "--dry-run", *on_cpu())
    assert report["cause"] == "model-unsupported"
    assert "hf download owner/raw" in report["fix"] and "convert_hf_to_gguf.py" in report["fix"]


@pytest.mark.slow
def test_no_quant_is_taken_if_none_fits_or_they_are_of_several_models(cli, hub):
    huge = quants.write(cli.folder / "a", "qwen3-30b-a3b", ["Q8_0", "BF16"], layers=500)
    hub.publish(REPO, huge)
    for dry_run in ([], ["--dry-run"]):
        report = cli.fails("up", SOURCE, *on_cpu(), *dry_run)
        assert report["cause"] == "host-oom" and f"{SOURCE}:Q8_0 --force" in report["fix"]
    hub.publish(REPO, {"big-Q4_K_M.gguf": tiny(), "little-Q8_0.gguf": tiny()})
    report = cli.fails("up", SOURCE, *on_cpu(), "--dry-run")
    assert report["cause"] == "quant-ambiguous" and len(report["evidence"]) == 2
    assert not (cli.home / "state/weights.json").exists()


@pytest.mark.slow
def test_up_serves_the_best_quant_with_its_projector_and_keeps_to_it(cli, hub, models):
    smaller = cli.folder / "smaller.gguf"
    quantize = shutil.which("llama-quantize", path=llama.b9222().parent)
    command = [quantize, "--allow-requantize", models.smolvlm, smaller, "Q4_0"]
    subprocess.run(command, check=True, capture_output=True)
    files = {"m-Q8_0.gguf": models.smolvlm, "m-Q4_0.gguf": smaller}
    files["mmproj-m-Q8_0.gguf"] = models.mmproj_smolvlm
    hub.publish(REPO, {name: path.read_bytes() for name, path in files.items()})
    profile = cli.profile("mine", model=SOURCE, context=2048, parallel=1, threads=1)
    assert "vision" in cli.json("up", profile, *on_cpu())["capabilities"]
    assert "Quant: Q8_0" in cli.said and "Projector: mmproj-m-Q8_0.gguf" in cli.said

    server = identity(cli, "native")
    hub.requests.clear()
    cli.json("switch", profile)
    assert identity(cli, "native") == server and not hub.requests
    assert "vision" not in cli.json("switch", profile, "--set", "mmproj=null")["capabilities"]


def test_plan_ranks_the_built_ins_whose_headers_it_can_read(cli, hub):
    for name, stand_ins in {
        "qwen": {"model": "qwen3.6-35b-a3b"},
        "deepseek-r1-7b": {"model": "qwen2-7b"},
        "qwen3.5-4b": {"model": "qwen3.5-4b", "mmproj": "qwen3.5-4b-mmproj"},
    }.items():
        sources = load(name).profile.sources()
        files = {
            sources[role].file: shapes.write(cli.folder / f"{shape}.gguf", shape)
            for role, shape in stand_ins.items()
        }
        hub.publish(sources["model"].repo, files, sources["model"].commit)

    def fitting(*options):
        found = cli.json("plan", *options)["candidates"]
        unread = next(each for each in found if each["profile"] == "gemma4")
        assert (unread["fits"], unread["cause"]) == (None, "hub-not-found")
        assert "Not ranked: gemma4, " in cli.said
        assert "gemma4-q8" not in [each["profile"] for each in found]  # it is deprecated
        return [each["profile"] for each in found if each["fits"]]

    # The 7B's profile has a shorter context than chat wants, and the 35B needs the RAM.
    smaller = ["qwen3.5-4b", "deepseek-r1-7b", "smollm"]
    assert fitting("--vram", "8G", "--ram", "32G") == ["qwen", *smaller]
    assert fitting("--vram", "8G", "--ram", "8G") == smaller
    # For an agent, that context gives way.
    assert fitting("--vram", "24G", "--ram", "8G", "--use", "agent")[1] == "deepseek-r1-7b"


@pytest.mark.slow
def test_plan_with_no_profile_needs_no_hub_and_says_what_to_run(cli):
    shown = cli("plan", "--cpu")
    assert "llamadeploy up smollm" in shown.stdout and "Could not fetch" in shown.stderr
    assert cli.json("plan", "--use", "rerank")["candidates"] == []
    assert cli.fails("plan", "--set", "context=x", code=2)["cause"] == "invalid-profile"
