"""Moving in: a shell deployment's .env files, pasted commands, and the old container's port."""

import json
import re
import shlex
import socket
import uuid
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from rig import images, llama, run
from rig.cli import ask, free_port, wait_for
from rig.generated import st
from rig.ggufs import tiny

from llamadeploy.deploy.local.prepare.dry_run import export
from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.host import ports
from llamadeploy.host.facts import Host
from llamadeploy.ops.remote.profiles import pack
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.plan import dialect, render
from llamadeploy.profile.imports import command, mounts, noxgle_env, spellings, variables
from llamadeploy.profile.imports.imported import Given
from llamadeploy.profile.imports.shell import Shell
from llamadeploy.profile.imports.shell_syntax import simple_commands
from llamadeploy.profile.loader import Loaded, load
from llamadeploy.profile.schema import Profile
from llamadeploy.settings import load_settings

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
SECRET = "s3cr3t-value"
# Each key: a value that is not its default, the profile's key, and what that comes to.
EVERY_KEY = {
    "MODEL": ("/w/m.gguf", "model", "/w/m.gguf"),
    "MODEL_FLAG": ("-m", "model", "/w/m.gguf"),
    "CTX": ("32768", "context", 32768),
    "N_PREDICT": ("700", "max_tokens", 700),
    "PORT": ("9001", "port", 9001),
    "HOST": ("0.0.0.0", "bind", "0.0.0.0"),
    "NGLAYERS": ("31", "gpu_layers", 31),
    "CPUMOE": ("ffn_up=CPU,exps=CPU", "override_tensors", ["ffn_up=CPU"]),
    "FLASHATTN": ("auto", "flash_attention", "auto"),
    "BATCH": ("640", "batch", 640),
    "UBATCH": ("320", "ubatch", 320),
    "THREADS": ("3", "threads", 3),
    "THREADS_BATCH": ("5", "threads_batch", 5),
    "THREADS_HTTP": ("7", "threads_http", 7),
    "PARALLEL": ("9", "parallel", 9),
    "POLL": ("0", "poll", 0),
    "MMAP_FLAG": ("--mmap", "load_mode", "mmap+mlock"),
    "CACHE_TYPE_K": ("q8_0", "cache_type_k", "q8_0"),
    "CACHE_TYPE_V": ("q5_1", "cache_type_v", "q5_1"),
    "CACHE_RAM": ("900", "cache_ram", 900),
    "CACHE_REUSE": ("64", "cache_reuse", 64),
    "CTX_CHECKPOINTS": ("11", "context_checkpoints", 11),
    "SLOT_SAVE_PATH": ("/slots", "save_slots", True),
    "MMPROJ": ("/w/p.gguf", "mmproj", "/w/p.gguf"),
    "MMPROJ_FLAG": ("--mmproj", "mmproj", "/w/p.gguf"),
    "IMAGE_MIN_TOKENS": ("12", "image_min_tokens", 12),
    "IMAGE_MAX_TOKENS": ("96", "image_max_tokens", 96),
    "MTMD_BATCH_MAX_TOKENS": ("48", "image_batch_tokens", 48),
    "REASONING": ("off", "reasoning", "off"),
    "NO_HOST": ("--no-host", "no_host", True),
    "SPEC_TYPE": ("draft-simple", "draft.type", "simple"),
    "SPEC_DRAFT_N_MAX": ("6", "draft.n_max", 6),
    "SPEC_DRAFT_N_MIN": ("2", "draft.n_min", 2),
    "SPEC_DRAFT_P_MIN": ("0.4", "draft.p_min", 0.4),
    "DRAFT_FLAG": ("-md", "draft.model", "hf://o/d:Q8_0"),
    "DRAFT_MODEL": ("", "draft.model", "hf://o/d:Q8_0"),
    "DRAFT_HF_REPO": ("o/d:Q8_0", "draft.model", "hf://o/d:Q8_0"),
    "GPU_LAYERS_DRAFT": ("13", "draft.gpu_layers", 13),
    "GGML_CUDA_GRAPH_OPT": ("0", "env.GGML_CUDA_GRAPH_OPT", "0"),
    "LLAMA_REF": ("0123456", "llama_ref", "0123456"),
}
CLEAN = "".join(f"{key}={value}\n" for key, (value, *_) in EVERY_KEY.items())


@pytest.fixture
def env(tmp_path):
    def read(text, name="old.env", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return noxgle_env.read(tmp_path / name)

    return read


def pasted(text, folder=None):
    return command.read(text, folder).only()


def said(imported):
    return "\n".join(imported.warnings + imported.notes)


def reloaded(imported, folder):
    (folder / "printed.yaml").write_text(imported.as_yaml(), encoding="utf-8")
    return load(str(folder / "printed.yaml")).profile


def test_every_key_reaches_the_profile_and_its_yaml(env, tmp_path):
    imported = env(CLEAN)
    assert set(EVERY_KEY) == set(noxgle_env.KEYS)
    for _, dotted, expected in EVERY_KEY.values():
        section, _, key = dotted.rpartition(".")
        assert (imported.values[section] if section else imported.values)[key] == expected
    assert reloaded(imported, tmp_path) == load(str(tmp_path / "old.env")).profile
    assert any("old.env:6: HOST" in w and "need an API key" in w for w in imported.warnings)


def test_unset_keys_take_the_launchers_defaults_and_say_so(env):
    imported = env("MODEL=o/r:Q4_K_M\nCTX=\n")
    wanted = {"context": 65536, "gpu_layers": 40, "experts": "cpu", "cache_type_v": "q4_0"}
    wanted |= {"load_mode": "mlock", "fit": False, "jinja": True, "auto": False, "mmproj": None}
    assert wanted.items() <= imported.values.items()
    assert not imported.values.keys() & {"bind", "threads", "draft", "image_max_tokens"}
    assert "CTX=65536" in said(imported) and "only this machine" in imported.warnings[1]
    assert env("MODEL=o/r:Q8_0\nSPEC_TYPE=ngram-mod").values["draft"] == {"type": "ngram"}


@pytest.mark.parametrize(
    ("model", "source"),
    [
        ("o/r:UD-Q4_K_M", "hf://o/r:UD-Q4_K_M"),
        ("o/r:BF16", "hf://o/r:BF16"),
        ("o/r:1234567", "hf://o/r@1234567"),
        ("o/r:" + "aB" * 20, "hf://o/r@" + "ab" * 20),
        ("o/r@1234567:Q8_0", "hf://o/r@1234567:Q8_0"),
        ("o/r:latest", "hf://o/r"),
        ("hf.co/o/r:Q8_0", "hf://o/r:Q8_0"),
        ("https://huggingface.co/o/r/blob/main/a%20b.gguf?download=1", "hf://o/r@main/a b.gguf"),
        ("unsloth/Qwen3.6-35B-A3B-MTP-GGUF:5bc3e23", load("qwen").profile.model),
        ('"~/mes modèles/é.gguf"', "/home/zoë/mes modèles/é.gguf"),
        ("${HOME}/${UNSET_HERE:-m}.gguf", "/home/zoë/m.gguf"),
        ("'/w/$HOME.gguf'", "/w/$HOME.gguf"),
    ],
)
def test_ways_to_name_a_model(env, monkeypatch, model, source):
    monkeypatch.setenv("HOME", "/home/zoë")
    assert env(f"MODEL={model}").values["model"] == source


def test_container_paths_and_links_lead_to_this_machines_files(env, tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "VOLUMES", tmp_path / "volumes")
    text = "MODEL_FLAG=-m\nMODEL=/models/m.gguf\nMMPROJ_FLAG=--mmproj=/models/p.gguf\n"
    assert "no `models` folder" in said(env(text, "configs/a.env"))
    mounts.volume("llama_hf-cache").mkdir(parents=True)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/m.gguf").symlink_to("/root/.cache/huggingface/hub/r/blobs/abc")
    for name in (".env", "configs/a.env"):
        imported = env(text, name)
        assert imported.values["mmproj"] == f"{tmp_path}/models/p.gguf"
        assert (
            imported.values["model"] == f"{tmp_path}/volumes/llama_hf-cache/_data/hub/r/blobs/abc"
        )
        assert "Docker volume" in said(imported)


@pytest.mark.parametrize(
    ("line", "telltale"),
    [
        ("MODEL=o/other", "set twice, first at"),
        ("CXT=1", "Did you mean `CTX`"),
        ("CTX_SIZE=1", "Did you mean `CTX`"),
        ("ctx=1", "Did you mean `CTX`"),
        ("FLASH_ATTN=on", "Did you mean `FLASHATTN`"),
        ("PARALEL=1", "Did you mean `PARALLEL`"),
        ("CTX=131,072", "whole number"),
        ("CTX", "not a KEY=value line"),
        (f'TOKEN="{SECRET}', "not a KEY=value line"),
        ("CTX=$NOT_SET_HERE", "$NOT_SET_HERE is not set"),
        ("THREADS=$(nproc)", "runs none"),
        ("CACHE_TYPE_K=q9", "CACHE_TYPE_K"),
        ("FLASHATTN=off", "the default of CACHE_TYPE_V"),
        ("MODEL_FLAG=-x", "-hf or -m"),
        ("MMPROJ_FLAG=--mmproj", "names no file"),
        ("NO_HOST=perhaps", "on or off"),
        ("SPEC_TYPE=draft-mpt", "draft-mtp"),
        ("MODELS_PRESET=/configs/p.ini", "llamadeploy router"),
    ],
)
def test_a_bad_line_is_named(env, line, telltale):
    with pytest.raises(InvalidInput) as raised:
        env(f"# one\r\nMODEL=o/r:Q8_0\r\n\r\n\r\n{line}\r\n")
    text = " ".join([raised.value.message, raised.value.fix, *raised.value.evidence])
    assert "old.env:5" in text and telltale in text and SECRET not in text


def test_what_a_profile_cant_hold_is_said_and_no_secret_is_kept(env):
    others = ["DB_HOST", "CACHE_DIR", "HF_TOKEN", "GH_TOKEN", "LLAMA_REPO", "DRAFT_MODEL"]
    text = "".join(f"{key}={SECRET}\n" for key in others)
    imported = env(f"R=o/r\nMODEL=$R:Q8_0\nLLAMA_REF=master\nWHEN=$(date)\n{text}")
    for key in (*others, "LLAMA_REF", "WHEN"):
        assert any(f": {key}: Left out" in warning for warning in imported.warnings), key
    assert imported.values["model"] == "hf://o/r:Q8_0" and SECRET not in imported.as_yaml()


SPELLINGS = {"32768": ["32k", "32K", "32_768"], "q8_0": ["Q8_0"], "off": ["false", "OFF", "0"]}
SPELLINGS |= {"--no-host": ["on", "true"], "--mmap": ["on"]}


@settings(seeded, max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_file_reads_the_same_however_it_is_saved(env, random, encoding):
    lines, pick = [], random.choice
    for key, (value, *_) in random.sample(list(EVERY_KEY.items()), len(EVERY_KEY)):
        quote = pick(["", "'", '"'])
        value = quote + pick([value, *SPELLINGS.get(value, ())]) + quote
        lines += pick([[], [""], ["# CTX=1, él's"], ["  "]])
        lines += [pick(["", "export ", "\t"]) + key + pick(["=", " = "]) + value]
        lines[-1] += pick(["", "  ", ' # "why" $NOT'])
    assert env(pick(["\n", "\r\n"]).join(lines), encoding=encoding).values == env(CLEAN).values


def test_a_comment_may_be_in_any_code_page_but_a_value_may_not(env):
    commented = "# café\n" + CLEAN.replace("\n", " # 5 €\n")
    assert env(commented, encoding="cp1252").values == env(CLEAN).values
    with pytest.raises(InvalidInput, match=r"old\.env:2: .*not UTF-8"):
        env(f"# café\nMODEL=/modèle.gguf\n{CLEAN}", encoding="cp1252")
    for unmarked in ("utf-16-le", "utf-16-be"):
        with pytest.raises(InvalidInput, match="not UTF-8"):
            env(commented, encoding=unmarked)


NOISE = st.lists(
    st.sampled_from([*"'\"\\$`{}()#=:,~/ \n\0\x85é-1k&;|>", "${", "$(", ":-", "HOME", ".gguf"]),
    max_size=8,
).map("".join)


@settings(seeded, max_examples=200)
@given(st.sampled_from(noxgle_env.KEYS), NOISE)
def test_any_value_gives_a_profile_or_names_the_file(env, tmp_path, key, noise):
    try:
        imported = env(re.sub(f"(?m)^{key}=.*\n", "", CLEAN) + f"{key}={noise}\n")
    except InvalidInput as refusal:
        assert "old.env" in refusal.message and refusal.fix
    else:
        assert reloaded(imported, tmp_path) == load(str(tmp_path / "old.env")).profile


@settings(seeded, max_examples=40)
@given(
    st.lists(
        st.builds("${{{}{}}}".format, st.sampled_from("SEU"), st.sampled_from([":-x", "-$S", "+y"]))
        | st.sampled_from(["$S/", "${E}", "${S:+${E:-z}}", "${E:+z}", "a b", "${U-${S}}"])
    ).map("".join)
)
def test_variables_expand_as_in_a_shell(text):
    known = {"S": "set", "E": ""}
    assert variables.expand(text, known.get) == run(
        "/bin/sh", "-c", f'printf %s "{text}"', env=known
    )


@settings(seeded, max_examples=60)
@given(st.lists(st.text() | NOISE, min_size=1), st.sampled_from([" ", " \\\n  ", " \\ \r\n"]))
def test_quoted_words_come_back(words, gap):
    words = [word.replace("\r", "") for word in words]
    ((read, _),) = simple_commands(gap.join(map(shlex.quote, words)), "text")
    found = [each for word in read for each in Shell(Given("/", ""), {}, {}).words(word)]
    assert [word.text for word in found] == words


FLAGS = [flag for flag in (*spellings.TAKES_VALUE, *spellings.SWITCHES) if flag.startswith("-")]
DOCKER = ["-v", "-p", "-e", "-it", "--mount", "--env-file", "-w", "--gpus", "--rm", "-"]


@settings(seeded, max_examples=300)
@given(
    st.none() | st.lists(st.sampled_from(DOCKER) | NOISE, max_size=4),
    st.lists(st.tuples(st.sampled_from([*FLAGS, "--lora"]), NOISE | st.just("1")), max_size=3),
)
def test_any_command_gives_a_profile_or_a_refusal(tmp_path, docker, flags):
    start = "llama-server" if docker is None else f"docker run {' '.join(docker)} image"
    try:
        imported = pasted(f"{start} -m /m.gguf {' '.join(map(' '.join, flags))}", tmp_path)
    except InvalidInput as refusal:
        assert refusal.message.startswith(("--command", "/")) and refusal.fix
    else:
        assert reloaded(imported, tmp_path) == Profile.model_validate(imported.values)


def test_a_docker_run_line(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    (tmp_path / "vars").write_text(f"LLAMA_ARG_N_PARALLEL=3\nDB_PASSWORD={SECRET}\n")
    imported = pasted(
        f"""$ sudo docker run -itd --rm --gpus '"device=1"' --shm-size=2g -u $(id -u) \\
          -e LLAMA_ARG_STATIC_PATH=/data/ui \\
          -p127.0.0.1:9000:80 -p 22:22 -v "$(pwd)/my models":/data:ro -v old:/root/.cache \\
          --mount type=bind,src=$HOME/vision,target=/data/v --env-file vars \\
          -e LLAMA_ARG_CTX_SIZE=8k -e LLAMA_ARG_NO_MMAP=1 -e LLAMA_ARG_TOP_K=9 -e TZ=UTC \\
          -e HF_TOKEN={SECRET} -e LLAMA_API_KEY={SECRET} \\
          ghcr.io/ggml-org/llama.cpp:server-cuda-b9500 --model=/data/m.gguf -mm /data/v/p.gguf \\
          --host 0.0.0.0 --port 80 -fa --n_gpu_layers -1 --temp=0.2 --seed -1 \\
          --typical 0.9 --api-key $UNSET_KEY
        """,
        tmp_path,
    )
    assert imported.values == {
        "model": f"{tmp_path}/my models/m.gguf",
        "mmproj": "/home/zoë/vision/p.gguf",
        "gpu_layers": "auto",
        "load_mode": "none",
        "context": 8192,
        "parallel": 3,
        "flash_attention": "on",
        "auto": False,
        "sampling": {"temperature": 0.2, "top_k": 9, "seed": -1},
        "env": {"LLAMA_ARG_STATIC_PATH": f"{tmp_path}/my models/ui"},
        "extra_args": ["--typical", "0.9"],
        "llama_ref": "b9500",
        "port": 9000,
        "bind": "127.0.0.1",
    }
    left_out = "--rm --gpus --shm-size 22:22 TZ HF_TOKEN DB_PASSWORD --api-key server-cuda --typi"
    assert [word for word in left_out.split() if word not in said(imported)] == []
    assert SECRET not in imported.as_yaml()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cd /w && M=a; nohup ./llama-server -m $M.gguf >log 2>&1 &", {"model": "/w/a.gguf"}),
        ("LLAMA_ARG_HF_REPO=o/r:Q8_0 llama-server", {"model": "hf://o/r:Q8_0", "port": 8080}),
        ("llama-server -hf o/r -hff a/b.gguf", {"model": "hf://o/r/a/b.gguf"}),
        ("llama-server -m /m \\ -c 1k\n  -c 2k", {"context": 2048}),
        ('exec llama-server -m "${1:-/m}" -c 1k "$@"', {"model": "/m", "context": 1024}),
        ("pkill llama-server; llama-server -m /m -ngl 0", {"gpu": "off"}),
        (
            "-m /m -cmoe -ot a=CPU -ot b=CPU",
            {"experts": "cpu", "override_tensors": ["a=CPU", "b=CPU"]},
        ),
        ("-m /m -md /d --draft 8", {"draft": {"type": "simple", "model": "/d", "n_max": 8}}),
        (
            "docker run -v /w:/x i -m /x/m --lora /x/l,/x/k --lora-scaled /x/j:2",
            {"lora": [{"path": "/w/l"}, {"path": "/w/k"}, {"path": "/w/j", "scale": 2}]},
        ),
        ("-m /m --lora-scaled /l -0.5", {"lora": [{"path": "/l", "scale": -0.5}]}),
        (
            "docker run -v /w:/x i -m /x/m --control-vector-scaled /x/a:1,/x/b:-1",
            {"extra_args": ["--control-vector-scaled", "/w/a:1,/w/b:-1"]},
        ),
        (
            "-m /m --spec-type ngram-mod --draft 8 --spec-ngram-size-n 9",
            {"extra_args": ["--spec-ngram-mod-n-max", "8", "--spec-ngram-mod-n-match", "9"]},
        ),
        (
            "-m /m --spec-type ngram-mod --spec-draft-n-max 8",
            {"draft": {"type": "ngram", "n_max": 8}},
        ),
        (
            "-m /m -md /d --spec-type draft-dflash --spec-draft-n-max 4",
            {
                "env": {"LLAMA_ARG_SPEC_DRAFT_MODEL": "/d"},
                "extra_args": ["--spec-type", "draft-dflash", "--spec-draft-n-max", "4"],
            },
        ),
        (
            "-m /m -ctk Q8_0 -ctv turbo3",
            {"cache_type_k": "q8_0", "extra_args": ["--cache-type-v", "turbo3"]},
        ),
        ("-m /m -md /mtp-d.gguf", {"draft": {"type": "mtp", "model": "/mtp-d.gguf"}}),
        ("-m /m -hfd o/r -md d.gguf", {"draft": {"type": "simple", "model": "hf://o/r/d.gguf"}}),
        ("-mu https://hf.co/o/r/resolve/main/a.gguf -m /a", {"model": "hf://o/r@main/a.gguf"}),
        ("-m /m -c 640 --repeat-last-n -1", {"sampling": {"repeat_last_n": 640}}),
        (
            """-m /m --chat-template-kwargs '{"a":1}' --chat-template-kwargs '{"b":2}'""",
            {"chat_template_kwargs": {"a": 1, "b": 2}},
        ),
        ("-m /m --spec-type ngram-cache", {"extra_args": ["--spec-type", "ngram-cache"]}),
        (
            "-m /m --spec-type ngram-mod,draft-mtp",
            {"draft": {"type": "mtp"}, "extra_args": ["--spec-type", "ngram-mod"]},
        ),
        ("-m /m -a 'b, c' -a a", {"alias": ["b", "c", "a"]}),
        ("-m /m --embedding --pooling cls", {"embeddings": True, "pooling": "cls"}),
        ("-m /m --embedding --pooling rank", {"use": "rerank"}),
        ("LLAMA_ARG_RERANKING=1 llama-server -m /m --embedding", {"use": "rerank"}),
        ("-m /m --pooling mean", {"extra_args": ["--pooling", "mean"]}),
        (
            "-m /m -sm row -fitc 8192 --moe-cache-mib 900",
            {"split_mode": "row", "fit_context": 8192, "expert_cache": 900},
        ),
        ("-hf o/r:Q8_0 --no-mmproj", {"mmproj": None, "auto": False}),
        ("docker run --net=host my/own:1 llama-server -m /m --host ::", {"bind": "::"}),
        ("docker run -p 81:8080 my/own:1 -s -m /m", {"image": "my/own:1", "port": 81}),
        ("docker run -v /w:/x i sh -c 'cd /x; ./llama-server -m a'", {"model": "/w/a"}),
    ],
)
def test_other_commands(text, expected):
    assert expected.items() <= pasted(text).values.items()


@pytest.mark.parametrize(
    ("text", "telltale"),
    [
        ("", "nothing here starts"),
        ("llama-server -c 1", "no model"),
        ("llama-server \\\n -m 'a", ":2: a quote is not closed"),
        ("llama-server -m a \\\n\\\n -c lots", ":3: -c: `context`"),
        ("llama-server -m my model.gguf", "after -m belongs to no flag"),
        ("llama-server -m a —ctx-size 1", "typographic"),
        ("llama-server -m a -c", "lacks its value"),
        ("llama-server -m $NOT_SET_HERE/a", "$NOT_SET_HERE is not set"),
        ('llama-server -m "$1"', "$1 is an argument of the script"),
        ("llama-server -m $(touch ran)", "runs none"),
        ("llama-server -m a; llama-server -m b", "second server"),
        ("llama-server -m a --chat-template-kwargs {a:1}", "not JSON"),
        ("llama-server --models-dir x", "x can't be listed"),
        ("llama-server -m a --lora my adapter.gguf", "--lora: it takes one value"),
        ("llama-server -m a --lora-scaled l:half", "`lora.0.scale` is 'half'"),
        ("llama-server -m a --top-p 95", "--top-p: `sampling.top_p`"),
        ("docker run --rm other/engine serve x", "not llama-server"),
    ],
)
def test_a_bad_command_is_refused(text, telltale):
    with pytest.raises(InvalidInput, match=re.escape(telltale)):
        pasted(text)


def test_an_empty_value_sets_nothing():
    values = pasted("-m /m --mmproj '' -md '' --chat-template-file '' -a ''").values
    assert values == {"model": "/m", "port": 8080, "auto": False}


@pytest.mark.parametrize(
    "text",
    [
        f"LLAMA_API_KEYS={SECRET} LLAMA_AUTH={SECRET} LLAMA_TOKEN_2={SECRET} llama-server",
        f"LLAMA_UPSTREAM=https://me:{SECRET}@example.org llama-server",
        f"""llama-server --ui-config '{{"apiKey": "{SECRET}"}}' --api-keys {SECRET}""",
        f"llama-server -mu 'https://me:{SECRET}@example.org/a.gguf?token={SECRET}'",
        f"docker run -e 'LLAMA_ARG_API_KEY: {SECRET}' image",
    ],
)
def test_no_secret_reaches_the_output(text):
    try:
        shown = pasted(f"{text} -m /m").as_yaml()
    except InvalidInput as refusal:
        shown = refusal.message
    assert "--command" in shown and SECRET not in shown


def test_llama_cpps_own_file_of_defaults_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".config/llama.cpp").mkdir(parents=True)
    (tmp_path / ".config/llama.cpp/config.ini").touch()
    assert "config.ini: Recent builds" in pasted("llama-server -m /m").warnings[0]


def test_the_spellings_agree_with_real_builds():
    for binary in (llama.november(), llama.b9222()):
        options = dialect.from_help("real", run(binary, "--help")).options
        ours = spellings.TAKES_VALUE | {flag: s for flag, (s, _) in spellings.SWITCHES.items()}
        by_name = {options[flag].name: ours[flag] for flag in FLAGS if flag in options}
        for flag, option in options.items():
            if option.name in by_name and flag != "--no-log-jsonl":
                assert ours.get(flag) == by_name[option.name], flag
                assert option.takes_value == (flag in spellings.TAKES_VALUE), flag


PATHS = st.text("aé '\"$#\\;-", min_size=1, max_size=6).map("/w/{}.gguf".format)
COUNTS = st.integers(1, 99_999)
DRAFTS = st.fixed_dictionaries(
    {"type": st.sampled_from(["mtp", "simple"]), "model": PATHS},
    optional={"n_max": COUNTS, "n_min": COUNTS, "p_min": st.floats(0, 1), "gpu_layers": COUNTS},
)
NUMBERS = "context max_tokens parallel batch ubatch threads threads_batch threads_http cache_ram"
NUMBERS += " cache_reuse context_checkpoints sleep_idle image_max_tokens image_batch_tokens"
PROFILES = st.fixed_dictionaries(
    {"model": PATHS},
    optional={
        **dict.fromkeys(NUMBERS.split(), COUNTS),
        **dict.fromkeys(["fit", "no_host", "jinja", "embeddings", "save_slots"], st.booleans()),
        **dict.fromkeys(["mmproj", "chat_template_file", "alias"], PATHS),
        **dict.fromkeys(["flash_attention", "reasoning"], st.sampled_from(["on", "off", "auto"])),
        "draft": DRAFTS,
        "gpu": st.just("off"),
        "gpu_layers": st.sampled_from(["all", "auto", 7]),
        "experts": st.sampled_from(["cpu", "auto", 0, 12]),
        "override_tensors": st.lists(st.sampled_from([r"blk\.(1|2)=CPU", "exps=CPU"]), max_size=2),
        "load_mode": st.sampled_from(["mmap", "none", "mlock", "mmap+mlock", "dio"]),
        "cache_type_k": st.sampled_from(["q8_0", "bf16"]),
        "poll": st.integers(0, 100),
        "chat_template_kwargs": st.dictionaries(st.text(), st.booleans() | st.text(), max_size=2),
        "extra_args": st.sampled_from([["--typical", "1"], ["--swa-full", "--keep", "-1"]]),
        "sampling": st.fixed_dictionaries({}, optional={"top_p": st.floats(0, 1), "seed": COUNTS}),
        "lora": st.lists(PATHS | st.fixed_dictionaries({"path": PATHS, "scale": COUNTS})),
        "split_mode": st.just("layer"),
        "fit_context": COUNTS,
        "port": st.integers(1, 65535),
        "bind": st.sampled_from(["0.0.0.0", "::1"]),
    },
)


@seeded
@given(PROFILES, st.sampled_from(["b10068", "b10400"]))
def test_rendered_flags_import_to_the_same_flags(values, ref):
    def flags(values):
        target = "cpu" if values.get("gpu") == "off" else "sm_86"
        options = load_settings(target=target, llama_ref=ref)
        loaded = Loaded("p", Profile.model_validate(values))
        return render.flags(export(loaded, options, "native", host=Host(cores=4)))

    first = flags(values)
    assert flags(pasted(first).values) == first


def test_the_commands_take_a_file_named_just_env(cli):
    (cli.folder / ".env").write_text(CLEAN)
    printed = cli("profiles", "import", ".env")
    assert "need an API key" in printed.stderr and "# warning: " in printed.stdout
    (cli.folder / "new.yaml").write_text(printed.stdout)
    shown = cli.json("profiles", "show", ".env")
    assert shown["name"] == cli.folder.name and "need an API key" in cli.said
    assert cli.json("profiles", "show", "new.yaml")["profile"] == shown["profile"]
    child = load(str(cli.profile("child", extends=".env", context=64))).profile
    assert (child.context, child.batch, child.auto) == (64, 640, False)
    report = cli.json("profiles", "import", "--command", "llama-server -m /m.gguf --keep 2")
    assert report["profile"]["extra_args"] == ["--keep", "2"] and report["notes"]
    assert cli.said.count("\n") == 1 and "Not on this machine: /m.gguf" in cli.said
    assert cli.fails("profiles", "import", code=2)["cause"] == "invalid-usage"


def test_a_box_is_sent_the_profile_and_not_the_files_secrets(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/m.gguf").write_bytes(tiny())
    (tmp_path / "old.env").write_text(f"MODEL=/models/m.gguf\nHF_TOKEN={SECRET}\nCTX=1k\n")
    uploads = Uploads()
    (spec,), _ = pack([str(tmp_path / "old.env")], [], [], uploads)
    box = tmp_path / "box"
    for (key, name), source in uploads.sources.items():
        content = source if isinstance(source, bytes) else source.read_bytes()
        assert SECRET.encode() not in content
        (box / key).mkdir(parents=True)
        (box / key / name).write_bytes(content)
    there, here = load(str(box / uploads.key_of(spec) / "old.yaml")), load(f"{tmp_path}/old.env")
    assert there.name == here.name and Path(there.profile.model).is_relative_to(box)
    assert there.profile.model_copy(update={"model": here.profile.model}) == here.profile


def test_up_serves_an_env_file_behind_a_key(cli, models):
    (cli.folder / "models").mkdir()
    (cli.folder / "models/small.gguf").symlink_to(models.smollm)
    keys = "MODEL_FLAG=-m MODEL=/models/small.gguf HOST=0.0.0.0 CTX=1k PARALLEL=1 THREADS=1"
    keys += f" CACHE_TYPE_K=Q8_0 CACHE_TYPE_V=q8_0 PORT={(port := free_port())}"
    (cli.folder / "small.env").write_text("\r\n".join(keys.split()), encoding="utf-16")
    status = cli.json("up", "small.env", "--server-bin", llama.november(), "--cpu")
    assert status["profile"] == "small" and "need an API key" in cli.said
    url, key = f"http://127.0.0.1:{port}", Path(status["key_file"]).read_text().split()[0]
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        ask(url)
    assert "Rome" in ask(url, Authorization=f"Bearer {key}")


def refusal(port):
    with pytest.raises(Failure) as raised:
        ports.require_free("127.0.0.1", port)
    assert raised.value.cause == "port-in-use"
    return raised.value


@pytest.mark.engine
@pytest.mark.parametrize("kind", ["published", "always", "compose", "host"])
def test_a_container_on_the_port_is_named_with_a_command_that_frees_it(kind, tmp_path, monkeypatch):
    port, name, image = free_port(), f"old-{uuid.uuid4().hex[:8]}", images.server_image()
    publish = f"127.0.0.1:{port}:{port}"
    options = {
        "published": ["-p", publish],
        "always": ["-p", publish, "--restart", "always"],
        "host": ["--network", "host"],
    }
    try:
        if kind == "compose":
            service = {"image": image, "container_name": name, "ports": [publish]}
            service |= {"network_mode": "bridge", "stop_signal": "SIGKILL"}
            (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"server": service}}))
            run("docker", "compose", "-p", "shell", "up", "-d", cwd=tmp_path)
        else:
            start = ["docker", "run", "-d", "--name", name, "--stop-signal", "SIGKILL"]
            run(*start, *options[kind], image, "--port", port)
        wait_for(lambda: ports._listener("127.0.0.1", port), "the old server")
        failure = refusal(port)
        assert f"held by the container `{name}`" in failure.message
        assert (
            ("`shell`" in failure.message) == (str(tmp_path) in failure.fix) == (kind == "compose")
        )
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert name not in refusal(other.getsockname()[1]).message
        monkeypatch.setattr(ports, "_listener", lambda *_: None)  # as for any user but root
        assert name in refusal(port).message
        run("sh", "-c", failure.fix.split("`")[1])
        wait_for(lambda: ports.is_free("127.0.0.1", port), "the port")
        assert (
            run("docker", "inspect", "-f", "{{.HostConfig.RestartPolicy.Name}}", name) != "always\n"
        )
    finally:
        run("docker", "rm", "--force", name)
