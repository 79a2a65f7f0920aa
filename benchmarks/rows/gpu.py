"""The rows that need a GPU. Their models have real shapes and random weights, written here."""

import os
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from rig import llama, shapes
from rig.cli import free_port, identity

from benchmarks import card
from benchmarks.stage import stop
from benchmarks.table import Row, by_turns, shown
from llamadeploy.report import human_size
from llamadeploy.server import samples
from llamadeploy.server.client import Client

# A shape, and its layers.
_MODELS = {
    "dense": ("llama3-8b", 32),
    "MoE": ("qwen3-30b-a3b", 24),
    "sliding-window": ("gemma3-12b", 30),
    "hybrid MoE": ("qwen3.6-35b-a3b", 12),
    "sliding-window MoE": ("gemma4-26b-a4b", 12),
    "small": ("qwen2-7b", 2),
}
_Q8 = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
_ESTIMATED = {
    "dense": {},
    "MoE": {},
    "sliding-window": {},
    "hybrid MoE": {"draft": {"type": "mtp"}, "experts": 6, "load_mode": "none", **_Q8},
    "sliding-window MoE": {"ubatch": 1024, **_Q8},
    "small": {"flash_attention": "off"},
}
# What fills over many requests is not part of the estimate.
_NO_GROWTH = {"cache_ram": 0, "context_checkpoints": 0}
_SMALL_CARD_MIB = 6 * 1024


class Site:
    """The first GPU or, in a rehearsal, the CPU."""

    def __init__(self, stage):
        self._stage, self.real = stage, not stage.options.no_gpu
        self.server = stage.options.cuda_bin if self.real else llama.november()
        self.device = ["--gpus", "0"] if self.real else ["--cpu"]

    def model(self, kind):
        """Its file, and words for the table."""
        name, layers = _MODELS[kind]
        path = self._write(self._stage.folder / f"{kind}.gguf", name, layers)
        size = human_size(path.stat().st_size)
        return path, f"Random weights in {name}'s shapes, {layers} layers, {size}."

    def whole(self, name):
        """A model with all of its layers. One that --scratch holds is not written again."""
        paths = [
            folder / f"{name}.gguf" for folder in (self._stage.folder.parent, self._stage.folder)
        ]
        return next(filter(Path.exists, paths), None) or self._write(paths[-1], name, None)

    def _write(self, path, name, layers):
        if not self.real:
            name, layers = "toy", 1
            shapes.SHAPES[name] = partial(shapes.dense, "llama", 512, 512, 4, 2, 2048, 4096)
        return shapes.write(path, name, layers=layers, filled=True)

    def profile(self, cli, name, model, context, **keys):
        sizes = {"context": context} if self.real else {"context": context // 32, "threads": 1}
        fixed = {"probes": [shapes.PROBE], "gpu_layers": "all", "parallel": 1, "auto": False}
        return cli.profile(name, model=model, **sizes, **fixed, **keys)

    def up(self, cli, profile):
        options = ["--server-bin", self.server, *self.device, "--port", free_port()]
        return cli.json("up", profile, *options)

    def free_mib(self):
        return card.free_mib() if self.real else 0


def first_answer(stage):
    site = Site(stage)
    model, words = site.model("small")
    # A short prompt would never reach cuBLAS.
    prompt = f"{samples.long_preamble(4096)} {shapes.PROBE['prompt']}"

    def start(server):
        port, began = free_port(), time.perf_counter()
        url, device = f"http://127.0.0.1:{port}", "CUDA0" if site.real else "none"
        flags = ["-m", model, "-c", 2048, "--device", device, "-ngl", 99, "-t", 1]
        command = [server, *flags, "--host", "127.0.0.1", "--port", port]
        process = stage.launch(command, os.environ | {"CUDA_CACHE_DISABLE": "1"})
        stage.await_server(process, url)
        body = {"prompt": prompt, "n_predict": 4, "temperature": 0}
        assert shapes.PROBE["expect"] in Client(url).post("/completion", body)["content"]
        took = time.perf_counter() - began
        stop(process)
        return took

    start(site.server)  # so that neither is the one to read CUDA's libraries from the disk
    unpinned = partial(start, stage.options.unpinned_bin or site.server)
    found = by_turns(stage.rounds(2), pinned=partial(start, site.server), unpinned=unpinned)
    sooner = [b / a for a, b in zip(found["pinned"], found["unpinned"], strict=True)]
    yield Row(
        "New server to first answer, pinned to this GPU",
        shown(found["pinned"], "s"),
        f"upstream's default arch list: {shown(found['unpinned'], 's')}",
        shown(sooner, "times sooner"),
        "≥ 20x",
        min(sooner) >= 20,
        f"A new process with the JIT cache off, as in a new container. {words}",
    )


def estimate(stage):
    site, cli = Site(stage), stage.cli("ours")
    for kind, keys in _ESTIMATED.items():
        model, words = site.model(kind)
        words += f" With {keys}." if keys else ""
        profile = site.profile(
            cli, "model", model, 32768, **_NO_GROWTH, **keys if site.real else {}
        )
        planned = cli.json("plan", profile, *site.device)["memory"]
        idle = site.free_mib()
        site.up(cli, profile)
        held = cli.json("verify", "--deep")["memory"]
        # By the card's free memory, which also counts what the driver holds for the process.
        used = {"gpu_mib": idle - site.free_mib(), "ram_mib": held["ram_mib"]}
        cli("down")
        model.unlink()
        for key, pool in (("gpu_mib", "GPU memory"), ("ram_mib", "RAM")):
            if used[key]:
                error = planned[key] - used[key]
                yield Row(
                    f"`plan`'s error in {pool}, {kind}",
                    f"{planned[key]} MiB",
                    f"measured: {used[key]} MiB",
                    f"{error:+} MiB ({error / used[key]:+.1%})",
                    "5% or 150 MiB",
                    abs(error) <= max(150, used[key] * 0.05),
                    f"With the context filled. {words}",
                )


def full_card(stage):
    site, cli = Site(stage), stage.cli("ours")
    model, words = site.model("MoE")
    first = site.profile(cli, "first", model, 16384, experts="auto")
    second = site.profile(cli, "second", model, 32768, experts="auto", ubatch=1024)
    method = f"All but {_SMALL_CARD_MIB} MiB of the card is held by a `cudaMalloc`. {words}"

    def row(measure, goal, met):
        on_cpu = (cli.state()["current"]["plan"]["footprint"] or {}).get("cpu_expert_layers")
        facts = f"{on_cpu} layers' experts on the CPU, {site.free_mib()} MiB free"
        return Row(measure, facts, "", goal if met else "it did not", goal, met, method)

    with card.leaving(_SMALL_CARD_MIB) if site.real else nullcontext():
        yield row("`up` on a small card", "serves", site.up(cli, first)["running"])
        switched = cli.json("switch", second)
        yield row("`switch` with it nearly full", "serves", switched["profile"] == "second")
        before = identity(cli, "native")
        cli("up", second)
        yield row("`up` again there", "restarts nothing", identity(cli, "native") == before)
        filled = cli.json("verify", "--deep")
        yield row("`verify --deep` there", "holds the context", filled["running"])
        cli("down")
