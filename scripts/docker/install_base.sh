#!/usr/bin/env bash
# torch (for the CPU variant alone) and Horovod. Usage: install_base.sh gpu|cpu
set -euo pipefail

export PYTHON=${PYTHON:-python} PIP_NO_CACHE_DIR=1
case ${1:-} in
    gpu) export HOROVOD_GPU_OPERATIONS=NCCL ;;
    cpu)
        "$PYTHON" -c 'import torch' 2>/dev/null ||
            "$PYTHON" -m pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
        ;;
    *) echo "Usage: $0 gpu|cpu" >&2 && exit 2 ;;
esac
"$(dirname "$0")/keep_torch.sh" "$(dirname "$0")/../install_horovod.sh"
