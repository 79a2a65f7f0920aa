"""Finding a model's projector beside it, or in its repository."""

from pathlib import Path

import pytest
import yaml
from rig import llama
from rig.cli import NOWHERE, free_port
from rig.ggufs import projector, tiny
from rig.planning import Said

from llamadeploy.deploy import model_choice
from llamadeploy.ops.remote.profiles import pack
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.profile.loader import load

REPO = "owner/model-GGUF"


def model(name=None, **metadata):
    named = {"general__name": name} if name else {}
    return tiny(llama__embedding_length=576, **named, **metadata)


def settled(spec, *overrides):
    said = Said()
    found = model_choice.settle(load(str(spec), overrides), None, said, record=False).profile.mmproj
    return found and Path(found).name, " ".join(said.warnings)


def test_real_models_of_one_width_are_told_apart(models):
    assert settled(models.smolvlm) == (models.mmproj_smolvlm.name, "")
    assert settled(models.smollm) == settled(models.minilm) == (None, "")


@pytest.mark.parametrize(
    "overrides",
    [
        ["mmproj=null"],
        ["auto=false"],
        ["use=embeddings"],
        ["extra_args=[--no-mmproj]"],
        ["probes=[{prompt: Hello, expect: Hi}]"],  # with no image, nothing would prove it
    ],
)
def test_a_profile_can_do_without(models, overrides):
    assert settled(models.smolvlm, *overrides) == (None, "")


def test_a_built_in_gains_none():
    assert not model_choice.wants_projector(load("qwen"))
    assert model_choice.wants_projector(load("qwen", ["model=./other.gguf"]))


@pytest.mark.parametrize(
    ("name", "beside", "found", "warning"),
    [
        ("My Model", {"mmproj": projector(general__name="my-model")}, "mmproj.gguf", ""),
        (None, {"mmproj": projector()}, "mmproj.gguf", ""),
        (None, {"mmproj": projector(), "other": model()}, None, ""),
        ("A", {"mmproj": projector(general__name="B")}, None, "No projector"),
        ("A", {"mmproj": projector(768, general__name="A")}, None, "No projector"),
        (None, {"mmproj-F16": projector(), "mmproj-F32": projector()}, None, "Several"),
        (None, {"mmproj-F16": projector(), "mmproj-F32": b""}, "mmproj-F16.gguf", "is empty"),
    ],
    ids=range(7),
)
def test_beside_a_file_only_a_single_match_is_used(tmp_path, name, beside, found, warning):
    for stem, content in {"m": model(name), **beside}.items():
        (tmp_path / f"{stem}.gguf").write_bytes(content)
    projector, warned = settled(tmp_path / "m.gguf")
    assert projector == found and warning in warned and bool(warned) == bool(warning)


@pytest.mark.parametrize("spec", ["m.gguf", "mine.yaml", "qwen"])
def test_it_is_sent_to_a_host_with_the_model(tmp_path, monkeypatch, spec):
    monkeypatch.chdir(tmp_path)
    Path("m.gguf").write_bytes(model())
    Path("mmproj.gguf").write_bytes(projector())
    Path("mine.yaml").write_text("model: m.gguf\ncontext: 999\n")
    uploads, given = Uploads(), ["model=m.gguf"] if spec == "qwen" else []
    (packed,), overrides = pack([spec], given, (), uploads)
    for (key, name), source in uploads.sources.items():
        (copy := tmp_path / "host" / key / name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source if isinstance(source, bytes) else source.read_bytes())

    def on_host(text):
        return uploads.beside(text).replace("..", str(tmp_path / "host"), 1)

    overrides = [f"model={on_host(each.partition('=')[2])}" for each in overrides]
    there, here = load(on_host(packed), overrides), load(spec, given)
    assert (there.name, there.profile.context) == (here.name, here.profile.context)
    for role, content in (("model", model()), ("mmproj", projector())):
        path = there.profile.sources()[role]
        assert path.is_relative_to(tmp_path / "host") and path.read_bytes() == content


def names(report):
    return [Path(weight["files"][0]["path"]).name for weight in report["weights"]]


def test_a_repositorys_is_fetched_recorded_and_bundled(cli, hub):
    files = {f"mmproj-{kind}.gguf": projector(kind=kind) for kind in ("BF16", "F16", "F32")}
    hub.publish(REPO, {"m-Q8_0.gguf": model("Tuned"), **files})
    source, both = f"hf://{REPO}:Q8_0", ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    assert names(cli.json("pull", source, "--set", "mmproj=null")) == both[:1]
    assert names(cli.json("pull", source)) == both and "mmproj=null declines" in cli.said
    options = ("--target", "cpu", "--no-image", "--dry-run")
    assert names(cli.json("bundle", "create", source, *options, HF_ENDPOINT=NOWHERE)) == both


@pytest.mark.slow
def test_in_a_repository_of_several_models_it_must_bear_the_name(cli, hub):
    files = {"a-Q8_0.gguf": model("A"), "b-Q8_0.gguf": model("B")}
    hub.publish(REPO, files | {"mmproj-F16.gguf": projector(general__name="B")})
    assert names(cli.json("pull", f"hf://{REPO}/b-Q8_0.gguf"))[1:] == ["mmproj-F16.gguf"]
    assert names(cli.json("pull", f"hf://{REPO}/a-Q8_0.gguf")) == ["a-Q8_0.gguf"]
    assert "will take no images" in cli.said


@pytest.mark.slow
def test_a_bundle_of_a_model_with_none_leaves_nothing_to_look_up(cli, hub):
    hub.publish(REPO, {"m.gguf": model()})
    cli("bundle", "create", f"hf://{REPO}", "--target", "cpu", "--no-image", "--output", "b.tar")
    cli("bundle", "load", "b.tar")
    (profile,) = cli.home.rglob("model-GGUF.yaml")
    assert yaml.safe_load(profile.read_text())["mmproj"] is None


@pytest.mark.slow
def test_up_proves_the_one_beside_a_local_file(cli, models):
    options = ("--cpu", "--server-bin", llama.november(), "--port", free_port())
    options += ("--set", "context=2048", "--set", "threads=1")
    assert models.mmproj_smolvlm.name in cli("up", models.smolvlm, *options, "--dry-run").stdout
    assert "vision" in cli.json("up", models.smolvlm, *options)["capabilities"]
