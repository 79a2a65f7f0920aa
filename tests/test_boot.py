"""One machine's life, from the README's first command to `uninstall`, on a real kernel and systemd.

The steps build on each other. The model is an embedding model, as an emulated CPU would spend
minutes on each proof of the smallest one that chats.
"""

import json
import shlex

import pytest
from rig import vm

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(vm.why_not()), reason=vm.why_not() or "")]

FIRST, SECOND = (
    f"hf://rig/{name}/minilm.gguf --set embeddings=true" for name in ("first", "second")
)
PORTS = {"default": 8089, "boxed": 8090}
STATE = "/home/ann/.local/state/llamadeploy/deployments"
TIMER = "llamadeploy-watchdog-ann.timer"
NO_ROUND = "! grep -aqs 'watchdo[g].run' /proc/[0-9]*/cmdline"
EMBED = """
import json, sys, urllib.request
body = json.dumps({"input": ["A dog barks.", "The puppy is barking.", "Taxes are due."]}).encode()
reply = urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[1]}/v1/embeddings", body)
first, *rest = (each["embedding"] for each in json.load(reply)["data"])
print([sum(a * b for a, b in zip(first, other)) for other in rest])
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with vm.machine(tmp_path_factory.mktemp("vm")) as machine:
        yield machine


def stored(machine, name, file):
    return json.loads(machine.look(f"cat {STATE}/{name}/{file}.json"))


def last_event(machine, name):
    event = stored(machine, name, "watchdog")["events"][-1]
    return event["action"], event["cause"]


def require_answer(machine, name):
    near, far = json.loads(machine.look(f"python3 -c {shlex.quote(EMBED)} {PORTS[name]}"))
    assert near > far + 0.2


def require_proven_since_boot(machine, *names):
    for name in names:
        journal = f"{STATE}/{name}/watchdog.json"
        machine.wait_until(f"grep -q $(cat /proc/sys/kernel/random/boot_id) {journal}")
        machine.wait_until(NO_ROUND)  # the journal is also written as a restart begins
        assert stored(machine, name, "watchdog")["verdict"] in ("healed", "healthy")
        require_answer(machine, name)
    assert machine.look("loginctl list-sessions --no-legend") == ""


def test_the_first_command_on_a_bare_system(machine):
    machine("! command -v docker && ! python3 -m ensurepip --version && ! python3 -m pip --version")
    # conda-forge, which would have stood in, can't be reached from here.
    machine(f"./llamadeploy up {FIRST}", code=1)
    for said in ("Borrowing pip", "Installing its libraries", "sudo apt install libgomp1"):
        assert said in machine.said
    machine("sudo apt-get update; sudo apt-get install --yes libgomp1")
    report = machine.json(f"up {FIRST}")
    assert report["runtime"] == "native" and "archive" in machine.said
    assert "will start it after a reboot" in machine.said
    require_answer(machine, "default")


def test_a_native_server_comes_back_by_its_boot_unit_alone(machine):
    machine.reboot()
    require_proven_since_boot(machine, "default")
    assert last_event(machine, "default") == ("healed", "rebooted")


def test_provision_and_a_container_in_the_same_login(machine):
    up = f"./llamadeploy up {FIRST} --name boxed --port {PORTS['boxed']} --json"
    report = json.loads(machine(f"./llamadeploy provision --yes >&2; {up}"))
    assert report["runtime"] == "docker" and report["server"].startswith("llamadeploy:cpu-")
    require_answer(machine, "boxed")
    assert machine.json("provision --yes")["changed"] is False


def test_the_timer_brings_back_a_container_that_was_removed(machine):
    machine.look("docker rm --force $(docker ps --quiet)")
    machine.wait_until(f"grep -q healed {STATE}/boxed/watchdog.json")
    assert last_event(machine, "boxed") == ("healed", "server-crashed")
    require_answer(machine, "boxed")


def test_both_come_back_after_a_reboot(machine):
    machine.reboot()
    require_proven_since_boot(machine, *PORTS)
    machine.look(f"systemctl is-active {TIMER}")


def test_a_power_cut_in_mid_switch_is_undone_even_with_no_watchdog(machine):
    machine.look(f"systemctl disable --now {TIMER}")
    machine.wait_until(NO_ROUND)
    before = {name: stored(machine, name, "state")["current"]["plan"] for name in PORTS}
    for name in PORTS:  # frozen with the old server gone, and the new one running but unproven
        machine(
            f"""log=~/{name}.log
            setsid ./llamadeploy switch {SECOND} --set alias=second --name {name} >$log 2>&1 &
            until grep -qs Asking $log; do kill -0 $! || {{ cat $log; exit 1; }}; sleep 0.1; done
            kill -STOP $!"""
        )
        assert stored(machine, name, "state")["pending"]
    machine.cut_power()
    machine.power_on()
    for name, port in PORTS.items():
        machine.wait_until(f"grep -q switch-cut-off {STATE}/{name}/watchdog.json")
        assert last_event(machine, name) == ("healed", "switch-cut-off")
        state = stored(machine, name, "state")
        assert not state["pending"] and state["current"]["plan"] == before[name]
        require_answer(machine, name)
        ask = f"import urllib.request as u; print(u.urlopen('http://127.0.0.1:{port}/v1/models').read())"
        assert "second" not in machine.look(f"python3 -c {shlex.quote(ask)}")
    assert machine.look("loginctl list-sessions --no-legend") == ""


def test_uninstall_leaves_nothing_of_ours(machine):
    machine.look(f"systemctl enable --now {TIMER}")
    report = machine.json("uninstall --yes --weights --keys")
    kinds = {part["kind"] for part in report["parts"]}
    assert kinds >= {"unit", "deployment", "image", "build", "weights", "environment"}
    left = machine(
        """find /etc/systemd ~/.config ~/.local ~/.cache -name 'llamadeploy*' -o -name '*.gguf'
        find . -maxdepth 1 -name .venv
        docker ps --all --quiet; docker network ls --quiet --filter type=custom
        docker images --quiet --filter label=llamadeploy.arch
        systemctl list-units --all --no-legend 'llamadeploy*'
        systemctl --user list-units --all --no-legend 'llamadeploy*'
        grep -lx llama-server /proc/[0-9]*/comm || true"""
    )
    assert left == ""
