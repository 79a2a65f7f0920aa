"""Real clients at pinned versions. Run them only in a network that has nothing but our server."""

import functools
import os
from unittest import mock

from llamadeploy.image import conda
from llamadeploy.report import SILENT
from llamadeploy.support.files import short_hash
from rig import cached, llama, run, shapes

FROM_CONDA = ["nodejs 22.*", "python 3.12.*"]  # aider runs on no later Python
FROM_NPM = [
    "@anthropic-ai/claude-code@2.1.358",
    "@continuedev/cli@1.5.47",
    "@openai/codex@0.177.3",
    "cline@3.0.76",
    "opencode-ai@1.19.5",
]
FROM_PYPI = {"aider": "aider-chat==0.86.2", "litellm": "litellm[proxy]==1.108.22"}
CONTEXT = 98304  # the toy's tokens are short, and Claude Code's first request is long


@cached("clients-{}", "Installing Node.js, six coding agents and LiteLLM")
def _installed(folder, _pins):
    conda.install(FROM_CONDA, folder / "base", SILENT)
    path = {"PATH": f"{folder}/base/bin:/usr/bin:/bin"}
    npm = [folder / "base/bin/npm", "--global", "--prefix", folder]
    run(*npm, "install", "--ignore-scripts", "--no-audit", *FROM_NPM, env=os.environ | path)
    # These two put their program in place with a script, which may run it.
    scripted = ["@anthropic-ai/claude-code", "opencode-ai"]
    run("unshare", "--net", *npm, "rebuild", *scripted, env=path | {"HOME": str(folder / "home")})
    for program, package in FROM_PYPI.items():  # each in its own environment, as their pins clash
        run(folder / "base/bin/python", "-m", "venv", folder / program)
        run(folder / program / "bin/pip", "install", package, env=os.environ | {"PYTHONPATH": ""})
        (folder / "bin" / program).symlink_to(folder / program / "bin" / program)


def path():
    """A PATH that has the clients, and otherwise only the system's programs."""
    folder = _installed(short_hash(repr([FROM_CONDA, FROM_NPM, FROM_PYPI]), 8))
    return f"{folder}/bin:{folder}/base/bin:/usr/bin:/bin"


@cached("long-toy-model")
def _long_toy(folder):
    shape = functools.partial(shapes.dense, "llama", 512, 256, 2, 1, 49152, CONTEXT)
    with mock.patch.dict(shapes.SHAPES, toy=shape):
        shapes.write(folder / "toy.gguf", "toy", layers=1, filled=True).chmod(0o644)


def says_paris():
    """The keys of a profile that reads any prompt in seconds, and answers with that one word."""
    return {
        "model": _long_toy() / "toy.gguf",
        "chat_template_file": llama.template("Qwen-Qwen2.5-7B-Instruct"),
        "context": CONTEXT,
        "parallel": 1,
        "threads": 1,
        "probes": [shapes.PROBE],
        # The end of the answer is its second choice, and its first once it has said the word.
        "extra_args": ["--logit-bias", "2+40", "--repeat-last-n", "1", "--repeat-penalty", "100"],
    }


if __name__ == "__main__":
    path()
