"""`bench`, of a deployment or of any server that speaks OpenAI's API."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from llamadeploy.deploy.choose_backend import require_local
from llamadeploy.deploy.local.backend import recovered
from llamadeploy.errors import Failure, InvalidInput, suggest
from llamadeploy.host.detect import detect
from llamadeploy.host.usage import Usage
from llamadeploy.ops.bench.chat import Chat, key_refused
from llamadeploy.ops.bench.figures import Figures, Memory
from llamadeploy.ops.bench.measure import measure, size_workload
from llamadeploy.ops.bench.slow.look import Look
from llamadeploy.ops.bench.workload import Workload
from llamadeploy.plan.plan import Plan
from llamadeploy.report import SILENT, Reporter
from llamadeploy.server.client import Client, Refused
from llamadeploy.settings import Settings

_LOOK_SECONDS = 0.5


def bench_deployment(
    settings: Settings, workload: Workload, reporter: Reporter = SILENT, *, model: str | None = None
) -> Figures:
    """Measure the deployment as its users reach it, through the gateway if there is one."""
    require_local(settings, "bench")
    deployment = recovered(settings, reporter)
    plan = deployment.require_running().plan
    client = deployment.public_client(plan, settings.probe_timeout)
    client.model = _routed(plan, model)
    if client.requests_in_flight():
        reporter.warn("The server is busy with other requests, which will lower the figures.")
    chat, look = Chat(client), Look(deployment, plan, detect())
    earlier = look.in_log()
    served = plan.part(client.model) if client.model else plan
    sized = size_workload(chat, workload, shares_cache=served.shares_cache)
    with look.watching(_LOOK_SECONDS) as moments:
        figures = measure(chat, sized, workload, reporter)
    # Our own requests say nothing of the clients' cache, so the log was read before them too.
    seen = [*earlier, *look.in_log(), *look.in_machine(moments)]
    ours = [each.model_copy(update={"model": client.model}) for each in figures.findings]
    about_it = (each for each in (*seen, *ours) if each.model in (None, client.model))
    more = {
        "model": client.model or plan.profile,
        "peak_memory": _peak([moment.usage for moment in moments]),
        "findings": tuple({each.kind: each for each in about_it}.values()),
    }
    return figures.model_copy(update=more)


def bench_url(
    url: str,
    workload: Workload,
    reporter: Reporter = SILENT,
    *,
    model: str | None = None,
    key: str | None = None,
    timeout: float = 600,
) -> Figures:
    if key and not re.fullmatch(r"[!-~]+", key):
        fix = "Give the key alone, on one line."
        raise InvalidInput("invalid-usage", "The API key has spaces or odd characters.", fix)
    client = Client(_base(url), key, timeout)
    client.model = model or _only(_models_at(client))
    chat = Chat(client)
    return measure(chat, size_workload(chat, workload), workload, reporter)


def _routed(plan: Plan, wanted: str | None) -> str | None:
    """The model's name to send, which only a router needs."""
    served = {each.name: each.expectations for each in plan.models}
    served = served or {plan.profile: plan.expectations}
    generating = [name for name, expected in served.items() if not expected.embeddings]
    if wanted and wanted not in served:
        fix = suggest(wanted, list(served), f"It serves {', '.join(served)}.")
        raise InvalidInput("invalid-usage", f"The deployment has no model `{wanted}`.", fix)
    if not generating or (wanted and wanted not in generating):
        message = "An embedding model generates nothing to measure."
        raise InvalidInput("invalid-usage", message, "Measure a text or vision model.")
    return (wanted or _only(generating)) if plan.models else None


def _base(url: str) -> str:
    """The server's address, which people copy with or without the API's own part of the path."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        sound = parts.scheme in ("http", "https") and host and parts.port != 0
    except ValueError:
        sound = False
    if not sound or re.search(r"[^!-~]|[@?#]", url):
        message = "--url should be an http or https address, with no password or query."
        raise InvalidInput("invalid-usage", message, "Write it as --url http://127.0.0.1:11434")
    return re.sub(r"(/v1(/chat/completions)?)?/*$", "", url, count=1)


def _models_at(client: Client) -> list[str]:
    try:
        return [str(model["id"]) for model in client.get("/v1/models")["data"] or ()]
    except Refused as refusal:
        if about_key := key_refused(refusal.status):
            raise about_key from refusal
    except Failure as failure:
        failure.fix = "Check the address, and that the server runs."
        raise
    except (LookupError, TypeError):
        pass
    return []


def _only(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    listed = f"has several models: {', '.join(names[:20])}" if names else "lists no models"
    raise InvalidInput("invalid-usage", f"The server {listed}.", "Name one with --model.")


def _peak(seen: list[Usage]) -> Memory | None:
    if not (ram := max((usage.ram_mib for usage in seen), default=0)):
        return None
    on_gpu = [usage.gpu_mib for usage in seen if usage.gpu_mib is not None]
    return Memory(ram_mib=ram, gpu_mib=max(on_gpu, default=None))
