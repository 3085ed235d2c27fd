#!/usr/bin/env bash
# Install torch, unless the base image has one. Usage: install_torch.sh gpu|cpu
set -euo pipefail

python=${PYTHON:-python}
install() { "$python" -m pip install --no-cache-dir "$@"; }

case ${1:-} in
    gpu | cpu) ;;
    *) echo "Usage: $0 gpu|cpu" >&2 && exit 2 ;;
esac
if "$python" -c 'import torch' 2>/dev/null; then
    exit
elif [ "$1" = gpu ]; then
    install torch==2.14.1 numpy
else
    # PyPI has no CPU build for Linux, but a mirror that pip is set to use may.
    install torch==2.13.0+cpu numpy 2>/dev/null ||
        install torch==2.13.0+cpu numpy --extra-index-url https://download.pytorch.org/whl/cpu
fi
