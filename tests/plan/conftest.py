import pytest
from rig import shapes


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name in shapes.SHAPES:
        shapes.write(folder / f"{name}.gguf", name)
    return folder


@pytest.fixture
def among_the_shapes(hollow, monkeypatch):
    monkeypatch.chdir(hollow)
    monkeypatch.setenv("XDG_CACHE_HOME", str(hollow / "cache"))
