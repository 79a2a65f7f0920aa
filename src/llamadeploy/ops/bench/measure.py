"""Sizing a workload for one server, and running it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.ops.bench import workload as contents
from llamadeploy.ops.bench.chat import Chat, mostly_loop
from llamadeploy.ops.bench.figures import Figures, TimedRun, summarise
from llamadeploy.ops.bench.slow.in_requests import rejected_draft
from llamadeploy.ops.bench.workload import Content, Workload
from llamadeploy.report import Reporter
from llamadeploy.server.client import Client, slot_context
from llamadeploy.server.requests_log import Request
from llamadeploy.support.threads import in_background

_RUNS = 5
# A p95 wants many cycles, which a CPU would take many minutes over.
_FEWEST_CYCLES, _MOST_CYCLES, _CYCLING_SECONDS = 3, 20, 60
_CYCLE_TOKENS = 32
_USUAL_TOKENS_A_WORD, _USUAL_OVERHEAD = 1.2, 50


@dataclass(frozen=True)
class SizedWorkload:
    """A workload in the sizes that suit one model."""

    content: Callable[[], Content]
    prompt_tokens: int  # as aimed at
    tokens: int
    clients: int

    def run(self, chat: Chat) -> TimedRun:
        ours, *rest = [partial(chat.ask, self.content(), self.tokens) for _ in range(self.clients)]
        start = time.perf_counter()
        others = list(map(in_background, rest))
        samples = [ours(), *(future.result() for future in others)]
        return TimedRun(samples, time.perf_counter() - start)


def size_workload(
    chat: Chat,
    workload: Workload,
    *,
    shares_cache: bool = False,
    defaults: tuple[int, int] = contents.DEFAULT_SIZES,
) -> SizedWorkload:
    overhead = chat.ask_first(contents.text(0)).prompt_tokens
    context, slots, sees = _abilities(chat.client)
    if size := workload.image_size:
        if not sees:
            fix = "Leave out --vision, or serve a profile that has an `mmproj`."
            raise InvalidInput("invalid-usage", "This model takes no images.", fix)
        frames, tokens = partial(contents.frame, size), workload.tokens or _CYCLE_TOKENS
        return SizedWorkload(frames, _USUAL_OVERHEAD, tokens, workload.clients)
    sharers = min(workload.clients, slots) if shares_cache else 1
    prompt, tokens = workload.sizes(context and context // sharers, defaults)
    words = _words_for(prompt, overhead, chat)
    return SizedWorkload(partial(contents.text, words), prompt, tokens, workload.clients)


def measure(chat: Chat, sized: SizedWorkload, workload: Workload, reporter: Reporter) -> Figures:
    reporter.step("Warming up")
    sized.run(chat)
    cycles = bool(workload.image_size)
    most = workload.runs or (_MOST_CYCLES if cycles else _RUNS)
    runs: list[TimedRun] = []
    while len(runs) < most:
        reporter.step(f"Run {len(runs) + 1} of {most}")
        runs.append(sized.run(chat))
        late = len(runs) >= _FEWEST_CYCLES and sum(run.seconds for run in runs) > _CYCLING_SECONDS
        if cycles and late and not workload.runs:
            break
    client = chat.client
    figures = summarise(
        runs, client.url, client.model, assumed_prompt=sized.prompt_tokens, cycles=cycles
    )
    if figures.tokens_estimated:
        reporter.warn("The server sent no `usage`, so the numbers of tokens are estimates.")
    if figures.tokens < sized.tokens / 2:
        reporter.warn(f"Answers ended after {figures.tokens} of {sized.tokens} tokens.")
    samples = [sample for run in runs for sample in run.samples]
    if figures.draft_acceptance and mostly_loop(samples):
        reporter.warn("The answers repeat themselves, which flatters a draft.")
    if figures.prompt_tokens < sized.prompt_tokens * 0.8 and not cycles:
        cut = f"{figures.prompt_tokens:,} of {sized.prompt_tokens:,}"
        reporter.warn(f"The server read only {cut} prompt tokens; its context may be too small.")
    answers = [Request(generated=s.tokens, drafted=s.drafted, accepted=s.accepted) for s in samples]
    return figures.model_copy(update={"findings": tuple(rejected_draft(answers))})


def _words_for(prompt_tokens: int, overhead: int | None, chat: Chat) -> int:
    """The words that make that many tokens. It tries, since OpenAI's API can't tokenize."""
    wanted = prompt_tokens - (overhead or _USUAL_OVERHEAD)
    words = min(wanted // 2, contents.FILLER_WORDS)
    if overhead and words > 0:
        grown = (chat.ask(contents.text(words), 1).prompt_tokens or 0) - overhead
        if grown > 0:
            return wanted * words // grown
    return max(int(wanted / _USUAL_TOKENS_A_WORD), 0)


def _abilities(client: Client) -> tuple[int | None, int, bool]:
    """A slot's context, the slots, and whether it sees. Only llama-server tells."""
    try:
        props = client.get("/props")
        context = slot_context(props)
        return context or None, int(props["total_slots"]), bool(props["modalities"]["vision"])
    except (Failure, LookupError, TypeError, ValueError):
        return None, 1, True
