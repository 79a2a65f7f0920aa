"""The files that a profile names, in every place that it can run; and what else must travel."""

import io
import re
import shutil
from pathlib import Path

import pytest
import yaml
from rig import ggufs, llama, run

from llamadeploy.artifacts.bundle.create import CreateOptions, create
from llamadeploy.artifacts.bundle.load import LoadOptions, remove
from llamadeploy.artifacts.bundle.load import load as load_bundle
from llamadeploy.artifacts.loaded_bundles import folder as bundles_folder
from llamadeploy.artifacts.prune import prune
from llamadeploy.deploy.kubernetes import prepare as kubernetes
from llamadeploy.deploy.local.prepare.dry_run import export
from llamadeploy.deploy.memory_plan import plan_memory
from llamadeploy.errors import Failure
from llamadeploy.ops.remote.profiles import pack
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.plan import dialect
from llamadeploy.plan.memory.layout import RAM
from llamadeploy.profile import file_keys, gpu_count
from llamadeploy.profile.audit import require_files
from llamadeploy.profile.loader import load
from llamadeploy.settings import Settings

FILES = {
    "m.gguf": ggufs.tiny(),
    "a, b.gguf": ggufs.adapter(),
    "v.gguf": ggufs.control_vector(),
    "g.gbnf": b'root ::= "yes"\n',
    "ui.json": b"{}",
    "ui/index.html": b"<p>",
    "ui/js/empty.js": b"",
    "peft/adapter_model.safetensors": b"",
}
EVERY_KIND = {
    "lora": "a, b.gguf",
    "env": {"LLAMA_ARG_UI_CONFIG_FILE": "ui.json"},
    "extra_args": [
        *("--grammar_file", "./g.gbnf", "--keep", 3, "--path", "ui/"),
        *("--control-vector-scaled", 'v.gguf:0.5,"a, b.gguf:-1"'),
    ],
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a profile beside FILES, in a folder that is not the current one."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, content in FILES.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "own" / name).write_bytes(content)

    def write(**keys):
        (tmp_path / "own/p.yaml").write_text(yaml.safe_dump({"model": "m.gguf", **keys}))
        return str(tmp_path / "own/p.yaml")

    return write


def contents(profile):
    def read(path):
        inside = {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}
        return inside or path.read_bytes()

    return [read(file.path) for file in profile.other_files()]


def bundled(loaded):
    stream = io.BytesIO()
    create(loaded, Settings(target="cpu-amd64"), stream, CreateOptions("b", with_image=False))
    stream.seek(0)
    load_bundle(stream, Settings(), LoadOptions(with_image=False))
    return load("b")


def sent(spec, box, overrides=()):
    uploads = Uploads()
    (spec,), overrides = pack([spec], overrides, [], uploads)
    for (key, name), source in uploads.sources.items():
        (box / key / name).parent.mkdir(parents=True, exist_ok=True)
        (box / key / name).write_bytes(source if isinstance(source, bytes) else source.read_bytes())
    spec, *overrides = (t.replace("/llamadeploy-upload-", f"{box}/") for t in (spec, *overrides))
    return load(spec, overrides)


def test_paths_count_from_the_file_that_names_them(write, tmp_path, monkeypatch):
    own = Path(write(**EVERY_KIND)).parent
    (tmp_path / "child.yaml").write_text("extends: own/p.yaml\n")
    profile = load(str(tmp_path / "child.yaml")).profile
    assert profile.extra_args == (
        *("--grammar_file", f"{own}/g.gbnf", "--keep", "3", "--path", f"{own}/ui"),
        *("--control-vector-scaled", f'{own}/v.gguf:0.5,"{own}/a, b.gguf:-1"'),
    )
    assert profile.env == {"LLAMA_ARG_UI_CONFIG_FILE": f"{own}/ui.json"}
    monkeypatch.chdir(tmp_path)
    for text in ("x.gguf", "[x.gguf]", "{path: x.gguf}", "[{path: x.gguf, scale: 1}]"):
        (adapter,) = load(write(), [f"lora={text}"]).profile.lora
        assert (adapter.path, adapter.scale) == (tmp_path / "x.gguf", 1)


def test_every_flag_of_the_real_builds_that_reads_a_file_is_known():
    elsewhere = "--model --mmproj --model-draft --hf-file --hf-file-v --api-key-file --log-file"
    elsewhere += " --ssl-key-file --ssl-cert-file --models-dir --models-preset --tts-lang"
    not_read = "--lookup-cache-dynamic --log-prompts-dir --slot-save-path --video-ffmpeg-dir"
    known = {*file_keys.FLAGS, *elsewhere.split(), *not_read.split()}
    for binary in (llama.november(), llama.b9222()):
        text = run(binary, "--help")
        options = dialect.from_help("real", text).options
        for flag, option in options.items():
            names_one = re.search(rf"(^|\s){flag} (FNAME|FILE|PATH|DIR)", text)
            assert flag in known or not names_one, flag
            assert flag in file_keys.FLAGS or option.name not in file_keys.FLAGS, flag


def test_a_container_is_given_each_file_where_its_flag_points(write):
    loaded = load(write(**EVERY_KIND))
    plan = export(loaded, Settings(target="cpu"), "docker")
    inside = file_keys.files({"extra_args": list(plan.flags), "env": plan.env})
    mounted = {mount.target: mount.source for mount in plan.files}
    wanted = [file.path for file in loaded.profile.other_files()]
    assert sorted(mounted[file.text] for file in inside) == sorted(wanted) and len(wanted) == 6


def test_render_warns_of_a_missing_file(write, cli):
    cli.json("render", write(lora=["a, b.gguf", "absent.gguf"]), "--target", "cpu")
    assert "own/absent.gguf is not on this machine" in cli.said and "b.gguf" not in cli.said


def test_plans_that_worked_keep_their_flags_and_digests(write, tmp_path):
    args = ("--lora", f'"{tmp_path}/own/../own/a, b.gguf"', "--path", f"{tmp_path}/own/ui/")
    plan = export(load(write(extra_args=args)), Settings(target="cpu"), "native")
    assert plan.flags[-4:] == args and len(plan.files) == 3
    assert plan.digest == plan.model_copy(update={"files": plan.files[:1]}).digest
    args = ("--lora", "/only/in/the/image.gguf", "--slot-save-path", "/tmp")
    loaded = load(write(image="my/own:1", extra_args=args))
    require_files(loaded.profile)
    plan = export(loaded, Settings(target="cpu"), "docker")
    assert plan.flags[-4:] == args and len(plan.files) == 1
    assert bundled(loaded).profile.extra_args == args


@pytest.mark.parametrize(
    ("keys", "telltale"),
    [
        ({"lora": "absent.gguf"}, "own/absent.gguf is not a file"),
        ({"lora": "m.gguf"}, "not a LoRA adapter"),
        ({"lora": "peft"}, "convert_lora_to_gguf.py"),
        ({"lora": "peft/adapter_model.safetensors"}, "convert_lora_to_gguf.py"),
        ({"lora": "hf://o/r/a.gguf"}, "should be a local file"),
        ({"lora": {"path": "a", "scal": 1}}, "Did you mean `scale`"),
        ({"extra_args": ["--path", "g.gbnf"]}, "`--path` in `extra_args`"),
        ({"extra_args": ["--control-vector", "v.gguf,w.gguf"]}, "own/w.gguf is not a file"),
        ({"extra_args": ["-jf", "/only/in/the/image"]}, "name that image"),
        ({"extra_args": ["-jf", "absent"], "image": "my/own:1"}, "own/absent is not a file"),
        ({"env": {"LLAMA_ARG_STATIC_PATH": "www"}}, "own/www is not a folder"),
        ({"temperature": 0.6}, "belongs under `sampling`"),
        ({"sampling": {"temp": 0.6}}, "`sampling.temp`"),
        ({"alias": []}, "a name, or a list of names"),
        ({"pooling": "mean", "use": "chat"}, "only with `use: embeddings`"),
        ({"pooling": "rank", "embeddings": True}, "only with `use: rerank`"),
        ({"adjustable": ["contxt"]}, "not a profile's key"),
    ],
)
def test_what_is_wrong_is_named(write, keys, telltale):
    with pytest.raises(Failure) as caught:
        require_files(load(write(**keys)).profile)
    assert telltale in f"{caught.value.message} {caught.value.fix}"


def test_pods_get_text_files_and_any_other_is_refused(write):
    def spec(**keys):
        loaded = load(write(model="hf://o/r/m.gguf", **keys))
        return kubernetes.export(loaded, Settings(target="cpu", image="a/b:1"))

    found = spec(extra_args=["--grammar-file", "g.gbnf"])
    (config,) = (each for each in found.manifests.objects() if each["kind"] == "ConfigMap")
    assert config["data"][found.plan.flags[-1].removeprefix("/config/")] == 'root ::= "yes"\n'
    assert "root ::= .*" in config["data"]["question.json"]
    assert "samplers" not in config["data"]["question.json"]
    assert "samplers" in spec(sampling={"repeat_penalty": 2}).manifests.text
    for keys, why in [
        ({"lora": "a, b.gguf"}, "is a LoRA adapter"),
        ({"extra_args": ["--path", "ui"]}, "is a folder"),
        ({"extra_args": ["--control-vector", "v.gguf"]}, "not UTF-8 text"),
        ({"extra_args": ["--mcp-servers-config", "ui.json"]}, "secrets"),
    ]:
        with pytest.raises(Failure, match=f"can't be carried to a pod.*{why}"):
            spec(**keys)


def test_a_bundle_and_a_box_get_every_file(write, tmp_path):
    spec = write(**EVERY_KIND)
    override = f"extra_args=[--keep, 3, --path, {tmp_path}/own/ui, -jf, {tmp_path}/own/ui.json]"
    wanted = [contents(load(spec, each).profile) for each in ([], [], [override])]
    there = [
        bundled(load(spec)),
        *(sent(spec, tmp_path / "box", each) for each in ([], [override])),
    ]
    shutil.rmtree(tmp_path / "own")
    assert prune(lambda _: True) == []
    assert [contents(each.profile) for each in there] == wanted
    assert {"index.html": b"<p>", "js/empty.js": b""} in wanted[0]
    remove("b")
    prune(lambda _: True)
    assert list(bundles_folder().iterdir()) == []


@pytest.mark.parametrize(("count", "why"), [(0, "no file"), (1001, "over 1,000 files")])
def test_a_folder_that_cant_be_meant_is_not_copied(write, tmp_path, count, why):
    spec = write(extra_args=["--media-path", "media"])
    (tmp_path / "own/media").mkdir()
    for number in range(count):
        (tmp_path / f"own/media/{number}").touch()
    for copy in (lambda: bundled(load(spec)), lambda: sent(spec, tmp_path / "box")):
        with pytest.raises(Failure, match=why):
            copy()


def test_wishes_and_nulls_survive_a_bundle_a_box_and_show(write, tmp_path, cli):
    spec = write(extends="gemma4-e2b", batch=64, mmproj=None, draft=None)
    here, from_bundle = load(spec), bundled(load(spec))
    assert "context" in here.wishes and not {"batch", "model", "draft"} & here.wishes
    for there in (from_bundle, sent(spec, tmp_path / "box"), sent("b", tmp_path / "box")):
        assert there.wishes == here.wishes
        assert there.profile.declines("mmproj") and there.profile.declines("draft")
    assert load("b", ["context=8k"]).wishes == here.wishes - {"context"}
    # What is printed is for the user to edit, and so is all their own.
    (tmp_path / "shown.yaml").write_text(cli("profiles", "show", "b").stdout)
    shown = load(str(tmp_path / "shown.yaml"))
    assert not shown.wishes and shown.profile.declines("mmproj") and shown.profile.declines("draft")


def test_an_adapters_weights_count_where_its_layers_are(write, tmp_path, models):
    (tmp_path / "own/big.gguf").write_bytes(ggufs.adapter(rank=64, layers=30))
    per_layer = 2 * 64 * 576 * 4

    def counted(**keys):
        found = plan_memory(load(write(model=str(models.smollm), **keys)), vram_mib=[8000])
        return found.assessment.estimate.parts.get("LoRA")

    assert counted() is None
    assert counted(extra_args=["--lora", "big.gguf"]) == {0: 30 * per_layer}
    on_cpu = {"gpu_layers": 11, "override_tensors": [r"blk\.29\.attn_output\.weight$=CPU"]}
    assert counted(lora="big.gguf", **on_cpu) == {0: 9 * per_layer, RAM: 21 * per_layer}


def test_split_mode_counts_as_its_flag_does():
    def splits(*overrides):
        return gpu_count.splits_tensors(load("m.gguf", overrides).profile)

    assert splits("split_mode=row") and splits("split_mode=tensor")
    assert not splits("split_mode=layer") and not splits("split_mode=row", "extra_args=[-sm, none]")
