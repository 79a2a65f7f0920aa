"""On a real control plane and kubelet. These tests need root."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import yaml
from rig import ROOT, llama, release, run, scripted
from rig import cluster as rig
from rig.cli import ask, long_stream, wait_for
from rig.hub import Hub

KINDS = "deployments,pods,services,poddisruptionbudgets,configmaps,secrets"
SMALL = {"context": 256, "parallel": 1, "threads": 1}


@pytest.fixture(scope="module")
def cluster():
    if reason := rig.why_not():
        pytest.skip(reason)
    with rig.running() as running:
        yield running


@pytest.fixture
def site(cluster, cli, models, request):
    """A namespace that enforces the restricted level, and a Hub that pods can reach."""
    namespace = request.node.name.split("_")[1]
    cluster.namespace(namespace)
    hub = cluster.call(Hub, rig.ADDRESS)
    files = {f"{name}.gguf": getattr(models, name).read_bytes() for name in ("smollm", "scrambled")}
    hub.publish("owner/repo", files | {"damaged.gguf": b"GGUF" * 999})
    hub.served_as["damaged.gguf"] = b"FUGG" * 999
    cli.program = [*cluster.inside, *cli.program]
    cli.env |= cluster.env | {"HF_ENDPOINT": hub.url}
    cli.env.pop("HF_TOKEN", None)

    def get(*args):
        return cluster.get(*args, "-n", namespace)

    def pods():
        found = get("pods", "-l", "llamadeploy/revision")["items"]
        return {pod["metadata"]["name"]: pod for pod in found}

    def profile(name, file="smollm", **keys):
        return cli.profile(name, model=f"hf://owner/repo/{file}.gguf", **SMALL | keys)

    def url():
        return f"http://{get('service', 'llamadeploy-default')['spec']['clusterIP']}:8089"

    def key():
        return {"Authorization": f"Bearer {(cli.deployment / 'api-key').read_text().strip()}"}

    yield SimpleNamespace(
        namespace=namespace,
        options=["--runtime", "kubernetes", "--namespace", namespace, "--image", rig.IMAGE],
        hub=hub,
        get=get,
        pods=pods,
        profile=profile,
        url=url,
        key=key,
        ask=lambda: cluster.call(ask, url(), **key()),
        names=lambda: {each["metadata"]["name"] for each in get(KINDS)["items"]},
        kubectl=lambda *args, **options: cluster.kubectl("-n", namespace, *args, **options),
    )
    cluster.kubectl("delete", "namespace", namespace, "--wait=false")
    hub.close()


def whole_downloads(hub):
    """Those of the pods. This machine asks only for the ranges that hold a header."""
    return sum(wanted is None for _, _, wanted in hub.downloads())


def test_life_of_two_replicas(cluster, cli, site):
    cluster.claim(site.namespace, "weights")
    site.kubectl("create", "configmap", "theirs")
    site.hub.token = "the-token"
    text = site.profile("text")
    options = [*site.options, "--replicas", 2, "--weights-claim", "weights"]
    assert cli.json("up", text, *options, "--dry-run", HF_TOKEN="the-token")["running"] is False
    assert site.names() == {"theirs", "kube-root-ca.crt"}

    up = cli.json("up", text, *options, HF_TOKEN="the-token")
    assert (up["running"], up["profile"], up["device"], up["ready"]) == (True, "text", "cpu", 2)
    assert up["url"] == "http://llamadeploy-default.life.svc:8089"
    first = site.pods()
    for name, pod in first.items():
        assert f"{name} is proven" in cli.said
        assert "Rome" in cluster.call(ask, f"http://{pod['status']['podIP']}:8080", **site.key())
    assert "Rome" in site.ask()
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        cluster.call(ask, site.url())
    assert whole_downloads(site.hub) == 1
    shown = json.dumps(site.get(KINDS.removesuffix(",secrets"))) + cli.said
    shown += (cli.deployment / "cluster.json").read_text()
    assert "the-token" not in shown
    assert site.key()["Authorization"].split()[1] not in shown

    generation = site.get("deployment", "llamadeploy-default")["metadata"]["generation"]
    cli.json("up", text)
    assert site.pods().keys() == first.keys() and "already runs" in cli.said
    assert site.get("deployment", "llamadeploy-default")["metadata"]["generation"] == generation

    # It stays where it is, whatever the kubeconfig or the variables say now.
    assert cli.json("verify", LLAMADEPLOY_NAMESPACE="default")["ready"] == 2
    assert "lives in" in cli.fails("switch", text, "--namespace", "default", code=2)["message"]
    other = cli.folder / "kubeconfig"
    other.write_text((cluster.folder / "kubeconfig").read_text().replace(":6443", ":6444"))
    assert "now means" in cli.fails("down", KUBECONFIG=str(other))["message"]
    logs = cli("logs", "--tail", 1).stdout.splitlines()
    assert [line.split("/")[1] for line in logs] == sorted(first)
    with cli.start("logs", "--follow", "--tail", 1) as follow:
        assert {follow.stdout.readline().split("/")[1] for _ in first} <= first.keys()
        follow.terminate()
    assert "2 of 2 ready" in cli("status").stdout

    awkward = "$(HOSTNAME) $$ 'a'"
    switched = cli.json("switch", site.profile("next", alias=awkward))
    assert (switched["profile"], switched["previous"], switched["ready"]) == ("next", "text", 2)
    assert len(site.pods()) == 2 and not site.pods().keys() & first.keys()

    def served():
        reply = cluster.call(
            httpx.get, f"{site.url()}/v1/models", headers=site.key(), trust_env=False
        )
        return reply.json()["data"][0]["id"]

    assert served() == awkward
    assert cli.json("rollback")["profile"] == served() == "text"
    assert whole_downloads(site.hub) == 1

    assert cli.json("down")["phase"] == cli.json("status")["phase"] == "stopped"
    assert site.names() == {"theirs", "kube-root-ca.crt"}
    assert site.get("pvc", "weights")["status"]["phase"] == "Bound"


def test_bad_rollouts_are_undone_and_diagnosed(cli, site):
    cli("up", site.profile("text"), *site.options, "--replicas", 2)
    first, names = site.pods(), site.names()
    for cause, *args in [
        ("gibberish-output", site.profile("scrambled", "scrambled")),
        # Its start-up probe passes, so only the proof keeps the rollout from going on.
        ("too-slow", site.profile("slow", min_tok_s=1e6)),
        ("model-corrupt", site.profile("damaged", "damaged")),
        ("bad-flag", site.profile("flag", extra_args=["--no-such-flag"])),
        ("host-oom", site.profile("hungry", load_mode="none"), "--memory-limit", "64Mi"),
    ]:
        report = cli.fails("switch", *args)
        assert (report["cause"], report["restored"]) == (cause, "text"), report
        assert all(f"{name} is proven" in cli.said for name in first)
        assert site.names() == names
        assert cli.json("diagnose")["cause"] == cause
    assert "OOMKilled" in "".join(report["evidence"])
    for cause, *args in [
        ("image-not-found", "--image", "localhost/missing:test"),
        ("unschedulable", "--node-label", "pool=none"),
        ("cluster-refused", "--runtime-class", "missing"),
        ("hub-auth", "--hf-secret", "missing"),
    ]:
        assert cli.fails("switch", site.profile("next"), *args)["cause"] == cause
    assert site.pods().keys() == first.keys() and "Rome" in site.ask()
    assert cli.json("status")["profile"] == "text"


def test_takeover_of_what_the_release_started(cli, site):
    released = release.cli_like(cli)
    released("up", site.profile("first"), *site.options)
    switched = released.json("switch", site.profile("text"))
    pods, key = site.pods().keys(), site.key()

    def assert_keys_kept(before, now):
        assert sorted(set(release.key_paths(before)) - set(release.key_paths(now))) == []

    for code, *words in [
        (0, "status"),
        (0, "verify"),
        (0, "logs"),
        (0, "switch", site.profile("next"), "--dry-run"),
        (0, "rollback", "--dry-run"),
        (0, "down", "--dry-run"),
        (1, "switch", site.profile("flag", extra_args=["--no-such-flag"])),
        (0, "diagnose"),
    ]:
        assert_keys_kept(released.json(*words, code=code), cli.json(*words, code=code))
    status = cli.json("status")
    assert (status["phase"], status["profile"], status["ready"]) == ("serving", "text", 1)
    assert site.pods().keys() == pods

    back = cli.json("rollback")  # to what only the release had started
    assert (back["profile"], back["previous"]) == ("first", "text")
    assert_keys_kept(switched, back)
    assert cli.json("switch", site.profile("next"))["previous"] == "first"
    assert site.key() == key and "Rome" in site.ask()
    assert cli.json("down")["phase"] == "stopped" and site.names() == {"kube-root-ca.crt"}


@pytest.mark.slow
def test_other_kinds_of_model_pass_the_start_up_probe(cli, site, models):
    files = {
        f"{name}.gguf": getattr(models, name) for name in ("minilm", "smolvlm", "mmproj_smolvlm")
    }
    site.hub.publish("owner/more", {name: path.read_bytes() for name, path in files.items()})
    probe = {"kind": "completion", "prompt": "The capital of France is", "expect": "PARIS"}
    assert cli.json("up", site.profile("base", probes=[probe]), *site.options, "--no-auth")["ready"]
    embed = cli.profile("embed", model="hf://owner/more/minilm.gguf", embeddings=True, **SMALL)
    assert "similarity" in cli.json("switch", embed)["proof"]["answers"][0]["answer"]
    vision = cli.profile(
        "vision",
        model="hf://owner/more/smolvlm.gguf",
        mmproj="hf://owner/more/mmproj_smolvlm.gguf",
        **SMALL | {"context": 1024},
    )
    seen = cli.json("switch", vision)
    assert "blue" in seen["proof"]["answers"][-1]["answer"].lower() and not seen["key_file"]
    cli("down")


def test_cut_off_rollouts_are_undone(cli, site):
    cli("up", site.profile("text"), *site.options)
    first = site.pods().keys()
    for number in (signal.SIGINT, signal.SIGKILL):
        switch = cli.start("switch", site.profile("bad", "scrambled"), "--json")
        next(line for line in switch.stderr if "Rolling out" in line)
        wait_for(lambda: len(site.pods()) == 2, "the new pod")
        switch.send_signal(number)
        out, _ = switch.communicate()
        if number == signal.SIGINT:
            assert (switch.returncode, json.loads(out)["restored"]) == (130, "text")
        status = cli.json("status")
        assert ("was cut off" in cli.said) == (number == signal.SIGKILL)
        assert (status["profile"], status["phase"]) == ("text", "serving")
        assert site.pods().keys() == first


@pytest.mark.slow
def test_draining_and_restarts(cluster, cli, site):
    cli("up", site.profile("text", context=2048), *site.options, LLAMADEPLOY_DRAIN_TIMEOUT="600")
    (name,) = site.pods()
    container = site.pods()[name]["status"]["containerStatuses"][0]["containerID"]
    cluster.kill(container.removeprefix("containerd://"))

    def back():
        status = site.pods()[name]["status"]["containerStatuses"][0]
        return status["restartCount"] == 1 and status["ready"]

    wait_for(back, "the restart")
    assert cli.json("verify")["pods"][0]["restarts"] == 1
    assert whole_downloads(site.hub) == 1

    body = long_stream(1500)
    started = []

    def stream(url):
        with httpx.stream(
            "POST", url, json=body, headers=site.key(), timeout=600, trust_env=False
        ) as reply:
            started.extend(filter(None, reply.iter_lines()))

    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(cluster.call, stream, f"{site.url()}/completion")
        wait_for(lambda: started or answer.done(), "the first token")
        cli("down")
        answer.result()
    assert json.loads(started[-1].removeprefix("data: "))["tokens_predicted"] == 1500


@pytest.mark.slow
def test_one_gpu_is_enough_for_a_rollout(cluster, cli, site):
    """The GPU is only announced, and the server only logs that it is on one."""
    with cluster.pretend_gpu():
        up = cli.json("up", site.profile("text"), *site.options[:-1], rig.PRETEND_GPU_IMAGE)
        assert (up["device"], up["target"]) == ("cuda", "sm_86")
        assert up["proof"]["gpu_weights_mib"] == 136.4
        assert cli.json("switch", site.profile("next"))["profile"] == "next"
        report = cli.fails("switch", site.profile("cpu", env={"STAY_ON_CPU": "1"}))
        assert (report["cause"], report["restored"]) == ("cpu-fallback", "next")
        report = cli.fails("switch", site.profile("next"), "--image", rig.IMAGE)
        assert "--runtime-class nvidia" in report["fix"] and report["restored"] == "next"
        report = cli.fails("switch", site.profile("next"), "--replicas", 2)
        assert (report["cause"], report["restored"]) == ("unschedulable", "next")
        assert "Insufficient nvidia.com/gpu" in report["evidence"][0]
        assert "Rome" in site.ask()
        cli("down")


@pytest.mark.slow
def test_exported_manifests_work_alone_and_are_left_alone(cluster, cli, site):
    text = site.profile("text")
    manifests = cli("render", text, "--cpu", *site.options).stdout
    site.kubectl("apply", "-f", "-", input=manifests)
    fill_secret = re.search(r"^#   (openssl .*)", manifests, re.MULTILINE)[1]
    run(*cluster.inside, "sh", "-c", fill_secret, env=os.environ | cluster.env)
    site.kubectl("apply", "-f", "-", input=manifests)
    site.kubectl("rollout", "status", "deployment/llamadeploy-default", "--timeout=300s")
    key = site.kubectl("exec", *site.pods(), "--", "cat", "/config/api-key").strip()
    (pod,) = site.pods().values()
    url = f"http://{pod['status']['podIP']}:8080"
    assert "Rome" in cluster.call(ask, url, Authorization=f"Bearer {key}")
    assert cli.fails("up", text, *site.options)["cause"] == "name-taken"
    cli("down")
    assert list(site.pods()) == [pod["metadata"]["name"]]


@pytest.mark.slow
def test_first_failures_leave_nothing_behind(cli, site):
    text = site.profile("text")
    nowhere = cli.fails("up", text, *site.options, "--namespace", "nowhere")
    assert "kubectl create namespace nowhere" in nowhere["fix"]
    assert cli.fails("up", text, *site.options, "--context", "x")["cause"] == "cluster-unreachable"
    cli("render", text, "--cpu", *site.options, "--pin")
    site.hub.token = "secret"  # this machine has the hash by now, and the pod has no token
    report = cli.fails("up", text, *site.options)
    assert (report["cause"], report["restored"]) == ("hub-auth", None)
    assert "HTTP 401" in cli("logs").stdout
    assert site.names() == {"kube-root-ca.crt"}
    assert cli.json("status")["phase"] == "absent"


@pytest.mark.slow
def test_every_gpu_profile_is_admitted_as_restricted(cluster, cli, site):
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    cluster.apply(runtime_class | {"metadata": {"name": "nvidia"}})
    files = sorted((ROOT / "profiles").glob("*.yaml"))
    names = [file.stem for file in files if file.stem != "smollm"]
    assert len(names) >= 10
    check = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    for name in names:
        for target in ("sm_86", "sm_87", "sm_110"):
            text = cli("render", name, "--format", "k8s", "--target", target).stdout
            *_, deployment = yaml.safe_load_all(text)
            pod = {"apiVersion": "v1", "kind": "Pod", **deployment["spec"]["template"]}
            pod["metadata"]["name"] = "pod"
            said = site.kubectl(*check, input=f"{text}---\n{json.dumps(pod)}")
            assert said.count("created (server dry run)") == 6
    del pod["spec"]["securityContext"]
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        site.kubectl(*check, input=json.dumps(pod))


@pytest.mark.slow
def test_uses_are_proven_in_a_pod(cli, site, models, tmp_path):
    template = llama.template("Qwen3.5-4B").read_text()
    coder = scripted.write(tmp_path / "coder.gguf", scripted.agent(scripted.xml_call), template)
    files = {"coder": coder, "rerank": models.reranker, "odd": models.scrambled}
    site.hub.publish("owner/repo", {f"{n}.gguf": path.read_bytes() for n, path in files.items()})
    up = cli.json("up", site.profile("coder", "coder", use="agent", context=4096), *site.options)
    assert (up["capabilities"], up["context"]) == (["chat", "tools", "agent"], 4096)
    assert "mended copy" in cli.said and up["base_url"] == f"{up['url']}/v1"
    assert cli.json("switch", site.profile("rerank", "rerank"))["capabilities"] == ["rerank"]
    assert cli.json("switch", site.profile("odd", "odd", probes=[]))["unproven"]
