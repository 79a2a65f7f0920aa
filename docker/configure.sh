#!/bin/sh
# configure.sh SOURCE BUILD: every CMake option, for images and for builds with no container.
#
#   CUDA_ARCH     86-real, or several joined by ";". Empty for the CPU alone.
#   CUDA_TOOLKIT  The version that nvcc must be, since the image's label will say so.
#   CPU_CODE      portable, native, or GCC's name for an Arm CPU.
#   LLAMA_REF, LLAMA_BUILD_NUMBER, LLAMA_BUILD_COMMIT   What `--version` will print.
set -eu
source=$1 build=$2
# shellcheck disable=SC2016 # for the dynamic linker to expand
rpath='$ORIGIN'
set -- -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF

if [ -n "${CUDA_ARCH:-}" ]; then
    toolkit=$(nvcc --version | sed -n 's/.*release \([0-9]*\.[0-9]*\).*/\1/p')
    if [ "$toolkit" != "${CUDA_TOOLKIT:-$toolkit}" ]; then
        echo "error: CUDA_TOOLKIT is $CUDA_TOOLKIT, but the toolkit here is ${toolkit:-missing}" >&2
        exit 1
    fi
    # Machine code only. PTX would be compiled at each start, and would need a newer driver.
    archs=$(echo "$CUDA_ARCH" | sed -E 's/-(real|virtual)//g; s/[^;]+/&-real/g')
    cuda=$(dirname "$(dirname "$(readlink -f "$(command -v nvcc)")")")
    rpath="$rpath;$cuda/lib64;$cuda/lib"
    # There is no driver to link against while an image is built.
    set -- "$@" -DGGML_CUDA=ON -DGGML_CUDA_NCCL=OFF "-DCMAKE_CUDA_ARCHITECTURES=$archs" \
        -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined
    # Each memory pool would reserve 32 GiB of addresses, of which an Orin runs out.
    case ";$archs;" in *";87-real;"*) set -- "$@" -DGGML_CUDA_NO_VMM=ON ;; esac
fi

if [ -z "${CPU_CODE:-}" ]; then
    [ "$(uname -m)" = aarch64 ] && CPU_CODE=armv8.2-a+dotprod+fp16 || CPU_CODE=portable
fi
case $CPU_CODE in
native) set -- "$@" -DGGML_NATIVE=ON ;;
portable) set -- "$@" -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON ;;
# Choosing Arm code at run time takes a newer GCC than the Jetson bases have.
*) set -- "$@" -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON "-DGGML_CPU_ARM_ARCH=$CPU_CODE" ;;
esac

# A shallow clone counts one commit. The web UI is also downloaded by this number.
number=$(echo "${LLAMA_REF:-}" | sed -n 's/^b\([0-9][0-9]*\)$/\1/p')
number=${number:-${LLAMA_BUILD_NUMBER:-}}
[ -z "$number" ] || set -- "$@" "-DLLAMA_BUILD_NUMBER=$number"
[ -z "${LLAMA_BUILD_COMMIT:-}" ] || set -- "$@" "-DLLAMA_BUILD_COMMIT=$LLAMA_BUILD_COMMIT"

! command -v ninja >/dev/null || set -- "$@" -G Ninja
cmake -S "$source" -B "$build" -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON "-DCMAKE_INSTALL_RPATH=$rpath" "$@"
