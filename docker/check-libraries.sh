#!/bin/sh
# check-libraries.sh FOLDER: fail if the server or a backend there needs a library, other than the
# driver's, that this system lacks. llama-server would skip such a backend without a word.
set -eu
if ldd "$1"/llama-server "$1"/libggml-c*.so 2>&1 | grep 'not found' | grep -Ev 'libcuda\.so|libnv(rm|dla|os)'; then
    echo "error: this system lacks the libraries above" >&2
    exit 1
fi
