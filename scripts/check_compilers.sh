#!/usr/bin/env bash
# Build Horovod with conda-forge's g++ 12, 13 and 14, or the versions given, and all-reduce with it.
# It needs micromamba, and borrows the packages of PYTHON without changing them.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python}
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[ $# -gt 0 ] || set -- 12 13 14

for major; do
    tools=$work/gxx$major venv=$work/venv$major
    micromamba create --quiet --yes --prefix "$tools" --channel conda-forge "gxx=$major" >/dev/null
    "$python" -m venv "$venv"
    echo "import site; site.addsitedir('$packages')" >"$(echo "$venv"/lib/*/site-packages)/outer.pth"
    # What this compiler builds needs its libstdc++, and torch would load the system's first.
    export CC=$tools/bin/gcc CXX=$tools/bin/g++
    runtime=(env "LD_PRELOAD=$tools/lib/libstdc++.so.6" CUDA_VISIBLE_DEVICES=)
    if ! PYTHON=$venv/bin/python UNITER_CACHE=$work/cache$major PIP_NO_CACHE_DIR=1 \
        "${runtime[@]}" "$here/install_horovod.sh" --force >"$work/log" 2>&1; then
        tail -n 60 "$work/log" >&2
        echo "g++ $major: the build failed." >&2
        exit 1
    fi
    strings -a "$venv"/lib/*/site-packages/horovod/torch/mpi_lib*.so | grep "^GCC: .* $major\." | uniq
    "${runtime[@]}" "$venv/bin/horovodrun" --gloo -np 2 "$venv/bin/python" -m uniter doctor |
        grep -o 'All-reduce.*correct'
    echo "g++ $major: Horovod builds and works."
done
