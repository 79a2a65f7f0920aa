"""Timing a model that embeds or reranks documents, and so generates nothing."""

import time
from statistics import median

from llamadeploy.ops.bench import workload
from llamadeploy.server.client import Client

_RUNS, _DOCUMENTS = 3, 16
_USUAL_UBATCH = 512  # a document must fit in one
_MOST_TOKENS_A_WORD = 3


def documents_tok_s(client: Client, context: int, *, rerank: bool) -> float:
    """The tokens of input that the server reads in a second."""
    words = min(context, _USUAL_UBATCH) // _MOST_TOKENS_A_WORD
    speeds = []
    for _ in range(_RUNS):
        documents = [" ".join(workload.text(words).split()[:words]) for _ in range(_DOCUMENTS)]
        tokens = len(client.post("/tokenize", {"content": " ".join(documents)})["tokens"])
        start = time.perf_counter()
        if rerank:
            client.post("/rerank", {"query": "What is it about?", "documents": documents})
        else:  # not OpenAI's path, which refuses a model with no pooling
            client.post("/embeddings", {"input": documents})
        speeds.append(tokens / (time.perf_counter() - start))
    return median(speeds)
