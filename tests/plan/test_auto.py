"""The settings that are chosen for a model, a machine and a use."""

import json
from dataclasses import replace

import pytest
from rig import faults, llama, shapes
from rig.cli import free_port
from rig.planning import E2B, QWEN, Said, chosen, deployment, loaded, machine

from llamadeploy.deploy.local.prepare import gpu_errors
from llamadeploy.deploy.local.prepare.dry_run import export
from llamadeploy.host import cpu
from llamadeploy.plan import dialect
from llamadeploy.plan.auto import explain
from llamadeploy.plan.auto.choose import choose_unseen, smaller
from llamadeploy.plan.plan import Device
from llamadeploy.settings import Settings

pytestmark = pytest.mark.usefixtures("among_the_shapes")

MOE, DENSE = "qwen3.6-35b-a3b.gguf", "llama3-8b.gguf"
H100 = 81559
MODELS = [name for name in shapes.SHAPES if not name.endswith(("-mtp", "-mmproj"))]


def values(spec, host, *keys):
    found = explain.settings(chosen(spec, host))
    return tuple(found[key].value for key in keys)


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_gets_a_useful_context_and_a_margin(name):
    hosts = [machine(4096), machine(12288), machine(H100), machine(12288, 24576), machine()]
    for host in [*hosts, machine(64_000, shared=True)]:
        said = Said()
        choice = chosen(f"{name}.gguf", host, said=said)
        pools, moe = choice.assessment.pools, "experts" in choice.values
        assert all(p.leaves(300 if moe else None) for p in pools), host
        assert explain.slot_context(choice) >= 8192 and said.steps[0].startswith("Context: ")
        assert choice.profile.cache_type_k == choice.profile.cache_type_v in (None, "q8_0")
        assert [w for w in said.warnings if "layers fit on the GPU" not in w] == []
        assert all(setting.reason for setting in explain.settings(choice).values())
        assert json.loads(json.dumps(choice.values)) == choice.values


def test_a_moe_on_a_small_card_gets_what_the_search_by_hand_found():
    keys = ("ubatch", "batch", "parallel", "load_mode", "gpu_layers", "draft", "experts")
    assert values(MOE, machine((H100, 12_000)), *keys) == (4096, 4096, 1, "none", "all", None, 24)
    assert values(MOE, machine((H100, 6100)), "ubatch", "experts") == (4096, 37)
    # Weights that the RAM can't hold must stay pages of their file.
    assert values(MOE, machine(12_000, ram=10_000), "load_mode") == ("mmap",)


def test_a_dense_model_gives_up_the_batch_then_the_cache_type_then_context_then_layers():
    def at(mib):
        return values(DENSE, machine(mib), "ubatch", "cache_type_k", "context", "gpu_layers")

    assert at(24576) == (2048, "f16", 131072, "all")
    assert at(7700)[:2] == (1024, "f16")
    assert at(7000)[:2] == (512, "q8_0") and at(7000)[2] >= 16384
    assert 8192 <= at(6144)[2] < 16384 and at(6144)[3] == "all"
    said = Said()
    assert 0 < chosen(DENSE, machine(4096), said=said).profile.gpu_layers < 33
    assert "of its 33 layers fit on the GPU" in said.warnings[0]


def test_a_large_card_gets_many_slots_unless_it_is_shared_with_other_models():
    keys = ("parallel", "shared_context", "context", "cache_ram")
    assert values(DENSE, machine(H100), *keys) == (16, False, 16 * 16384, 0)
    in_router = chosen(DENSE, machine(H100), share=0.1)
    assert in_router.footprint.gpu_mib < 16_000 and in_router.assessment.arguments.slots <= 4


def test_an_agent_gets_64k_and_a_prompt_cache_that_holds_its_slot():
    choice = chosen(f"{DENSE} use=agent", machine(16384))
    assert explain.slot_context(choice) >= 65536 and not choice.profile.gpu_sampling
    assert choice.profile.cache_ram >= 2 * choice.assessment.estimate.parts["KV cache"][0] >> 21
    said = Said()
    short = chosen("deepseek-r1-7b model=qwen2-7b.gguf use=agent", machine(16384), said=said)
    assert explain.slot_context(short) >= 65536 and "For agents on this machine" in said.steps[1]


def test_the_models_own_head_drafts_only_with_everything_on_the_gpu():
    assert chosen(MOE, machine(49152)).profile.draft.type == "mtp"
    for spec, host in [(MOE, machine(12288)), (MOE, machine()), (DENSE, machine(49152))]:
        assert chosen(spec, host).profile.draft is None
    for refusal in ("draft=null", "experts=cpu", "extra_args=[--spec-type,none]"):
        assert chosen(f"{MOE} {refusal}", machine(49152)).profile.draft is None


def test_what_fills_up_in_use_is_kept_within_the_ram():
    said = Said()
    found = chosen("gemma3-12b.gguf", machine(24576, ram=8000), said=said).assessment
    growth = found.estimate.prompt_cache_mib + found.estimate.checkpoints_mib
    assert growth <= found.pools[-1].spare_mib and found.arguments.context_checkpoints >= 2
    assert said.warnings == []


@pytest.mark.parametrize(
    ("key", "value", "flag", "variable"),
    [
        ("context", 5000, "-c", "CTX_SIZE"),
        ("ubatch", 256, "-ub", "UBATCH"),
        ("batch", 1000, "--batch_size", "BATCH"),
        ("parallel", 3, "-np", "N_PARALLEL"),
        ("cache_type_k", "f32", "-ctk", "CACHE_TYPE_K"),
        ("gpu_layers", 30, "-ngl", "N_GPU_LAYERS"),
        ("experts", 39, "-ncmoe", "N_CPU_MOE"),
        ("load_mode", "mmap", "-lm", "LOAD_MODE"),
        ("cache_ram", 60_000, "-cram", "CACHE_RAM"),
        ("threads", 3, "-t", "THREADS"),
    ],
)
def test_what_the_user_set_is_never_changed_however_it_is_set(key, value, flag, variable):
    host = machine(8192)
    assert getattr(chosen(f"{MOE} {key}={value}", host).profile, key) == value
    for way in (f"extra_args=[{flag},{value}]", f"env.LLAMA_ARG_{variable}={value}"):
        choice = chosen(f"{MOE} {way}", host)
        assert key not in choice.values and "extra_args" in explain.settings(choice)[key].reason
        if key == "cache_type_k":  # unlike types would put attention on the CPU
            assert choice.profile.cache_type_v is None


def test_the_other_values_are_chosen_around_the_users():
    for key in (
        "expert_cache=2048",
        "override_tensors=[token_embd=CPU]",
        "extra_args=[-ot,attn_q=CPU]",
    ):
        found = chosen(f"{MOE} {key}", machine(12_000)).profile
        assert found.gpu_layers == "all" and 20 <= found.experts < 40
    assert chosen(f"{MOE} override_tensors=[exps=CPU]", machine(12_000)).profile.experts is None
    for spec in (f"{QWEN} ubatch=4096", f"{DENSE} extra_args=[-ub,4096]"):
        assert values(spec, machine(24576), "ubatch", "batch") == (4096, 4096)
    limited = chosen(f"{DENSE} extra_args=[--kv-unified-per-slot,8192]", machine(12_000))
    assert (limited.profile.gpu_layers, explain.slot_context(limited)) == ("all", 8192)
    assert chosen(f"{QWEN} use=agent context=16384", machine(12_000)).profile.parallel == 1


def test_cards_are_filled_by_what_is_free_and_keep_their_split():
    first = chosen(MOE, machine((24_000, 4000), 24_000))
    assert first.footprint.cpu_expert_layers <= 2
    first = chosen(MOE, machine(8000, 16_000))
    again = chosen(MOE, machine((8000, 100), 16_000), deployment(first, device=Device(count=2)))
    assert first.footprint.tensor_split and again.profile == first.profile


def test_a_context_is_set_where_llama_cpp_would_not_fit_one():
    unseen = choose_unseen(loaded("gemma4-e2b-fast use=agent"), Device(count=1), {}).profile
    assert (unseen.context, unseen.parallel, unseen.fit) == (65536, 1, False)
    split = chosen(f"{MOE} split_mode=tensor", machine(8000, 8000)).profile
    assert (split.context, split.experts) == (16384, "cpu")


def test_with_auto_off_nothing_is_chosen():
    for spec in (f"{MOE} auto=false", f"{DENSE} auto=false use=embeddings"):
        choice = chosen(spec, machine(12288))
        assert choice.values == {} and choice.profile == loaded(spec).profile


def test_a_built_in_keeps_its_values_where_they_fit_and_gives_way_where_not():
    assert chosen(QWEN, machine(8192)).values.keys() == {"threads"}
    camera = E2B.replace("gemma4-e2b ", "gemma4-e2b-fast ") + " mmproj=gemma4-e2b-mmproj.gguf"
    for host in (machine(4096), machine(H100), machine(7600, ram=7600, shared=True)):
        assert chosen(camera, host).values.keys() == {"threads"}
    said = Said()
    tight = chosen(QWEN, machine((H100, 6100)), said=said)
    assert tight.values.keys() == {"context", "threads"} and said.warnings == []
    assert f"context {tight.profile.context:,} in place of 143,360" in said.steps[1]
    assert chosen(f"{QWEN} context=143360", machine((H100, 6100))).profile.context == 143360
    for free in range(4000, 7000, 500):
        assert chosen(QWEN, machine((H100, free))).assessment.fits


def test_a_draft_that_gives_way_is_not_loaded():
    host = replace(machine(1900), driver="580.1")
    profile = loaded(f"{E2B} mmproj=null")
    profile = replace(profile, wishes=profile.wishes | {"draft"})  # as with its own files
    plan = export(profile, Settings(), "native", host=host)
    assert [weight.role for weight in plan.weights] == ["model"]
    assert "--model-draft" not in plan.flags


def test_a_model_with_no_estimate_is_left_to_fit_with_a_floor(tmp_path):
    path = shapes.write(tmp_path / "new.gguf", "qwen3-30b-a3b")
    with path.open("r+b") as file:
        start = file.read(4096)
        file.seek(0)
        file.write(start.replace(b"qwen3moe", b"other999"))
    found = chosen(f"{path} use=agent", machine(12288)).profile
    assert (found.fit_context, found.ubatch, found.load_mode) == (65536, 2048, "none")
    assert (found.context, found.gpu_layers, found.fit) == (None, None, None)
    asked = chosen(f"{DENSE} fit=true", machine(8192)).profile
    assert (asked.context, asked.fit_context) == (None, 16384)


@pytest.mark.parametrize(("pooling", "use"), [(1, "embeddings"), (3, "embeddings"), (4, "rerank")])
def test_the_header_tells_the_use_and_an_input_fits_in_a_batch(tmp_path, pooling, use):
    path = shapes.write(tmp_path / "e.gguf", "llama3-8b", layers=2, keys={"pooling_type": pooling})
    for more in ("", "context=4096", "context=4096 parallel=2", "ubatch=1024", "batch=256"):
        choice = chosen(f"{path} {more}", machine(24576))
        assert choice.profile.use == use
        assert choice.assessment.arguments.ubatch >= explain.slot_context(choice), more
    assert chosen(f"{path} context=300", machine(24576)).assessment.arguments.ubatch == 512
    assert chosen(f"{path} ubatch=700 parallel=1", machine(24576)).profile.context == 512
    assert chosen(f"{path} use=chat", machine(24576)).profile.generates


def test_what_a_build_lacks_is_not_chosen_for_it():
    choice = chosen(DENSE, machine(24576))
    assert choice.profile_for(dialect.ANY).gpu_sampling
    assert not choice.profile_for(dialect.for_ref("b10068")).gpu_sampling
    assert not chosen(MOE, machine(49152)).profile_for(dialect.for_ref("b7700")).draft


def test_a_choice_outlasts_changes_in_free_memory_but_not_in_use():
    first = chosen(DENSE, machine(12288))
    for running in (True, False):
        again = chosen(DENSE, machine((12288, 12100)), deployment(first, running=running))
        assert again.profile == first.profile
    stopped = deployment(first, running=False)
    assert chosen(DENSE, machine((12288, 9000)), stopped).profile.context < first.profile.context
    assert chosen(f"{DENSE} use=agent", machine(12288), stopped).profile.context >= 65536


def test_the_next_plan_allows_for_what_the_last_really_took(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    host = machine(12288)
    first = chosen(DENSE, host)
    gpu_errors.remember(host.gpus, first.footprint, first.footprint.gpu_mib + 700, whole=True)
    second = chosen(DENSE, host)
    assert second.footprint.correction_mib == 700 and second.profile.context < first.profile.context
    gpu_errors.remember(host.gpus, second.footprint, second.footprint.gpu_mib, whole=True)
    gpu_errors.remember(host.gpus, second.footprint, 50_000, whole=True)  # not an estimate's error
    assert gpu_errors.error_mib(host.gpus[0]) == 700
    assert gpu_errors.error_mib(replace(host.gpus[0], name="Other")) == 0
    next(tmp_path.rglob("gpu-memory.json")).write_text("{")
    assert chosen(DENSE, host).profile == first.profile


def test_only_experts_fill_a_card_beyond_the_margin():
    def spare(spec):
        return chosen(spec, machine((H100, 12_000))).assessment.pools[0].spare_mib

    fixed = f"{MOE} context=16k parallel=1 batch=4096 ubatch=4096 experts=auto"
    assert 300 <= spare(fixed) < 600 <= spare(f"{fixed} auto=false")
    assert 2000 <= spare(f"{MOE} experts_margin=2000") < 2500
    assert spare(DENSE) >= 600


def test_a_hybrids_slots_take_the_place_of_the_prompt_cache_for_chat_on_a_card():
    card = machine((H100, 24_000))
    assert values(MOE, card, "parallel", "cache_ram") == (3, 0)
    assert values(f"{MOE} use=agent", card, "cache_ram") != (0,)
    assert values(DENSE, card, "cache_ram") != (0,)


def test_each_step_down_takes_less_of_the_memory_that_ran_out():
    for spec in (MOE, DENSE, QWEN):
        first = chosen(spec, machine(12288))
        sizes = [smaller(first, on_gpu=True, share=n).footprint.gpu_mib for n in (1, 0.9, 0.75)]
        assert first.footprint.gpu_mib - 300 > sizes[0] > sizes[1] > sizes[2]
    assert smaller(chosen(MOE, machine(12288)), on_gpu=False, share=1).profile.load_mode is None


def test_efficiency_cores_get_no_thread(tmp_path):
    (tmp_path / "sys/devices/cpu_atom").mkdir(parents=True)
    (tmp_path / "sys/devices/cpu_atom/cpus").write_text("4-9,11\n")
    assert cpu.performance_cores(tmp_path, range(12)) == 5
    assert cpu.performance_cores(tmp_path, [4, 5]) == 2
    host = replace(machine(), cores=12, efficiency_cores=7)
    assert chosen(DENSE, host).profile.threads == 5


def test_plan_gives_each_setting_with_its_reason(cli, hollow):
    command = ("plan", hollow / DENSE, "--vram", "16G", "--use", "agent", "--set", "ubatch=256")
    found = cli.json(*command)["settings"]
    assert found["ubatch"] == {"value": 256, "reason": "set by the profile"}
    assert found["context"]["value"] >= 65536 and "agent" in found["context"]["reason"]
    assert found["context"]["reason"] in cli(*command).stdout


def test_a_start_that_runs_out_of_memory_steps_down_or_rolls_back(cli, monkeypatch):
    shape = lambda layers: shapes.dense("llama", 512, 256, 4, 4, 1000, 131072, layers=layers)  # noqa: E731
    monkeypatch.setitem(shapes.SHAPES, "long", shape)
    model = shapes.write(cli.folder / "long.gguf", "long", layers=24, filled=True)
    # Its 64k of context take 3 GiB, which the planner sees free and the server may not have.
    limited = f'#!/bin/sh\nulimit -v 2900000\nexec {llama.november()} "$@"\n'
    options = ["--server-bin", cli.script("server", limited), "--cpu", "--port", free_port()]
    keys = {"probes": [shapes.PROBE], "env": {"MALLOC_ARENA_MAX": 1}}
    old = cli.profile("old", model=faults.toy(), **keys)
    cli("up", old, *options)
    fixed = cli.profile("fixed", model=model, context=65536, parallel=1, auto=False, **keys)
    failed = cli.fails("up", fixed, *options)
    assert (failed["cause"], failed["restored"]) == ("host-oom", "old")
    assert "Trying again" not in cli.said
    served = cli.json("up", cli.profile("free", model=model, **keys), *options)
    assert "Context: 65,536" in cli.said and "Trying again with" in cli.said
    assert 16384 <= served["context"] < 65536
    assert cli.json("up", cli.folder / "free.yaml", *options)["context"] == served["context"]
    assert "Starting" not in cli.said
    assert cli.json("rollback")["profile"] == "old"
    routed = cli.json("router", cli.folder / "free.yaml", *options)
    assert "Trying again with" in cli.said and routed["context"] < 65536
