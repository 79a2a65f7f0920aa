"""What stays with a deployment from one command to the next, and what is said when it does not."""

import pytest
from rig import tools
from rig.marks import native_only

ROME = [{"prompt": "What is the capital of Italy?", "expect": "Rome"}]
QUICK = {"context": 256, "parallel": 1, "threads": 1, "probes": ROME}
IN_DOCKER = pytest.param("docker", marks=[pytest.mark.engine, pytest.mark.slow])


def changes(preview):
    """Less the prompt cache, whose size follows the RAM that is spare at the moment."""
    return {
        c["key"]: (c["old"], c["new"]) for c in preview["changes"] if "cache_ram" not in c["key"]
    }


@pytest.mark.parametrize("site", ["native", IN_DOCKER], indirect=True)
def test_restart_brings_back_what_an_up_after_down_says_it_would_lose(cli, site, models):
    cli.env["LLAMADEPLOY_CADDY_BIN"] = str(tools.caddy())
    assert cli.fails("restart")["cause"] == "not-running" and not cli.deployment.exists()
    profile = cli.profile("text", model=models.smollm, **QUICK)
    first = cli.json("up", profile, *site.options, "--tls", "--auth", "--set", "context=512")
    key = (cli.deployment / "api-key").read_text()
    assert changes(cli.json("up", profile, "--set", "context=512", "--dry-run")) == {}
    assert "no longer" not in cli.said
    preview = cli.json("up", profile, "--no-auth", "--dry-run")
    assert changes(preview) == {"context": (512, 256), "auth": (True, False)}
    assert "no longer have its API key, --set context=512." in cli.said

    cli.profile("text", model=models.scrambled, **QUICK)
    assert cli.json("status")["warnings"] == [
        f"{profile} has changed since it was deployed. Run `up` again to take that up."
    ]
    cli("down")
    cli.json("up", profile, *site.options, "--dry-run")
    assert "no longer have TLS, its API key, --set context=512" in cli.said
    assert "`llamadeploy restart` brings it back" in cli.said
    again = cli.json("restart")
    same = ("url", "context", "weights", "key_file", "previous", "running")
    assert [again[each] for each in same] == [first[each] for each in same]
    assert (cli.deployment / "api-key").read_text() == key

    before = set(site.identity())
    assert cli.json("restart")["previous"] is None and set(site.identity()) != before


@native_only
def test_a_routers_options_stay_until_down(cli, site, models):
    router = ["router", *(cli.profile(name, model=models.smollm, **QUICK) for name in "ab")]
    cli(*router, *site.options, "--sleep-idle", 600, "--models-max", 1)
    preview = cli.json(*router, "--dry-run")
    assert (changes(preview), preview["models_max"]) == ({}, 1) and "600" in preview["preset"]
    assert "until `down`: --models-max 1 --sleep-idle 600" in cli.said
    assert "already runs as planned" in cli(*router).stderr
    preview = cli.json(*router, "--set", "sleep_idle=null", "--dry-run")
    assert changes(preview) == {f"models.{name}.sleep_idle": (600, None) for name in "ab"}
    turned = cli.json("router", *router[:0:-1], "--dry-run")
    assert changes(turned) == {"models": (["a", "b"], ["b", "a"])}
    cli("down")
    assert "600" not in cli.json(*router, *site.options, "--dry-run")["preset"]
    assert "no longer have --models-max 1, --sleep-idle 600" in cli.said


@pytest.mark.slow
@native_only
def test_the_record_follows_a_rollback_and_outlives_a_new_key(cli, site, models):
    profile = cli.profile("text", model=models.smollm, **QUICK)
    cli("up", profile, *site.options, "--set", "max_tokens=50")
    cli("up", profile, "--set", "max_tokens=60")
    cli("rollback")
    cli("key", "create", "laptop")
    (entry,) = cli.json("export")["deployments"].values()
    assert (entry["profile"]["max_tokens"], entry["auth"]) == (50, True)
