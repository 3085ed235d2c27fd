#!/usr/bin/env bash
# Train on however many nodes are up. Run this on each, now or later, from an activated environment:
#   elastic_torchrun.sh FIRST_HOST:PORT MIN_NODES:MAX_NODES CONFIG [--KEY VALUE...]
# The config needs batches_per_update and a shared output_dir. FIRST_HOST must stay up.
set -euo pipefail

# With a shared store, torchrun never tells a node that joins late where the others are.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# A node that loses power closes no connection, so only this ends the others' wait.
export UNITER_TIMEOUT_SECONDS=${UNITER_TIMEOUT_SECONDS:-600}
exec torchrun --nnodes "$2" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --max-restarts "${MAX_RESTARTS:-20}" --rdzv-backend c10d --rdzv-endpoint "$1" \
    --rdzv-id "${JOB:-uniter}" -m uniter pretrain --config "${@:3}"
