"""What a deployment's pods are doing, as the cluster says rather than as we last wrote."""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from llamadeploy.deploy import status as one_box
from llamadeploy.deploy.cluster.state import Home, Spec
from llamadeploy.deploy.settle import recover_unless_busy
from llamadeploy.errors import Failure
from llamadeploy.image.advisories import affecting
from llamadeploy.image.version import build_number
from llamadeploy.plan.fleet import REVISION
from llamadeploy.plan.plan import Frozen
from llamadeploy.report import SILENT, Reporter
from llamadeploy.runtime.kubectl import Place
from llamadeploy.runtime.pods import Pod, Stage
from llamadeploy.settings import Settings

if TYPE_CHECKING:
    from llamadeploy.diagnose.matcher import Diagnosis


class Replica(Frozen):
    name: str
    node: str | None
    stage: Stage
    restarts: int
    current: bool  # of the revision that was proven
    problem: str | None = None


class ClusterStatus(one_box.Status):
    place: Place | None = None
    service: str | None = None
    replicas: int = 0  # wanted
    ready: int = 0
    pods: tuple[Replica, ...] = ()


def settle(settings: Settings, reporter: Reporter = SILENT) -> Home:
    """End a rollout that was cut off, but don't wait for one under way."""
    home = Home(settings)
    home.require_same_place()
    if home.read().pending:
        from llamadeploy.deploy.cluster.transaction import locked  # slow, and rarely needed

        recover_unless_busy(locked(home, reporter))
    return home


def status_of(home: Home) -> ClusterStatus:
    state, name = home.read(), home.deployment.name
    switching_to = state.pending.plan.profile if state.pending else None
    if not (state.current and state.place):
        phase: one_box.Phase = "switching" if state.pending else "absent"
        return ClusterStatus(name=name, phase=phase, switching_to=switching_to)
    spec = state.current.spec
    plan, build = spec.plan, build_number(state.current.latest_proof.llama_build)
    try:
        live = {"phase": "stopped"} if state.stopped else _live(home, spec)
    except Failure as failure:
        live = {"phase": "unresponsive", "problem": failure.in_words}
    on_record = ClusterStatus(
        name=name,
        phase="switching",
        profile=plan.profile,
        url=url_of(spec, home),
        device=plan.device.kind,
        gpus=plan.device.names,
        target=plan.device.target,
        runtime="kubernetes",
        server=plan.server.location,
        llama_build=build,
        advisories=affecting(build),
        key_file=plan.endpoint.key_file,
        embeddings=plan.expectations.embeddings,
        weights=plan.weights,
        proof=state.current.latest_proof,
        previous=state.previous.spec.plan.profile if state.previous else None,
        switching_to=switching_to,
        place=state.place,
        service=home.names.main,
        replicas=spec.fleet.replicas,
    )
    return on_record.model_copy(update=live | ({"phase": "switching"} if state.pending else {}))


def url_of(spec: Spec, home: Home) -> str:
    """From inside the cluster."""
    return f"http://{home.names.main}.{spec.fleet.namespace}.svc:{spec.plan.endpoint.port}"


def logs_of(
    home: Home, *, tail: int | None = None, follow: bool = False, failed: bool = False
) -> Iterator[str]:
    """Every pod's log; or, with `failed` or if there is no pod, the last failed start's."""
    state = home.read()
    pods = home.pods() if (state.serving or state.pending) and not failed else []
    if not pods:
        if not (failed or home.deployment.failed_log.exists()):
            message = f"The deployment `{home.deployment.name}` has no pod, and so no log."
            raise Failure("not-running", message, f"See `{home.deployment.command('status')}`.")
        yield from one_box.logs_of(home.deployment, tail=tail, failed=True)
        return
    last = f"--tail={-1 if tail is None else tail}"
    if follow:
        every = [f"{home.ours},{REVISION}", "--container=server", "--max-log-requests=1000"]
        yield from home.kubectl.follow(*every, "--ignore-errors", last, f"--prefix={len(pods) > 1}")
        return
    for pod in pods:
        prefix = f"[pod/{pod.name}/{{}}] " if len(pods) > 1 else ""
        for name, container in (("server", pod.server), ("fetch", pod.fetch)):
            if container.started or container.last_end:
                lines = home.kubectl.log(pod.name, name, last)
                yield from (prefix.format(name) + line for line in lines)
                break


def diagnosis_of(home: Home) -> tuple[str, "Diagnosis"]:
    """Of a pod that is in trouble now; else of a failed rollout, if that is the latest news."""
    from llamadeploy.deploy.cluster.trouble import Lookout
    from llamadeploy.diagnose.matcher import Diagnosis, diagnose

    serving, setback = home.read().serving, home.read().setback
    source, pods = home.deployment.command("logs"), home.pods() if serving else []
    for pod in pods:
        try:
            Lookout(home.kubectl, patient=False).check(pod, pod.server.restarts)
        except Failure as found:
            return source, Diagnosis(found.cause, found.message, found.fix, found.evidence)
    if setback:
        return str(home.deployment.failed_log), Diagnosis(**setback.model_dump())
    on_gpu = serving and serving.spec.plan.device.is_gpu
    return source, diagnose(logs_of(home), on_cpu=not on_gpu, failed=not pods)


def _live(home: Home, spec: Spec) -> dict[str, Any]:
    pods = home.pods()
    replicas = tuple(_replica(pod, spec) for pod in pods)
    ready = sum(each.current and each.stage == "ready" for each in replicas)
    starts = [pod.server.started for pod in pods if pod.server.started]
    coming = any(r.stage not in ("failed", "stopping") and not r.problem for r in replicas)
    wanted = spec.fleet.replicas
    problem = None if ready >= wanted else f"{ready} of {wanted} replicas are ready."
    if not home.read().pending and any(not r.current and r.stage == "ready" for r in replicas):
        problem = "Somebody has changed the Deployment. `llamadeploy up` puts it back."
    return {
        "phase": "serving" if ready else "loading" if coming else "dead",
        "running": bool(starts),
        "uptime_s": _age(min(starts)) if starts else None,
        "ready": ready,
        "pods": replicas,
        "problem": problem,
    }


def _replica(pod: Pod, spec: Spec) -> Replica:
    signs = [
        pod.status.get("reason"),
        pod.condition("PodScheduled").get("message"),
        *(container.waiting.get("reason") for container in (pod.fetch, pod.server)),
    ]
    problems = (
        sign for sign in signs if sign not in (None, "PodInitializing", "ContainerCreating")
    )
    return Replica(
        name=pod.name,
        node=pod.node,
        stage=pod.stage,
        restarts=pod.server.restarts,
        current=pod.revision == spec.manifests.revision,
        problem=next(problems, None),
    )


def _age(moment: datetime) -> int:
    return max(0, int((datetime.now(timezone.utc) - moment).total_seconds()))
