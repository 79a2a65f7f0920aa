"""Which questions a plan's server is asked, by what it was deployed for."""

from typing import Any

from llamadeploy import causes
from llamadeploy.errors import Failure
from llamadeploy.plan.plan import Expectations, Plan
from llamadeploy.report import Reporter
from llamadeploy.server import agent_probes, probes, retrieval_probes, samples
from llamadeploy.server.client import Client, slot_context
from llamadeploy.server.probes import Answer, Probe
from llamadeploy.server.router import value_in

_QUICK_ON_A_CPU = 1024  # tokens of input


def ask(
    plan: Plan, client: Client, props: Any, reporter: Reporter, *, brief: bool, restoring: bool
) -> list[Answer]:
    """`brief` leaves out what is too slow for a check that comes every 2 minutes.

    When `restoring` what served before, a model that answers but fails agents is better than none.
    """
    expected, context = plan.expectations, slot_context(props)
    if expected.probes == ():
        return []
    reporter.step("Asking questions with known answers")
    if own := expected.probes or _standard_probes(expected):
        answers = [_prove(client, probe, expected) for probe in own]
    else:
        answers = probes.prove_text(client, 0 if brief else context)
        # An image takes a CPU many seconds.
        if props.get("modalities", {}).get("vision") and (plan.device.is_gpu or not brief):
            answers += probes.prove_vision(client)
    may_fill = plan.device.is_gpu or not brief or context <= _QUICK_ON_A_CPU
    if expected.use == "embeddings" and may_fill:
        answers.append(retrieval_probes.fill_embedding(client, context, pooled=expected.pooled))
    elif expected.use == "rerank" and may_fill:
        answers.append(retrieval_probes.fill_rerank(client, context))
    elif expected.use == "agent" and not brief:
        try:
            answers += agent_probes.prove_agent(client, reporter)
        except Failure as failure:
            if not (restoring and failure.cause in causes.UNFIT_FOR_AGENTS):
                raise
            reporter.warn(f"{failure.message} It serves again, but is not proven for agents.")
        _warn_of_dropped_thinking(plan, client, props, reporter)
    return answers


def speed(plan: Plan, client: Client, context: int) -> float | None:
    """Generated tokens a second, after a prompt that fits `context`, if the model generates."""
    expected = plan.expectations
    if expected.embeddings or (expected.probes == () and not expected.min_tok_s):
        return None
    # The standard probes have sent a long prompt already; a profile's own may not have.
    prompt = f"{samples.long_preamble(context) if expected.probes else ''} Once upon a time"
    found, floor = probes.measure_speed(client, prompt), expected.min_tok_s or 0
    # One slow sample may be chance.
    if found < floor and (found := probes.measure_speed(client, prompt)) < floor:
        raise Failure(
            "too-slow",
            f"It runs at {found:.1f} tok/s; the profile asks for {expected.min_tok_s:g}.",
            "See what else is using the machine, or lower `min_tok_s`.",
        )
    return round(found, 1)


def _standard_probes(expected: Expectations) -> tuple[Probe, ...]:
    if expected.use == "rerank":
        return retrieval_probes.RERANK_PROBES
    return retrieval_probes.EMBEDDING_PROBES if expected.embeddings else ()


def _prove(client: Client, probe: Probe, expected: Expectations) -> Answer:
    match probe.kind:
        case "embedding":
            return retrieval_probes.prove_embedding(client, probe, pooled=expected.pooled)
        case "rerank":
            return retrieval_probes.prove_rerank(client, probe)
        case "tool":
            return agent_probes.prove_tool(client, probe)
    return probes.prove_custom(client, probe)


def _warn_of_dropped_thinking(plan: Plan, client: Client, props: Any, reporter: Reporter) -> None:
    if value_in(plan.flags, "--reasoning", "-rea") != "off" and agent_probes.drops_thinking(client):
        can_keep = "preserve_thinking" in props.get("chat_template", "")
        fix = "`chat_template_kwargs.preserve_thinking: true` keeps it."
        reporter.warn(
            "The chat template drops earlier thinking whenever the user speaks, so the agent's "
            f"steps since the last time are read again. {fix * can_keep}".strip()
        )
