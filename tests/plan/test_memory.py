"""The memory planner, against llama.cpp's own figures and on machines that we describe."""

import re
import subprocess
import sys
from dataclasses import replace

import httpx
import pytest
from rig import llama, run, shapes
from rig.cli import free_port, wait_for
from rig.ggufs import tiny
from rig.planning import A2000, E2B, GEMMA, Q8, QWEN, Said, chosen, deployment, loaded, machine

from llamadeploy.deploy.local.prepare import memory
from llamadeploy.deploy.local.prepare.dry_run import export
from llamadeploy.deploy.memory_plan import plan_memory
from llamadeploy.errors import Failure
from llamadeploy.host.usage import Usage, usage_of
from llamadeploy.plan.dialect import ANY
from llamadeploy.plan.flags import write_flags
from llamadeploy.plan.memory.assess import assess
from llamadeploy.plan.memory.capacity import Capacity, Card, headroom, most_at_once
from llamadeploy.plan.memory.estimate import ModelSet
from llamadeploy.plan.memory.layout import RAM
from llamadeploy.plan.plan import Device, Footprint, Plan
from llamadeploy.profile.loader import load
from llamadeploy.report import SILENT
from llamadeploy.settings import Settings
from llamadeploy.weights import smollm, store
from llamadeploy.weights.check import check_file
from llamadeploy.weights.header import read_header

pytestmark = pytest.mark.usefixtures("among_the_shapes")


def assessed(spec, host):
    profile = loaded(spec).profile
    models = ModelSet.from_headers(store.headers(store.locate(profile.sources(), SILENT)))
    return assess(profile, models, memory.capacity(Device(count=len(host.gpus)), host))


def buffers(found, place):
    """What llama.cpp logs as buffers."""
    parts = found.estimate.parts
    return sum(parts[name][place] for name in parts.keys() - {"CUDA", "program"}) / 2**20


def fit(spec, host, old=None, said=SILENT, **options):
    """As a profile is taken with `auto: false`. test_auto.py has what the planner adds."""
    return chosen(f"{spec} auto=false", host, old, said, **options)


def flags(profile, gpus=1):
    files = {role: str(path) for role, path in profile.sources().items()}
    return write_flags(profile, ANY, files=files, alias="m", device=Device(count=gpus), cores=1)


@pytest.mark.parametrize(
    "spec",
    [
        "llama3-8b.gguf context=8k parallel=1",
        f"qwen2-7b.gguf context=10000 parallel=3 {Q8}",
        "qwen3-30b-a3b.gguf context=32k parallel=1 flash_attention=off",
        "gpt-oss-20b.gguf context=128k parallel=2",
        "gemma3-12b.gguf context=32k parallel=2 ubatch=1024 cache_type_k=q4_0",
        "gemma3-12b.gguf context=8k parallel=1 extra_args=[--swa-full]",
        f"gemma4-26b-a4b.gguf context=128k parallel=1 {Q8}",
        "gemma4-e2b.gguf context=128k parallel=1",
        "qwen3.5-4b.gguf context=32k parallel=4",
        "qwen3.6-35b-a3b.gguf context=64k parallel=1",
    ],
)
def test_weights_and_caches_are_those_of_llama_fit_params(spec):
    found = assessed(spec, machine())
    args = flags(found.profile, gpus=0)
    wanted = (
        "--model --ctx-size --parallel --ubatch-size --flash-attn --cache-type-k --cache-type-v"
    )
    pairs = [x for flag in wanted.split() if flag in args for x in args[args.index(flag) :][:2]]
    tool = [llama.november().with_name("llama-fit-params"), "--fit-print", "on", "--no-repack"]
    output = run(*tool, *pairs, *found.profile.extra_args)
    weights, caches = map(int, re.search(r"^Host (\d+) (\d+)", output, re.MULTILINE).groups())
    parts = {name: sizes[RAM] / 2**20 for name, sizes in found.estimate.parts.items()}
    assert parts["weights"] == pytest.approx(weights, abs=2)
    assert parts["KV cache"] + parts.get("recurrent state", 0) == pytest.approx(caches, abs=15)


# As llama-server logged them over a stand-in for its CUDA backend: in RAM, then on each GPU.
@pytest.mark.parametrize(
    ("spec", "cards", "logged"),
    [
        (f"llama3-8b.gguf context=64k ubatch=2048 {Q8}", [81000], [667, 9460]),
        ("llama3-8b.gguf context=16k flash_attention=off", [81000], [350, 7535]),
        ("llama3-8b.gguf context=32k gpu_layers=16", [81000], [4627, 4466]),
        ("llama3-8b.gguf context=32k extra_args=[-nkvo]", [81000], [4442, 4651]),
        ("llama3-8b.gguf context=32k", [12000, 24000], [492, 3110, 5986]),
        ("llama3-8b.gguf context=8k draft.type=simple draft.model=llama3-8b.gguf", [81000],
         [644, 11070]),
        ("qwen3-30b-a3b.gguf context=32k experts=20 ubatch=2048", [81000], [7334, 14141]),
        ("qwen3-30b-a3b.gguf context=32k override_tensors=[exps=CPU]", [81000], [16955, 4100]),
        ("qwen3-30b-a3b.gguf context=32k extra_args=[-ncmoe,20]", [12000] * 2, [7190, 3848, 10134]),
        ("qwen3.5-4b.gguf context=4k mmproj=qwen3.5-4b-mmproj.gguf image_max_tokens=256", [81000],
         [524, 3689]),
        (f"{QWEN} experts=cpu", [81000], [20451, 5368]),
        (f"{QWEN} experts=gpu", [81000], [1427, 24288]),
        (f"{QWEN} experts=cpu context=16k ubatch=512 parallel=2", [12000] * 2, [19579, 1729, 1535]),
        (f"{GEMMA} experts=cpu", [81000], [15219, 5627]),
        (f"{E2B} mmproj=null", [81000], [2414, 3097]),
    ],
)  # fmt: skip
def test_buffers_by_device(spec, cards, logged):
    found = assessed(f"{spec} fit=false", machine(*cards))
    assert [buffers(found, n) for n in (RAM, *range(len(cards)))] == pytest.approx(logged, abs=75)


# By the card's free memory, with the context filled; and resident once it had started.
@pytest.mark.parametrize(
    ("shape", "layers", "keys", "gpu_mib", "ram_mib"),
    [
        ("llama3-8b", 8, "context=16k", 2659, 742),
        ("llama3-8b", 8, f"context=32k ubatch=2048 {Q8}", 3173, 951),
        ("llama3-8b", 8, "context=8k flash_attention=off", 3177, 844),
        ("qwen3-30b-a3b", 8, "context=16k", 4187, 717),
        ("qwen3-30b-a3b", 8, "context=16k batch=4096 ubatch=4096", 4949, 941),
        ("qwen3-30b-a3b", 8, "context=16k experts=cpu ubatch=2048 load_mode=none", 1789, 3613),
        ("gpt-oss-20b", 4, "context=16k", 3195, 1171),
        ("gemma3-12b", 6, "context=16k parallel=4 ubatch=1024", 2875, 1331),
        ("qwen3.6-35b-a3b", 8, f"context=16k experts=cpu ubatch=1536 draft.n_max=1 {Q8}",
         2577, 5516),
    ],
)  # fmt: skip
def test_totals_are_those_measured_on_an_h100(tmp_path, shape, layers, keys, gpu_mib, ram_mib):
    path = shapes.write(tmp_path / "model.gguf", shape, layers=layers)
    found = assessed(f"{path} gpu_layers=all parallel=1 {keys}", machine(81559)).estimate
    assert (found.gpu_mib, found.ram_mib) == pytest.approx((gpu_mib, ram_mib), abs=150)


@pytest.mark.parametrize(
    ("shape", "layers", "keys", "gpu_mib"),
    [
        ("qwen3.6-35b-a3b", 8, "context=16k", 3483),
        ("qwen3.6-35b-a3b", 8, f"context=64k {Q8}", 4118),
        ("gemma4-26b-a4b", 6, "context=64k", 4960),
        ("glm4.7-flash", 6, "context=16k", 2703),
    ],
)
def test_experts_in_ram_with_a_large_batch_took_this_on_an_h100(
    tmp_path, shape, layers, keys, gpu_mib
):
    path = shapes.write(tmp_path / "model.gguf", shape, layers=layers)
    keys += f" gpu_layers=all parallel=1 batch=4096 ubatch=4096 experts={layers - 2}"
    assert -25 < assessed(f"{path} {keys}", machine(81559)).estimate.gpu_mib - gpu_mib < 100


def test_the_starter_is_planned_before_it_exists_as_it_ran_on_an_h100(models):
    room = memory.capacity(Device(count=1), machine(81559))
    for header in (smollm.header(), check_file(models.smollm)):
        found = assess(load("smollm").profile, ModelSet.from_headers({"model": [header]}), room)
        assert (buffers(found, RAM), buffers(found, 0)) == pytest.approx((37.3, 244.1), abs=1)
        assert found.estimate.gpu_mib == pytest.approx(834, abs=5)


def serve_and_measure(spec):
    """The answer to the shapes' probe, the resident MiB, and the estimate."""
    found, port = assessed(spec, machine()), free_port()
    command = [llama.november(), *flags(found.profile, gpus=0), "--port", str(port)]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):

        def ready():
            assert server.poll() is None
            try:
                return client.get("/health").is_success
            except httpx.TransportError:
                return False

        try:
            wait_for(ready, "the server")
            body = {"prompt": shapes.PROBE["prompt"], "n_predict": 2, "temperature": 0}
            answer = client.post("/completion", json=body).json()["content"]
            return answer, usage_of([server.pid], gpu=False).ram_mib, found.estimate.ram_mib
        finally:
            server.kill()


def test_the_real_server_holds_what_was_estimated(models):
    _, held, estimated = serve_and_measure(f"{models.smollm} context=8k")
    assert estimated == pytest.approx(held, abs=60)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3-8b", "qwen3-30b-a3b", "gemma3-12b", "qwen3.6-35b-a3b"])
def test_filled_shapes_answer_their_probe_in_the_estimated_memory(name, tmp_path):
    path = shapes.write(tmp_path / "m.gguf", name, layers=4, filled=True)
    answer, held, estimated = serve_and_measure(f"{path} context=8k ubatch=32 load_mode=none")
    path.unlink()
    assert answer == " Paris Paris"
    assert estimated == pytest.approx(held, abs=150)


@pytest.mark.parametrize(
    ("spec", "verdict"),
    [
        (QWEN, "tight"),
        (f"{QWEN} batch=5120 ubatch=2560", "refused"),  # both ran out of memory on that card
        (f"{QWEN} context=160k", "over"),
        (f"{QWEN} ubatch=512", "fits"),
        (f"{E2B} mmproj=null", "fits"),
        ("qwen3.5-4b model=qwen3.5-4b.gguf mmproj=qwen3.5-4b-mmproj.gguf", "fits"),
        ("deepseek-r1-7b model=qwen2-7b.gguf", "fits"),
    ],
)
def test_verdicts_on_an_a2000(spec, verdict):
    assert assessed(spec, machine(A2000)).verdict == verdict


@pytest.mark.parametrize(("spec", "ram"), [(QWEN, 23_000), (GEMMA, 19_000)])
def test_the_tuned_profiles_are_tried_at_their_floor_on_the_card_that_they_ran_on(spec, ram):
    said = Said()
    args = flags(fit(spec, machine(A2000, ram=ram), said=said).profile)
    assert "exps=CPU" in args and args[args.index("--fit") + 1] == "off"
    assert "Trying it" in said.warnings[0]


def test_experts_follow_the_card():
    placements = {}
    for mib in (8192, 12288, 24576, 49152):
        said = Said()
        fitted = fit(QWEN, machine(mib), said=said)
        placements[mib] = fitted.profile.experts
        assert said.warnings == [] and f"experts: {fitted.profile.experts}" in said.steps[1]
        assert fitted.footprint.gpu_mib <= mib - max(512, mib * 0.05)
    assert placements == {8192: 37, 12288: 29, 24576: 4, 49152: "gpu"}
    assert assessed(f"{QWEN} experts=3", machine(24576)).estimate.gpu_mib > 24576 * 0.95


def test_two_cards_are_filled_alike():
    found = assessed(QWEN, machine(12288, 12288))
    assert (found.profile.experts, found.profile.extra_args) == (5, ("--tensor-split", "24,18"))
    assert all(11_200 < pool.needed_mib <= 12288 - 300 for pool in found.pools[:2])
    own = assessed(f"{QWEN} extra_args=[-ts,1/1]", machine(12288, 12288)).profile
    assert own.extra_args == ("-ts", "1/1") and own.experts > 20


def test_what_the_user_set_is_never_changed():
    moe = "qwen3-30b-a3b.gguf context=8k"
    for spec in (f"{moe} experts=cpu", f"{moe} experts=30", "llama3-8b.gguf"):
        assert fit(spec, machine(24576)).profile == loaded(f"{spec} auto=false").profile
    assert fit(f"{moe} experts=auto", machine(8192)).profile.fit is False
    assert fit(f"{moe} experts=auto fit=true", machine(8192)).profile.fit is True
    assert fit("llama3-8b.gguf experts=auto", machine(8192)).profile.fit is None


def test_what_llama_cpp_would_shrink_is_not_refused():
    said = Said()
    fit("llama3-8b.gguf", machine(4096), said=said)
    assert "context to about 4096 tokens, and put only about 17 of 33 layers" in said.steps[1]
    assert assessed("llama3-8b.gguf", machine(ram=8192)).fits
    assert assessed("qwen3-30b-a3b.gguf context=8k", machine(6144, 6144)).fits
    floor = fit("qwen3.6-35b-a3b.gguf experts=auto", machine(A2000)).profile
    assert (floor.experts, floor.fit) == ("cpu", None)
    for fixed in ("fit=false", "context=0 gpu_layers=all", "extra_args=[-c,131072,-ngl,99]"):
        with pytest.raises(Failure, match="on Card"):
            fit(f"llama3-8b.gguf {fixed}", machine(8192))


@pytest.mark.parametrize(
    ("spec", "host", "cause", "first"),
    [
        (QWEN, machine(4096), "vram-oom", "context=32768"),
        (f"{QWEN} experts=gpu", machine(12288), "vram-oom", "experts=auto"),
        ("llama3-8b.gguf context=128k", machine(ram=12_000), "host-oom", "cache_type_k=q4_0"),
        ("llama3-8b.gguf context=32k", machine(8000, ram=8000, shared=True), "host-oom", "cache"),
    ],
)
def test_a_refusal_names_changes_that_do_fit_and_force_overrides_it(spec, host, cause, first):
    with pytest.raises(Failure) as caught:
        fit(spec, host)
    changes = re.findall(r"with ((?:--set [\w=]+ ?)+)", caught.value.fix)
    assert caught.value.cause == cause and changes[0].startswith(f"--set {first}")
    for change in changes:
        assert assessed(f"{spec} {change.replace('--set', '')}", host).fits
    said = Said()
    assert fit(spec, host, said=said, force=True).footprint
    assert caught.value.message in said.warnings[0]


def test_only_weights_that_can_be_dropped_may_outgrow_the_ram():
    spec, host, said = "qwen3-30b-a3b.gguf context=4k", machine(ram=8000), Said()
    fit(spec, host, said=said)
    assert "from disk" in said.warnings[0]
    with pytest.raises(Failure, match="of RAM") as caught:
        fit(f"{spec} load_mode=mlock", host)
    assert "smaller quant" in caught.value.fix


def test_caches_that_fill_later_only_warn():
    spec, host, said = "gemma3-12b.gguf context=8k", machine(24576, ram=8000), Said()
    fit(spec, host, said=said)
    (warning,) = said.warnings
    assert "can grow to 49,152 MiB" in warning  # 8192, and 32 checkpoints of 320 in 4 slots
    said = Said()
    fit(" ".join([spec, *re.findall(r"\w+=\d+", warning)]), host, said=said)
    assert said.warnings == []


def test_shared_memory_is_one_pool():
    found = assessed(QWEN, machine(32_000, ram=32_000, shared=True))
    (pool,) = found.pools
    assert found.profile.experts == "gpu"
    assert pool.needed_mib == found.estimate.gpu_mib + found.estimate.ram_mib


def test_a_placement_is_kept_until_its_basis_changes_or_it_no_longer_fits():
    first, said = fit(QWEN, machine(24576)), Said()
    assert fit(f"{QWEN} alias=x", machine((24576, 0), ram=10), deployment(first), said).footprint
    assert fit(QWEN, machine((24576, 0)), deployment(first), said).profile == first.profile
    assert said.warnings == said.steps == []
    stopped = deployment(first, running=False)
    assert fit(QWEN, machine((24576, 23500)), stopped).profile == first.profile
    assert fit(QWEN, machine((24576, 12288)), stopped).profile.experts == 29
    assert fit(f"{QWEN} context=8k", machine(24576), stopped).profile.experts == "gpu"


def test_an_export_places_experts_as_up_would_and_says_when_it_cannot():
    host, said = replace(machine(12288), driver="580.1"), Said()
    here = export(loaded(QWEN), Settings(), "native", host=host).flags
    assert here[here.index("--n-cpu-moe") + 1] == "28"
    elsewhere = export(loaded(QWEN), Settings(target="sm_89"), "native", said, host).flags
    assert "exps=CPU" in elsewhere and "experts=N" in said.warnings[0]


def test_a_switch_on_a_full_card_counts_the_old_servers_memory_as_free():
    old, full = fit(QWEN, machine(A2000)), machine((6138, 250))
    with pytest.raises(Failure):
        fit(GEMMA, full)
    for usage in (Usage(21_000, 20_000, 5580), Usage(21_000, 20_000, None), None):
        assert fit(GEMMA, full, deployment(old, usage=usage)).profile.experts == "cpu"
    busy = replace(machine((6138, 250), 8192), available_ram_mib=1000)
    on_first = deployment(old, device=Device(count=1, ids=("0",)), usage=Usage(9000, 700, 5000))
    room = memory.capacity(Device(count=2), busy, on_first)
    assert ([card.free_mib for card in room.cards], room.free_ram_mib) == ([5250, 8192], 1700)


def test_fitting_beside_and_together():
    def beside(host, footprint, flags=("--fit", "off")):
        plan = Plan.model_construct(footprint=footprint, device=Device(count=1), flags=flags)
        return memory.fits_beside(plan, host)

    small, large = Footprint(gpu_mib=2000, ram_mib=500), Footprint(gpu_mib=5000, ram_mib=500)
    assert beside(machine((8192, 2500)), small)
    assert not beside(machine((8192, 2500)), small, flags=())  # llama.cpp would shrink it
    assert not beside(machine((8192, 2500)), small, flags=("--fit", "off", "-fit", "on"))
    assert not beside(machine((8192, 2100)), small)
    assert not beside(machine((8192, None)), small)
    assert not beside(machine(8192, ram=520), small)
    assert not beside(machine(8192), None)
    room = Capacity((Card("Card", 8192, 8192),), 16_000, 16_000)
    assert headroom([small, large], room).gpu_mib == 1192
    assert most_at_once([small, small, small], room) == 3
    assert most_at_once([small, small, large], room) == 2
    assert most_at_once([small, large, large], room) == 1


def test_the_unknown_is_tried_at_the_floor_unless_its_weights_cannot_fit(tmp_path):
    future = {"/general.architecture": "future"}
    path, said = shapes.write(tmp_path / "m.gguf", "qwen3-30b-a3b", keys=future), Said()
    fitted = fit(f"qwen model={path}", machine(24576), said=said)
    assert (fitted.footprint, fitted.profile.experts) == (None, "cpu")
    assert "unknown" in said.warnings[0] and "`future`" in said.warnings[0]
    with pytest.raises(Failure, match=r"18\.5 GB"):
        fit(f"qwen model={path}", machine(4096, ram=8000))
    assert fit(f"qwen model={path}", machine(4096, ram=8000), force=True).footprint is None


@pytest.mark.parametrize(
    ("keys", "extra"),
    [
        ({"block_count": 2**31}, ""),
        ({"attention.head_count": "many"}, ""),
        ({"attention.head_count": [8, -1]}, ""),
        ({}, "extra_args=[-c,lots]"),
        ({}, "extra_args=[-ts,nan]"),
        ({}, "extra_args=[-sm,row]"),
        ({}, "override_tensors=['(=CPU']"),
    ],
)
def test_nonsense_is_unknown_and_no_crash(tmp_path, keys, extra):
    path = shapes.write(tmp_path / "m.gguf", "llama3-8b", layers=2, keys=keys)
    assert fit(f"{path} {extra}", machine(8192)).footprint is None


def test_shards_add_up_and_a_lost_draft_is_left_out(hollow):
    whole, profile = check_file(hollow / "gemma4-26b-a4b.gguf"), loaded(GEMMA).profile
    halves = [
        replace(whole, tensors=whole.tensors[:100]),
        replace(whole, tensors=whole.tensors[100:], metadata={}),
    ]
    room = memory.capacity(Device(count=1), machine(8192))
    split = assess(profile, ModelSet.from_headers({"model": halves}), room)
    assert split.estimate == assessed(f"{GEMMA} draft=null", machine(8192)).estimate


def test_another_machine_is_described_by_its_options():
    def room(vram=(), ram=None, host=None, **options):
        found = plan_memory(
            loaded(QWEN), Settings(**options), vram_mib=vram, ram_mib=ram, host=host or machine()
        )
        sizes = [card.free_mib for card in found.capacity.cards]
        return sizes, found.capacity.free_ram_mib, found.capacity.shared, found.fits

    assert room([6144], 32768) == ([6144], 32768, False, True)
    assert room([12288], gpus="0,1") == ([12288, 12288], 0, False, True)
    assert room(ram=8192, target="sm_87") == ([8192], 8192, True, False)
    assert room(target="sm_90") == ([0], 0, False, None)
    assert room(ram=8192) == ([], 8192, False, False)
    assert room(host=machine((8192, 600))) == ([600], 64_000, False, False)


def test_plan_reads_a_remote_model_by_its_header_alone(cli, hub, tmp_path):
    model = shapes.write(tmp_path / "remote.gguf", "qwen3.6-35b-a3b", tokenizer=True)
    assert model.stat().st_size > 22e9
    hub.publish("owner/big", {"m.gguf": model, "again.gguf": model, "page.gguf": b"<html>"})
    hub.token = cli.env["HF_TOKEN"] = "hf_secret"
    plan = ["plan", "qwen", "--set", "model=hf://owner/big/m.gguf", "--ram", "32GiB", "--vram"]
    report = cli.json(*plan, "6G")
    assert report["fits"] is True
    assert report["memory"]["gpu_mib"] == pytest.approx(5666, abs=50)
    assert report["memory"]["ram_mib"] == pytest.approx(21_042, abs=50)
    assert 14e6 < hub.sent < 20e6 and not list(cli.folder.glob("hf/hub/*/blobs/*"))
    hub.sent = 0
    text = cli(*plan, "4096", "--set", "auto=false").stdout
    assert re.search(r"KV cache +1,488 +[█#]+", text) and "--set context=32768" in text
    assert "does not fit" in text and hub.sent == 0
    hub.ignores_ranges = True
    hub.publish("owner/other", {"m.gguf": model})
    assert cli.json("plan", "hf://owner/other/m.gguf", "--vram", "48G")["fits"] is True
    assert hub.sent < 64e6  # the header, and what the sockets had buffered
    assert cli.fails("plan", "hf://owner/big/page.gguf")["cause"] == "model-corrupt"


def test_plan_says_unknown_and_refuses_bad_sizes(cli):
    (cli.folder / "m.gguf").write_bytes(tiny("future"))
    report = cli.json("plan", "m.gguf", "--cpu")
    assert (report["fits"], report["verdict"], report["memory"]["ram_mib"]) == (
        None,
        "unknown",
        None,
    )
    assert "not a size" in cli.fails("plan", "m.gguf", "--vram", "6Q", code=2)["message"]


def test_a_header_is_parsed_once_and_a_bad_cache_is_harmless(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = shapes.write(tmp_path / "m.gguf", "gemma4-e2b", keys={"odd": float("inf")})
    with path.open("rb") as file:
        parsed = read_header(file)
    assert check_file(path) == parsed
    script = (
        "import sys, pathlib, llamadeploy.deploy.local.backend;"
        "import llamadeploy.weights.check as c;"
        "h = c.check_file(pathlib.Path(sys.argv[1]));"
        "print(sorted(h.metadata.items()), h.tensors, {'gguf', 'numpy'} & set(sys.modules))"
    )
    same = f"{sorted(parsed.metadata.items())} {parsed.tensors}"
    assert run(sys.executable, "-c", script, path) == f"{same} set()\n"
    (entry,) = tmp_path.glob("cache/llamadeploy/headers/*")
    entry.write_text(entry.read_text()[:100])
    assert run(sys.executable, "-c", script, path).startswith(same)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # no folder can be made there
    assert check_file(path) == parsed
    shapes.write(path, "llama3-8b")
    assert check_file(path).architecture == "llama"
