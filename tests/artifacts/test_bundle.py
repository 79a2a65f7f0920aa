"""Bundles: made on one machine, loaded on another that has nothing, and refused when damaged."""

import gzip
import hashlib
import io
import json
import os
import shutil
import signal
import struct
import subprocess
import tarfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from rig import ROOT, ggufs, hosts, images, run, tools
from rig.cli import Cli, free_port, wait_for
from rig.engine import empty_engine

from llamadeploy.artifacts import loaded_bundles
from llamadeploy.artifacts.bundle import archive, manifest, programs, target
from llamadeploy.artifacts.bundle.create import CreateOptions, create
from llamadeploy.artifacts.bundle.load import LoadOptions, load, remove
from llamadeploy.artifacts.prune import prune
from llamadeploy.errors import Failure, as_failure
from llamadeploy.host.docker_engine import Engine
from llamadeploy.host.facts import Host
from llamadeploy.image import choose, conda, labels
from llamadeploy.profile import loader
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings
from llamadeploy.support import process
from llamadeploy.weights import cache_index, smollm

SAMPLE = ROOT / "tests" / "stored" / "bundle-1"
COMMIT = "ab" * 20
NO_IMAGE = CreateOptions(with_image=False)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """All that a load in this process may write to."""
    root = tmp_path / "machine"
    root.mkdir()
    monkeypatch.setenv("LLAMADEPLOY_HOME", str(root / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root / "hf" / "hub"))
    return root


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")


@pytest.fixture
def box(tmp_path):
    """A second user's program, with empty folders and no Hub."""
    (tmp_path / "box").mkdir()
    box = Cli(tmp_path / "box")
    box.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine"
    return box


class Said(Reporter):
    def __init__(self):
        self.lines = []

    def step(self, text):
        self.lines.append(text)

    warn = step


def tree(folder):
    found = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in found}


def member(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for key, value in fields.items():
        setattr(info, key, value)
    return info, content


def pack(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for info, content in members:
            tar.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def unpack(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return [(info, tar.extractfile(info).read()) for info in tar]


def sample():
    names = [line.split("  ")[1] for line in (SAMPLE / "SHA256SUMS").read_text().splitlines()]
    names.insert(1, "SHA256SUMS")
    return [member(name, (SAMPLE / name).read_bytes()) for name in names]


def relisted(members, change):
    """With another manifest, and checksums that agree with it."""
    listing = json.loads(members[0][1])
    change(listing)
    text = json.dumps(listing).encode()
    sums = f"{hashlib.sha256(text).hexdigest()}  bundle.json\n"
    for part in listing["parts"]:
        sums += "".join(f"{f['sha256']}  {part['folder']}/{f['name']}\n" for f in part["files"])
    return [member("bundle.json", text), member("SHA256SUMS", sums.encode()), *members[2:]]


def loading(data, reporter=SILENT, host=None, settings=None, **options):
    chosen = LoadOptions(**{"with_image": False, **options})
    return load(io.BytesIO(data), settings or Settings(), chosen, reporter, host or Host())


def made(tmp_path, fill=1.0, size=1024, name="tiny", **keys):
    (tmp_path / "tiny.gguf").write_bytes(ggufs.tiny(fill=fill, size=size))
    (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"model": "tiny.gguf", **keys}))
    stream = io.BytesIO()
    create(
        loader.load(str(tmp_path / f"{name}.yaml")), Settings(target="cpu-amd64"), stream, NO_IMAGE
    )
    return stream.getvalue()


def refused(data, machine, **options):
    before = tree(machine)
    with pytest.raises(Failure) as caught:
        loading(data, **options)
    assert tree(machine) == before
    return caught.value


def pruned():
    return [Path(each.name).name for each in prune(lambda _: True)]


def test_the_sample_of_format_1_loads(machine, no_engine):
    done = loading(pack(sample()))
    profile = loader.load("sample").profile
    assert profile.model == f"hf://owner/repo@{COMMIT}/Q4/model.txt"
    snapshot = machine / "hf/hub/models--owner--repo/snapshots" / COMMIT
    assert (snapshot / "Q4/model.txt").read_text() == "a model\n"
    assert Path(profile.mmproj).read_text() == "a projector\n"
    assert profile.chat_template_file.read_text() == "{{ messages }}\n"
    assert (profile.context, profile.gpu, done.target) == (256, "off", "cpu-amd64")
    assert (
        loading(pack(sample()), with_image=True, dry_run=True).image
        == f"llamadeploy-bundle:{'cd' * 6}"
    )


def test_every_kind_of_file_travels_and_nothing_is_asked_or_hashed_again(cli, hub, box):
    shape = {"llama__block_count": 2, "llama__embedding_length": 576, "split__count": 2}
    shards = {
        f"Q4_K_M/{'long-' * 20}Q4_K_M-0000{n}-of-00002.gguf": ggufs.tiny(
            size=2 << 20, fill=n, **shape
        )
        for n in (1, 2)
    }
    commit = hub.publish("owner/repo", {**shards, "mmproj-F16.gguf": ggufs.projector()})
    local = {"brouillon é.gguf": ggufs.tiny(fill=3.0), "t.jinja": b"{{ x }}", "cat.png": b"cat"}
    for name, content in local.items():
        (cli.folder / name).write_bytes(content)
    cli.profile("base", model="hf://owner/repo:Q4_K_M", mmproj="hf://owner/repo:F16", context=512)
    profile = cli.profile(
        "cam",
        extends="base",
        draft={"type": "simple", "model": "brouillon é.gguf"},
        chat_template_file="t.jinja",
        probes=[
            {"prompt": "Hi", "expect": "on"},
            {"prompt": "?", "image": "cat.png", "expect": "1"},
        ],
    )
    create = ["bundle", "create", profile, "--target", "sm_86", "--no-image", "--set", "batch=1k"]
    foreseen = cli.json(*create, "--dry-run")
    assert foreseen["bytes"] == sum(map(len, [*shards.values(), ggufs.projector(), ggufs.tiny()]))
    assert not hub.downloads() and not list(cli.folder.glob("*.tar"))
    report = cli.json(*create)
    file = cli.folder / "cam-sm_86.tar"
    assert (report["file"], report["bytes"]) == (file.name, file.stat().st_size)

    # Ordinary tools open and check it.
    (cli.folder / "out").mkdir()
    run("tar", "--extract", "--file", file, "--directory", cli.folder / "out")
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=cli.folder / "out").count("OK") == 7

    asked, box.env["HF_ENDPOINT"] = len(hub.requests), hub.url
    assert box.json("bundle", "load", file)["fits"] is False
    assert "is for sm_86, and this machine shows no usable NVIDIA GPU" in box.said
    there = box.json("profiles", "show", "cam")["profile"]
    assert there["model"] == f"hf://owner/repo@{commit}/{next(iter(shards))}"
    assert (there["context"], there["batch"], there["probes"][0]["expect"]) == (512, 1024, "on")
    named = [there["draft"]["model"], there["chat_template_file"], there["probes"][1]["image"]]
    assert {Path(path).name: Path(path).read_bytes() for path in named} == local
    assert all(Path(path).is_relative_to(box.folder) for path in named)
    model = box.json("pull", "cam")["weights"][0]
    assert "Hashing" not in box.said and len(hub.requests) == asked
    assert [Path(f["path"]).read_bytes() for f in model["files"]] == list(shards.values())
    assert model["files"][1]["sha256"] == hashlib.sha256([*shards.values()][1]).hexdigest()


def test_a_built_in_stays_as_it_was_bundled(tmp_path, machine, monkeypatch):
    smollm.path().parent.mkdir(parents=True)
    smollm.path().write_bytes(ggufs.tiny())  # as if converted earlier
    stream, said = io.BytesIO(), Said()
    create(loader.load("smollm", ["context=256"]), Settings(target="cpu-amd64"), stream, NO_IMAGE)
    shutil.rmtree(machine)
    loading(stream.getvalue(), said)
    profile = loader.load("smollm").profile
    assert (profile.extends, profile.context) == (None, 256)
    assert Path(profile.model).read_bytes() == ggufs.tiny()
    assert said.lines == ["`smollm` is now the bundle's profile, in place of the built-in one"]
    remove("smollm")
    assert loader.load("smollm").profile.context == 4096


def test_loading_again_changes_nothing_and_mends_what_was_lost(tmp_path, machine):
    data = made(tmp_path)
    model = Path(loading(data).sources["model"])
    before, written = tree(machine), model.stat().st_mtime_ns
    assert loading(data).written == 0
    assert (tree(machine), model.stat().st_mtime_ns) == (before, written)
    model.write_bytes(b"spoilt")
    assert loading(data).written == len(ggufs.tiny())
    assert model.read_bytes() == ggufs.tiny()


@pytest.mark.parametrize(
    "own", ["home/profiles/tiny.yaml", "home/profiles/tiny.yml", "d/tiny.yaml"]
)
def test_a_profile_of_the_users_own_is_never_replaced_or_hidden(tmp_path, machine, own):
    data, settings = made(tmp_path), Settings(profile_dirs=[machine / "d"])
    (machine / own).parent.mkdir(parents=True)
    (machine / own).write_text("model: mine.gguf\n")
    assert refused(data, machine, settings=settings).cause == "profile-exists"
    assert loading(data, settings=settings, name="other").profile.name == "other.yaml"
    assert (machine / own).read_text() == "model: mine.gguf\n"


def test_nor_is_a_loaded_profile_that_was_edited(tmp_path, machine):
    path = loading(made(tmp_path)).profile
    path.write_text(path.read_text() + "context: 99\n")
    assert refused(made(tmp_path, fill=2.0), machine).cause == "profile-exists"
    remove("tiny")
    assert loader.load("tiny").profile.context == 99


def test_prune_keeps_what_was_loaded_until_it_is_replaced_or_removed(tmp_path, machine, no_engine):
    loading(pack(sample()))
    first = Path(loading(made(tmp_path)).sources["model"])
    assert pruned() == []
    second = Path(loading(made(tmp_path, fill=2.0)).sources["model"])
    loading(made(tmp_path, fill=2.0), name="twin")
    assert pruned() == ["tiny.gguf"]
    assert not first.parent.exists()
    remove("tiny")
    assert pruned() == [] and second.exists()
    remove("twin")
    remove("sample")
    assert sorted(pruned()) == ["chat.jinja", "mmproj.txt", "model.txt", "tiny.gguf"]
    assert not list(loaded_bundles.folder().iterdir()) and not cache_index.read().blobs


def test_a_cut_or_a_changed_byte_anywhere_is_refused(tmp_path, machine):
    loading(made(tmp_path))  # so that there is something to spoil
    data = made(tmp_path, fill=2.0)
    places = {*range(0, len(data), 97), *range(0, len(data), 512), len(data) - 1}
    for place in sorted(places):
        assert refused(data[:place], machine).cause == "bundle-damaged"
        changed = data[:place] + bytes([data[place] ^ 0x41]) + data[place + 1 :]
        assert refused(changed, machine).cause == "bundle-damaged"
    assert "zcat" in refused(gzip.compress(data), machine).fix
    assert "follows its end" in refused(data + data, machine).message


def _instead(**fields):
    return lambda m: [*m[:-1], member(m[-1][0].name, **fields)]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda m: [*m, member("../escaped", b"x")], "holds '../escaped', beyond"),
        (lambda m: [*m[:3], member("/escaped", b"x"), *m[3:]], "holds '/escaped' where"),
        (lambda m: [*m, m[-1]], "beyond what is listed"),
        (lambda m: [*m[:3], m[2], *m[3:]], "where mmproj/mmproj.txt should be"),
        (lambda m: m[:-1], "lacks template/chat.jinja"),
        (lambda m: [member("model", type=tarfile.SYMTYPE, linkname=".."), *m], "holds 'model'"),
        (_instead(type=tarfile.SYMTYPE, linkname="../../outside"), "not a plain file"),
        (_instead(type=tarfile.LNKTYPE, linkname="bundle.json"), "not a plain file"),
        (_instead(type=tarfile.CHRTYPE, devmajor=1, devminor=3), "not a plain file"),
        (_instead(type=tarfile.FIFOTYPE), "not a plain file"),
        (_instead(content=b"longer than it was listed as"), "not of the size"),
        (lambda m: [member("bundle.json", b" " * (5 << 20))], "too large"),
        (lambda m: [member("bundle.json", b"[" * 100_000)], "can't be read"),
    ],
)
def test_only_the_listed_plain_files_are_taken(tmp_path, change, why):
    failure = refused(pack(change(sample())), tmp_path)
    assert failure.cause == "bundle-damaged" and why in failure.message


@pytest.mark.parametrize(
    ("where", "value"),
    [
        ("name", "../config"),
        ("name", "x.gguf"),
        ("parts.0.hub.repo", "../.."),
        ("parts.0.hub.commit", "../../.."),
        ("parts.0.files.0.name", "../../../../../escaped"),
        ("parts.0.files.0.sha256", "../../escaped"),
        ("parts.1.files.0.name", "/escaped"),
        ("parts.1.files.0.name", "a/b"),
        ("parts.1.files.0.name", "a\nb"),
        ("parts.1.files.0.size", -1),
        ("parts.1.folder", ".."),
        ("parts.1.folder", "model"),
        ("profile.chat_template_file", "/outside"),
        ("profile.draft", {"model": "../outside.gguf"}),
        ("profile.probes", [{"prompt": "a", "expect": "b", "image": "/outside"}]),
        ("profile.extends", "../outside.yaml"),
        ("profile.unheard_of", 1),
    ],
)
def test_names_inside_the_manifest_are_checked(tmp_path, where, value):
    def change(listing):
        *steps, last = [int(step) if step.isdigit() else step for step in where.split(".")]
        part = listing["parts"][steps[1]] if where.startswith("parts") else None
        holder = listing
        for step in steps:
            holder = holder[step]
        holder[last] = value
        if part and last == "name":  # so that the name is all that is wrong
            listing["profile"][part["folder"]] = f"{part['folder']}/{value}"

    failure = refused(pack(relisted(sample(), change)), tmp_path)
    assert failure.cause == "bundle-damaged" and "not valid" in failure.message


def test_a_newer_format_is_refused_as_such(machine):
    failure = refused(pack([member("bundle.json", b'{"format": 3, "all": "new"}')]), machine)
    assert failure.cause == "bundle-too-new" and "its format is 3" in failure.message


def test_a_failure_at_the_very_end_brings_back_the_earlier_bundle(tmp_path, machine, monkeypatch):
    loading(made(tmp_path, name="sample"))

    def full():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache_index, "editing", full)
    before = tree(machine)
    with pytest.raises(OSError, match="No space"):
        loading(pack(sample()))
    assert tree(machine) == before


@contextmanager
def small_disk(folder, mib):
    if os.geteuid():
        pytest.skip("Mounting a small disk needs root.")
    folder.mkdir(exist_ok=True)
    run("mount", "--types", "tmpfs", "--options", f"size={mib}m", "tmpfs", folder)
    try:
        yield folder
    finally:
        run("umount", folder)


class Filling(io.BytesIO):
    """While it is read, another program takes nearly all the room."""

    def __init__(self, data, filler):
        super().__init__(data)
        self.filler = filler

    def read(self, count):
        if count == archive.CHUNK and not self.filler.exists():
            self.filler.write_bytes(bytes(shutil.disk_usage(self.filler.parent).free - (1 << 20)))
        return super().read(count)


def test_a_full_disk_is_foreseen_or_else_undone(tmp_path, machine):
    data = made(tmp_path, size=4 << 20)
    with small_disk(machine / "home", 30) as home:
        with pytest.raises(OSError) as caught:
            load(Filling(data, home / "filler"), Settings(), LoadOptions(), host=Host())
        assert as_failure(caught.value).cause == "disk-full"
        assert sorted(p.name for p in home.rglob("*")) == ["filler"]
        with pytest.raises(Failure, match=r"This needs 24 MB; .* has 1 MB free"):
            loading(data)
        with pytest.raises(Failure, match="This needs 24 MB"):
            create(loader.load(str(tmp_path / "tiny.gguf")), Settings(target="cpu"), home, NO_IMAGE)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_load_that_is_stopped_installs_nothing(tmp_path, box, number):
    data = made(tmp_path, size=4 << 20)
    os.mkfifo(tmp_path / "pipe")
    before = tree(box.folder)
    running = box.start("bundle", "load", tmp_path / "pipe")
    with (tmp_path / "pipe").open("wb") as pipe:
        pipe.write(data[: 3 << 20])
        pipe.flush()
        wait_for(lambda: any(p.stat().st_size for p in box.folder.rglob(".*.loading")), "a draft")
        running.send_signal(number)
    running.communicate()
    if number == signal.SIGINT:
        assert running.returncode == 130 and tree(box.folder) == before
    else:
        assert not (box.home / "profiles").exists()
        assert box.json("prune")["freed_bytes"] >= 1 << 20
        assert not list(box.folder.rglob(".*.loading"))


def test_two_loads_at_once_do_not_mix(machine):
    loading(pack(sample()))
    with loaded_bundles.locked():
        assert refused(pack(sample()), machine).cause == "bundle-busy"


def test_a_dry_load_checks_it_all_and_writes_nothing(tmp_path, machine):
    data = made(tmp_path)
    before = tree(machine)
    assert loading(data, dry_run=True).written == len(ggufs.tiny())
    assert tree(machine) == before
    spoilt = data.replace(ggufs.tiny(), ggufs.tiny(fill=2.0))
    assert "does not match its checksum" in refused(spoilt, machine, dry_run=True).message


def test_a_failed_create_keeps_the_older_file(tmp_path):
    model, output = tmp_path / "tiny.gguf", tmp_path / "out" / "b.tar"
    model.write_bytes(ggufs.tiny())
    output.parent.mkdir()
    output.write_bytes(b"older")

    class Meddling(Reporter):
        def transfer(self, name, total, done=0):
            if name == "Writing the bundle":
                model.write_bytes(ggufs.tiny(fill=2.0))
            return super().transfer(name, total, done)

    with pytest.raises(Failure, match="changed since it was hashed"):
        create(loader.load(str(model)), Settings(target="cpu"), output, NO_IMAGE, Meddling())
    assert tree(output.parent) == {"b.tar": b"older"}


@pytest.mark.parametrize(
    ("settings", "keys", "output", "options", "why"),
    [
        ({}, [], "b.tar", {}, "Which machine"),
        ({"target": "sm_68"}, [], "b.tar", {}, "no target `sm_68`"),
        ({"target": "cpu"}, ["gpu=required"], "b.tar", {}, "gpu: required"),
        ({"target": "sm_87"}, ["gpu=off"], "b.tar", {}, "gpu: off"),
        ({"target": "sm_86"}, [], "b.tar", {"driver": 470}, "needs driver 525"),
        ({"target": "cpu"}, [], "tiny.gguf", {}, "one of the files to be bundled"),
        ({"target": "cpu"}, [], "no/b.tar", {}, "no folder"),
        ({"target": "cpu"}, [], "b.tar", {"name": "../x"}, "can't be a profile's name"),
        ({"target": "cpu"}, [], "b.tar", {"with_image": True}, "No Docker engine"),
    ],
)
def test_create_refuses_beforehand(tmp_path, no_engine, settings, keys, output, options, why):
    (tmp_path / "tiny.gguf").write_bytes(ggufs.tiny())
    loaded = loader.load(str(tmp_path / "tiny.gguf"), keys)
    chosen = CreateOptions(**{"with_image": False, **options})
    with pytest.raises(Failure, match=why):
        create(loaded, Settings(**settings), tmp_path / output, chosen)
    assert (tmp_path / "tiny.gguf").read_bytes() == ggufs.tiny()
    assert not (tmp_path / "b.tar").exists()


@pytest.mark.parametrize(
    ("made_for", "marks", "machine_name", "cause"),
    [
        ("sm_86", {labels.ARCH: "86-real", labels.CUDA: "12.4"}, "a2000 on 550", None),
        ("sm_86", {}, "mixed", None),
        ("sm_86", {}, "8 h100", "arch-mismatch"),
        ("sm_86", {labels.ARCH: "86-real", labels.CUDA: "13.0"}, "a2000 on 550", "driver-too-old"),
        ("sm_87", {}, "a2000 on 550", "platform-mismatch"),
        ("sm_87", {}, "orin on jetpack 6", None),
        ("sm_87", {}, "orin on jetpack 7", "arch-mismatch"),
        ("sm_110", {}, "thor", None),
        ("cpu-amd64", {}, "thor", "platform-mismatch"),
        ("sm_999", {}, "a2000 on 550", "arch-mismatch"),
    ],
)
def test_a_bundle_for_another_machine_is_said_so(tmp_path, made_for, marks, machine_name, cause):
    listed = SimpleNamespace(target=made_for, image=SimpleNamespace(labels=marks))
    host, said = hosts.host(tmp_path, machine_name), Said()
    assert target.fits(listed, host, said, force=True) == (not cause)
    assert [line.partition(".")[0] for line in said.lines] == [
        f"This bundle is for {made_for}"
    ] * bool(cause)
    if cause:
        with pytest.raises(Failure) as caught:
            target.fits(listed, host, SILENT, force=False)
        assert caught.value.cause == cause


def test_caddy_travels_for_the_targets_arch_only(tmp_path, machine):
    (tmp_path / "tiny.gguf").write_bytes(ggufs.tiny())
    program = b"\x7fELF".ljust(18, b"\0") + struct.pack("<H", 183)
    (tmp_path / "caddy").write_bytes(program)
    settings = Settings(target="cpu-arm64", gateway=True, caddy_bin=tmp_path / "caddy")
    create(loader.load(str(tmp_path / "tiny.gguf")), settings, stream := io.BytesIO(), NO_IMAGE)
    wrong = settings.model_copy(update={"target": "sm_86"})
    with pytest.raises(Failure, match="needs a Caddy for linux/amd64"):
        create(loader.load(str(tmp_path / "tiny.gguf")), wrong, io.BytesIO(), NO_IMAGE)
    loading(stream.getvalue(), force=True)
    assert not conda.caddy_path().exists()
    loading(stream.getvalue(), host=Host(cpu_arch="arm64"))
    conda.install_caddy(said := Said())
    assert said.lines == [] and conda.caddy_path().read_bytes() == program
    assert os.access(conda.caddy_path(), os.X_OK)
    conda.caddy_path().unlink()
    assert loading(stream.getvalue(), host=Host(cpu_arch="arm64")).written == len(program)


def test_memory_does_not_grow_with_the_weights(tmp_path):
    model, file = tmp_path / "large.gguf", tmp_path / "large.tar"
    model.write_bytes(ggufs.tiny())
    os.truncate(model, 100 << 20)
    tracemalloc.start()
    try:
        create(loader.load(str(model)), Settings(target="cpu"), file, NO_IMAGE)
        with file.open("rb") as stream:
            copy = Path(load(stream, Settings(), LoadOptions()).sources["model"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert copy.stat().st_size == 100 << 20 and peak < 24 << 20
    file.unlink()
    copy.unlink()


def piped(first, first_args, second, second_args):
    makes = subprocess.Popen(
        [*first.program, *map(str, first_args)], env=first.env, stdout=subprocess.PIPE
    )
    loads = subprocess.Popen(
        [*second.program, *second_args], env=second.env, stdin=makes.stdout, stdout=subprocess.PIPE
    )
    makes.stdout.close()
    with loads.stdout:
        printed = loads.stdout.read()
    assert (makes.wait(), loads.wait()) == (0, 0)
    return json.loads(printed)


def import_image(name, cpu_arch, **marks):
    """An image of one small layer, for any arch: `docker import` can give only the engine's own."""
    layer = pack([member("name", name.encode())])
    config = {
        "architecture": cpu_arch,
        "os": "linux",
        "config": {"Labels": {f"llamadeploy.{key}": value for key, value in marks.items()}},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    index = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    saved = [member("layer.tar", layer), member("config.json", json.dumps(config).encode())]
    saved.append(member("manifest.json", json.dumps(index).encode()))
    subprocess.run(["docker", "load"], input=pack(saved), check=True, capture_output=True)
    return Engine().image(name).id


@pytest.fixture
def engine():
    """The tests' engine, rid afterwards of the images that a test has added."""
    engine = Engine()
    before = engine.image_ids()
    yield engine
    for added in engine.image_ids() - before:
        subprocess.run(["docker", "rmi", "--force", added], capture_output=True)


def with_image(tmp_path, made_for="cpu-amd64", **settings):
    (tmp_path / "tiny.gguf").write_bytes(ggufs.tiny())
    loaded, stream = loader.load(str(tmp_path / "tiny.gguf")), io.BytesIO()
    create(loaded, Settings(target=made_for, **settings), stream, CreateOptions())
    return stream.getvalue()


@pytest.mark.engine
def test_the_image_is_the_targets_and_not_this_machines(tmp_path, engine, monkeypatch):
    def bundled(made_for, **settings):
        return manifest.parse(unpack(with_image(tmp_path, made_for, **settings))[0][1]).image.id

    orin = {"arch": "87-real", "cuda": "12.6", "jetpack": "6", "ref": "b12651"}
    wanted = import_image("llamadeploy-test/b:orin", "arm64", **orin)
    import_image("llamadeploy-test/b:orin-amd64", "amd64", **orin)
    import_image("llamadeploy-test/b:orin-native", "arm64", **orin)
    assert bundled("sm_87") == wanted
    monkeypatch.setattr(Engine, "pull", lambda *_: process.Finished(1, "manifest unknown"))
    monkeypatch.setattr(choose, "_EMULATORS", tmp_path)
    with pytest.raises(Failure, match="building one for arm64 on this amd64 machine needs QEMU"):
        bundled("sm_110")
    with pytest.raises(Failure, match="holds code for sm_87"):
        bundled("sm_110", image="llamadeploy-test/b:orin")
    with pytest.raises(Failure, match="built for amd64, not for arm64"):
        bundled("sm_87", image="llamadeploy-test/b:orin-amd64")
    names = [
        programs.preview_image(
            programs.finder_for(Profile(model="m"), Settings(target="sm_89"), d)
        )[0]
        for d in (None, 570)
    ]
    assert names == ["llamadeploy:sm_89-b12651", "ghcr.io/ggml-org/llama.cpp:server-cuda-b12679"]


@pytest.mark.engine
def test_pulling_for_another_arch_leaves_the_local_tag_alone(tmp_path, cli, engine):
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed.")
    address = f"127.0.0.1:{free_port()}"
    folder = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    config = cli.profile("registry", version=0.1, storage=folder, http={"addr": address})
    name = f"{address}/me:sm_110-b12651"
    with subprocess.Popen(
        ["docker-registry", "serve", config], stderr=subprocess.DEVNULL
    ) as served:
        try:
            wait_for(lambda: process.run(["curl", "-s", address]).ok, "the registry")
            thor = import_image(name, "arm64", arch="110-real", cuda="13.0")
            run("docker", "push", name)
            run("docker", "rmi", name)
            own = import_image(name, "amd64")
            data = with_image(tmp_path, "sm_110", registry=f"{address}/me")
        finally:
            served.terminate()
    facts = manifest.parse(unpack(data)[0][1]).image
    assert (facts.id, facts.published_as, engine.image(name).id) == (thor, name, own)


@pytest.mark.engine
def test_an_image_is_loaded_whole_or_not_at_all_and_pruned_when_replaced(
    tmp_path, machine, engine, monkeypatch
):
    upstream = "ghcr.io/ggml-org/llama.cpp:server-b1"
    first_id = import_image(upstream, "amd64")
    first = with_image(tmp_path, llama_ref="b1")
    second_id = import_image("llamadeploy-test/b:2", "amd64")
    second = with_image(tmp_path, image="llamadeploy-test/b:2")
    run("docker", "rmi", upstream, "llamadeploy-test/b:2")
    before, files_before = engine.image_ids(), tree(machine)

    assert refused(first[:-1], machine, with_image=True).cause == "bundle-damaged"
    mislabelled = relisted(unpack(first), lambda m: m["image"].update(architecture="arm64"))
    assert (
        "not the one that is listed" in refused(pack(mislabelled), machine, with_image=True).message
    )
    real = Engine.load

    def interrupted(self, path):
        signal.raise_signal(signal.SIGINT)
        return real(self, path)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "load", interrupted)
        loading(first, with_image=True)
    signal.signal(signal.SIGINT, handler)
    assert (engine.image_ids(), tree(machine)) == (before, files_before)

    tag = loading(first, with_image=True).image
    assert engine.image(tag).id == engine.image(upstream).id == first_id
    assert loader.load("tiny").profile.image == tag
    assert loading(first, with_image=True).written == 0
    loading(second, with_image=True)
    for leftover in prune(lambda _: False):
        if "llamadeploy-bundle" in leftover.name:  # the engine's other images are not this test's
            leftover.remove()
    assert engine.image_ids() == before | {second_id}
    assert list(loaded_bundles.read().tags.values()) == [second_id]


@contextmanager
def offline(box):
    with empty_engine() as there:
        assert (
            there.run("docker", "images", "--quiet")
            == there.run("ip", "route", "show", "default")
            == ""
        )
        box.env |= there.env
        box.program = [*there.inside, *box.program]
        try:
            yield there
        finally:
            box("down", LLAMADEPLOY_DRAIN_TIMEOUT="0")


def capital(there):
    body = {"messages": [{"role": "user", "content": "What is the capital of Italy?"}]}
    body = json.dumps({**body, "temperature": 0, "max_tokens": 12})
    url = "http://127.0.0.1:8089/v1/chat/completions"
    reply = there.run("curl", "--silent", "--noproxy", "*", "--data", body, url)
    return json.loads(reply)["choices"][0]["message"]["content"]


@pytest.mark.engine
def test_a_bundle_comes_up_on_an_empty_engine_with_no_network(cli, hub, box, models):
    commit = hub.publish("owner/smol", {"smol-Q8_0.gguf": models.smollm.read_bytes()})
    keys = {"context": 256, "parallel": 1, "threads": 1}
    probe = {"prompt": "What is the capital of France?", "expect": "Paris"}
    profile = cli.profile("smol", model="hf://owner/smol:Q8_0", probes=[probe], **keys)
    create = ["bundle", "create", profile, "--target", "cpu", "--image", images.server_image()]
    with offline(box) as there:
        piped(cli, [*create, "--output", "-"], box, ["bundle", "load", "-", "--json"])
        status = box.json("up", "smol")
        assert not any(word in box.said for word in ("Hashing", "Pulling", "Downloading"))
        assert (status["running"], status["runtime"], status["profile"]) == (True, "docker", "smol")
        plan = box.state()["current"]["plan"]
        # By its layers: Docker's two image stores give one image different ids.
        layers = ["docker", "inspect", "--format", "{{.RootFS.Layers}}"]
        assert there.run(*layers, plan["server"]["id"]) == run(*layers, images.server_image())
        assert plan["weights"][0]["commit"] == commit
        assert "Rome" in capital(there)
        assert box.json("plan", "smol")["fits"] is True
        assert box.json("prune")["unused"] == []


@pytest.mark.slow
@pytest.mark.engine
def test_vision_behind_a_gateway_and_a_rollback_to_an_earlier_bundle(cli, box, models):
    keys = {"parallel": 1, "threads": 1, "context": 256}
    newer = images.derive(images.server_image(), "llamadeploy-test/b:newer", "LABEL newer=1")
    sees = {"model": models.smolvlm, "mmproj": models.mmproj_smolvlm, "context": 2048}
    bundles = [
        (cli.profile("text", model=models.smollm, **keys), images.server_image()),
        (cli.profile("sees", **{**keys, **sees}), newer),
    ]
    cli.env["LLAMADEPLOY_CADDY_BIN"] = str(tools.caddy())
    with offline(box) as there:
        for profile, image in bundles:
            options = ["--target", "cpu", "--image", image, "--gateway", "--as", "cam"]
            cli("bundle", "create", profile, *options)
            box("bundle", "load", cli.folder / "cam-cpu.tar")
            box("up", "cam", "--gateway")
        run("docker", "rmi", newer)
        assert [w["role"] for w in box.state()["current"]["plan"]["weights"]] == ["model", "mmproj"]
        assert box.json("prune")["unused"] == []
        box("rollback")
        assert "Rome" in capital(there)
