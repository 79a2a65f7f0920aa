"""Real coding agents at pinned versions, and a place to run them that reaches only our server."""

import functools
import os
import sys
from unittest import mock

from llamadeploy.image import conda
from llamadeploy.report import SILENT
from llamadeploy.support.files import short_hash
from rig import cached, llama, run, shapes

NODE = "nodejs 22.*"
FROM_NPM = [
    "@anthropic-ai/claude-code@2.1.358",
    "@continuedev/cli@1.5.47",
    "@openai/codex@0.177.3",
    "cline@3.0.76",
    "opencode-ai@1.19.5",
]
CONTEXT = 98304  # the toy's tokens are short, and Claude Code's first request is long


@cached("clients-{}", "Installing Node.js and five coding agents")
def _from_npm(folder, _pins):
    conda.install([NODE], folder / "node", SILENT)
    path = {"PATH": f"{folder}/node/bin:/usr/bin:/bin"}
    npm = [folder / "node/bin/npm", "--prefix", folder]
    run(*npm, "install", "--ignore-scripts", "--no-audit", *FROM_NPM, env=os.environ | path)
    # These two put their program in place with a script, which tries it out.
    scripted = ["@anthropic-ai/claude-code", "opencode-ai"]
    run("unshare", "--net", *npm, "rebuild", *scripted, env=path | {"HOME": str(folder / "home")})


def path():
    """A PATH that has the agents, and otherwise only the system's programs."""
    folder = _from_npm(short_hash(repr([NODE, FROM_NPM]), 8))
    return f"{folder}/node_modules/.bin:{folder}/node/bin:/usr/bin:/bin"


@cached("long-toy-model")
def _long_toy(folder):
    shape = functools.partial(shapes.dense, "llama", 512, 256, 2, 1, 49152, CONTEXT)
    with mock.patch.dict(shapes.SHAPES, toy=shape):
        shapes.write(folder / "toy.gguf", "toy", layers=1, filled=True).chmod(0o644)


def template(name):
    return llama.source() / "models" / "templates" / f"{name}.jinja"


def says_paris():
    """The keys of a profile that reads any prompt in seconds, and answers with that one word."""
    return {
        "model": _long_toy() / "toy.gguf",
        "chat_template_file": template("Qwen-Qwen2.5-7B-Instruct"),
        "context": CONTEXT,
        "parallel": 1,
        "threads": 1,
        "probes": [shapes.PROBE],
        # The end of the answer is its second choice, and its first once it has said the word.
        "extra_args": ["--logit-bias", "2+40", "--repeat-last-n", "1", "--repeat-penalty", "100"],
    }


if __name__ == "__main__":
    sys.stdout.write(f"{path()}\n")
