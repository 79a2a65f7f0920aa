"""Timing the requests of one trial, and scoring them by the goal."""

from collections.abc import Sequence
from typing import Literal

from llamadeploy.ops.bench.agent import AgentTurn, size_turn
from llamadeploy.ops.bench.chat import Chat, mostly_loop
from llamadeploy.ops.bench.figures import Figures, TimedRun, summarise
from llamadeploy.ops.bench.measure import SizedWorkload, size_workload
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.ops.tune.search import Reading

Goal = Literal["both", "generation", "prompt"]
Requests = SizedWorkload | AgentTurn

_WEIGHT_OF_GENERATION: dict[Goal, float] = {"both": 2 / 3, "generation": 1, "prompt": 0}
_RUNS = 3
# The tokens of a prompt and of an answer. Only a long prompt shows what a large ubatch is worth.
_CHAT_ON_GPU, _CHAT_ON_CPU = (2048, 128), (320, 48)
_AGENT_ON_GPU, _AGENT_ON_CPU = (8192, 192), (1024, 48)


def size_requests(
    chat: Chat, workload: Workload, context: int, *, agent: bool, on_gpu: bool
) -> Requests:
    if agent:
        return size_turn(chat, workload, context, _AGENT_ON_GPU if on_gpu else _AGENT_ON_CPU)
    return size_workload(chat, workload, defaults=_CHAT_ON_GPU if on_gpu else _CHAT_ON_CPU)


def time_requests(chat: Chat, requests: Requests, goal: Goal) -> Reading:
    """The speeds of a server that its probes have warmed up."""
    if isinstance(requests, AgentTurn):
        return _time_turn(chat, requests, goal)
    runs = [requests.run(chat) for _ in range(_RUNS)]
    whole, *each = (_figures(some, chat, requests) for some in (runs, *([run] for run in runs)))
    weight = _WEIGHT_OF_GENERATION[goal]
    scores = [f.generation_tok_s**weight * f.prompt_tok_s ** (1 - weight) for f in each]
    loops = mostly_loop([sample for run in runs for sample in run.samples])
    return Reading(whole.generation_tok_s, whole.prompt_tok_s, whole.ttft_ms, scores, loops=loops)


def _time_turn(chat: Chat, turn: AgentTurn, goal: Goal) -> Reading:
    samples = turn.run(chat)
    first = _figures([TimedRun(samples[:1], samples[0].last_s)], chat, turn)
    waiting = sum(sample.first_s for sample in samples)
    # By the answers' pace and not their time, so that one that ends early gains nothing.
    paces = [1 / speed for sample in samples if (speed := sample.generation_tok_s)]
    generation = len(paces) / sum(paces)
    whole = waiting + len(samples) * (turn.tokens - 1) / generation
    score = {"both": 1 / whole, "generation": generation, "prompt": 1 / waiting}[goal]
    return Reading(
        round(generation, 2),
        first.prompt_tok_s,
        first.ttft_ms,
        [score],
        turn_ms=round(whole * 1000, 1),
        loops=mostly_loop(samples),
    )


def _figures(runs: Sequence[TimedRun], chat: Chat, requests: Requests) -> Figures:
    assumed = requests.prompt_tokens
    return summarise(runs, chat.client.url, None, assumed_prompt=assumed, cycles=False)
