"""`up` with nothing set, against a command tuned by hand and against llama-server's own --fit."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import median

import httpx
from rig import shapes
from rig.cli import free_port

from benchmarks import card
from benchmarks.rows.gpu import Site
from benchmarks.stage import say, stop
from benchmarks.table import Row, by_turns, ratio_row, seconds, shown

MOE, MLA, DENSE, HELD_OUT = "qwen3.6-35b-a3b", "glm4.7-flash", "llama3-8b", "gpt-oss-20b"
_PROMPT, _ANSWER = 8192, 256
_FIRST_WORD = 260  # the tokens before it are bytes, and the one that these models always answer
_PATIENCE = 6  # a bare server is given up on after this many times our time

# What the search in docs/performance.md left standing. `--n-cpu-moe` starts from the number given,
# and rises until the server survives a request, so the card ends up fuller than we would leave it.
_COMMON = "-ngl 99 -fit off -fa on --backend-sampling --cache-ram 0"
_IN_RAM = "-np 1 -c 16384 --load-mode none"


@dataclass(frozen=True)
class Case:
    shape: str
    free_mib: int | None
    by_hand: tuple[tuple[str, int], ...]  # flags, and the fewest layers' experts to leave in RAM
    bare_goal: float = 1 / 1.03
    clients: tuple[int, ...] = (1,)


_MOE = (
    Case(MOE, 12_000, ((f"{_IN_RAM} -b 4096 -ub 4096", 23),), bare_goal=5),
    Case(MOE, 6100, ((f"{_IN_RAM} -b 4096 -ub 4096", 36),)),
    Case(MOE, 24_000, (("-np 1 -c 16384 -ub 2048", 0),)),
)
_MLA = (Case(MLA, 12_000, ((f"{_IN_RAM} -b 4096 -ub 4096", 23),)),)
_DENSE = (Case(DENSE, None, (("-np 16 -c 147456 -ub 1024", 0),), clients=(1, 16)),)
# No rule was fitted to this shape, so its search is made here.
_SEARCH = tuple((f"{_IN_RAM} -b {n} -ub {n}", at) for n, at in ((1024, 11), (2048, 12), (4096, 13)))
_HELD_OUT = (Case(HELD_OUT, 8000, _SEARCH),)


class _Contest:
    def __init__(self, stage, case):
        self.stage, self.case, self.site = stage, case, Site(stage)
        self.model = self.site.whole(case.shape)
        self.processes = []

    def rows(self):
        """Each server starts and warms up with only the case's memory free, and then stays."""
        cli = self.stage.cli(f"{self.case.shape}-{self.case.free_mib}")
        with _leaving(self.site, self.case.free_mib):
            ours = self.site.up(cli, cli.profile("ours", model=self.model, probes=[shapes.PROBE]))
            limit = self.request(ours["url"]) * _PATIENCE
        say(f"ours: {cli.state()['current']['plan']['footprint']}")
        _, flags, by_hand = min(self.tuned(*each) for each in self.case.by_hand)
        urls = {"ours": ours["url"], "hand": by_hand}
        with _leaving(self.site, self.case.free_mib):
            # Else --fit may cut the context to 4096, which would refuse the request.
            bare, process = self.start(f"--fit-ctx {_PROMPT + 1024}")
            try:
                self.request(bare, limit if self.site.real else 600)
                urls["bare"] = bare
            except httpx.TimeoutException:
                stop(process)
        for clients in self.case.clients:
            timers = {name: partial(self.requests, url, clients) for name, url in urls.items()}
            found = by_turns(self.stage.rounds(4 if clients == 1 else 2), **timers)
            yield from self.compared(found, clients, flags, limit)
        cli("down")
        for process in self.processes:
            stop(process)

    def compared(self, found, clients, flags, limit):
        case, ours = self.case, found["ours"]
        room = f"{case.free_mib} MiB free" if case.free_mib else "the whole card"
        measure = f"{case.shape}, {room}, {clients} at once"
        method = f"Random weights, {_PROMPT} + {_ANSWER} tokens. By hand: `{flags}`."
        yield ratio_row(measure, ours, "by hand", found["hand"], "s", method, at_most=1.05)
        goal = round(1 / case.bare_goal, 2)
        if "bare" in found:
            yield ratio_row(measure, ours, "bare", found["bare"], "s", "", at_most=goal)
        else:
            ratio, against = median(ours) / limit, f"bare: not done after {limit:.0f} s"
            yield Row(
                measure,
                shown(ours, "s"),
                against,
                f"< {ratio:.2f}x",
                f"≤ {goal}x",
                ratio <= goal,
                "",
            )

    def tuned(self, flags, fewest):
        """The time, flags and URL of the fullest server with these flags that works."""
        for layers in range(fewest, fewest + 4):
            whole = f"{_COMMON} {flags}" + (f" --n-cpu-moe {layers}" if layers else "")
            with _leaving(self.site, self.case.free_mib):
                try:
                    url, _ = self.start(whole)
                    took = self.request(url)
                except (AssertionError, httpx.HTTPError):
                    stop(self.processes.pop())
                    say(f"too full: {whole}")
                    continue
            # The first request pays for warming up, which would blur a comparison.
            took = self.request(url) if len(self.case.by_hand) > 1 else took
            say(f"{took:.2f} s: {whole}")
            return took, whole, url
        raise RuntimeError(f"No server with {flags} worked.")

    def start(self, flags):
        port = free_port()
        url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", port]
        process = self.stage.launch([self.site.server, "-m", self.model, *address, *flags.split()])
        self.processes.append(process)
        self.stage.await_server(process, url)
        return url, process

    def requests(self, url, clients):
        with ThreadPoolExecutor(clients) as pool:
            return seconds(lambda: list(pool.map(self.request, [url] * clients)))

    def request(self, url, timeout=600):
        """Seconds for a new prompt. Its tokens and the answer's vary, and so do their experts."""
        prompt, answer = (_PROMPT, _ANSWER) if self.site.real else (64, 4)
        body = {
            "prompt": random.choices(range(_FIRST_WORD, 2048), k=prompt),
            "n_predict": answer,
            "logit_bias": [[token, False] for token in range(_FIRST_WORD)],
        }

        def ask():
            reply = httpx.post(f"{url}/completion", json=body, timeout=timeout, trust_env=False)
            assert reply.raise_for_status().json()["tokens_predicted"] == answer

        return seconds(ask)


def _contests(cases, stage):
    for case in cases:
        yield from _Contest(stage, case).rows()


moe, mla, dense, held_out = (partial(_contests, each) for each in (_MOE, _MLA, _DENSE, _HELD_OUT))


def first_up(stage):
    """Each `up` has a new home, so it remembers nothing of this GPU."""
    site = Site(stage)
    sizes = {"qwen": (6100, 4000, 8000, 12_000, 24_000), MOE: (4000,), DENSE: (4000, 6100, 24_000)}
    for name, free in [(name, free) for name, all_free in sizes.items() for free in all_free]:
        cli, model = stage.cli(f"{name}-{free}"), site.whole(MOE if name == "qwen" else name)
        keys = {"extends": "qwen"} if name == "qwen" and site.real else {}
        with _leaving(site, free):
            idle = site.free_mib()
            up = site.up(cli, cli.profile("first", model=model, probes=[shapes.PROBE], **keys))
            yield _served(f"First `up` of {name}, {free} MiB free", cli, up, idle - site.free_mib())
            cli("down")


def step_down(stage):
    site, cli = Site(stage), stage.cli("ours")
    profile = cli.profile("first", model=site.whole(DENSE), probes=[shapes.PROBE])
    with _leaving(site, 12_000):
        up = cli.start("up", profile, "--server-bin", site.server, *site.device, "--json")
        assert any("Context: " in line for line in up.stderr)
        with _leaving(site, 10_400):
            idle = site.free_mib()
            report, cli.said = up.communicate()
            measure = "`up`, when another program takes 1,600 MiB after the plan is made"
            yield _served(measure, cli, json.loads(report), idle - site.free_mib())
    cli("down")


def _served(measure, cli, status, used_mib):
    predicted = cli.state()["current"]["plan"]["footprint"]["gpu_mib"]
    ours = f"context {status['context']}, steps down: {cli.said.count('Trying again')}"
    memory = f"predicted {predicted} MiB, used {used_mib}"
    return Row(measure, ours, "", memory, "serves", status["running"], "Random weights.")


def _leaving(site, mib):
    return card.leaving(mib) if site.real and mib else nullcontext()
