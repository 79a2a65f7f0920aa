"""Running a command on one box or on several, and saying how that went."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing

import typer

from llamadeploy.cli import output
from llamadeploy.cli.options import refuse_endless_json
from llamadeploy.cli.remote import overview
from llamadeploy.cli.remote.command import Command
from llamadeploy.cli.remote.consoles import Direct, Labelled
from llamadeploy.errors import Failure, Interrupted, InvalidInput
from llamadeploy.ops.remote import group, hosts
from llamadeploy.ops.remote.group import Outcome
from llamadeploy.ops.remote.job import Job
from llamadeploy.ops.remote.runner import Remote
from llamadeploy.settings import load_settings


def run(context: typer.Context, names: Sequence[str]) -> int:
    """Returns the exit code, where a box has already said all that there is to say."""
    settings, command = load_settings(), Command(context)
    boxes = hosts.expand(names, settings.host_groups)
    if command.name in ("key create", "key rotate"):
        output.require_writable()  # the box can't see our stdout
    with ExitStack() as stack:
        job = command.job(settings, stack)
        refuse_endless_json("This command", job.endless and command.as_json)
        # By what was typed, so that a script gets one shape of answer from a group of any size.
        if len(names) == 1 and names[0] not in settings.host_groups:
            return _on_one(boxes[0], job, command)
        if command.name == "bundle create" and command.values.get("where") == "-":
            message = "Several boxes can't write their bundles to one stdout."
            raise InvalidInput("invalid-usage", message, "Name one box, or a file for --output.")
        if not (job.endless or command.name == "status"):
            return _in_turn(boxes, job, command)
        remotes = [stack.enter_context(closing(Remote(box, Labelled(box)))) for box in boxes]
        if command.name == "status":
            overview.show(remotes, job, as_json=command.as_json)
            return 0
        return _conclude(group.at_once(remotes, job, Labelled, _say_failure), boxes, job, command)


def _remote(host: str) -> Remote:
    return Remote(host, output.reporter, may_ask=sys.stderr.isatty())


def _on_one(host: str, job: Job, command: Command) -> int:
    console = Direct(as_json=command.as_json, may_ask=command.may_ask)
    (outcome,) = group.in_turn([_remote(host)], job, lambda host: console)
    if outcome.failure:
        outcome.failure.details["host"] = host
        raise outcome.failure
    if command.as_json:
        output.json_result(outcome.facts())
    elif outcome.code != Interrupted.exit_code and (outcome.code or job.changes):
        output.reporter.step(f"That was on {host}: the addresses, paths and commands are its own")
    return outcome.code


def _in_turn(boxes: Sequence[str], job: Job, command: Command) -> int:
    def console_for(host: str) -> Direct:
        heading = f"== {host} ({boxes.index(host) + 1} of {len(boxes)})"
        (output.reporter.step if command.as_json else output.result)(heading)
        return Direct(as_json=command.as_json, may_ask=command.may_ask)

    outcomes = group.in_turn([_remote(box) for box in boxes], job, console_for, _say_failure)
    return _conclude(outcomes, boxes, job, command)


def _say_failure(outcome: Outcome) -> None:
    if outcome.failure and not isinstance(outcome.failure, Interrupted):
        output.failure(outcome.failure, as_json=False)


def _conclude(outcomes: Sequence[Outcome], boxes: Sequence[str], job: Job, command: Command) -> int:
    bad = [outcome for outcome in outcomes if outcome.code]
    lists = {
        "done": [outcome.host for outcome in outcomes if not outcome.code],
        "failed": [outcome.host for outcome in bad],
        "untouched": list(boxes[len(outcomes) :]),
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
        if command.as_json:  # a script wants the box's own reason
            first = bad[0].facts()
            failure.cause, failure.fix = first["cause"], first["fix"]
            failure.message = f"{bad[0].host}: {first['message']} {summary}"
    failure.details |= facts
    raise failure
