"""The quant and the projector, in the commands that have their own way to a plan."""

import pytest
from rig import llama, quants
from rig.cli import free_port
from rig.ggufs import projector, tiny

pytestmark = pytest.mark.slow


def test_a_router_takes_each_models_quant_and_projector(cli, hub, models):
    hub.publish("o/r", quants.write(cli.folder / "r", "llama3-8b", ["Q3_K_M", "Q4_K_M"], layers=2))
    options = ("--cpu", "--server-bin", llama.november(), "--port", free_port(), "--dry-run")
    shown = cli("router", "hf://o/r", models.smolvlm, *options)
    assert "r: Quant: Q4_K_M" in shown.stderr
    assert "model-Q4_K_M.gguf" in shown.stdout and models.mmproj_smolvlm.name in shown.stdout
    cli("profiles", "check", "hf://o/r", "--remote")


def test_pods_fetch_the_projector(cli, hub):
    model = tiny(llama__embedding_length=576)
    hub.publish("o/r", {"m-Q8_0.gguf": model, "mmproj-F16.gguf": projector()})
    command = ("render", "hf://o/r:Q8_0", "--format", "k8s", "--target", "cpu")
    pinned = cli(*command, "--pin").stdout
    assert "--mmproj" in pinned and "/mmproj-F16.gguf" in pinned
    hub.requests.clear()
    assert "--mmproj" in cli(*command).stdout and not hub.requests
