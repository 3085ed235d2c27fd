#!/usr/bin/env bash
# Train on all of this node's GPUs, in the image. Usage: one_node.sh CONFIG [--KEY VALUE...]
# The current folder is the container's, so the config's relative paths hold.
set -euo pipefail

gpus=$(nvidia-smi --list-gpus | wc -l)
# torchrun passes on the SIGTERM of `docker stop`, and the ranks save.
exec docker run --rm --init --gpus all --ipc=host --stop-timeout 120 --user "$(id -u):$(id -g)" \
    --volume "$PWD:/job" --workdir /job "${IMAGE:-uniter}" \
    torchrun --standalone --nproc-per-node "$gpus" /opt/uniter/scripts/pretrain.py --config "$@"
