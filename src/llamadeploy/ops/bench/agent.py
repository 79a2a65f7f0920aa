"""An agent's turn: a long prompt of source code, then short follow-ups in the same conversation."""

from dataclasses import dataclass
from pathlib import Path

from llamadeploy.ops.bench.chat import Chat, Message, Sample
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.server.client import Client

# One answer in four copies code, as an edit does. That is where an n-gram draft gains.
_QUESTIONS = (
    "Explain in detail what this code does.",
    "Write out the first file again, and add a comment above each function.",
    "Write unit tests for one of these functions.",
    "List the ways in which this code could fail, and explain each.",
)
_FOLLOW_UP_SHARE = 32  # a follow-up brings this much less new code than the first prompt
_MESSAGE_TOKENS = 96  # for a question, and the chat template's marks around it and its answer
_MOST_CHARACTERS_A_TOKEN = 8


@dataclass(frozen=True)
class AgentTurn:
    prompts: tuple[str, ...]
    prompt_tokens: int  # of the first, as aimed at
    tokens: int  # of each answer

    def run(self, chat: Chat) -> list[Sample]:
        messages: list[Message] = []
        samples = []
        for prompt in self.prompts:
            messages.append({"role": "user", "content": prompt})
            samples.append(chat.go_on(messages, self.tokens))
            messages.append({"role": "assistant", "content": "".join(samples[-1].text)})
        return samples


def size_turn(chat: Chat, workload: Workload, context: int, defaults: tuple[int, int]) -> AgentTurn:
    """A turn that fits in a slot of llama-server, by that server's own tokenizer."""
    follow_ups = len(_QUESTIONS) - 1
    more = min(workload.prompt_tokens or defaults[0], context) // _FOLLOW_UP_SHARE
    later = follow_ups * (more + _MESSAGE_TOKENS + (workload.tokens or defaults[1]))
    prompt, tokens = workload.sizes(context - later, defaults)
    first = max(prompt - (chat.ask_first(_QUESTIONS[0]).prompt_tokens or 0), 0)
    code = _excerpts(chat.client, [first, *[more] * follow_ups])
    prompts = (f"{each}\n\n{question}" for each, question in zip(code, _QUESTIONS, strict=True))
    return AgentTurn(tuple(prompts), prompt, tokens)


def _excerpts(client: Client, lengths: list[int]) -> list[str]:
    """Successive parts of our own source: real code that is always at hand, and never repeats."""
    files = sorted(Path(__file__).parents[2].glob("*/**/[!_]*.py"))
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    enough = text[: sum(lengths) * _MOST_CHARACTERS_A_TOKEN]
    tokens = client.post("/tokenize", {"content": enough, "parse_special": False})["tokens"]
    excerpts = []
    for length in lengths:
        excerpts.append(client.post("/detokenize", {"tokens": tokens[:length]})["content"])
        tokens = tokens[length:]
    return excerpts
