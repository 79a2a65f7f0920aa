"""Each parser of ours reads back what was written, and gives anything else a value or a refusal."""

import io
import json
import math
import os
import re
import shlex
from contextlib import suppress
from datetime import datetime, timezone
from types import SimpleNamespace

import httpx
import pytest
import typer
import yaml
from rig import hosts as machines
from rig.generated import NUMBERS, awkward, for_all, made_of, numbers, st, trees, words

from llamadeploy.artifacts.bundle import manifest
from llamadeploy.cli import bench as bench_command
from llamadeploy.cli import plan as plan_command
from llamadeploy.cli import tune as tune_command
from llamadeploy.diagnose import reading
from llamadeploy.diagnose.matcher import diagnose, diagnose_file
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host import cpu, nvidia, sysfs
from llamadeploy.host.facts import Host
from llamadeploy.image import labels, targets
from llamadeploy.image.recipe import BuildOptions, make_recipe
from llamadeploy.ops.bench.chat import Chat
from llamadeploy.ops.bench.servers import _base
from llamadeploy.ops.provision import proxmox
from llamadeploy.ops.provision.distro import read_distro
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.agent.wire import (
    Disconnected,
    Kind,
    Request,
    Terminal,
    Upload,
    UploadedFile,
    Wire,
)
from llamadeploy.plan import dialect
from llamadeploy.plan.flags import write_flags
from llamadeploy.plan.memory import arguments
from llamadeploy.plan.memory.model import Unknown
from llamadeploy.plan.plan import Device
from llamadeploy.profile.loader import load
from llamadeploy.profile.schema import Profile
from llamadeploy.runtime import kubectl
from llamadeploy.runtime.base import count_connections
from llamadeploy.server import activity, log, router
from llamadeploy.server.load import read_load
from llamadeploy.settings import Settings, load_settings
from llamadeploy.support import yamlfile
from llamadeploy.weights.source import HubSource, parse_source, shard_names

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE_ENDS = st.sampled_from(["\n", "\r\n"])
YAML = made_of(
    *("a: ", "b:", "\n", "\n  ", "- ", "&x ", "*x", "<<: ", "? ", "!!", "|\n ", "---\n", "%YAML "),
    *("\\U", "FFFFFFFF", "\\ud800", "\0", *"[]{},'\"#\t\xa0\r"),
    most=14,
)
VALUES = (
    made_of(*NUMBERS, "k", "on", "null", "~", "/", "hf://a/b", "::1%", "all", ",", "\0", most=3)
    | awkward
)
KEYS = sorted(Profile.model_fields.keys() - {"extends"})  # which would name other files
counts = st.integers(1, 2**20)


def names(alphabet="ab1_"):
    return st.text(alphabet, min_size=1, max_size=5)


# What people write


@for_all(
    st.dictionaries(awkward, trees(st.none() | awkward), max_size=3),
    st.lists(awkward, max_size=2),
    ENCODINGS,
    LINE_ENDS,
)
def test_yaml_is_read_as_it_was_dumped(tmp_path, values, comment, encoding, line_end):
    text = yamlfile.dump(values, comment)
    (tmp_path / "a.yaml").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert yamlfile.read(tmp_path / "a.yaml", "cause").values == values == yaml.safe_load(text)


@for_all(st.lists(st.dictionaries(names("abc"), names("xyz")), min_size=3, max_size=3))
def test_merge_keys_mean_what_they_do_to_pyyaml(mappings):
    first, second, own = (json.dumps(each)[1:-1] for each in mappings)
    text = f"a: &a {{{first}}}\nb: &b {{<<: *a, {second}}}\nc: {{<<: [*b, *a], {own}}}"
    assert yamlfile.parse_value(text, "file", "cause") == yaml.safe_load(text)


@for_all(YAML.map(str.encode) | st.binary(), examples=300)
def test_any_file_is_read_or_refused_by_name(tmp_path, content):
    (path := tmp_path / "a.yaml").write_bytes(content)
    try:
        assert isinstance(yamlfile.read(path, "cause").values, dict)
    except InvalidInput as error:
        assert re.match(rf"{re.escape(str(path))}(:\d+: | is not a set of keys)", error.message)


@for_all(st.sampled_from(KEYS), trees(VALUES, names()), examples=200)
def test_any_value_of_a_key_loads_to_what_can_be_stored_or_is_placed(tmp_path, key, value):
    (path := tmp_path / "a.yaml").write_text(json.dumps({"model": "m.gguf", key: value}))
    try:
        profile = load(str(path)).profile
    except InvalidInput as error:
        assert error.message.startswith(str(path))
    else:
        assert Profile.model_validate_json(profile.model_dump_json()) == profile


@for_all(
    st.sampled_from([*KEYS, "env.A", "draft.n_max", "chat_template_kwargs.a", "."]),
    VALUES | YAML | st.just("\udce9"),
    examples=200,
)
def test_any_set_loads_or_is_refused(key, value):
    with suppress(InvalidInput):
        profile = load("m.gguf", [f"{key}={value}"]).profile
        assert Profile.model_validate_json(profile.model_dump_json()) == profile


@for_all(awkward.filter(lambda text: text != "null"), counts)
def test_set_keeps_text_and_reads_counts(text, count):
    sets = [f"env.A={text}", f"context={count}k", f"batch={count:_}"]
    profile = load("m.gguf", sets).profile
    assert (profile.env, profile.context, profile.batch) == ({"A": text}, count * 1024, count)


@for_all(st.sampled_from(sorted(Settings.model_fields)), trees(VALUES, names()), examples=200)
def test_any_setting_loads_or_is_placed(tmp_path, key, value):
    (tmp_path / "home").mkdir(exist_ok=True)
    (path := tmp_path / "home/config.yaml").write_text(json.dumps({key: value}))
    try:
        settings = load_settings()
    except InvalidInput as error:
        assert error.message.startswith(f"{path}:1: ")
    else:
        assert Settings.model_validate(settings.model_dump()) == settings


@for_all(names(), st.none() | names("ab1.").filter(lambda x: x.strip(".")), words)
def test_a_source_and_its_link_name_the_same_file(repo, revision, stem):
    file = "sub/" + re.sub(r"[\x00-\x1f/]", "_", stem) + ".gguf"
    source = HubSource(f"owner/{repo}", revision, file)
    assert parse_source(str(source)) == source
    path = "".join(f"%{byte:02X}" for byte in file.encode())
    link = f"https://huggingface.co/owner/{repo}/resolve/{revision or 'main'}/{path}?download=true"
    assert parse_source(link) == HubSource(source.repo, revision or "main", file)


@for_all(
    st.sampled_from(["hf://a/b", "https://hf.co/a/b", "https://hf.co/a/b/blob/main/"]),
    made_of(*"/@:?#. a", "..", "%2F", "%2e", "%00", "/tree/", "?show_file_info=", ".gguf"),
    examples=200,
)
def test_any_source_stays_in_its_repository_or_is_refused(start, rest):
    try:
        source = parse_source(start + rest)
    except ValueError as error:
        assert str(error).startswith(("should be", "is a folder's", "llama-server reads"))
    else:
        assert parse_source(str(source)) == source
        assert not {"", ".."} & set(f"{source.branch}/{source.file}".split("/"))


@for_all(names("a-.0"), st.integers(1, 20), st.integers(0, 19))
def test_any_shard_names_them_all(stem, count, pick):
    shards = [f"{stem}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
    assert shard_names(shards[pick % count]) == shards


@for_all(st.integers(2, 999))
def test_sizes_lengths_and_times(n):
    sizes = [plan_command._mib("--vram", f"{n}{unit}") for unit in ("", "M", "G", " GiB", "gb")]
    assert sizes == [n, n, n << 10, n << 10, n << 10]
    assert [tune_command.budget_seconds(f"{n}{unit}") for unit in "smh"] == [n, n * 60, n * 3600]
    assert bench_command._token_count(str(n)) == n
    assert bench_command._pixels(f"{n}x{n + 1}") == (n, n + 1)


@pytest.mark.parametrize(
    "parse",
    [
        lambda text: plan_command._mib("--vram", text),
        tune_command.budget_seconds,
        bench_command._token_count,
        lambda text: min(bench_command._pixels(text)),
    ],
    ids=["size", "time", "tokens", "pixels"],
)
@for_all(made_of(*NUMBERS, *"kGmsx ", most=3))
def test_any_amount_is_above_zero_or_refused(parse, text):
    with suppress(InvalidInput, typer.BadParameter):
        assert 0 < parse(text) < math.inf


@for_all(made_of("http://", "a", ":", "/v1", "/", "[", "::1", "]", "@", "..", *NUMBERS[:5]))
def test_any_url_is_a_servers_base_or_refused(rest):
    with suppress(InvalidInput):
        assert re.fullmatch(r"http://[!-~]+", base := _base(f"http://{rest}"))
        assert f"http://{rest}".startswith(base)


@for_all(st.lists(st.sampled_from(["sm_61", "sm_86", "sm_87", "sm_120"]) | numbers), st.booleans())
def test_a_target_is_found_again_by_its_name(cards, arm):
    with suppress(InvalidInput):
        target = targets.named("+".join(cards) + "-arm64" * arm)
        assert targets.named(target.name) == target
        assert {f"sm_{arch}" for arch in target.archs} == set(cards)


@for_all(st.dictionaries(st.sampled_from("abcd"), st.lists(st.sampled_from("abcdxy"), min_size=1)))
def test_groups_give_each_box_once(defined):
    reached, boxes = {"a"}, groups.expand(["a"], defined)
    for _ in defined:
        reached |= {member for name in reached for member in defined.get(name, ())}
    assert len(boxes) == len(set(boxes)) and reached - defined.keys() <= set(boxes) <= reached


def test_groups_that_double_at_each_step_are_opened_once():
    assert groups.expand(["0"], {str(n): [str(n + 1)] * 2 for n in range(2000)}) == ["2000"]


# What llama-server says


@for_all(st.dictionaries(names("abc"), st.tuples(st.booleans(), st.booleans())))
def test_help_gives_its_flags(options):
    text = "----- common params -----\n\n"
    for name, (takes_value, removed) in options.items():
        about = "the argument has been\n     removed" if removed else "as with\n     --other N"
        text += f"-{name},   --long-{name}{' N' * takes_value}      {about}\n"
    found = dialect.from_help("it", text)
    assert {flag: option.takes_value for flag, option in found.options.items()} == {
        flag: takes_value
        for name, (takes_value, removed) in options.items()
        for flag in (f"-{name}", f"--long-{name}")
        if not removed
    }


@for_all(made_of("\n", "-", "--a", ", ", " N", "--spec-type", "draft-mtp", most=12))
def test_any_help_gives_only_flags_that_it_holds(text):
    assert all(flag.split("=")[0] in text for flag in dialect.from_help("it", text).flags)


@for_all(st.lists(st.tuples(st.sampled_from(["CUDA0", "CUDA1", "CUDA_Host", "CPU"]), counts)))
def test_the_log_gives_the_weights_on_the_gpu_whatever_a_model_calls_itself(buffers):
    boast = "CUDA0 model buffer size = 9 MiB, offloaded 99/99 layers to GPU: using CPU backend"
    lines = [
        f"load_tensors: {name:>12} model buffer size = {mib:8.2f} MiB" for name, mib in buffers
    ]
    lines += [f"llama_model_loader: - kv   2: general.name str = {boast}"]
    lines += [f"print_info: general.name          = system_info: {boast}"]
    text, on_gpu = "\n".join(lines), sum(mib for name, mib in buffers if name[-1].isdigit())
    assert log.gpu_weights_mib(text) == log.gpu_weights_mib(log.latest_start(lines)) == on_gpu
    assert (log.offloaded_layers(text), log.projector_on_cpu(text)) == (None, False)


@for_all(numbers, numbers, examples=150)
def test_garbled_numbers_in_the_log_are_passed_over(a, b):
    text = f"CUDA0 model buffer size = {a} MiB ({b} cells)\noffloaded {a}/{b} layers to GPU"
    figures = [log.gpu_weights_mib(text), log.kv_mib_per_token(text) or 0]
    assert all(0 <= n < math.inf for n in (*figures, *(log.offloaded_layers(text) or ())))


@for_all(st.lists(st.tuples(st.sampled_from([80, 8080, 18080]), awkward)))
def test_a_routers_log_is_sorted_by_child(lines):
    merged = [f"[{port:5d}] {text}" for port, text in lines]
    assert router.child_log(merged, 8080) == [text for port, text in lines if port == 8080]


def metrics(**values):
    lines = [f"# HELP llamacpp:{name} 7\nllamacpp:{name} {text}\n" for name, text in values.items()]
    return read_load(SimpleNamespace(get_text=lambda *_: "".join(lines)), may_sleep=False)


@for_all(st.integers(0, 999), st.integers(1, 999))
def test_metrics(busy, millions):
    found = metrics(
        requests_processing=busy,
        tokens_predicted_total=f"{millions * 1e6:g}",
        tokens_predicted_seconds_total="1000",
    )
    assert (found.requests_in_flight, found.tok_s) == (busy, millions * 1000)


@for_all(numbers)
def test_a_garbled_metric_is_passed_over(text):
    assert metrics(requests_processing=text).requests_in_flight in (0, 1, 3, 86)


def streamed(body):
    reply = {"content": body.encode(), "headers": {"Content-Type": "text/event-stream"}}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, **reply))
    with httpx.Client(transport=transport, base_url="http://127.0.0.1") as http:
        return Chat(SimpleNamespace(http=http, model=None, url="it")).ask("Hello", 1)


@for_all(st.lists(words, min_size=1), LINE_ENDS, st.sampled_from(["data:", "data: "]))
def test_a_stream_is_counted_whatever_its_text(pieces, line_end, field):
    choices = [*({"delta": {"content": text}} for text in pieces), {"finish_reason": "length"}]
    events = [json.dumps({"choices": [choice]}, ensure_ascii=False) for choice in choices]
    lines = [": ping", *(field + event for event in (*events, "[DONE]"))]
    assert streamed((line_end * 2).join(lines)).tokens == len(pieces)


@for_all(
    st.sampled_from(["choices", "usage", "timings", "error"]),
    trees(
        numbers | st.none() | st.just(math.inf),
        st.sampled_from(["delta", "completion_tokens", "draft_n"]),
    ),
)
def test_any_event_gives_a_sample_or_a_failure(key, value):
    event = {"choices": [{"finish_reason": "stop"}], key: value}
    try:
        assert isinstance(streamed(f"data: {json.dumps(event)}\n\n").tokens, int)
    except Failure as failure:
        assert failure.cause in ("unmeasurable", "request-refused")


@for_all(
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(["context", "parallel", "batch", "ubatch", "cache_ram"], counts),
            "gpu_layers": counts | st.just("all"),
            "experts": st.integers(0, 99) | st.just("cpu"),
            "fit": st.booleans(),
            "flash_attention": st.sampled_from(["on", "off"]),
            "cache_type_k": st.sampled_from(list(arguments.CACHE_BYTES)),
        },
    )
)
def test_the_planner_reads_from_our_flags_what_the_keys_say(keys):
    profile = Profile(model="m", **keys)
    flags = write_flags(profile, dialect.ANY, files={}, alias="m", device=Device(count=1), cores=1)
    by_flags = arguments.read_arguments(Profile.model_construct(extra_args=flags))
    by_keys = arguments.read_arguments(profile)
    spelling = {"overrides": ()} if profile.experts == "cpu" else {}
    assert vars(by_flags) | spelling == vars(by_keys) | spelling
    assert bool(by_flags.overrides) == bool(by_keys.overrides)


@for_all(
    st.sampled_from(sorted(arguments._BY_FLAG)),
    numbers | st.sampled_from(["9" * 400, "a{99999999999}=CPU", "(" * 999, "[[:digit:]]=CPU"]),
    examples=300,
)
def test_any_flags_value_is_in_range_or_unknown(flag, value):
    with suppress(Unknown):
        found = arguments.read_arguments(Profile(model="m", extra_args=(flag, value)))
        assert all(n < 2**31 for n in vars(found).values() if isinstance(n, int))


# Logs, and what a machine says of itself


@for_all(st.lists(made_of("error", " ", "é").filter(str.isprintable)), ENCODINGS, LINE_ENDS)
def test_a_log_is_read_the_same_however_it_was_saved(lines, encoding, line_end):
    file = io.BytesIO("".join(f"\x1b[31m{line}{line_end}" for line in lines).encode(encoding))
    assert b"".join(reading.from_file(file)).decode().splitlines() == lines


@for_all(st.binary(), st.binary(), examples=20)
def test_a_cause_is_found_among_any_bytes(before, after):
    sign = "ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory"
    file = io.BytesIO(b"log\n%b\n%b\n%b" % (before, sign.encode(), after))
    assert diagnose_file(file, Host()).cause == diagnose([sign], Host()).cause == "vram-oom"


@for_all(names(), made_of(" ", "'", "=", "#").filter(str.isprintable), st.integers(1, 99))
def test_os_release(tmp_path, codename, noise, major):
    facts = {"ID": "debian", "VERSION_ID": f"{major}.1", "VERSION_CODENAME": codename, "X": noise}
    text = "".join(f"{key}={shlex.quote(value)}\n#{noise}\n" for key, value in facts.items())
    found = read_distro(machines.lay_out(tmp_path, {"etc/os-release": text}))
    assert (found.family, found.major, found.codename) == ("debian", major, codename)


@for_all(st.integers(0, 99), st.integers(0, 99), names(), counts)
def test_a_jetsons_release_and_the_kernels_fields(tmp_path, major, minor, name, value):
    files = {
        "etc/nv_tegra_release": f"# R{major} (release), REVISION: {minor}.3, GCID: 1\n",
        "proc/device-tree/model": f"{name}\0",
        "fields": f"x{name}: 0\n{name}\t:   {value} kB\n{name}: 0\n",
    }
    found = nvidia.find_jetson(machines.lay_out(tmp_path, files))
    assert (found.l4t, found.model) == ((major, minor), name)
    assert sysfs.field(tmp_path / "fields", name) == f"{value} kB"


@for_all(awkward, *[st.sampled_from([*NUMBERS[:-1], "max"])] * 2)
def test_any_cgroup_leaves_from_one_core_to_all(tmp_path, name, quota, period):
    files = {"proc/self/cgroup": f"0::/{name}\n", "sys/fs/cgroup/cpu.max": f"{quota} {period}"}
    assert 1 <= cpu.usable_cores(machines.lay_out(tmp_path, files), range(4)) <= 4


@for_all(st.lists(st.sampled_from([61, 86, 120]), unique=True), numbers, numbers)
def test_an_images_labels(archs, arch, cuda):
    target, ours = targets.named("sm_86"), {labels.ARCH: ";".join(map(str, archs))}
    assert labels.archs_in(ours) == archs
    assert labels.suits(ours | {labels.CUDA: "12.4"}, target, 550, None) == (86 in archs)
    assert labels.suits({labels.ARCH: arch, labels.CUDA: cuda}, target, 550, None) == (arch == "86")


# What we send to ourselves


@for_all(st.lists(st.tuples(st.sampled_from(Kind), st.binary(max_size=99))), st.binary(max_size=9))
def test_frames_arrive_whole_and_then_the_line_is_lost(frames, noise):
    incoming, outgoing = os.pipe()
    wire = Wire(incoming, outgoing)
    for frame in frames:
        wire.send(*frame)
    wire.write(noise)
    os.close(outgoing)
    assert [wire.receive() for _ in frames] == frames
    with pytest.raises(Disconnected):
        wire.receive(), wire.receive()  # the noise may happen to be one frame
    os.close(incoming)


@for_all(st.lists(awkward | st.just("\udce9")), st.dictionaries(names(), awkward), awkward)
def test_an_order_arrives_as_it_was_given(args, variables, name):
    uploads = [Upload("key", [UploadedFile(name, 1, "0", 0o644)], stays=True)]
    order = Request("1", [], "", args, variables, uploads, None, Terminal(), True, False, 1.5)
    assert Request.decode(order.encode()) == order


def bundle_of(name):
    return {
        "format": 1,
        "llamadeploy": "1",
        "created": datetime(2030, 1, 1, tzinfo=timezone.utc).isoformat(),
        "name": "mine",
        "target": "cpu",
        "profile": {"model": f"model/{name}"},
        "parts": [{"folder": "model", "files": [{"name": name, "size": 1, "sha256": "0" * 64}]}],
    }


@for_all(made_of("..", "/", "a", "\n", "\\", " ", "é", most=4))
def test_a_manifests_file_stays_in_its_folder_and_on_its_line(name):
    try:
        found = manifest.parse(json.dumps(bundle_of(name)).encode())
    except Failure as failure:
        assert failure.cause == "bundle-damaged" and not name.isalnum()
    else:
        assert manifest.parse(found.model_dump_json().encode()) == found
        assert "/" not in name and name != ".." and found.checksums(b"").count(b"\n") == 2


@for_all(st.sampled_from([*bundle_of("a"), "image"]), trees(st.none() | st.integers() | numbers))
def test_any_manifest_is_read_or_refused(key, value):
    try:
        assert manifest.parse(json.dumps(bundle_of("a") | {key: value}).encode()).size == 1
    except Failure as failure:
        assert failure.cause in ("bundle-damaged", "bundle-too-new")


@for_all(
    st.lists(st.tuples(st.sampled_from([8080, 0x1F9, 80]), st.sampled_from(["01", "0A", "06"])))
)
def test_only_open_connections_to_the_port_are_counted(sockets):
    rows = [f"{n}: 0100007F:{port:04X} 0:1F90 {state} 0" for n, (port, state) in enumerate(sockets)]
    text = "\n".join(["sl local_address rem_address st", *rows])
    assert count_connections(text, 8080) == sockets.count((8080, "01"))


@for_all(st.lists(st.none() | st.integers(0, 300), max_size=4))
def test_a_spare_slot_holds_nothing_worth_keeping(held):
    used = [{} if n is None else {"id_task": 1, "n_prompt_tokens": n} for n in held]
    slots = [{"id": n, "n_ctx": 4096, **slot} for n, slot in enumerate(used)]
    spare = activity.spare_slot(slots)
    assert activity.tokens_worth_keeping(slots) == sum(n for n in held if n and n >= 128)
    assert all(n and n >= 128 for n in held) if spare is None else (held[spare] or 0) < 128


@for_all(made_of('namespaces "a" not found', "Error from server (Forbidden)", "\n", "x" * 900))
def test_whatever_kubectl_says_gets_a_cause_and_short_evidence(said):
    failure = kubectl._failure("apply", said)
    assert failure.cause in ("cluster-refused", "cluster-unreachable")
    assert len(failure.evidence) <= 3 and all(0 < len(line) <= 400 for line in failure.evidence)


@for_all(st.dictionaries(st.integers(0, 5), st.sampled_from(["nvidia0", "nvidiactl", "ttyUSB0"])))
def test_a_proxmox_guest_gets_each_device_once_and_loses_none(tmp_path, passed):
    machines.lay_out(tmp_path, {"dev/nvidia0": ""})
    system = SimpleNamespace(path=lambda name: tmp_path / name[1:])
    config = "".join(f"dev{n}: /dev/{node},gid=44\n" for n, node in passed.items())
    words = list(proxmox._missing_settings(system, f"{config}features: nesting=1\n"))
    assert not {f"--dev{n}" for n in passed} & set(words)
    added = sorted(word.removeprefix("/dev/").partition(",")[0] for word in words[1::2])
    wanted = {"nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}
    assert added == sorted(wanted - set(passed.values()))


@for_all(made_of("12", ".", "4", "13", "0", *NUMBERS, most=3))
def test_any_cuda_version_gives_a_recipe_or_is_refused(text):
    with suppress(Failure):
        options, target = BuildOptions(cuda=text), targets.named("sm_86")
        recipe = make_recipe(target, options, Host(), in_container=True, for_this_host=False)
        assert recipe.target.cuda_version.startswith(text or "12.4")
