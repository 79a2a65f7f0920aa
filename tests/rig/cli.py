"""Running llamadeploy as a user does: as a program, here with folders of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import yaml

NOWHERE = "http://127.0.0.1:9"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def long_stream(tokens):
    """Greedy, since random tokens may form bytes that make the server end the answer early."""
    body = {"prompt": "Once", "n_predict": tokens, "ignore_eos": True}
    return body | {"temperature": 0, "stream": True}


def cut_off(command, at="Asking questions", how=signal.SIGKILL):
    """Signal a started command as it reports that step. Returns its stdout."""
    assert any(at in line for line in command.stderr)
    command.send_signal(how)
    return command.communicate()[0]


def ask(url, question="What is the capital of Italy?", **headers):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 16}
    reply = httpx.post(
        f"{url}/v1/chat/completions", json=body, headers=headers, timeout=120, trust_env=False
    )
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def identity(cli, runtime):
    """Changes if the server is started again."""
    if runtime == "native":
        found = psutil.process_iter(["environ"])
        owners = {p.pid: (p.info["environ"] or {}).get("LLAMADEPLOY_OWNER", "") for p in found}
    else:
        columns = '{{.ID}} {{.Label "llamadeploy.owner"}}'
        rows = subprocess.check_output(["docker", "ps", "-a", "--format", columns], text=True)
        owners = dict(row.split(" ", 1) for row in rows.splitlines())
    return [each for each, owner in owners.items() if Path(owner).is_relative_to(cli.deployment)]


class Cli:
    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.deployment = self.home / "state" / "deployments" / "default"
        self.program = [sys.executable, "-m", "llamadeploy"]
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith("LLAMADEPLOY_")},
            "LLAMADEPLOY_HOME": str(self.home),
            "LLAMADEPLOY_START_AT_BOOT": "false",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "HF_HOME": str(folder / "hf"),
            "HF_ENDPOINT": NOWHERE,
            "LLAMADEPLOY_GITHUB_URL": NOWHERE,
        }
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of starts would each compile

    def start(self, *args, **env):
        return subprocess.Popen(
            [*self.program, *map(str, args)],
            env={**self.env, **env},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell has its background jobs ignore Ctrl-C, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __call__(self, *args, code=0, **env):
        process = self.start(*args, **env)
        out, err = process.communicate(timeout=1800)
        assert process.returncode == code, f"{args}\n{out}\n{err}"
        assert "Traceback" not in err and "internal-error" not in err, err
        return subprocess.CompletedProcess(args, code, out, err)

    def json(self, *args, code=0, **env):
        result = self(*args, "--json", code=code, **env)
        self.said = result.stderr
        return json.loads(result.stdout)

    def fails(self, *args, code=1, **env):
        report = self.json(*args, code=code, **env)
        assert report["ok"] is False and report["message"] and report["fix"]
        return report

    def profile(self, name, **keys):
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(json.loads(json.dumps(keys, default=str))))
        return path

    def script(self, name, text):
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o755)
        return path

    def state(self):
        path = self.deployment / "state.json"
        return json.loads(path.read_text()) if path.exists() else {}
