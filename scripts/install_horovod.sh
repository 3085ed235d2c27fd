#!/usr/bin/env bash
# Build Horovod against the installed torch, cache the wheel, and install it.
#
#   PYTHON                  the interpreter to install into (default: python)
#   UNITER_CACHE            where wheels are kept (default: ~/.cache/uniter-pretrain)
#   HOROVOD_GPU_OPERATIONS  set to NCCL for a GPU build; other HOROVOD_* variables pass through
#   CUDA_HOME               a CUDA toolkit; without one that suits torch, NVIDIA's wheels serve
#
# A Horovod that loads and has what is asked for stays, unless --force is given.
# Exits with status 3 when a build is needed and there is no C++ compiler.
set -euo pipefail

version=0.28.1
revision=2 # of the patches, so that an older cached wheel is not taken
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
wheel_dir=$cache/horovod-$version-r$revision-torch$target-${operations:-cpu}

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
    # The ranks' data would ignore the chosen interface, and go by the host's name. Where that does
    # not resolve, as in some containers, Gloo crashes.
    sed -i '/::InitializeForProcessSet/,/CreateDevice/s/= gloo_iface_/= global_context.gloo_iface_/' \
        horovod/common/gloo/gloo_context.cc
    # Build without debugging symbols, and with no argument that only make understands.
    sed -i "s/'RelWithDebInfo'/'Release'/; s/make_args.append('VERBOSE=1')/pass/" setup.py
}

patch_launcher() {
    local file=horovod/runner/common/util/safe_shell_exec.py
    # Five seconds are too few for a large checkpoint.
    sed -i 's/^GRACEFUL_TERMINATION_TIME_S = 5/GRACEFUL_TERMINATION_TIME_S = 30/' $file
    # Only a shell's children are asked to stop, so the shell must not become the rank, as bash does.
    sed -i 's/Popen(command, shell=True/Popen(command + "\\nexit $?", shell=True/' $file
    # Once nobody reads horovodrun's output, it must still drain the ranks', or they would block.
    sed -i '/^        dst_stream.write(text)$/{N;c\
        try:\
            dst_stream.write(text)\
            dst_stream.flush()\
        except OSError:\
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2 if prefix == "stderr" else 1)
}' $file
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

# Lay NVIDIA's wheels out as a toolkit: nvcc's own, with the headers and libraries that torch has.
assemble_toolkit() {
    local cuda=$1 major=${1%%.*} own
    "$python" -m pip install --quiet --target "$work/toolkit" "cuda-toolkit[nvcc,cccl]==$cuda.*"
    CUDA_HOME=$work/toolkit/nvidia/cu$major
    own=$("$python" -c "import nvidia.cu$major as cuda; print(*cuda.__path__)")
    find "$own/include" "$own/lib" -mindepth 1 -maxdepth 1 | while read -r entry; do
        [ -e "$CUDA_HOME/${entry#"$own"/}" ] || ln -s "$entry" "$CUDA_HOME/${entry#"$own"/}"
    done
    ln -sf "libcudart.so.$major" "$CUDA_HOME/lib/libcudart.so"
    ln -s lib "$CUDA_HOME/lib64"
    export HOROVOD_WITHOUT_NVTX=1 # the wheels lack the library that Horovod would link
}

# Beside a CUDA build of torch, even a Horovod without NCCL has CUDA code to compile.
use_cuda() {
    local cuda=$1 major=${1%%.*}
    CUDA_HOME=${CUDA_HOME:-/usr/local/cuda}
    if [[ $("$CUDA_HOME/bin/nvcc" --version 2>/dev/null) != *"release $major."* ]]; then
        if [ "$major" -lt 13 ]; then
            echo "This torch is for CUDA $cuda, whose wheels have no nvcc. Set CUDA_HOME to a" \
                "CUDA $major toolkit, or install a torch for CUDA 13, and run $0 again." >&2
            exit 2
        fi
        assemble_toolkit "$cuda"
    fi
    export CUDA_HOME HOROVOD_CUDA_HOME=${HOROVOD_CUDA_HOME:-$CUDA_HOME} PATH=$CUDA_HOME/bin:$PATH
}

build_wheel() {
    if ! command -v "${CXX:-c++}" >/dev/null; then
        echo "Horovod needs a C++ compiler: install g++ and run $0 again." >&2
        exit 3
    fi
    local cuda
    cuda=$("$python" -c 'import torch; print(torch.version.cuda or "")')
    if [ -n "$operations" ] && [ -z "$cuda" ]; then
        echo "NCCL needs a CUDA build of torch: install one, and run $0 again." >&2
        exit 2
    fi
    echo "Building Horovod $version (about five minutes on two cores) into $wheel_dir"
    "$python" -m pip install --quiet setuptools wheel packaging
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/build.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    # The bundled Gloo asks for CMake 2.8, which CMake 4 refuses.
    "$python" -m pip install --quiet --target "$work/tools" 'cmake<4' 'ninja>=1.11.1.3'
    export PATH=$work/tools/cmake/data/bin:$work/tools/bin:$PATH CMAKE_GENERATOR=Ninja

    export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1
    export HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
    export CMAKE_BUILD_PARALLEL_LEVEL=${MAX_JOBS:-$(nproc)}
    export MAKEFLAGS=-j$CMAKE_BUILD_PARALLEL_LEVEL # or setup.py would ask for eight jobs
    [ -z "$cuda" ] || use_cuda "$cuda"
    if [ -n "$operations" ] && [ -z "${HOROVOD_NCCL_HOME:-}" ]; then
        use_nccl_of_torch
    fi

    "$python" -m pip download --quiet --no-deps --no-binary horovod --no-build-isolation \
        --dest "$work" "horovod==$version"
    tar -xzf "$work/horovod-$version.tar.gz" -C "$work"
    (cd "$work/horovod-$version" && patch_source && patch_launcher)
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
