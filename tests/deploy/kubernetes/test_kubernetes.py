"""Manifests, refusals and the pods' own scripts. test_cluster.py has a real cluster."""

import errno
import hashlib
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import yaml
from rig import ROOT

from llamadeploy.deploy import transaction
from llamadeploy.deploy.choose_backend import choose
from llamadeploy.deploy.kubernetes import objects as cluster_objects
from llamadeploy.deploy.kubernetes.backend import KubernetesBackend
from llamadeploy.deploy.kubernetes.deployment import ClusterDeployment
from llamadeploy.deploy.kubernetes.prepare import export
from llamadeploy.deploy.kubernetes.rollout import Rollout
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.errors import Failure
from llamadeploy.plan.kubernetes import REVISION
from llamadeploy.profile.loader import load
from llamadeploy.report import SILENT
from llamadeploy.settings import load_settings

AWKWARD = "$(HF_TOKEN) $$ ${x} \"a\" 'b' \\ {{ 1 }} # é\u2028: x\n---\nkind: Pod"
CONTENT = bytes(range(256)) * 400
SHA256 = hashlib.sha256(CONTENT).hexdigest()


def spec_for(profile, *overrides, **settings):
    return export(load(str(profile), overrides), load_settings(**settings))


def objects(spec):
    return {each["kind"]: each for each in spec.manifests.objects()}


def pod_of(spec):
    return objects(spec)["Deployment"]["spec"]["template"]["spec"]


def as_the_kubelet_reads(text):
    return re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", text)


def test_a_gpu_deployment_asks_for_its_gpus_and_needs_no_spare_one():
    spec = spec_for(
        "qwen", target="sm_86+sm_120", registry="example.org/me/llama", replicas=3, gpu_count=2
    )
    found, pod = objects(spec), pod_of(spec)
    assert list(found) == ["Secret", "ConfigMap", "Service", "PodDisruptionBudget", "Deployment"]
    deployment, server = found["Deployment"]["spec"], pod["containers"][0]
    assert deployment["replicas"] == 3
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert server["image"] == "example.org/me/llama:sm_86-sm_120-b12651"
    assert server["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    assert server["args"] == list(spec.plan.args)
    assert "CUDA0,CUDA1" in server["args"] and "--mlock" not in server["args"]
    assert "/slots" in [mount["mountPath"] for mount in server["volumeMounts"]]
    needed = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert [
        [rule["values"] for rule in term["matchExpressions"]]
        for term in needed["nodeSelectorTerms"]
    ] == [[["8"], ["6"], ["amd64"]], [["12"], ["0"], ["amd64"]]]
    assert "runtimeClassName" not in pod


def test_a_jetson_gets_nvidias_runtime_and_the_cpu_no_gpu():
    jetson = pod_of(spec_for("qwen", target="sm_87", gpu_groups="104"))
    assert jetson["runtimeClassName"] == "nvidia"
    assert jetson["securityContext"]["supplementalGroups"] == [44, 104]
    spec = spec_for("hf://owner/repo/m.gguf", cpu=True, auth=False, name="a_b-", port=80)
    found, pod = objects(spec), pod_of(spec)
    assert "Secret" not in found and "affinity" not in pod
    assert found["Service"]["metadata"]["name"] == "llamadeploy-a-b"
    assert found["Service"]["spec"]["ports"][0]["port"] == 80
    assert found["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert pod["containers"][0]["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


def test_users_text_stays_text(cli):
    template = cli.folder / "chat.jinja"
    template.write_text(AWKWARD)
    profile = cli.profile(
        "awkward",
        model="hf://owner/repo/a $(X)#.gguf",
        extra_args=["--grammar", AWKWARD],
        env={"ON": AWKWARD},
        chat_template_file=template,
        probes=[{"prompt": AWKWARD, "expect": 'a "b"'}],
    )
    spec = spec_for(profile, target="sm_86")
    pod, config = pod_of(spec), objects(spec)["ConfigMap"]["data"]
    server = pod["containers"][0]
    assert [as_the_kubelet_reads(arg) for arg in server["args"]] == list(spec.plan.args)
    assert spec.plan.args[-1] == as_the_kubelet_reads(server["env"][0]["value"]) == AWKWARD
    assert [as_the_kubelet_reads(arg) for arg in pod["initContainers"][0]["args"]] == [
        "/models/model/a $(X)#.gguf",
        "owner/repo/resolve/main/a%20%24%28X%29%23.gguf",
        "unknown",
    ]
    assert config["chat-template.jinja"] == AWKWARD
    assert json.loads(config["question.json"])["messages"][0]["content"] == AWKWARD
    assert config["answer"] == r"a \"b\""
    assert config["fetch.sh"] == (ROOT / "templates/kubernetes/fetch.sh").read_text()


def test_pods_are_replaced_only_for_what_concerns_them():
    def revision(*overrides, **settings):
        return spec_for("qwen", *overrides, target="sm_86", **settings).manifests.revision

    assert revision() == revision(replicas=5, port=80, overlap=True) != revision("context=512")


def test_render_prints_no_secret_and_owns_up_to_unknown_hashes(cli, hub):
    commit = hub.publish("owner/repo", {"m-Q8_0.gguf": CONTENT})
    cli.deployment.mkdir(parents=True)
    (cli.deployment / "api-key").write_text("the-key\n")
    render = ("render", "hf://owner/repo/m-Q8_0.gguf", "--format", "k8s", "--target", "sm_86")

    def fetched(text):
        *_, deployment = yaml.safe_load_all(text)
        return deployment["spec"]["template"]["spec"]["initContainers"][0]["args"][1:]

    offline = cli(*render, HF_TOKEN="the-token", PATH="")
    assert fetched(offline.stdout) == ["owner/repo/resolve/main/m-Q8_0.gguf", "unknown"]
    assert "is not known here" in offline.stderr and not hub.requests
    assert not re.search("the-key|the-token", offline.stdout + offline.stderr)
    assert "data" not in next(yaml.safe_load_all(offline.stdout))
    pinned = cli(*render, "--pin")
    assert fetched(pinned.stdout) == [f"owner/repo/resolve/{commit}/m-Q8_0.gguf", SHA256]
    assert "is not known here" not in pinned.stderr and not list(cli.folder.glob("hf/*/*/blobs/*"))


@pytest.mark.parametrize(
    ("profile", "settings", "words"),
    [
        ("smollm", {"cpu": True}, "converted to GGUF on this machine"),
        ("./local.gguf", {"cpu": True}, "a file on this machine"),
        ("hf://owner/repo:Q4_K_M", {"cpu": True}, "--pin"),
        ("qwen", {}, "--target"),
        ("qwen", {"gateway": True}, "--gateway has no meaning"),
        ("qwen", {"gpus": "0"}, "--gpu-count"),
        ("qwen", {"cpu": True, "gpu_count": 2}, "can't both"),
        ("qwen", {"replicas": 0}, "--replicas"),
        ("qwen", {"namespace": "-n"}, "--namespace"),
        ("qwen", {"memory_limit": "24"}, "24Gi"),
    ],
)
def test_refusals(profile, settings, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local.gguf").touch()
    with pytest.raises(Failure) as caught:
        spec_for(profile, **settings)
    assert caught.value.exit_code == 2
    assert words in f"{caught.value.message} {caught.value.fix}"


@pytest.fixture
def cluster(cli):
    cluster = ClusterDeployment(load_settings())
    cluster.make_folder()
    cluster.state_file.path.write_bytes((ROOT / "tests/stored/cluster-1.json").read_bytes())
    return cluster


def test_a_server_that_only_the_spare_state_knows_of_keeps_its_name(cli):
    cli.deployment.mkdir(parents=True)
    shutil.copy(ROOT / "tests/stored/state-1.json", cli.deployment / "state.spare.json")
    with pytest.raises(Failure, match="runs on this machine"):
        choose(load_settings(runtime="kubernetes"), fresh=True)


def test_a_stored_deployment_stays_on_its_cluster(cli, cluster, monkeypatch):
    status = cli.json("status", PATH="")
    assert (status["profile"], status["device"], status["running"]) == ("text", "cpu", False)
    assert status["url"] == "http://llamadeploy-default.life.svc:8089"
    assert "kubectl does not run" in status["problem"]
    assert "Would stop text" in cli("down", "--dry-run", PATH="").stderr
    assert "does not work on Kubernetes" in cli.fails("key", "rotate", code=2)["message"]

    monkeypatch.setenv("LLAMADEPLOY_RUNTIME", "docker")
    assert choose(load_settings(), fresh=True) == "kubernetes"
    with pytest.raises(Failure, match="runs on Kubernetes"):
        choose(load_settings(runtime="native"), fresh=True)
    cluster.update(stopped=True)
    assert (choose(load_settings()), choose(load_settings(), fresh=True)) == ("kubernetes", "local")


@pytest.mark.parametrize("mishap", ["a full disk", "no tidying up"])
def test_a_mishap_on_the_side_does_not_spoil_the_undoing(cluster, monkeypatch, mishap):
    old, new, rolled_out = cluster.read().current, spec_for("qwen", target="sm_86"), []

    def fail(error):
        def raiser(*args):
            raise error

        return raiser

    def run(rollout):
        rolled_out.append(rollout._spec)
        if rollout._spec == old.spec:
            return old.proof
        if mishap == "a full disk":
            monkeypatch.setattr(cluster, "write", fail(OSError(errno.ENOSPC, "No space")))
        raise Failure("wrong-answer", "", "")

    cluster.kubectl = SimpleNamespace(place=cluster.read().place, get=lambda *what: [])
    monkeypatch.setattr(Rollout, "run", run)
    monkeypatch.setattr(cluster_objects, "check", lambda *args: None)
    refusal = fail(Failure("cluster-refused", "", ""))
    monkeypatch.setattr(cluster_objects, "remove_unused", refusal)
    backend = KubernetesBackend(cluster.settings, SILENT)
    backend.deployment = cluster
    with pytest.raises(Failure) as caught:
        transaction.replace(backend, new)
    assert (caught.value.cause, caught.value.details) == ("wrong-answer", {"restored": "text"})
    assert rolled_out == [new, old.spec]


def test_an_evicted_pod_does_not_let_its_revision_skip_the_hold(cluster, monkeypatch):
    spec, holds = cluster.read().current.spec, []
    pods = [
        {"metadata": {"uid": phase, "labels": {REVISION: revision}}, "status": {"phase": phase}}
        | {"spec": {}}
        for revision, phase in [("another", "Running"), (spec.manifests.revision, "Failed")]
    ]
    cluster.kubectl = SimpleNamespace(get=lambda *what: pods)
    monkeypatch.setattr(cluster_objects, "apply", lambda *_, hold=False: holds.append(hold))
    monkeypatch.setattr(Rollout, "_watch", lambda *args: [])
    monkeypatch.setattr(Rollout, "_slowest", lambda *args: None)
    Rollout(spec, cluster, SILENT).run()
    assert holds == [True, False]


def test_a_damaged_state_from_before_a_move_hides_no_live_cluster(cluster):
    (damaged := cluster.folder / "state.json").write_text("{")
    chosen = choose(load_settings())
    damaged.unlink()  # or the tests' own `down` would go to that cluster
    assert chosen == "kubernetes"


def test_a_server_on_this_machine_stays_here(monkeypatch):
    deployment = LocalDeployment("default")
    deployment.make_folder()
    (deployment.folder / "state.json").write_bytes(
        (ROOT / "tests/stored/state-1.json").read_bytes()
    )
    deployment.update(stopped=False)
    with pytest.raises(Failure, match="--replicas is only for Kubernetes"):
        choose(load_settings(replicas=2), fresh=True)
    monkeypatch.setenv("LLAMADEPLOY_RUNTIME", "kubernetes")
    assert choose(load_settings()) == "local"
    with pytest.raises(Failure, match="runs on this machine"):
        choose(load_settings(), fresh=True)


@pytest.mark.parametrize(
    ("answer", "reply", "passes"),
    [
        ("4", {"content": "the the the"}, False),
        ("4", {"content": 'It is \\ "4".'}, True),
        (r"a \"b\"", {"content": 'é\nA "B"'}, True),
        ("Tokyo", {"content": "", "reasoning_content": "Tokyo"}, True),
        ('"content":"', {"content": "Anything"}, True),
        ('"embedding":[', {"embedding": [0.1]}, True),
    ],
)
def test_the_start_up_probe_judges_only_the_models_words(tmp_path, answer, reply, passes):
    script = (ROOT / "templates/kubernetes/probe.sh").read_text().replace("/config/", "./")
    text = json.dumps(reply | {"created": 1234}, separators=(",", ":"), ensure_ascii=False)
    for name, content in {
        "ask.sh": "ask() { cat reply; }",
        "reply": text,
        "answer": answer,
    }.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    assert (subprocess.run(["sh", "-c", script], cwd=tmp_path).returncode == 0) == passes


@pytest.fixture
def fetch(hub, tmp_path):
    """Runs the init container's script, as a new pod would on a shared claim."""
    hub.publish("owner/repo", {"m.gguf": CONTENT})

    def run(pod, digest=SHA256, **env):
        script, link = ROOT / "templates/kubernetes/fetch.sh", tmp_path / pod / "m.gguf"
        return subprocess.run(
            ["sh", script, link, "owner/repo/resolve/main/m.gguf", digest],
            env={"PATH": os.environ["PATH"], "CACHE": tmp_path, "HF_ENDPOINT": hub.url, **env},
            capture_output=True,
            text=True,
        ).stdout

    return run


def test_a_pod_resumes_a_download_and_the_next_needs_none(fetch, hub, tmp_path):
    (tmp_path / "llamadeploy-1").mkdir()
    (tmp_path / f"llamadeploy-1/{SHA256}.part").write_bytes(CONTENT[:1000])
    hub.token = "secret"
    assert "error [hub-auth]" in fetch("first", "unknown")
    assert "Ready" in fetch("first", "unknown", HF_TOKEN="secret")
    assert [wanted for _, _, wanted in hub.downloads()] == ["bytes=1000-"]
    hub.status = 500
    assert "Ready" in fetch("second")
    assert (tmp_path / "second/m.gguf").read_bytes() == CONTENT


def test_a_pod_keeps_no_file_with_the_wrong_hash(fetch, hub, tmp_path):
    hub.served_as["m.gguf"] = CONTENT[::-1]
    assert "error [model-corrupt]" in fetch("pod")
    assert [path.suffix for path in (tmp_path / "llamadeploy-1").iterdir()] == [".lock"]
    assert not (tmp_path / "pod").exists()
