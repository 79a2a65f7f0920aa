#!/bin/sh
# compile.sh SOURCE OUT: put llama-server, llama-fit-params and their libraries in OUT.
# SOURCE is fetched if it is not there. configure.sh lists the variables; JOBS is one more.
set -eu
here=$(dirname "$0") source=$1 out=$2
build=$out.build

# llamadeploy compiles before `docker build`, so that it can resume, and leaves the result here.
if [ -d "$here/compiled" ]; then
    mkdir -p "$out"
    exec cp -RP "$here/compiled/." "$out"
fi

# A compiler that outlived its parent may still be at work there.
mkdir -p "$build"
exec 9<"$build"
flock 9
rm -f "$build/succeeded"

[ -d "$source" ] || export LLAMA_REF="${LLAMA_REF:-$(cat "$here/llama-ref")}"
sh "$here/fetch.sh" "$source"
sh "$here/configure.sh" "$source" "$build"

# nvcc takes up to 2 GiB a job, and a Jetson that overcommits freezes.
jobs=${JOBS:-$(awk -v cores="$(nproc)" '/^MemAvailable/ {
    room = int($2 / 2097152); print (room < 1 ? 1 : room < cores ? room : cores) }' /proc/meminfo)}
{
    cmake --build "$build" --parallel "$jobs" --target llama-server llama-fit-params 2>&1 &&
        touch "$build/succeeded"
} | tee "$build/output"
[ -e "$build/succeeded" ]

if grep -Eq 'UI: no assets|without (an )?embedded' "$build/output"; then
    echo "llamadeploy warning: The web UI could not be downloaded, so this build has only the API."
fi

for arch in $(echo "${CUDA_ARCH:-}" | tr -cs '0-9' ' '); do
    if ! cuobjdump --list-elf "$build/bin/libggml-cuda.so" | grep -Eq "sm_${arch}[af]?\."; then
        echo "error: libggml-cuda.so holds no code for sm_$arch" >&2
        exit 1
    fi
done

mkdir -p "$out"
cp -P "$build"/bin/llama-server "$build"/bin/llama-fit-params "$build"/bin/*.so* "$out"
[ ! -f "$source/LICENSE" ] || cp "$source/LICENSE" "$out"
chmod -R a+rX "$out"
rm -rf "$build"
