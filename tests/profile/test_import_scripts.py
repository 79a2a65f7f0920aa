"""Scripts: plain expansion comes out as a shell has it, and anything else is refused."""

import re
import shutil
import subprocess

import pytest

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import formats


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("A", "B", "N", "U"):
        monkeypatch.delenv(name, raising=False)

    def read(text):
        (tmp_path / "start").write_text(f"#!/bin/bash\n{text}\n")
        return formats.read(tmp_path / "start").only()

    return read


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ('A="--keep 3 --typical 0.5"', "$A"),
        ("A=${A:-\"one two\"}; B=${B:-'x'}", '"$A" $A "$B"'),
        ("", """${U:-a b} "${U:-a b}" ${U:-"a b"} "${U:-"a b"}" "${U:-'a'}" ${U:-} z"""),
        ("A=' a  b '", 'x${A}y "$A" ${A:+c "d e"} ${U:+f}'),
        ("A=\"'a b'\"", "$A"),
        ("A=1 B=$A; A+=2; export N=$A$B", "$A $B $N"),
        ("A=1; A=2 true", "$A"),
        (': "${A:=4 5}"', "$A"),
        ("A=~/a; B='~'/b", '"$A" $B ~ ~/c d~'),
        ("A=1; unset A", "${A:-2}"),
        ("A=1\ncat <<-'END' >/dev/null\n\tA=2 it's\n\tEND", "$A"),
        ("A=a#b # A=c", r"$A 'x*' a\ b blk.*=CPU \$A"),
        ("if true; then B=1; fi\nB=2; f() { local A=9; }; A=3", "$A $B"),
        ('A=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)', '"$A" "$(dirname "$0")/x"'),
        ("set -euo pipefail; { A=1; }; mkdir -p d && cd d && B=2", '$A $B "$PWD" "$@"'),
        ("case x in a|b) N=1;; *) N=2 ;; esac; for U in 1; do :; done; A=3", "$A"),
    ],
)
def test_words_come_out_as_bash_gives_them(script, tmp_path, setup, words):
    server = tmp_path / "llama-server"
    server.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    server.chmod(0o755)
    imported = script(f"{setup}\n{server} -m /m --some {words} 2>&1")
    ran = subprocess.run([shutil.which("bash"), tmp_path / "start"], capture_output=True, text=True)
    assert imported.values["extra_args"] == ran.stdout.split("\0")[2:-1]


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        ("if nvidia-smi; then\nN=999\nelse\nN=0\nfi\nS -ngl $N", 5, "in a branch (the `if`"),
        ("N=1\n[ -e /dev/nvidia0 ] && N=99\nS -ngl $N", 3, "in a branch (the `&&`"),
        ("N=1\nnvidia-smi || {\nN=0\n}\nB=$N\nS -ngl $B", 4, "in a branch (the `||`"),
        ("case $U in\nbig) N=9 ;;\n*) N=1 ;;\nesac\nS -c ${N:-5}", 4, "in a branch (the `case`"),
        ("if true; then export GGML_X=1; fi\nS", 2, "in a branch"),
        ("A=\nif true; then A=--jinja; fi\nS $A", 3, "in a branch"),
        ("for N in 1 2; do :; done\nS -c $N", 2, "in a loop (the `for`"),
        ("N=1\nwhile false; do N=2; done\nS -c $N", 3, "in a loop"),
        ("while true; do\nS\ndone", 3, "starts in a loop"),
        ("pick() { N=2; }\nN=1\npick\nS -c $N", 2, "in a function (the `pick`"),
        ("function go {\nS -c ${N:-1}\n}\nN=2; go", 3, "starts in a function"),
        ("N=1\n(N=2)\nS -c $N", 3, "in a subshell"),
        ("source ./sizes\nS -c ${N:-1}", 2, "the file that is sourced"),
        ("N=1\n. ./sizes\nS -c $N", 3, "the file that is sourced"),
        (". ./server-variables\nS", 2, "LLAMA_ARG_CTX_SIZE comes from a sourced file"),
        ('eval "$(other)"\nS -c ${N:-1}', 2, "the `eval`"),
        ('A="llama-server -m /m"\neval $A', 3, "what this `eval` starts"),
        ("N=1\nread -r N\nS -c $N", 3, "set by `read`"),
        ('A=(-c 1\n-ngl 2)\nS "${A[@]}"', 4, "$A is an array"),
        ('set -- -c 1\nS "$@"', 2, "changed by the `set`"),
        ("S --mmproj /w/*.gguf", 2, "glob"),
        ("A=/w/p?.gguf\nS --mmproj $A", 3, "glob"),
        ("S --lora /w/{a,b}", 2, "braces"),
        ("N=$((4 * 1024))\nS -c $N", 2, "arithmetic"),
        ("N=$(free | awk '{print $2}')\nS -c $N", 2, "holds a command"),
        ("A=a.b\nS -a ${A%.b}", 3, "only $NAME"),
        ("IFS=,\nA=-c,1\nS $A", 4, "IFS"),
        ("if true; then cd /w; fi\nS --mmproj p.gguf", 2, "the folder is set"),
        ("S \\\n# -c 1 \\\n-ngl 9", 4, "no backslash"),
        ("if true; then\nS -ngl 9\nelse\nS -ngl 0\nfi", 5, "which one starts depends on a branch"),
        ('. ./sizes\nexec "$SERVER" -m /m', 2, "the program is not known"),
    ],
)
def test_what_is_not_certain_is_refused_with_its_line_and_reason(
    script, tmp_path, text, line, reason
):
    (tmp_path / "server-variables").write_text("export LLAMA_ARG_CTX_SIZE=1\n")
    with pytest.raises(InvalidInput) as raised:
        script(re.sub(r"(?m)^S\b", "llama-server -m /m", text))
    assert reason in raised.value.message and re.search(rf"start:{line}\b", raised.value.message)
    assert "--running" in raised.value.fix


def test_only_exported_variables_reach_the_server_and_other_lines_go_unremarked(script):
    imported = script(
        """set -e
        LLAMA_ARG_THREADS=3
        export LLAMA_ARG_CTX_SIZE=512
        if ! command -v llama-server; then echo "no llama-server -m here"; exit 1; fi
        llama-server --version && sudo pkill llama-server
        [ -d /logs ] && LOG=/logs/a || LOG=/dev/null
        if [ -e /m ]; then
          N=7
          LLAMA_ARG_BATCH=64 nice -n 5 $(which llama-server) -m /m -ngl $N \\
            --chat-template-kwargs '{"a": [1, 2]}' >"$LOG" 2>&1 &
        fi
        echo started; wait"""
    )
    wanted = {"model": "/m", "context": 512, "batch": 64, "gpu_layers": 7, "port": 8080}
    kwargs = {"a": [1, 2]}
    assert imported.values == wanted | {"auto": False, "chat_template_kwargs": kwargs}
    assert [text.split(": ")[1][:17] for text in imported.warnings] == [
        "`nice` is left ou",
        "LLAMA_ARG_THREADS",
    ]
