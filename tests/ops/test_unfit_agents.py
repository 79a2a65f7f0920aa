"""An agent's server whose prompt cache does not work: what is said, and what goes on serving."""

import psutil
from rig import llama, scripted
from rig.cli import ask, wait_for
from rig.faults import Stage
from rig.servers import serving

from llamadeploy.report import Reporter
from llamadeploy.server import agent_probes

LOSES_ITS_CACHE = """#!/bin/sh
[ -e {sign} ] && set -- "$@" --no-cache-prompt
exec {server} "$@"
"""


def agent_model(folder):
    template = llama.template("Qwen-Qwen2.5-7B-Instruct").read_text()
    return scripted.write(folder / "agent.gguf", scripted.agent(), template)


def test_the_watchdog_keeps_it_serving_and_asks_for_a_person(cli):
    stage, sign = Stage(cli, "native"), cli.folder / "no-cache"
    server = cli.script("server", LOSES_ITS_CACHE.format(sign=sign, server=llama.november()))
    keys = {"use": "agent", "context": 4096, "parallel": 1, "threads": 1}
    coder = cli.profile("coder", model=agent_model(cli.folder), **keys)
    assert "agent" in cli.json("up", coder, *stage.options, "--server-bin", server)["capabilities"]
    stage.forget_speed()

    sign.touch()
    (pid,) = stage.servers()
    psutil.Process(pid).kill()
    wait_for(lambda: not stage.servers(), "the server's end")
    (healed,) = cli.json("watchdog", "run")["deployments"]
    assert healed["verdict"] == "healed" and "not proven for agents" in cli.said
    assert "agent" not in cli.json("status")["capabilities"]

    stage.forget_speed()
    restored = stage.servers()
    assert cli.fails("verify")["cause"] == "cache-not-reused"
    (seen,) = cli.fails("watchdog", "run")["deployments"]
    assert (seen["verdict"], seen["cause"]) == ("needs-a-person", "cache-not-reused")
    assert stage.servers() == restored and "Tokyo" in ask(stage.url, "The capital of Japan?")


def test_beside_other_clients_the_cache_is_neither_blamed_nor_called_proven(tmp_path):
    warnings, reporter = [], Reporter()
    reporter.warn = warnings.append
    flags = ("-c", 4096, "-t", 1, "--no-cache-prompt")
    with serving(llama.november(), agent_model(tmp_path), *flags) as client:
        client.requests_in_flight = lambda: 1
        answers = agent_probes.prove_agent(client, reporter)
    assert ["cache from being judged" in text for text in warnings] == [True] * 3  # each API
    assert answers and not any("cached" in answer.question for answer in answers)
