"""What `connect` and `chat` refuse as the user's to mend, on an unproven embedding model."""

import pytest
from rig import llama
from rig.cli import Cli, free_port


@pytest.fixture(scope="module")
def unproven(tmp_path_factory, models):
    cli = Cli(tmp_path_factory.mktemp("unproven"))
    profile = cli.profile("embed", model=models.minilm, probes=[], context=256, threads=1)
    cli("up", profile, "--server-bin", llama.november(), "--cpu", "--port", free_port())
    yield cli
    cli("down")


def test_an_embedding_model_is_no_agents_even_if_no_proof_says_what_it_is(unproven):
    report = unproven.fails("connect", "codex", code=2)
    assert "needs a model that writes text" in report["message"]
    assert unproven.json("connect", "openai")["model"] == "embed"


@pytest.mark.parametrize(
    ("command", "url"),
    [("connect openai", "http://gpu..invalid"), ("chat Hello", "http://127.0.0.256")],
)
def test_a_url_that_names_no_machine_is_refused(unproven, command, url):
    assert "does not name a machine" in unproven(*command.split(), "--url", url, code=2).stderr


def test_whatever_a_template_raises_is_laid_at_the_template(unproven):
    (folder := unproven.home / "clients").mkdir()
    (folder / "mine.j2").write_text("{{ [].pop() }}")
    report = unproven.fails("connect", "mine", code=2)
    assert report["cause"] == "invalid-config" and "mine.j2: pop from" in report["message"]
