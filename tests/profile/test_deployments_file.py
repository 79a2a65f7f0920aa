"""Reading llamadeploy.yaml, and writing its entries."""

import jsonschema
import pytest
import yaml

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.deployments import write
from llamadeploy.profile.deployments.read import is_one, read
from llamadeploy.profile.deployments.schema import json_schema
from llamadeploy.profile.loader import load
from llamadeploy.support import yamlfile

WHOLE = """\
x-shared: &shared {gateway: true}
deployments:
  coder:
    <<: *shared
    profile: qwen
    use: agent
    draft: {n_max: 3}
    port: 8089
    gpus: 0
    tls_cert: certs/site.pem
    server_bin: ./bin/llama-server
  rag:
    models:
      - gemma4-e2b
      - {model: ./embed.gguf, alias: embed}
      - {extends: profiles/mine.yaml, name: other}
      - hf://owner/repo:Q8_0
    sleep_idle: 600
    models_max: 2
    port: 8090
  camera: {profile: gemma4-e2b-fast, host: orin}
  flat: {model: ~/big.gguf, context: 8k, host: [one, two]}
  short: smollm
"""


@pytest.fixture
def written(tmp_path):
    (folder := tmp_path / "site" / "profiles").mkdir(parents=True)
    (folder / "mine.yaml").write_text("model: mine.gguf\ncontext: 512\n")

    def put(text, encoding="utf-8"):
        (file := folder.parent / "llamadeploy.yaml").write_bytes(text.encode(encoding))
        return file

    return put


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\n")]
)
def test_an_entry_takes_settings_overrides_and_paths_from_the_files_folder(written, encoding, end):
    file = written(WHOLE.replace("\n", end), encoding)
    coder, rag, camera, flat, short = read(file).entries
    (qwen,), given = coder.models, coder.settings
    assert (qwen.name, qwen.profile.use, qwen.profile.draft.n_max) == ("qwen", "agent", 3)
    assert "context" in qwen.wishes and "draft" not in qwen.wishes
    assert (given.name, given.port, given.gateway, given.gpus) == ("coder", 8089, True, "0")
    assert given.tls_cert == file.parent / "certs/site.pem"
    assert given.server_bin == file.parent / "bin/llama-server"
    assert [each.name for each in rag.models] == ["gemma4-e2b", "embed", "other", "repo:Q8_0"]
    assert [each.profile.sleep_idle for each in rag.models] == [600] * 4
    files = [each.profile.model for each in rag.models[1:3]]
    assert files == [f"{file.parent}/embed.gguf", f"{file.parent}/profiles/mine.gguf"]
    assert (rag.is_router, rag.models_max, rag.place) == (True, 2, f"{file}:12")
    assert (camera.hosts, flat.hosts, short.hosts) == (("orin",), ("one", "two"), ())
    assert (flat.models[0].name, flat.models[0].profile.context) == ("big", 8192)
    assert is_one(str(file)) and not is_one(str(file.parent / "profiles/mine.yaml"))


@pytest.mark.parametrize(
    ("entry", "line", "said"),
    [
        ("profile: qwen|prot: 80", 4, "Did you mean `port`"),
        ("profile: qwen|sleep-idle: 80", 4, "Did you mean `sleep_idle`"),
        ("profile: qwen|port: http", 4, "`port` is 'http', but should be a whole number"),
        ("profile: qwen|context: many", 4, "`context` is 'many'"),
        ("profile: qwen|draft:|  n_max: x", 5, "`draft.n_max`"),
        ("profile: qwen|temperature: 1", 4, "belongs under `sampling`"),
        ("profile: qwen|api_key: hunter2", 4, "holds no secret"),
        ("profile: qwen|webhook: http://x/hunter2", 4, "config.yaml"),
        ("profile: qwen|name: other", 4, "key is its name"),
        ("profile: qwen|models_max: 1", 4, "only for a router"),
        ("profile: qwen|extends: qwen", 4, "can't be an override"),
        ("profile: qwen|models: [qwen]", 2, "both `profile` and `models`"),
        ("profile: qwen|port: 1|port: 2", 5, "set twice"),
        ("port: 1|profile: qwne", 4, "Did you mean `qwen`"),
        ("port: 1|profile: gone.yaml", 4, "does not exist"),
        ("port: 1|profile: [qwen]", 4, "not a profile"),
        ("port: 1", 2, "names no model"),
        ("", 2, "has no keys"),
        ("models: [qwen]|model: a.gguf", 4, "would replace every one"),
        ("models: []", 3, "`models`"),
        ("models: qwen", 3, "should be a list"),
        ("models:|- qwen|- {model: a.gguf, contxt: 1}", 5, "Did you mean `context`"),
        ("models:|- qwen|- {alias: a}", 5, "`model` is missing"),
        ("models:|- qwen|- {extends: qwne}", 5, "Did you mean `qwen`"),
        ("models:|- qwen|- {model: a.gguf, name: [a]}", 5, "`name`"),
        ("profile: qwen|host: {a: b}", 4, "`host`"),
    ],
)
def test_an_error_names_its_line(written, entry, line, said):
    file = written("deployments:\n  one:\n" + "".join(f"    {e}\n" for e in entry.split("|")))
    with pytest.raises(InvalidInput) as caught:
        read(file)
    assert caught.value.message.startswith(f"{file}:{line}: ") and said in caught.value.in_words
    assert "hunter2" not in caught.value.in_words


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "`deployments` is missing"),
        ("deployment: {}", "Did you mean `deployments`"),
        ("deployments: [qwen]", "should hold keys and values"),
        ("deployments: {My Chat: qwen}", "up to 40 of a-z"),
        ("model: a.gguf", "is a profile"),
        ("deployments: {a: llamadeploy.yaml}", "is a file of deployments, and not a profile"),
    ],
)
def test_a_file_of_another_shape_is_refused(written, text, said):
    with pytest.raises(InvalidInput) as caught:
        read(written(text))
    assert said in caught.value.in_words


def test_a_file_whose_last_entry_was_deleted_lists_none(written):
    assert read(written("deployments:\n")).entries == ()


def test_the_schema_takes_what_the_reader_does_and_finds_a_typo():
    jsonschema.validate(yaml.safe_load(WHOLE), schema := json_schema())
    for wrong in ({"profile": "qwen", "prot": 1}, {"models": [{"alias": "a"}]}, {"port": 1}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"deployments": {"one": wrong}}, schema)


@pytest.mark.parametrize(
    "spec",
    [
        "qwen",
        "qwen-q5 context=143360 draft.n_max=2 env.GGML_CUDA_GRAPH_OPT=null cache_ram=null",
        "qwen draft=null use=agent alias=[a,b]",
        "gemma4-e2b-fast mmproj=null port=9000",
        "./a.gguf",
        "./a.gguf alias=b sampling.temperature=0",
        "mine.yaml",
    ],
)
@pytest.mark.parametrize("is_router", [False, True])
def test_an_entry_that_we_write_reads_back_as_the_same_profile(
    written, tmp_path, monkeypatch, spec, is_router
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("extends: qwen\nubatch: 256\nmodel: weights\n")
    was = load(spec.split()[0], spec.split()[1:])
    values = write.as_written(was.name, was.profile.as_values(), was.wishes, built_in=was.built_in)
    entry = write.entry_values([write.model_entry(was.name, values)], {}, is_router=is_router)
    ((now,),) = (
        e.models for e in read(written(yamlfile.dump({"deployments": {"a": entry}}))).entries
    )
    values = [each.profile.as_values() | {"description": ""} for each in (now, was)]
    assert (now.name, now.built_in, values[0]) == (was.name, was.built_in, values[1])
    assert now.wishes - {"extends"} == was.wishes & now.profile.as_values().keys() - {"extends"}
    assert (entry == {"profile": "qwen"}) == (spec == "qwen" and not is_router)
