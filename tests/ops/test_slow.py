"""Why a server is slow: on both real builds, and on stand-ins for what only a GPU shows."""

import mmap
import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import httpx
import pynvml
import pytest
from rig import cuda, hosts, llama, run, shapes
from rig.faults import Stage

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.host.cpu import cpu_flags
from llamadeploy.host.facts import Host
from llamadeploy.host.fatbin import machine_code_in, machine_code_of
from llamadeploy.host.usage import Paging, Usage
from llamadeploy.ops.bench.slow import in_machine, in_requests, in_start
from llamadeploy.ops.bench.slow.in_machine import Moment
from llamadeploy.ops.bench.slow.look import Look
from llamadeploy.plan.plan import Device, Endpoint, Plan, Server
from llamadeploy.server import log as server_log
from llamadeploy.server.requests_log import Request

BUILDS = [
    llama.november,
    pytest.param(llama.b9222, marks=pytest.mark.slow),
    pytest.param(None, marks=[pytest.mark.slow, pytest.mark.engine], id="image"),
]
PLAN = Plan(
    name="default",
    profile="model",
    server=Server(runtime="native", location="llama-server"),
    device=Device(target="sm_90", count=1),
    endpoint=Endpoint(bind="127.0.0.1", port=1),
    weights=(),
    flags=(),
)


def kinds(findings):
    return [finding.kind for finding in findings]


def seen_by_doctor(cli):
    """But for the older build's vector instructions, which have a test of their own."""
    checks = [check for check in cli.json("doctor")["checks"] if check["name"].startswith("speed")]
    assert checks and all(check["fix"] or check["status"] == "ok" for check in checks)
    found = {check["name"].removeprefix("speed: "): check for check in checks if check["fix"]}
    found.pop("vector-instructions", None)
    return found


def toy(cli, monkeypatch, name="toy", shape=None):
    dense = partial(shapes.dense, "llama", 512, 256, 4, 1, 1000, 4096, layers=1)
    monkeypatch.setitem(shapes.SHAPES, name, shape or dense)
    return shapes.write(cli.folder / f"{name}.gguf", name, filled=True)


def stage_on(cli, build, **keys):
    """With no build, the newer one under Docker."""
    stage = Stage(cli, "native" if build else "docker")
    stage.old = stage.profile("old", **keys)
    if build:
        stage.options[1] = build()
    return stage


def converse(url, *, changes_at=None, **more):
    """Six growing prompts. A counter in them, if any, is at that token."""
    tokens = random.Random(0).choices(range(300, 900), k=1000)
    for turn in range(6):
        prompt = tokens[: 600 + 60 * turn]
        if changes_at is not None:
            prompt[changes_at] = 200 + turn
        body = {"prompt": prompt, "n_predict": 2, "temperature": 0, **more}
        httpx.post(f"{url}/completion", json=body, timeout=120, trust_env=False).raise_for_status()


@pytest.mark.parametrize("build", BUILDS)
def test_a_conversation_that_misses_the_cache(cli, monkeypatch, build):
    stage = stage_on(cli, build, model=toy(cli, monkeypatch), context=2048)
    stage.up()
    converse(stage.url)
    assert seen_by_doctor(cli) == {}
    converse(stage.url, changes_at=5)
    assert "to 900 tokens" in seen_by_doctor(cli)["cache-misses"]["detail"]
    shown = cli("bench", "--runs", 1, "--tokens", 4).stdout  # whose own prompts are long too
    assert "kept missing: 99% of them" in shown and "checkpoint" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("build", [llama.november, llama.b9222])
def test_a_hybrid_model_in_a_router_that_cannot_go_back(cli, monkeypatch, build):
    hybrid = toy(cli, monkeypatch, "hybrid", partial(shapes.qwen35, 256, 4, layers=4))
    stage = stage_on(cli, build, model=hybrid, context=2048, context_checkpoints=0)
    cli("router", stage.old, stage.new, *stage.options)
    converse(stage.url, changes_at=590, model="old")
    found = seen_by_doctor(cli)["cache-misses"]
    assert found["detail"].startswith("old: ") and "`context_checkpoints`" in found["fix"]
    other = cli.json("bench", "--model", "new", "--runs", 1, "--tokens", 4, "--prompt-tokens", 64)
    assert "cache-misses" not in [finding["kind"] for finding in other["findings"]]


def test_unrelated_prompts_seldom_pass_for_a_conversation():
    def fires(seed):
        lengths = random.Random(seed).choices(range(2000, 4000), k=10)
        return any(in_requests.cache_misses([Request(n, n - 20, 100) for n in lengths]))

    assert sum(map(fires, range(2000))) <= 6  # 1 in 720 would be 3
    assert not any(in_requests.cache_misses([Request(2000, 2000, 0)] * 10))  # as bench's are


@pytest.mark.slow
@pytest.mark.parametrize("build", [llama.november, llama.b9222])
@pytest.mark.parametrize("agrees", [False, True])
def test_a_draft_that_is_rejected_and_one_that_is_not(cli, monkeypatch, build, agrees):
    model = toy(cli, monkeypatch)
    monkeypatch.setattr(shapes, "_ANSWER", shapes._ANSWER + (not agrees))
    draft = {"type": "simple", "model": toy(cli, monkeypatch, "draft"), "n_max": 8, "p_min": 0}
    stage = stage_on(cli, build, model=model, draft=draft, context=1024, extra_args=["-td", "1"])
    stage.up()
    expected = [] if agrees else ["draft-rejected"]
    by_url = cli.json("bench", "--url", stage.url, "--runs", 4, "--prompt-tokens", 64)
    assert by_url["draft_acceptance"] == agrees
    assert [finding["kind"] for finding in by_url["findings"]] == expected
    assert list(seen_by_doctor(cli)) == expected


@pytest.mark.parametrize(
    ("generated", "drafted", "accepted", "fires"),
    [
        (1000, 2000, 300, True),
        (1000, 1200, 600, False),
        (100, 200, 30, False),  # too few to tell
        (10_000, 2000, 300, False),  # an n-gram draft, which seldom guesses
    ],
)
def test_when_a_draft_counts_as_rejected(generated, drafted, accepted, fires):
    request = Request(generated=generated, drafted=drafted, accepted=accepted)
    assert any(in_requests.rejected_draft([request])) == fires


@pytest.mark.skipif("avx2" not in cpu_flags(), reason="The older build would lack nothing here.")
def test_the_older_build_leaves_vector_instructions_unused(cli):
    stage = stage_on(cli, llama.b9222)
    stage.up()
    deployment = LocalDeployment("default")
    plan = deployment.read().serving.plan
    (finding,) = Look(deployment, plan, Host(cpu_flags=cpu_flags())).in_log()
    assert "AVX2" in finding.message and "build --native --runtime native" in finding.fix
    # Its BLAS back end splits a prompt's graph, and leaves a token's whole.
    log = "offloaded 2/2 layers to GPU\n" + "\n".join(deployment.runtime_of(plan).log())
    assert re.search(r"graph splits = \d\d+ \(with", log) and server_log.graph_splits(log) == 1


def gpu_log(layers="41/41", in_ram=400, cache="CUDA0", splits="2", more=""):
    """A start on a GPU, after a fitting pass that had every expert in RAM."""
    return f"""system_info: n_threads = 8 | CUDA : ARCHS = 860,900 | FA_QUANTS = f16-f16 | CPU : SSE3 = 1 |
load_tensors: offloaded 41/41 layers to GPU
sched_reserve: graph: nodes = 939, splits = 82, input objects = 4, input tensors = 9
load_tensors: offloaded {layers} layers to GPU
load_tensors:   CPU_Mapped model buffer size = {in_ram:8.2f} MiB
load_tensors:        CUDA0 model buffer size =  5000.00 MiB
llama_kv_cache: {cache:>10} KV buffer size =    90.00 MiB
sched_reserve: graph (pp bs=512, tg bs=1): nodes = 939 / 939, splits = 122 / {splits}, input objects = 4 / 4
{more}"""  # noqa: E501


CONVERTS = "no FlashAttention vector kernel compiled for K/V types"


@pytest.mark.parametrize(
    ("log", "flags", "expected"),
    [
        ({}, "", []),
        ({"in_ram": 15_000, "splits": 82}, "", ["vector-instructions"]),  # experts in RAM
        ({"in_ram": 2000, "splits": 82}, "-ot ffn_down_exps=CPU", []),
        ({"layers": "30/41", "splits": 3}, "", ["layers-on-cpu", "vector-instructions"]),
        ({"cache": "CPU", "splits": 82}, "-nkvo", ["attention-on-cpu"]),
        ({"splits": 82}, "", ["attention-on-cpu"]),
        ({}, "-ctk iq4_nl -ctv iq4_nl", ["attention-on-cpu"]),
        ({"more": CONVERTS}, "-ctk q5_1 -ctv q5_1", ["cache-converted"]),
    ],
)
def test_what_the_start_on_a_gpu_shows(log, flags, expected):
    plan, text = PLAN.model_copy(update={"flags": tuple(flags.split())}), gpu_log(**log)
    found = [
        *in_start.placement(plan, text),
        *in_start.vector_instructions(plan, text, Host(cpu_flags={"avx2"})),
    ]
    assert kinds(found) == expected


def test_only_the_latest_start_on_the_plans_own_gpus_counts(tmp_path):
    def seen(ids):
        plan = PLAN.model_copy(update={"device": Device(count=1, ids=ids)})
        return kinds(Look(deployment, plan, hosts.host(tmp_path, "mixed")).in_log())

    lines = (gpu_log(cache="CPU", more=CONVERTS) + "\n" + gpu_log()).splitlines()
    runtime = SimpleNamespace(log=lambda: lines, pids=lambda: [os.getpid()])
    deployment = SimpleNamespace(runtime_of=lambda plan: runtime)
    assert (seen(("0",)), seen(("1",))) == ([], ["ptx-compiled"])


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("src/llama-model.cpp", "offloaded %d/%d layers to GPU"),
        ("src/llama-kv-cache.cpp", "%10s KV buffer size = "),
        ("src/llama-context.cpp", "graph%s: nodes = %s, splits = %s,"),
        ("src/llama-context.cpp", 'format("%d / %d", v_pp, v_tg)'),
        ("ggml/src/ggml-cuda/fattn.cu", CONVERTS),
        ("ggml/src/ggml-cuda/ggml-cuda.cu", '"ARCHS", STRINGIFY(__CUDA_ARCH_LIST__)'),
    ],
)
def test_those_lines_are_in_the_source(file, words):
    assert words in (llama.source() / file).read_text()


@pytest.mark.parametrize(
    ("machine", "archs", "fires"),
    [
        ("8 h100", {90}, False),
        ("8 h100", {86, 89}, True),
        ("8 h100", set(), True),
        ("8 h100", None, False),
        ("a2000 on 580", {80}, False),
        ("mixed", {86}, True),
        ("orin on jetpack 6", {86}, True),
    ],
)
def test_which_gpus_must_compile_ptx(tmp_path, machine, archs, fires):
    host = hosts.host(tmp_path, machine)
    assert any(in_start.ptx(PLAN, archs, host.gpus, host)) == fires
    assert server_log.cuda_archs(gpu_log()) == {86, 90}


@pytest.mark.parametrize(
    ("version", "compress"),
    [
        ("13.0", "--compress-mode=size"),
        pytest.param("12.4", "-Xfatbin=-compress-all", marks=pytest.mark.slow),
    ],
)
def test_machine_code_is_told_from_ptx_as_cuobjdump_does(tmp_path, version, compress):
    (tmp_path / "kernel.cu").write_text("__global__ void fill(int *to) { *to = 1; }")
    library, env = tmp_path / "libggml-cuda.so.0", cuda.environment(version)
    code = ["-gencode=arch=compute_86,code=sm_86", "-gencode=arch=compute_90,code=compute_90"]
    shared = ["-shared", "-Xcompiler=-fPIC", "-o", library, tmp_path / "kernel.cu"]
    run("nvcc", *code, compress, *shared, env=env)
    listed = re.findall(r"sm_(\d+)\.cubin", run("cuobjdump", "--list-elf", library, env=env))
    assert machine_code_in(library) == set(map(int, listed)) == {86}

    loads = f"import ctypes; ctypes.CDLL({str(library)!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", loads], **pipes) as process:
        process.stdout.readline()
        assert machine_code_of(process.pid) == {86}
        process.communicate(b"\n")
    assert machine_code_of(process.pid) is machine_code_of(os.getpid()) is None


@pytest.mark.parametrize(
    ("reasons", "mhz", "limit", "says"),
    [
        ([0x20] * 3, 900, 700, "too hot"),
        ([0x48] * 3, 400, 700, "too hot"),
        ([0x88] * 3, 400, 700, "power supply"),
        ([0x4] * 3, 900, 200, "power limit"),
        ([0x4] * 3, 1200, 700, None),  # a card under load, at its own limit
        ([0x4] * 3, 1700, 500, None),  # a lower limit that costs little
        ([0x21] * 3, 345, 700, None),  # idle
        ([0x8] * 3, 900, 700, None),  # its clock is changing
        ([0, 0x20, 0], 900, 700, None),
    ],
)
def test_a_throttled_gpu(tmp_path, monkeypatch, reasons, mhz, limit, says):
    """With the bits and the units of nvml.h."""
    answers = iter(reasons)
    calls = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetComputeRunningProcesses": lambda handle: [],
        "DeviceGetClockInfo": lambda handle, clock: mhz,
        "DeviceGetMaxClockInfo": lambda handle, clock: 1980,
        "DeviceGetCurrentClocksEventReasons": lambda handle: next(answers),
        "DeviceGetEnforcedPowerLimit": lambda handle: limit * 1000,
        "DeviceGetPowerManagementDefaultLimit": lambda handle: 700_000,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    moments = [Moment.of([], gpu=True) for _ in reasons]
    found = list(in_machine.throttling(moments, hosts.host(tmp_path, "8 h100").gpus))
    assert [says in finding.message for finding in found] == [True] * bool(says)


@pytest.mark.parametrize(
    ("modes", "status", "fix"),
    [
        ("15W 25W MAXN_SUPER 7W", "pmode:0000", "nvpmodel -m 1"),
        ("15W 25W MAXN_SUPER 7W", "pmode:0001", None),
        ("15W 25W MAXN_SUPER 7W", "pmode:0002", None),
        ("MAXN MODE_15W MODE_30W MODE_50W", "pmode:0002 fmode:quiet", "nvpmodel -m 3"),
        ("15W 7W", "pmode:0000", None),
        ("15W 7W", "", None),
        ("", "pmode:0001", None),
    ],
)
def test_a_jetsons_power_mode(tmp_path, modes, status, fix):
    listed = (f"< POWER_MODEL ID={n} NAME={name} >\n" for n, name in enumerate(modes.split()))
    comment = "# < POWER_MODEL ID=9 NAME=99W >\n"
    files = {"etc/nvpmodel.conf": comment + "".join(listed), "var/lib/nvpmodel/status": status}
    found = in_machine.low_power_mode(hosts.lay_out(tmp_path, files))
    assert [finding.fix.endswith(fix) for finding in found] == [True] * bool(fix)


def test_memory_that_is_swapped_out():
    def fires(ram_mib, swapped_mib):
        moment = Moment(0, Usage(ram_mib, 0, None), Paging(swapped_mib, 0), {})
        return any(in_machine.swapping([moment, replace(moment, at=1)]))

    assert fires(4000, 3000) and not fires(4000, 300) and not fires(100, 100)


def test_a_mapped_file_that_keeps_being_read_from_the_disk(tmp_path):
    def moments(evict):
        for _ in range(4):
            if evict:
                mapped.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert len(mapped[:: mmap.PAGESIZE]) == 256
            moment = Moment.of([os.getpid()], gpu=False)
            yield replace(moment, at=next(seconds))

    seconds = iter(range(8))
    with (tmp_path / "weights").open("w+b") as file:
        file.write(os.urandom(256 * mmap.PAGESIZE))
        file.flush()
        os.fsync(file.fileno())
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            mapped.madvise(mmap.MADV_RANDOM)
            assert kinds(in_machine.swapping(list(moments(evict=False)))) == []
            if "tmpfs" in run("stat", "--file-system", "--format=%T", tmp_path):
                pytest.skip("The temporary folder is in RAM.")
            assert kinds(in_machine.swapping(list(moments(evict=True)))) == ["swapping"]
