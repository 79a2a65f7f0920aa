"""Measure llamadeploy beside its peers, and print a Markdown table. It needs a quiet machine."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from rig import CACHE

from benchmarks.rows import downloads, fresh, gateway, generation, gpu, startup, untuned
from benchmarks.stage import Stage, say
from benchmarks.table import HEAD, machine, write
from llamadeploy.host.detect import detect

CPU_ROWS = {
    "overhead": generation.against_bare,
    "cpu": generation.against_peers,
    "fresh": fresh.first_up,
    "up": startup.warm_up,
    "cli": startup.commands,
    "plan": downloads.plan,
    "pull": downloads.pull,
    "gap": gateway.gap,
    "latency": gateway.latency,
}
GPU_ROWS = {
    "moe": untuned.moe,
    "mla": untuned.mla,
    "dense": untuned.dense,
    "held-out": untuned.held_out,
    "first-up": untuned.first_up,
    "step-down": untuned.step_down,
    "arch": gpu.first_answer,
    "estimate": gpu.estimate,
    "full-card": gpu.full_card,
}
ROWS = CPU_ROWS | GPU_ROWS


def parse():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    add, file = parser.add_argument, lambda text: Path(text).absolute()
    add(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"On the CPU: {', '.join(CPU_ROWS)}. On a GPU: {', '.join(GPU_ROWS)}. "
        "Default: the latter with --cuda-bin, else the former.",
    )
    add("--quick", action="store_true", help="A short form, to see that it works.")
    add("--cuda-bin", type=file, metavar="PATH", help="A llama-server pinned to this GPU.")
    add("--unpinned-bin", type=file, metavar="PATH", help="One with upstream's default arch list.")
    add(
        "--no-gpu", action="store_true", help="Rehearse the GPU's rows on the CPU, with toy models."
    )
    add("--scratch", type=file, metavar="DIR", help="For the GPU's models, of up to 28 GB.")
    options = parser.parse_args()
    options.rows = options.rows or list(GPU_ROWS if options.cuda_bin else CPU_ROWS)
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    for program in filter(None, [options.cuda_bin, options.unpinned_bin]):
        if not (program.is_file() and os.access(program, os.X_OK)):
            parser.error(f"{program} is not a program")
    if options.scratch and not options.scratch.is_dir():
        parser.error(f"{options.scratch} is not a folder")
    if GPU_ROWS.keys() & options.rows and not options.no_gpu:
        if not (options.cuda_bin and detect().gpus):
            parser.error("these rows need an NVIDIA GPU and --cuda-bin, or else --no-gpu")
        if "arch" in options.rows and not options.unpinned_bin:
            parser.error("the row `arch` needs --unpinned-bin")
    return options


def main():
    options, failed = parse(), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    CACHE.mkdir(parents=True, exist_ok=True)  # not /tmp, which may be RAM
    write(f"{machine(options)}\n\n{HEAD}")
    for name in options.rows:
        start = time.monotonic()
        say(f"{name}: starting")
        try:
            with (
                tempfile.TemporaryDirectory(
                    prefix="bench-", dir=options.scratch or CACHE
                ) as folder,
                Stage(Path(folder), options) as stage,
            ):
                for row in ROWS[name](stage):
                    write(row)
        except Exception:  # the other rows are still worth having
            traceback.print_exc()
            failed.append(name)
        say(f"{name}: took {time.monotonic() - start:.0f} s")
    return f"These rows failed: {', '.join(failed)}" if failed else 0


try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
