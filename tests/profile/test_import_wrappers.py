"""What stands between a file and its server: scripts, Dockerfiles and llama-swap."""

import subprocess

import pytest

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import formats

STOCK = "ghcr.io/ggml-org/llama.cpp:server-cuda"


@pytest.fixture
def read(tmp_path):
    def read(text, beside):
        for file, content in {"input": text, **beside}.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(content.replace("HERE", str(tmp_path)))
            (tmp_path / file).chmod(0o755)
        return formats.read(tmp_path / "input")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "[Service]\nEnvironment=SIZE=640\nExecStart=HERE/bin/start /w/a -t 2",
        "[Service]\nWorkingDirectory=HERE/bin\nEnvironment=SIZE=640\n"
        "ExecStart=bash -e start /w/a -t 2",
        "models:\n a:\n  env: [SIZE=640]\n  cmd: HERE/bin/start /w/a -t 2 --port ${PORT}",
        f"services:\n a:\n  image: {STOCK}\n  volumes: [./bin:/x, /w:/v]\n  entrypoint: /x/start\n"
        "  environment: [SIZE=640]\n  command: /v/a -t 2",
        "#!/bin/sh\nSIZE=640 exec HERE/bin/start /w/a -t 2",
    ],
)
def test_a_script_is_followed_with_its_arguments_and_variables(read, text):
    script = '#!/bin/sh\nFILE=$1\nshift\nexec llama-server -m "$FILE" -c ${SIZE:-1} "$@"'
    values = read(text, {"bin/start": script}).only().values
    assert (values["model"], values["context"], values["threads"]) == ("/w/a", 640, 2)


def test_a_scripts_arguments_come_out_as_bash_gives_them(read, tmp_path):
    files = {
        "llama-server": "#!/bin/sh\nprintf '%s\\0' \"$@\"\n",
        "inner": '#!/bin/bash\nA="$@"\n'
        'HERE/llama-server -m /m --some "$@" $@ "$*" "x$@y" "$A" ${3:-z}',
    }
    imported = read("#!/bin/bash\nHERE/inner 'a b' c", files).only()
    ran = subprocess.run([tmp_path / "input"], capture_output=True, text=True)
    assert imported.values["extra_args"] == ran.stdout.split("\0")[2:-1]


def test_a_script_beside_the_file_stands_in_with_a_warning(read):
    script = 'cd "$(dirname "$0")"\nllama-server -m a.gguf'
    imported = read("[Service]\nExecStart=/absent/start.sh", {"start.sh": script}).only()
    assert imported.values["model"] == "/absent/a.gguf" and "in its place" in imported.warnings[0]


def test_a_script_by_the_servers_own_name_adds_its_flags(read):
    wrapper = {"llama-server": '#!/bin/sh\nexec /opt/llama-server -c 640 "$@"'}
    imported = read("[Service]\nExecStart=HERE/llama-server -m /a", wrapper).only()
    assert imported.values["context"] == 640


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        (
            "N=0\nif nvidia-smi; then N=99; fi\nllama-server -m /a -ngl $N",
            r"start\.sh:2, in a branch",
        ),
        ('[ -n "$1" ] && shift\nllama-server "$@"', r"`shift` at .*start\.sh:1"),
        ("llama-server -m /a -c $IMPORTERS", r"\$IMPORTERS is not set"),
        ("HERE/start.sh # and not llama-server", "nothing here starts"),
    ],
)
def test_what_is_not_certain_in_it_is_refused_there(read, monkeypatch, script, problem):
    monkeypatch.setenv("IMPORTERS", "1")
    with pytest.raises(InvalidInput, match=problem):
        read("[Service]\nExecStart=HERE/start.sh -m /a", {"start.sh": script})


DOCKERFILE = f"""ARG BASE={STOCK}-b9500
FROM $BASE AS common
ARG SIZE=1
ENV LLAMA_ARG_CTX_SIZE=${{SIZE}} \\
    # a comment
    LAYERS="3"
ENV PATH /app:$PATH
RUN cat <<END
CMD not this
END
WORKDIR /srv
COPY --chmod=755 *.sh weights ./
CMD ["-t", "9"]

FROM common AS served
ENTRYPOINT ["./start.sh"]

FROM common
ENV LLAMA_ARG_MODEL=a.gguf
"""
BUILT = {
    "image/Dockerfile": DOCKERFILE,
    "image/start.sh": 'exec llama-server -m a.gguf -ngl $LAYERS "$@"',
    "image/weights/a.gguf": "",
}


def test_a_services_dockerfile_is_read(read, tmp_path):
    setup = read(
        """
services:
  scripted:
    image: mine
    build: {context: image, target: served, args: [SIZE=640]}
    environment: {LAYERS: 5}
    ports: ["127.0.0.1:81:8080"]
  plain: {build: image, image: mine}
""",
        BUILT,
    )
    scripted, plain = (model.values for model in setup.models)
    both = {"model": f"{tmp_path}/image/weights/a.gguf", "auto": False}
    # The first image would run its script on the flags that llamadeploy gives it.
    assert scripted == both | {"context": 640, "gpu_layers": 5, "llama_ref": "b9500"} | {
        "port": 81,
        "bind": "127.0.0.1",
    }
    assert plain == both | {"context": 1, "threads": 9, "port": 8080, "image": "mine"}
    alone = formats.read(tmp_path / "image/Dockerfile").only().values
    assert (alone["model"], alone["threads"]) == (both["model"], 9)


@pytest.mark.parametrize(
    "text",
    [
        "services:\n a:\n  image: ghcr.io/mostlygeek/llama-swap:cuda\n  ports: ['81:8080']\n"
        "  environment: [SIZE=640]\n  volumes: [./swap.yaml:/app/config.yaml, ./w:/w]",
        "[Service]\nEnvironment=SIZE=640\nWorkingDirectory=HERE\n"
        "ExecStart=/bin/llama-swap -watch-config --config swap.yaml -listen=:81",
    ],
)
def test_llama_swap_is_followed_into_its_config(read, tmp_path, text):
    folder = "/w" if "image" in text else "w"
    config = f"models:\n a:\n  cmd: llama-server --port ${{PORT}} -m {folder}/a -c ${{env.SIZE}}"
    assert read(text, {"swap.yaml": config}).only().values == {
        **{"model": f"{tmp_path}/w/a", "context": 640, "alias": "a", "auto": False},
        **{"port": 81, "bind": "0.0.0.0"},
    }


def test_a_variable_that_is_used_as_a_macro_is_read_with_a_warning(read, monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    imported = read(
        "macros: {w: '${HOME}/w'}\nmodels:\n a:\n  cmd: llama-server -m ${w}/a", {}
    ).only()
    assert imported.values["model"] == "/home/zoë/w/a" and "is no macro" in imported.warnings[1]
