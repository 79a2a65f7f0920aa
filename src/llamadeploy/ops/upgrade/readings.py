"""Measuring each model of a running trial. Both builds get the same requests."""

from collections.abc import Collection
from dataclasses import dataclass, field

from llamadeploy.deploy.local.deployment import Context
from llamadeploy.deploy.local.prove import OneModel
from llamadeploy.deploy.local.router.prove import Router
from llamadeploy.deploy.proof.prover import Prover
from llamadeploy.host.usage import usage_of
from llamadeploy.ops.bench.agent import AgentTurn
from llamadeploy.ops.bench.chat import Chat
from llamadeploy.ops.bench.documents import documents_tok_s
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.ops.tune.timing import Requests, size_requests, time_requests
from llamadeploy.ops.upgrade.comparison import Readings
from llamadeploy.plan.plan import Plan
from llamadeploy.plan.router import naming
from llamadeploy.server.client import slot_context

_SHORT_ANSWER = 2  # tokens, where only the prompt matters


@dataclass
class Meter:
    context: Context
    workload: Workload
    agents: Collection[str]  # the profiles that get an agent's workload
    # By model, as its first trial sized them: the timed requests, and those that test the cache.
    _work: dict[str, tuple[Requests, AgentTurn]] = field(default_factory=dict)

    def read(self, plan: Plan) -> Readings:
        if not plan.models:
            prover = OneModel(self.context, plan).prover()
            figures = self._speeds(plan.profile, prover)
            pids = self.context.deployment.runtime_of(plan).pids()
            return _of(plan.profile, figures | _memory(pids, plan))
        router = Router(self.context, plan)
        readings: dict[tuple[str, str], float] = {}
        for name in (model.name for model in plan.models):
            with naming(name), router.proving(router.ready(), name) as prover:
                router.models.load(name)
                figures = self._speeds(name, prover)
            pids = [child.pid for child in router.models.children() or () if child.name == name]
            readings |= _of(name, figures | _memory(pids, plan.part(name)))
        return readings

    def _speeds(self, name: str, prover: Prover) -> dict[str, float]:
        plan, client = prover.target.plan, prover.target.client
        expected, on_gpu = plan.expectations, plan.device.is_gpu
        with prover.finding_the_cause():
            context = slot_context(prover.target.props())
            if expected.probes == ():  # a kind of model that we can't put to work
                return {"context": context}
            if expected.embeddings:
                speed = documents_tok_s(client, context, rerank=expected.use == "rerank")
                return {"prompt_tok_s": speed, "context": context}
            chat, agent = Chat(client), plan.profile in self.agents
            if name not in self._work:
                sized = size_requests(chat, self.workload, context, agent=agent, on_gpu=on_gpu)
                self._work[name] = sized, _two_turns(sized)
            requests, conversation = self._work[name]
            reading = time_requests(chat, requests, "both")
            return {
                "prompt_tok_s": reading.prompt_tok_s,
                "generation_tok_s": reading.generation_tok_s,
                "cache_reuse_percent": _cache_reuse(chat, conversation),
                "context": context,
            }


def _two_turns(requests: Requests) -> AgentTurn:
    first = requests.prompts[0] if isinstance(requests, AgentTurn) else str(requests.content())
    return AgentTurn((first, "Go on."), requests.prompt_tokens, _SHORT_ANSWER)


def _cache_reuse(chat: Chat, conversation: AgentTurn) -> float:
    """The percentage of the second prompt that the server need not read."""
    _, second = conversation.run(chat)
    return 100 * second.cached_tokens / (second.prompt_tokens or conversation.prompt_tokens)


def _memory(pids: list[int], plan: Plan) -> dict[str, float]:
    """What this machine can see of it."""
    usage = usage_of(pids, gpu=plan.device.is_gpu)
    held = {"gpu_mib": usage.gpu_mib, "ram_mib": usage.ram_mib}
    return {name: mib for name, mib in held.items() if mib}


def _of(model: str, figures: dict[str, float]) -> dict[tuple[str, str], float]:
    return {(model, name): value for name, value in figures.items()}
