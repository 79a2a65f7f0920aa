#!/bin/sh
# fetch.sh SOURCE: check llama.cpp out at $LLAMA_REF, unless SOURCE is there.
set -eu
[ ! -d "$1" ] || exit 0
source=$1.partial # so that one that was cut off is not taken for whole
repository=${LLAMA_REPOSITORY:-https://github.com/ggml-org/llama.cpp}

fetch() {
    if echo "$LLAMA_REF" | grep -Eqx 'b[0-9]+'; then
        git clone --quiet --depth 1 --branch "$LLAMA_REF" "$repository" "$source"
    else
        # The build number is a count of commits, so this needs them all, though not their files.
        git clone --quiet --filter=blob:none --no-checkout "$repository" "$source" &&
            git -C "$source" checkout --quiet "$LLAMA_REF"
    fi
}

rm -rf "$source"
fetch || {
    echo "error: could not fetch llama.cpp $LLAMA_REF from $repository" >&2
    exit 1
}
mv "$source" "$1"
