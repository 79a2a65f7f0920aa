"""The manual against the product."""

import re

import pytest
import typer
from rig import ROOT

from llamadeploy.cli.main import make_app
from llamadeploy.settings import ClusterChoices, Settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere_and_the_readme_leads_to_it(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
    assert page == PAGES[0] or f"(docs/{page.name})" in prose(PAGES[0])


def test_every_command_and_setting_is_listed():
    named = set(re.findall(r"`(\w+)", prose(ROOT / "docs/commands.md")))
    settings = Settings.model_fields.keys() - ClusterChoices.model_fields.keys() - {"explicit"}
    assert settings | typer.main.get_command(make_app()).commands.keys() <= named
