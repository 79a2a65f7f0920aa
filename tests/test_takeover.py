"""Today's code takes over what the latest release started, and keeps that release's interface."""

import inspect
import pkgutil
import shutil
from pathlib import Path

import pytest
from rig import ROOT, release
from rig.cli import identity
from rig.faults import NEW_IS_RUNNING, Stage, case

RUNTIMES = [case("native"), case("docker")]


def test_the_release_is_what_runs_whatever_pythonpath_says(cli):
    cli.env["PYTHONPATH"] = str(ROOT / "src")
    assert Path(release.describe(cli, "location")).is_relative_to(ROOT / "src")
    released = release.describe(release.cli_like(cli), "location")
    assert Path(released).is_relative_to(release.prefix())


def assert_taken_over(stage, profile, **request):
    """`status` and `verify` know the release's servers, and leave them running."""
    cli = stage.cli
    stage.forget_speed()
    before = set(identity(cli, stage.runtime))
    assert len(before) >= 1 + stage.gateway
    for command in ("status", "verify"):
        found = cli.json(command)
        assert (found["phase"], found["running"], found["problem"]) == ("serving", True, None)
        assert (found["url"], found["runtime"]) == (stage.url, stage.runtime)
        assert (found["profile"], found["gateway"]) == (profile, stage.gateway)
        assert stage.answering(**request)
        assert set(identity(cli, stage.runtime)) == before


def assert_goes_down(stage):
    assert stage.cli.json("down")["phase"] == "stopped"
    assert identity(stage.cli, stage.runtime) == [] and stage.answering() is None


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_plain_deployment(cli, runtime):
    stage = Stage(cli, runtime)
    release.cli_like(cli)("up", stage.old, *stage.options)
    assert_taken_over(stage, "old")
    assert cli.json("switch", stage.new)["previous"] == "old" and stage.settled() == "new"
    assert cli.json("rollback")["previous"] == "new" and stage.settled() == "old"
    assert_goes_down(stage)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_deployment_with_keys_a_gateway_and_a_past(cli, runtime):
    stage = Stage(cli, runtime, gateway=True)
    released = release.cli_like(cli)
    released("up", stage.profile("first"), *stage.options, "--auth")
    released("switch", stage.old)
    keys = released.json("key", "create", "kept", "revoked")["keys"]
    secrets = {key["name"]: key["secret"] for key in keys}
    released("key", "revoke", "revoked")
    listed = released.json("key", "list")["keys"]

    def assert_only_the_kept_key_reaches(profile):
        for stage.key in (None, secrets["revoked"]):
            assert stage.answering() is None
        stage.key = secrets["kept"]
        assert stage.settled() == profile

    stage.key = secrets["kept"]
    assert_taken_over(stage, "old")
    assert [key["id"] for key in cli.json("key", "list")["keys"]] == [key["id"] for key in listed]
    assert cli.json("rollback")["previous"] == "old"  # to what only the release had started
    assert_only_the_kept_key_reaches("first")
    assert cli.json("switch", stage.new)["previous"] == "first"
    assert_only_the_kept_key_reaches("new")
    cli("rollback")
    assert_only_the_kept_key_reaches("first")
    assert_goes_down(stage)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_router(cli, runtime):
    stage = Stage(cli, runtime)
    started = release.cli_like(cli).json("router", stage.old, stage.new, *stage.options)

    def states():
        return {each["name"]: each["state"] for each in cli.json("router", "list")["models"]}

    assert_taken_over(stage, started["profile"], model="old")
    cli("router", "unload", "new")
    assert states() == {"old": "loaded", "new": "unloaded"}
    cli("switch", "new")
    assert states()["new"] == "loaded" and stage.answering(model="new") == "new"

    cli("up", stage.profile("single"))
    assert stage.settled() == "single"
    assert cli.json("rollback")["profile"] == started["profile"]
    assert [stage.answering(model=name) for name in states()] == ["old", "new"]
    assert_goes_down(stage)


def test_a_switch_that_was_cut_off(cli):
    stage = Stage(release.cli_like(cli), "native")
    stage.up()
    assert stage.tripped({NEW_IS_RUNNING: "SIGKILL"}, "switch", stage.new).code == -9
    assert stage.answering() == "new"
    stage.cli = cli
    assert stage.settled() == "old" and "was cut off" in cli.said
    assert_goes_down(stage)


def test_every_command_option_and_argument_is_kept(cli):
    released, today = (release.describe(each, "commands") for each in (release.cli_like(cli), cli))
    samples = {"logs -f as a flag", "key revoke argument 1 several times", "up --host with a value"}
    assert {*samples, "render --format as k8s"} <= set(released["accepts"])
    assert sorted(set(released["accepts"]) - set(today["accepts"])) == []
    for command, required in released["requires"].items():
        assert set(today["requires"][command]) <= set(required), command


def test_every_setting_is_kept(cli):
    released, today = (release.describe(each, "settings") for each in (release.cli_like(cli), cli))
    assert "drain_timeout" in released
    assert sorted(set(released) - set(today)) == []


def assert_takes_the_same_calls(function, parameters):
    signature = inspect.signature(function)
    named = [each for each in parameters if not each["kind"].startswith("VAR_")]
    signature.bind(**{each["name"]: None for each in named})
    signature.bind(**{each["name"]: None for each in named if each["required"]})
    positional = [each["name"] for each in named if each["kind"] != "KEYWORD_ONLY"]
    assert list(signature.bind_partial(*positional).arguments) == positional, "another order"


def test_the_python_names_that_were_documented_or_that_commands_called_are_kept(cli):
    released = release.describe(release.cli_like(cli), "names")
    samples = {"lifecycle:up", "router.lifecycle:up", "keys:create", "status:Status"}
    assert {f"llamadeploy.deploy.{name}" for name in samples} <= released.keys()
    assert released["llamadeploy.deploy.lifecycle:up"][0]["name"] == "loaded"
    broken = []
    for path, parameters in sorted(released.items()):
        try:
            found = pkgutil.resolve_name(path)
            if parameters is not None:
                assert_takes_the_same_calls(found, parameters)
        except (ImportError, AttributeError, TypeError, AssertionError) as error:
            broken.append(f"{path}: {error}")
    assert not broken, "\n".join(broken)


def without_a_server(stage, run):
    log = stage.cli.folder / "server.log"
    log.write_text("couldn't bind HTTP server socket, hostname: x, port: 9000\n")
    bundle = stage.cli.folder / "old.bundle"
    bundle.unlink(missing_ok=True)
    run("status")
    run("targets")
    run("profiles", "list")
    run("profiles", "show", stage.old)
    run("profiles", "check", stage.old)
    run("profiles", "import", "--command", "llama-server -m model.gguf -c 512")
    run("profiles", "schema")
    run("plan", stage.old, "--target", "sm_86", "--vram", "24", "--set", "fit=true")
    run("render", stage.old, *stage.options, "--format", "flags")
    run("render", "qwen", "--format", "k8s", "--target", "sm_86")
    run("build", "--target", "sm_86", "--runtime", "docker", "--dry-run")
    run("pull", stage.old)
    run("bundle", "create", stage.old, "--target", "sm_86", "--no-image", "--output", bundle)
    run("bundle", "load", bundle, "--as", "loaded")
    run("bundle", "list")
    run("bundle", "remove", "loaded", "--yes")
    run("prune", "--dry-run")
    run("diagnose", log)
    run("watchdog", "install", "--dry-run")
    run("up", "--no-such-option", code=2)
    run("verify", code=1)


def with_one_model(stage, run):
    up = ["up", stage.old, *stage.options, "--auth", "--set", "save_slots=true"]
    run(*up, "--dry-run")
    run(*up)
    stage.forget_speed()
    run("status")
    run("verify")
    run("logs")
    run("doctor")
    run("watchdog", "run")
    run("watchdog", "status")
    run("bench", "--prompt-tokens", 16, "--tokens", 4, "--runs", 1)
    run("tune", stage.old, "--dry-run")
    run("slots", "save", 0, "saved")
    run("slots", "list")
    run("slots", "restore", 0, "saved")
    run("slots", "erase", 0)
    run("key", "create", "one")
    run("key", "rotate", "one")
    run("key", "list")
    run("key", "revoke", "one")
    run("switch", stage.new)
    run("switch", stage.profile("bad", extra_args=["--no-such-flag"]), code=1)
    run("diagnose")
    run("rollback", "--dry-run")
    run("rollback")
    run("down", "--dry-run")
    run("down")


def with_a_router(stage, run):
    up = ["router", "up", stage.old, stage.new, *stage.options]
    run(*up, "--dry-run")
    run(*up)
    run("status")
    run("router", "unload", "new")
    run("router", "load", "new")
    run("router", "list")
    run("down")


@pytest.mark.parametrize("commands", [without_a_server, with_one_model, with_a_router])
def test_every_json_key_and_exit_code_is_kept(cli, commands):
    stage = Stage(cli, "native", gateway=commands is with_one_model)

    def keys_printed_by(version):
        printed = set()

        def run(*words, code=0):
            keys = set(release.key_paths(version.json(*words, code=code)))
            assert keys
            printed.update(f"{' '.join(map(str, words))}: {key}" for key in keys)

        shutil.rmtree(cli.home, ignore_errors=True)
        commands(stage, run)
        return printed

    lost = keys_printed_by(release.cli_like(cli)) - keys_printed_by(cli)
    lost -= {"profiles schema: .properties.probes.anyOf[].minItems"}  # a limit that was lifted
    assert not lost, "\n".join(sorted(lost))
