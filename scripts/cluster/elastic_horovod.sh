#!/usr/bin/env bash
# Train on whichever hosts a file lists, as `name:gpus` on each line. Edit it while the job runs.
#   elastic_horovod.sh HOSTS_FILE MIN_RANKS:MAX_RANKS CONFIG [--KEY VALUE...]
# The config needs batches_per_update and a shared output_dir. This host must stay up, and reach
# the others by ssh.
set -euo pipefail

least=${2%:*} most=${2#*:}
# Horovod bans a failed rank's host: for ever, unless it is given these seconds.
read -r shortest longest <<<"${COOLDOWN:-10 300}"
exec horovodrun --gloo -np "$least" --min-np "$least" --max-np "$most" \
    --host-discovery-script "cat $(printf %q "$(realpath "$1")")" \
    --blacklist-cooldown-range "$shortest" "$longest" \
    ${PORT:+--ssh-port "$PORT"} ${NCCL_SOCKET_IFNAME:+--network-interface "$NCCL_SOCKET_IFNAME"} \
    "$(command -v python)" -m uniter pretrain --config "${@:3}"
