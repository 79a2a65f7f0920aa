"""What someone is told who types another tool's command."""

import re

import pytest
import typer

from llamadeploy.cli.main import make_app
from llamadeploy.cli.other_tools import ADVICE


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("run", "up chat"), ("ps", "ls status"), ("stop", "down"), ("start", "up restart")],
)
def test_it_is_refused_with_the_command_to_use(cli, typed, meant):
    report = cli.fails(typed, "qwen", code=2)
    assert re.findall(r"`llamadeploy (\w+)", report["fix"]) == meant.split()
    assert report["cause"] == "invalid-usage" and "prune" not in report["message"]


def test_a_plain_typo_still_gets_the_near_command(cli):
    assert "'status'" in cli.fails("stauts", code=2)["message"]


def test_the_advice_names_real_commands_and_hides_none():
    ours = typer.main.get_command(make_app()).commands.keys()
    named = set(re.findall(r"`llamadeploy ([a-z]+)", " ".join(ADVICE.values())))
    assert named <= ours and ours.isdisjoint(ADVICE)
