"""What earlier versions stored must open whole. Add a sample for each format; change none."""

import json
from types import SimpleNamespace

import pytest
from rig import ROOT

from llamadeploy.artifacts.loaded_bundles import LoadedBundles
from llamadeploy.deploy.keys import Labels
from llamadeploy.deploy.kubernetes.state import ClusterState
from llamadeploy.deploy.local.state import LocalState
from llamadeploy.deploy.results import Status, status_fields
from llamadeploy.deploy.state.watchdog_events import Journal
from llamadeploy.errors import Failure
from llamadeploy.support import files
from llamadeploy.weights.cache_index import CacheIndex

SAMPLES = ROOT / "tests" / "stored"
KINDS = {
    "cluster": ClusterState,
    "keys": Labels,
    "state": LocalState,
    "weights": CacheIndex,
    "watchdog": Journal,
    "bundles": LoadedBundles,
}


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.name)
def test_a_sample_opens_whole(sample):
    opened = files.read_stored(sample, KINDS[sample.name.partition("-")[0]], "")
    assert opened.model_dump(mode="json", exclude_unset=True) == json.loads(sample.read_text())


@pytest.mark.parametrize(
    ("sample", "digest"),
    [("state-1.json", "c2958cb5a552043f"), ("state-1-router.json", "1fee21dda443611f")],
)
def test_an_upgrade_still_knows_the_running_server_by_its_digest(sample, digest):
    assert files.read_stored(SAMPLES / sample, LocalState, "").current.plan.digest == digest


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "state.json").write_text('{"format": 99}')
    with pytest.raises(Failure, match="newer llamadeploy"):
        files.read_stored(tmp_path / "state.json", LocalState, "")


@pytest.mark.parametrize("sample", ["state-1.json", "state-1-router.json"])
def test_status_names_the_models_of_an_earlier_record_and_what_they_proved(sample):
    state = files.read_stored(SAMPLES / sample, LocalState, "")
    found = Status(**status_fields(SimpleNamespace(name="default"), state, {"url": "http://a:1"}))
    assert (found.base_url, found.context, found.web_ui) == ("http://a:1/v1", None, None)
    assert found.model in state.current.plan.parts[0].flags and "chat" in found.capabilities
    assert len(found.served) == len(state.current.plan.parts)
