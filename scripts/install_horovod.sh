#!/usr/bin/env bash
# Build Horovod against the installed torch, cache the wheel, and install it.
#
#   PYTHON                  the interpreter to install into (default: python)
#   UNITER_CACHE            where wheels are kept (default: ~/.cache/uniter-pretrain)
#   HOROVOD_GPU_OPERATIONS  set to NCCL for a GPU build; other HOROVOD_* variables pass through
#
# A Horovod that loads and has what is asked for stays, unless --force is given.
# Exits with status 3 when a build is needed and there is no C++ compiler.
set -euo pipefail

version=0.28.1
python=${PYTHON:-python}
cache=${UNITER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/uniter-pretrain}
operations=$(tr '[:lower:]' '[:upper:]' <<<"${HOROVOD_GPU_OPERATIONS:-}")
case $operations in
    NCCL) export HOROVOD_GPU_OPERATIONS=NCCL ;;
    "") ;;
    *) echo "HOROVOD_GPU_OPERATIONS must be NCCL, or unset for a CPU build." >&2 && exit 2 ;;
esac

# The extension only loads in the torch and Python that it was compiled for.
target=$("$python" -c 'import sys, sysconfig, importlib.metadata as m
print(m.version("torch"), sys.implementation.cache_tag, sysconfig.get_platform(), sep="-")')
wheel_dir=$cache/horovod-$version-torch$target-${operations:-cpu}

patch_source() {
    # Gloo needs C++17 to link, and torch's headers need C++20.
    sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 17/' CMakeLists.txt
    sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' horovod/torch/CMakeLists.txt
    # From g++ 13 on, the standard headers no longer bring these in by the way.
    sed -i '0,/^#include </s//#include <string>\n&/' horovod/common/group_table.h
    sed -i '0,/^#include </s//#include <stdexcept>\n&/' horovod/common/common.h
    # g++ 14 refuses an assignment to this constant, even in a template that nothing uses.
    sed -i 's/const size_type count_;/size_type count_;/' \
        third_party/flatbuffers/include/flatbuffers/stl_emulation.h
}

has_what_was_asked() {
    "$python" -c 'import sys, horovod.torch as hvd
if not hvd.gloo_built() or (sys.argv[1] == "NCCL" and not hvd.nccl_built()):
    sys.exit(f"Gloo: {bool(hvd.gloo_built())}, NCCL: {bool(hvd.nccl_built())}")' "$operations"
}

# Link the NCCL that torch loads. A pip wheel has it only under its versioned name.
use_nccl_of_torch() {
    export HOROVOD_NCCL_LINK=${HOROVOD_NCCL_LINK:-SHARED}
    local home
    home=$("$python" -c 'import nvidia.nccl as n; print(*n.__path__)' 2>/dev/null) || return 0
    mkdir "$work/nccl"
    ln -s "$home/lib/libnccl.so.2" "$work/nccl/libnccl.so"
    export HOROVOD_NCCL_INCLUDE=$home/include HOROVOD_NCCL_LIB=$work/nccl
}

build_wheel() {
    if ! command -v "${CXX:-c++}" >/dev/null; then
        echo "Horovod needs a C++ compiler: install g++ and run $0 again." >&2
        exit 3
    fi
    if [ -n "$operations" ] && ! "$python" -c 'import torch; exit(not torch.version.cuda)'; then
        echo "NCCL needs a CUDA build of torch: install one, and run $0 again." >&2
        exit 2
    fi
    echo "Building Horovod $version (about six minutes on two cores) into $wheel_dir"
    "$python" -m pip install --quiet setuptools wheel packaging
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/build.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    if ! command -v cmake >/dev/null; then
        "$python" -m pip install --quiet --target "$work/tools" 'cmake<4'
        export PATH=$work/tools/cmake/data/bin:$PATH
    fi

    export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1
    export HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
    # The bundled Gloo asks for CMake 2.8, which CMake 4 refuses without this.
    export CMAKE_POLICY_VERSION_MINIMUM=3.5
    export MAKEFLAGS=-j${MAX_JOBS:-$(nproc)}
    # CMake and torch look for the toolkit beside nvcc, and miss it if PATH holds a wrapper.
    if [ -x "${CUDA_HOME:=/usr/local/cuda}/bin/nvcc" ]; then
        export CUDA_HOME HOROVOD_CUDA_HOME=${HOROVOD_CUDA_HOME:-$CUDA_HOME}
    fi
    if [ -n "$operations" ] && [ -z "${HOROVOD_NCCL_HOME:-}" ]; then
        use_nccl_of_torch
    fi

    "$python" -m pip download --quiet --no-deps --no-binary horovod --no-build-isolation \
        --dest "$work" "horovod==$version"
    tar -xzf "$work/horovod-$version.tar.gz" -C "$work"
    (cd "$work/horovod-$version" && patch_source)
    "$python" -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work/wheel" \
        "$work/horovod-$version"
    mv -T "$work/wheel" "$wheel_dir"
}

if [ "${1:-}" = --force ] || ! has_what_was_asked 2>/dev/null; then
    [ -d "$wheel_dir" ] || build_wheel
    # Every build has the same version, so pip would keep whichever is there.
    "$python" -m pip install --quiet --force-reinstall --no-deps "$wheel_dir"/horovod-*.whl
    "$python" -m pip install --quiet "$wheel_dir"/horovod-*.whl
    if ! has_what_was_asked; then
        echo "The Horovod in $wheel_dir does not load, or lacks ${operations:-Gloo}." >&2
        echo "Mend the cause above, remove that folder, and run $0 again." >&2
        exit 1
    fi
fi
echo "Horovod $version is installed${operations:+, with NCCL}."
