"""What a server's latest requests show."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from llamadeploy.ops.bench.slow.finding import Finding
from llamadeploy.server.requests_log import Request

_LONG_PROMPT = 512  # tokens; a shorter one costs little to read again
# Unrelated prompts miss too, and rightly. By chance, 1 in 720 runs of this many grows throughout.
_TURNS = 6
_SHORTEST_TURN = 8  # tokens
_LATEST, _FEWEST_DRAFTED = 50, 400


def cache_misses(requests: Sequence[Request]) -> Iterator[Finding]:
    """A conversation that grows with each request, and is read from its start each time."""
    turns = [request for request in requests if request.prompt >= _LONG_PROMPT][-_TURNS:]
    if len(turns) < _TURNS or not all(_misses(*pair) for pair in pairwise(turns)):
        return
    fix = (
        "Have the client keep the start of its prompt the same: no time or counter in it, and no "
        "earlier thinking dropped. If other requests come between its turns, raise `cache_ram`."
    )
    if any(turn.lacked_checkpoint for turn in turns):
        fix += " This model can only go back to a checkpoint, so raise `context_checkpoints` too."
    read = sum(turn.read for turn in turns[1:]) / sum(turn.prompt for turn in turns[1:])
    message = (
        f"The last {_TURNS} long prompts grew like one conversation, to {turns[-1].prompt:,} "
        f"tokens, but the prompt cache kept missing: {read:.0%} of them was read anew."
    )
    yield Finding(kind="cache-misses", message=message, fix=fix)


def _misses(earlier: Request, later: Request) -> bool:
    follows = _SHORTEST_TURN <= later.prompt - earlier.prompt < earlier.prompt
    return follows and later.prompt - later.read < earlier.prompt / 2


def rejected_draft(requests: Sequence[Request]) -> Iterator[Finding]:
    latest = requests[-_LATEST:]
    drafted, accepted = sum(r.drafted for r in latest), sum(r.accepted for r in latest)
    # An n-gram draft is often wrong, but seldom guesses, and then wastes little of the whole.
    wasteful = drafted - accepted > sum(r.generated for r in latest) / 2
    if drafted >= _FEWEST_DRAFTED and accepted < drafted / 3 and wasteful:
        yield Finding(
            kind="draft-rejected",
            message=f"The model accepts only {accepted / drafted:.0%} of the draft's tokens, and "
            "each that it rejects costs time.",
            fix="Lower `draft.n_max`, or set `draft: null`. `llamadeploy tune` measures both.",
        )
