"""Every profile and target, against the real Compose and two real llama-servers."""

import json
import os
import shlex
import subprocess

import pytest
import yaml
from rig import llama, run

from llamadeploy.deploy.local.prepare.dry_run import export
from llamadeploy.errors import Failure
from llamadeploy.image.targets import all_targets
from llamadeploy.plan import dialect, render
from llamadeploy.profile.catalog import files_by_name
from llamadeploy.profile.loader import load
from llamadeploy.profile.schema import Profile
from llamadeploy.settings import Settings

PROFILES = list(files_by_name())
EVERY_FLAG = """
extends: gemma4-e2b-fast
image_batch_tokens: null
draft: {type: simple}
alias: all
embeddings: true
experts: 3
override_tensors: [token_embd=CPU]
gpu_layers: all
load_mode: dio
threads: 1
threads_batch: 2
shared_context: true
gpu_sampling: true
save_slots: true
jinja: false
pooling: cls
lora: [{path: "a,b.gguf", scale: -0.5}, c.gguf]
sampling: {temperature: 0, top_k: -1, top_p: 1, min_p: 0.00001, repeat_penalty: 1.1, seed: -1,
  presence_penalty: -1, frequency_penalty: 1, repeat_last_n: 1k, dry_multiplier: 0.8}
"""


def plan_for(profile, runtime="docker", overrides=(), **settings):
    return export(load(profile, overrides), Settings(**settings), runtime)


def service(profile, **settings):
    return yaml.safe_load(render.compose(plan_for(profile, **settings)))["services"]["server"]


def value(args, flag):
    return args[args.index(flag) + 1]


@pytest.mark.engine
@pytest.mark.parametrize("profile", PROFILES)
def test_compose_accepts_every_profile_on_every_target(profile):
    for target in all_targets():
        plan = plan_for(profile, target=target.name, bind="::", overrides=["alias=$a: '\"\n"])
        config = ["docker", "compose", "--file", "-", "config", "--format", "json"]
        parsed = json.loads(run(*config, input=render.compose(plan)))["services"]["server"]
        assert [arg.replace("$$", "$") for arg in parsed["command"]] == list(plan.args)
        assert all(plan.args)


@pytest.mark.parametrize("build", [llama.b9222, llama.november])
@pytest.mark.parametrize("profile", [*PROFILES, "every flag"])
def test_real_servers_accept_the_flags_or_we_refuse_beforehand(build, profile, tmp_path):
    if profile == "every flag":
        profile = str(tmp_path / "every.yaml")
        (tmp_path / "every.yaml").write_text(EVERY_FLAG)
    if (build, profile) == (llama.b9222, "gemma4-e2b-fast"):
        with pytest.raises(Failure, match="image_batch_tokens") as caught:
            plan_for(profile, "native", target="sm_86", server_bin=build())
        assert "b10068" in caught.value.fix
        return
    for target in ("cpu", "sm_86"):
        args = plan_for(profile, "native", target=target, server_bin=build(), auth=True).args
        # These builds have no CUDA, and a device is looked up as it is parsed.
        assert "version" in run(build(), *(a.replace("CUDA0", "none") for a in args), "--version")


def test_the_shipped_table_agrees_with_the_real_help():
    for ref, build in [("b9222", llama.b9222), ("v1.0.0", llama.november)]:
        real, table = dialect.from_help(ref, run(build(), "--help")), dialect.for_ref(ref)
        assert [f for f in dialect._LIFETIMES if real.knows(f) != table.knows(f)] == []


def test_flags_are_spelt_for_the_ref():
    old = plan_for("qwen", target="sm_86", llama_ref="b10068").args
    new = plan_for("qwen", target="sm_86").args
    assert {"--no-mmap", "--mlock"} <= set(old) and "--load-mode" not in old
    assert value(new, "--cors-origins") == "localhost" and "--cors-origins" not in old
    assert value(new, "--load-mode") == "mlock" and "--mlock" not in new
    assert (value(old, "--device"), value(old, "--override-tensor")) == ("CUDA0", "exps=CPU")
    assert (value(old, "--spec-type"), value(old, "--fit")) == ("draft-mtp", "off")
    with pytest.raises(Failure, match="draft-mtp") as caught:
        plan_for("qwen", target="sm_86", llama_ref="b7700")
    assert "b9222" in caught.value.fix


def test_every_key_changes_the_plan(tmp_path):
    (tmp_path / "t.jinja").touch()
    values = {
        "model": "n.gguf", "mmproj": "q.gguf", "draft": "{n_max: 1}", "alias": "a", "gpu": "off",
        "override_tensors": "[a=CPU]", "load_mode": "none", "flash_attention": "on",
        "cache_type_k": "q8_0", "cache_type_v": "q8_0", "reasoning": "off", "env": "{A: b}",
        "chat_template_file": tmp_path / "t.jinja", "chat_template_kwargs": "{a: 1}",
        "extra_args": "[--a]", "probes": "[{prompt: a, expect: b}]", "llama_ref": "b12000",
        "image": "a:b", "bind": "::1", "cors_origins": "https://a.example", "use": "rerank",
        "split_mode": "row", "auto": "false", "sampling": "{seed: 1}", "pooling": "cls",
    }  # fmt: skip
    about_the_file = {"extends", "description", "deprecated", "gpu", "auto", "adjustable"}
    base = plan_for("m.gguf", overrides=["mmproj=p.gguf"], target="sm_86")
    needs_a_card = {"experts_margin"}
    for key in Profile.model_fields.keys() - about_the_file - needs_a_card:
        overrides = ["mmproj=p.gguf", f"{key}={values.get(key, 1)}"]
        assert plan_for("m.gguf", overrides=overrides, target="sm_86") != base, key


def test_gpus_come_by_reservation_and_on_jetson_by_runtime():
    def request(**settings):
        return service("qwen", **settings)["deploy"]["resources"]["reservations"]["devices"]

    nvidia = {"driver": "nvidia", "capabilities": ["gpu"]}
    assert request(target="sm_86") == [{**nvidia, "count": 1}]
    assert request(target="sm_121", gpus="all") == [{**nvidia, "count": "all"}]
    assert request(target="sm_90", gpus="1,3") == [{**nvidia, "device_ids": ["1", "3"]}]
    assert (
        value(service("qwen", target="sm_90", gpus="1,3")["command"], "--device") == "CUDA0,CUDA1"
    )
    for target in ("sm_87", "sm_87-jp7", "sm_110"):
        jetson = service("qwen", target=target)
        assert jetson["runtime"] == "nvidia" and "deploy" not in jetson
        assert jetson["environment"]["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert service("qwen", target="sm_87", gpu_groups="104")["group_add"] == ["video", "104"]
    assert not {"deploy", "runtime"} & service("qwen", target="cpu").keys()


def test_device_nodes_are_named_so_that_a_daemon_reload_keeps_them():
    shared = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]
    assert service("qwen", target="sm_86", gpus="2")["devices"] == ["/dev/nvidia2", *shared]
    assert "devices" not in service("qwen", target="sm_87")


def test_memlock_only_where_the_profile_locks():
    assert service("qwen", target="sm_86")["ulimits"] == {"memlock": {"soft": -1, "hard": -1}}
    assert "ulimits" not in service("smollm", target="sm_86")


def test_render_needs_no_engine_or_network_and_quotes_for_a_shell(cli):
    flags = cli(
        "render", "qwen", "--target", "sm_87", "--format", "flags", "--set", "alias=a 'b' $c"
    )
    assert value(shlex.split(flags.stdout), "--alias") == "a 'b' $c"
    compose = yaml.safe_load(cli("render", "hf://owner/repo:Q4_K_M", "--target", "sm_110").stdout)
    assert compose["services"]["server"]["image"] == "llamadeploy:sm_110-b12651"


def test_threads_follow_the_affinity_mask(cli):
    one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    command = [*one_cpu, *cli.program, "render", "qwen", "--target", "cpu", "--format", "flags"]
    args = shlex.split(subprocess.check_output(command, env=cli.env, text=True))
    assert (value(args, "--threads"), value(args, "--threads-batch")) == ("1", "1")
