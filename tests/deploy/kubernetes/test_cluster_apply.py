"""`apply`, `export`, `restart` and `ls` on a real cluster. These tests need root."""

from types import SimpleNamespace

import pytest
import yaml
from rig import cluster as rig
from rig.cli import ask, wait_for
from rig.hub import Hub

pytestmark = pytest.mark.slow

NAMESPACE = "models"
ENTRY = {
    "model": "hf://owner/repo/smollm.gguf",
    "context": 256,
    "parallel": 1,
    "threads": 1,
    "probes": [{"prompt": "What is the capital of Italy?", "expect": "Rome"}],
    "runtime": "kubernetes",
    "namespace": NAMESPACE,
    "image": rig.IMAGE,
    "auth": False,
}


@pytest.fixture(scope="module")
def cluster():
    if reason := rig.why_not():
        pytest.skip(reason)
    with rig.running() as running:
        running.namespace(NAMESPACE)
        yield running


@pytest.fixture
def site(cluster, cli, models):
    hub = cluster.call(Hub, rig.ADDRESS)
    hub.publish("owner/repo", {"smollm.gguf": models.smollm.read_bytes()})
    cli.program = [*cluster.inside, *cli.program]
    cli.env |= cluster.env | {"HF_ENDPOINT": hub.url}
    cli.env.pop("HF_TOKEN", None)
    file = cli.folder / "llamadeploy.yaml"

    def get(*args):
        return cluster.get(*args, "-n", NAMESPACE)

    def service(name):
        return get("service", f"llamadeploy-{name}")["spec"]

    def apply(*options, code=0):
        found = cli.json("apply", *options, code=code)["deployments"]
        return {each["name"]: each for each in found}

    yield SimpleNamespace(
        file=file,
        write=lambda **all: file.write_text(yaml.safe_dump({"deployments": all}, sort_keys=False)),
        apply=apply,
        actions=lambda *a, **k: {name: each["action"] for name, each in apply(*a, **k).items()},
        kubectl=lambda *args: cluster.kubectl("-n", NAMESPACE, *args),
        pods=lambda: {
            pod["metadata"]["name"] for pod in get("pods", "-l", "llamadeploy/revision")["items"]
        },
        services=lambda: {each["metadata"]["name"] for each in get("services")["items"]},
        port=lambda name: service(name)["ports"][0]["port"],
        ask=lambda name: cluster.call(ask, f"http://{service(name)['clusterIP']}:8089"),
    )
    for each in cli.json("ls")["deployments"]:
        cli("down", "--name", each["name"])
    hub.close()


def changes(outcome):
    return {each["key"]: (each["old"], each["new"]) for each in outcome["changes"]}


def test_what_a_cluster_cannot_run_stops_the_whole_file(cli, site):
    router = {"models": [ENTRY["model"]], "runtime": "kubernetes", "namespace": NAMESPACE}
    for bad, said in [(router, "does not work on Kubernetes"), (ENTRY | {"tls": True}, "tls")]:
        site.write(good=ENTRY, bad=bad)
        line = site.file.read_text().splitlines().index("  bad:") + 1
        message = cli.fails("apply", code=2)["message"]
        assert message.startswith(f"{site.file}:{line}: `bad`") and said in message
        assert not site.services() and not cli.json("ls")["deployments"]


def test_a_file_is_applied_changed_and_pruned(cli, site):
    site.write(chat=ENTRY | {"replicas": 2, "port": 9000}, spare=ENTRY)
    assert site.actions("--dry-run") == {"chat": "created", "spare": "created"}
    assert not site.services()
    assert site.actions() == {"chat": "created", "spare": "created"}
    first = site.pods()
    assert (len(first), site.port("chat")) == (3, 9000) and "Rome" in site.ask("spare")
    assert site.actions() == site.actions("--check") == {"chat": "unchanged", "spare": "unchanged"}
    assert site.pods() == first
    rows = [line.split()[:4] for line in cli("ls").stdout.splitlines()]
    assert rows[1] == ["chat", "serving", "smollm", "http://llamadeploy-chat.models.svc:9000"]

    site.kubectl("scale", "deployment", "llamadeploy-chat", "--replicas=1")
    wait_for(lambda: len(site.pods()) == 2, "a pod to go")
    assert site.actions("--check", code=1) == {"chat": "changed", "spare": "unchanged"}
    assert site.actions() == {"chat": "changed", "spare": "unchanged"} and len(site.pods()) == 3

    # What is taken out goes back to its default, and one entry's failure is its own.
    wrong = {"probes": [{"prompt": "Say hi.", "expect": "xylophone"}], "max_tokens": 8}
    site.write(spare=ENTRY | wrong, chat=ENTRY | {"context": 512})
    assert changes(site.apply("--dry-run")["chat"]) == {
        "context": (256, 512),
        "port": (9000, 8089),
        "replicas": (2, None),
    }
    found = site.apply(code=1)
    assert (found["spare"]["cause"], found["spare"]["restored"]) == ("wrong-answer", "smollm")
    assert found["chat"]["action"] == "changed" and len(site.pods()) == 2
    assert "Rome" in site.ask("chat") and "Rome" in site.ask("spare")
    assert {pod for pod in first if "spare" in pod} < site.pods()

    # A deployment can't move while it runs, whether the namespace is changed or taken out.
    for namespace in ("default", None):
        site.write(chat=ENTRY | {"context": 512, "namespace": namespace})
        assert "lives in" in cli.fails("apply", code=2)["message"]

    site.write(chat=ENTRY | {"context": 512})
    assert cli.json("apply", "--dry-run")["unlisted"] == ["spare"]
    assert site.actions("--prune") == {"chat": "unchanged", "spare": "removed"}
    assert site.services() == {"llamadeploy-chat"}


def test_what_up_made_is_exported_and_restarted(cli, site):
    profile = cli.profile("text", **{key: ENTRY[key] for key in list(ENTRY)[:5]})
    options = ["--namespace", NAMESPACE, "--image", rig.IMAGE, "--no-auth", "--memory-limit", "1Gi"]
    cli("up", profile, "--runtime", "kubernetes", *options)
    first = site.pods()
    site.file.write_text(cli("export").stdout)
    assert "owner/repo@" in site.file.read_text() and "memory_limit: 1Gi" in site.file.read_text()
    assert site.actions("--check") == site.actions() == {"default": "unchanged"}
    assert site.pods() == first

    assert cli.json("restart")["ready"] == 1
    second = site.pods()
    assert len(second) == 1 and second != first
    assert site.actions() == {"default": "unchanged"} and site.pods() == second

    cli("down")
    assert not site.services() and cli.json("ls")["deployments"][0]["phase"] == "stopped"
    assert cli.json("restart")["ready"] == 1 and "Rome" in site.ask("default")
    assert site.actions("--check") == {"default": "unchanged"}
