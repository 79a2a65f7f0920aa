"""Sharing a described GPU between a file's entries. The models have real shapes, and no weights."""

from dataclasses import replace
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
import yaml
from rig import llama, shapes
from rig.cli import free_port
from rig.planning import machine

from llamadeploy.deploy import asked
from llamadeploy.deploy.local import backend, deployment
from llamadeploy.deploy.local.prepare import steps
from llamadeploy.deploy.local.state import LocalRelease, LocalState
from llamadeploy.deploy.state.records import Proof
from llamadeploy.errors import Failure
from llamadeploy.ops.apply import here
from llamadeploy.profile.deployments.read import read
from llamadeploy.report import SILENT
from llamadeploy.settings import Choices

SHAPES = {"moe": "qwen3.6-35b-a3b", "dense": "llama3-8b", "small": "qwen3.5-4b"}
PORTS = {}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name, shape in SHAPES.items():
        shapes.write(folder / f"{name}.gguf", shape)
    return folder


@pytest.fixture
def planned(folder, monkeypatch):
    """Plans entries on a machine. Those that `run` are then on record, and hold their memory."""
    monkeypatch.setenv("LLAMADEPLOY_SERVER_BIN", str(llama.november()))
    monkeypatch.setattr(deployment.LocalDeployment, "is_running", lambda self, plan: True)
    monkeypatch.setattr(deployment.LocalDeployment, "usage", lambda self, plan: None)
    monkeypatch.setattr(
        backend, "status_of", lambda *_, **__: SimpleNamespace(phase="serving", problem=None)
    )

    def plan(host, *, run=False, force=False, **entries):
        for module in (steps, here):
            monkeypatch.setattr(module, "detect", lambda: replace(host, cores=16, driver="580.1"))
        for name, keys in entries.items():
            keys |= {"port": PORTS.setdefault(name, free_port())}
            keys |= {} if keys.keys() & {"profile", "models"} else {"profile": f"{name}.gguf"}
        (file := folder / "llamadeploy.yaml").write_text(yaml.safe_dump({"deployments": entries}))
        found = here.Here(str(file), read(file).entries, here.Options(force=force), SILENT)
        assert "failed" not in [each.action for each in found.check()]
        for step in found.steps if run else ():
            record(step)
        return {step.name: step for step in found.steps}

    return plan


def record(step):
    now = datetime.now(timezone.utc)
    proof = Proof(at=now, answers=(), tok_s=1, gpu_weights_mib=1, llama_build="")
    inputs = asked.record(step.entry.models, step.entry.settings, None)
    facts = {"proof": proof, "latest_proof": proof, "options": Choices(), "inputs": inputs}
    state = LocalState(current=LocalRelease(plan=step.plan, **facts))
    deployment.LocalDeployment(step.name).write(state)


def on_gpu(found):
    return {name: step.plan.footprint.gpu_mib for name, step in found.items()}


@pytest.mark.parametrize("card", [16_000, 24_000, 48_000])
def test_each_alone_would_fill_the_card_and_together_they_share_it(planned, card):
    assert on_gpu(planned(machine(card), moe={}))["moe"] > card / 2
    found = planned(machine(card), moe={}, dense={})
    assert 0.8 * card < sum(on_gpu(found).values()) <= card - 300
    for step in found.values():
        assert step.plan.chosen["gpu_layers"] == "all" and step.plan.chosen["context"] >= 16384


def test_two_moes_and_a_router_all_get_room(planned):
    router = {"models": ["small.gguf", "dense.gguf"]}
    found = planned(
        machine(24_000, ram=128_000), moe={}, other={"profile": "moe.gguf"}, router=router
    )
    assert sum(on_gpu(found).values()) <= 24_000 - 300
    assert {part.chosen["gpu_layers"] for s in found.values() for part in s.plan.parts} == {"all"}


def test_entries_on_cards_of_their_own_are_planned_as_if_alone(planned):
    host = machine(12_000, 12_000)
    apart = planned(host, moe={"gpus": 0}, dense={"gpus": 1})
    assert on_gpu(apart)["dense"] == on_gpu(planned(host, dense={"gpus": 1}))["dense"]
    assert on_gpu(apart)["moe"] == on_gpu(planned(host, moe={"gpus": 0}))["moe"]


def test_a_jetsons_entries_share_its_ram(planned):
    found = planned(machine(16_000, ram=16_000, shared=True), small={}, dense={})
    assert sum(s.plan.footprint.gpu_mib + s.plan.footprint.ram_mib for s in found.values()) < 15_000


def test_what_the_user_fixed_must_fit_together(planned):
    fixed = {"profile": "dense.gguf", "context": "32k", "gpu_layers": "all", "auto": False}
    assert planned(machine(12_000), a=dict(fixed))
    with pytest.raises(Failure) as caught:
        planned(machine(12_000), a=dict(fixed), b=dict(fixed))
    assert caught.value.cause == "vram-oom" and len(caught.value.evidence) == 2
    with pytest.raises(Failure, match="`a` does not fit"):
        planned(machine(6000), a=dict(fixed))
    assert planned(machine(12_000), force=True, a=dict(fixed), b=dict(fixed))


@pytest.mark.parametrize("card", [16_000, 24_000])
def test_a_running_entry_gives_up_memory_before_a_new_one_takes_it(planned, card):
    held = on_gpu(planned(machine(card), run=True, moe={}))["moe"]
    found = planned(machine((card, card - held)), dense={}, moe={})
    in_order = [(name, step.action) for name, step in found.items()]
    assert in_order == [("moe", "changed"), ("dense", "created")]
    assert "experts (chosen)" in [change.key for change in found["moe"].changes]
    assert sum(on_gpu(found).values()) <= card - 300


def test_a_running_entry_keeps_its_memory_if_a_new_one_fits_beside_it(planned):
    held = on_gpu(planned(machine(39_000), run=True, moe={}))["moe"]
    found = planned(machine((39_000, 39_000 - held)), dense={}, moe={})
    assert (found["moe"].action, on_gpu(found)["moe"]) == ("unchanged", held)
    assert sum(on_gpu(found).values()) <= 39_000 - 300
