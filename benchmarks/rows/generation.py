"""Tokens a second on the CPU."""

from rig import llama
from rig.cli import free_port

from benchmarks.peers import Ollama
from benchmarks.stage import bare_command, on_cpu, smollm
from benchmarks.table import by_turns, ratio_row

_METHOD = "SmolLM2-135M Q8_0, streamed and timed at the client."


def against_bare(stage):
    cli, port = stage.cli("ours"), free_port()
    url = cli.json("up", cli.profile("smollm", model=smollm(), context=4096), *on_cpu())["url"]
    bare = f"http://127.0.0.1:{port}"
    stage.await_server(stage.launch(bare_command(cli, port)), bare)
    found = by_turns(stage.rounds(15), ours=stage.speedometer(url), bare=stage.speedometer(bare))
    peer = "bare llama-server, same flags"
    yield ratio_row(
        "Generation", found["ours"], peer, found["bare"], "tok/s", _METHOD, at_least=0.98
    )


def against_peers(stage):
    cli, conda = stage.cli("ours"), stage.cli("conda")
    profile = cli.profile("smollm", model=smollm(), context=4096)
    ours = cli.json("up", profile, *on_cpu())["url"]
    theirs = conda.json("up", profile, *on_cpu(llama.b9222()))["url"]
    ollama = Ollama(stage)
    found = by_turns(
        stage.rounds(9),
        ours=stage.speedometer(ours),
        conda=stage.speedometer(theirs),
        ollama=stage.speedometer(ollama.url, ollama.add("smollm", smollm(), num_ctx=4096)),
    )
    method = f"{_METHOD} Ours is the tests' build, made as `build --native` makes one."
    measure = "CPU generation after `build --native`"
    for key, peer, goal in (("ollama", ollama.name, 1.1), ("conda", "conda-forge's b9222", 2)):
        yield ratio_row(measure, found["ours"], peer, found[key], "tok/s", method, at_least=goal)
