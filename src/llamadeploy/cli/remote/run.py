"""Running a command on one host or on several, and saying how that went."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from typing import Any

import typer

from llamadeploy import causes
from llamadeploy.cli import output
from llamadeploy.cli.options import refuse_endless_json
from llamadeploy.cli.remote.command import Command
from llamadeploy.cli.remote.consoles import Direct, Labelled
from llamadeploy.errors import Failure, Interrupted, InvalidInput
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.groups import HostOutcome
from llamadeploy.ops.remote.job import Job
from llamadeploy.ops.remote.runner import Remote
from llamadeploy.settings import load_settings

_WATCH_SECONDS = 2
_STATUS_HEADINGS = ("HOST", "STATE", "PROFILE", "DEVICE", "TOK/S", "UPTIME", "URL")


def run(context: typer.Context, names: Sequence[str]) -> int:
    """Run the command on the named hosts. Returns its exit code, if a host has said why."""
    settings, command = load_settings(), Command(context)
    hosts = groups.expand(names, settings.host_groups)
    if command.name in ("key create", "key rotate"):
        output.require_writable()  # the host can't see our stdout
    with ExitStack() as stack:
        job = command.job(settings, stack)
        refuse_endless_json("This command", job.endless and command.as_json)
        # By what was typed, so that a script gets one shape of answer from a group of any size.
        if len(names) == 1 and names[0] not in settings.host_groups:
            return _on_one(hosts[0], job, command)
        if command.name == "bundle create" and command.values.get("where") == "-":
            message = "Several boxes can't write their bundles to one stdout."
            raise InvalidInput("invalid-usage", message, "Name one box, or a file for --output.")
        if not (job.endless or command.name == "status"):
            return _in_turn(hosts, job, command)
        remotes = [stack.enter_context(closing(Remote(host, Labelled(host)))) for host in hosts]
        if command.name == "status":
            _show_status(remotes, job, as_json=command.as_json)
            return 0
        return _conclude(groups.at_once(remotes, job, Labelled, _say_failure), hosts, job, command)


def connect(host: str) -> Remote:
    return Remote(host, output.reporter, may_ask=sys.stderr.isatty())


def _on_one(host: str, job: Job, command: Command) -> int:
    console = Direct(as_json=command.as_json, may_ask=command.may_ask)
    (outcome,) = groups.in_turn([connect(host)], job, lambda host: console)
    if outcome.failure:
        outcome.failure.details["host"] = host
        raise outcome.failure
    if command.as_json:
        output.json_result(outcome.facts())
    elif outcome.code != Interrupted.exit_code and (outcome.code or job.changes):
        output.reporter.step(f"That was on {host}: the addresses, paths and commands are its own")
    return outcome.code


def _in_turn(hosts: Sequence[str], job: Job, command: Command) -> int:
    def console_for(host: str) -> Direct:
        heading = f"== {host} ({hosts.index(host) + 1} of {len(hosts)})"
        (output.reporter.step if command.as_json else output.result)(heading)
        return Direct(as_json=command.as_json, may_ask=command.may_ask)

    outcomes = groups.in_turn([connect(host) for host in hosts], job, console_for, _say_failure)
    return _conclude(outcomes, hosts, job, command)


def _say_failure(outcome: HostOutcome) -> None:
    if outcome.failure and not isinstance(outcome.failure, Interrupted):
        output.failure(outcome.failure, as_json=False)


def _conclude(
    outcomes: Sequence[HostOutcome], hosts: Sequence[str], job: Job, command: Command
) -> int:
    bad = [outcome for outcome in outcomes if outcome.code]
    lists = {
        "done": [outcome.host for outcome in outcomes if not outcome.code],
        "failed": [outcome.host for outcome in bad],
        "untouched": list(hosts[len(outcomes) :]),
    }
    facts = {"hosts": [outcome.facts() for outcome in outcomes], **lists}
    if not (bad or lists["untouched"]):
        if command.as_json:
            output.json_result(facts)
        return 0
    labels = ("Done", "Failed", "Not touched")
    summary = " ".join(
        f"{label}: {', '.join(names) or 'none'}."
        for label, names in zip(labels, lists.values(), strict=True)
    )
    if not bad or bad[-1].code == Interrupted.exit_code:
        failure: Failure = Interrupted()
        failure.message += f" {summary}"
    else:
        fix = f"See what {bad[0].host} said."
        if job.changes:
            fix += " The boxes that are done stay as they are now."
        failure = Failure("host-failed", summary, fix)
        failure.exit_code = bad[0].code if bad[0].code == InvalidInput.exit_code else 1
        if command.as_json:  # a script wants the host's own reason
            first = bad[0].facts()
            failure.cause, failure.fix = first["cause"], first["fix"]
            failure.message = f"{bad[0].host}: {first['message']} {summary}"
    failure.details |= facts
    raise failure


def _show_status(remotes: Sequence[Remote], job: Job, *, as_json: bool) -> None:
    """Show `status` of a group as one table."""
    args = [arg for arg in job.args if arg not in ("--watch", "--json")]
    once = replace(job, args=[*args, "--json"], endless=False)
    while True:
        hosts = [_status_facts(outcome) for outcome in groups.at_once(remotes, once)]
        if as_json:
            output.json_result({"hosts": hosts})
            return
        if job.endless and sys.stdout.isatty():
            typer.echo("\x1b[H\x1b[2J", nl=False)  # clear the screen
        output.table([_STATUS_HEADINGS, *map(_status_row, hosts)])
        for host in hosts:
            if not host["ok"]:
                output.result(f"{host['host']} [{host['cause']}]: {host['message']} {host['fix']}")
            elif host["problem"]:
                output.result(f"{host['host']}: {host['problem']}")
        if not job.endless:
            return
        output.result("")
        time.sleep(_WATCH_SECONDS)


def _status_facts(outcome: HostOutcome) -> dict[str, Any]:
    reachable = not (outcome.failure and outcome.failure.cause in causes.HOST_NOT_REACHED)
    return outcome.facts() | {"reachable": reachable}


def _status_row(host: dict[str, Any]) -> list[str]:
    state = host["phase"] if host["ok"] else "error" if host["reachable"] else "unreachable"
    speed, uptime = (host.get("proof") or {}).get("tok_s"), host.get("uptime_s")
    cells = [
        host["host"],
        state + ", unproven" * bool(host.get("unproven")),
        host.get("profile"),
        ", ".join(host.get("gpus", ())) or host.get("device"),
        speed and f"{speed:g}",
        None if uptime is None else str(timedelta(seconds=uptime)),
        host.get("url"),
    ]
    return [cell or "-" for cell in cells]
