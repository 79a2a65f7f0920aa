"""Questions for models that embed or rerank: by meaning, and with an input that fills a slot."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llamadeploy.errors import Failure
from llamadeploy.server.client import Client, Refused
from llamadeploy.server.probes import Answer, Probe, filler, patience_for

EMBEDDING_PROBES = (
    Probe(
        kind="embedding",
        prompt="The cat sleeps on the sofa.",
        expect="A kitten is napping on the couch.",
        unlike="Interest rates rose again in March.",
    ),
    Probe(
        kind="embedding",
        prompt="How do I bake bread?",
        expect="A simple recipe for a loaf from the oven.",
        unlike="The satellite reached its orbit.",
    ),
)
# Each one's wrong document is the other's right one, so a liking for either text can't pass.
_PARIS, _BREAD = "Paris is the capital of France.", "Bread is baked in a hot oven for an hour."
RERANK_PROBES = (
    Probe(kind="rerank", prompt="What is the capital of France?", expect=_PARIS, unlike=_BREAD),
    Probe(kind="rerank", prompt="How long is bread baked?", expect=_BREAD, unlike=_PARIS),
)
_FITS = "Does an input that fills the context fit?"
_WORD, _SAMPLE = " the", 16


def prove_embedding(client: Client, probe: Probe, *, pooled: bool) -> Answer:
    prompt, near, far = _embed(client, [probe.prompt, probe.expect, probe.unlike], pooled)
    close, distant = _cosine(prompt, near), _cosine(prompt, far)
    result = f"similarity {close:.2f} to the close text, {distant:.2f} to the unlike one"
    if not close > distant:
        wrong = f"puts {probe.unlike!r} nearer to {probe.prompt!r} than {probe.expect!r}"
        raise _wrong(wrong, result)
    return Answer(question=probe.prompt, answer=result, proves="embeddings")


def prove_rerank(client: Client, probe: Probe) -> Answer:
    (other, relevant), _ = _rerank(client, probe.prompt, [probe.unlike, probe.expect])
    result = f"score {relevant:.2f} for the relevant document, {other:.2f} for the other"
    if not relevant > other:
        wrong = f"does not rank {probe.expect!r} above {probe.unlike!r} for {probe.prompt!r}"
        raise _wrong(wrong, result)
    return Answer(question=probe.prompt, answer=result, proves="rerank")


def fill_embedding(client: Client, context: int, *, pooled: bool) -> Answer:
    length = context - 1  # a model that reads from left to right is refused the last place
    with _naming_a_small_batch(context):
        (vector,) = _embed(client, [filler(client, length)], pooled, patience_for(length))
    if not any(vector):
        raise _wrong(f"gives an empty vector for an input of {length:,} tokens")
    return Answer(question=_FITS, answer=f"It took {length:,} tokens.")


def fill_rerank(client: Client, context: int) -> Answer:
    """Pad a document, since this API takes no tokens. The model's framing is measured first."""
    query = RERANK_PROBES[0].prompt
    _, short = _rerank(client, query, [_PARIS])
    per_word = len(client.post("/tokenize", {"content": _WORD * _SAMPLE})["tokens"]) / _SAMPLE
    document = _PARIS + _WORD * int((context - 2 - short) / per_word)
    with _naming_a_small_batch(context):
        (score,), length = _rerank(client, query, [document], patience_for(context))
    if math.isnan(score):
        raise _wrong(f"gives no score for an input of {length:,} tokens")
    return Answer(question=_FITS, answer=f"It took {length:,} tokens.")


@contextmanager
def _naming_a_small_batch(context: int) -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        if not any("physical batch size" in line for line in refused.evidence):
            raise
        raise Failure(
            "batch-overflow",
            f"A slot holds {context:,} tokens, but an input of that length does not fit one batch.",
            f"Set `ubatch` and `batch` to {context}, or lower `context`.",
            refused.evidence,
        ) from refused


def _embed(
    client: Client, inputs: Sequence[Any], pooled: bool, timeout: float | None = None
) -> list[list[float]]:
    """A vector for each input. With no pooling, which OpenAI's API lacks, it is its tokens' sum."""
    reply = client.post("/v1/embeddings" if pooled else "/embeddings", {"input": inputs}, timeout)
    rows = [[i["embedding"]] for i in reply["data"]] if pooled else [i["embedding"] for i in reply]
    # The server writes null for what is not a number.
    return [[sum(x or 0.0 for x in column) for column in zip(*each, strict=True)] for each in rows]


def _rerank(
    client: Client, query: str, documents: Sequence[str | None], timeout: float | None = None
) -> tuple[list[float], int]:
    """The documents' scores, in their own order, and the tokens that were read."""
    reply = client.post("/v1/rerank", {"query": query, "documents": documents}, timeout)
    results = sorted(reply["results"], key=lambda result: result["index"])
    scores = [result["relevance_score"] for result in results]
    return [math.nan if x is None else x for x in scores], reply["usage"]["prompt_tokens"]


def _cosine(a: Sequence[float], b: Sequence[float]) -> float:
    length = math.hypot(*a) * math.hypot(*b)
    return sum(x * y for x, y in zip(a, b, strict=True)) / length if length else 0.0


def _wrong(what: str, *evidence: str) -> Failure:
    fix = "Check the model file and its pooling, or give the profile `probes` that suit it."
    return Failure("wrong-answer", f"The model {what}.", fix, evidence)
