#!/usr/bin/env bash
# Train on several hosts with horovodrun. Every host needs the data at the same path. KEYS names a
# folder that is made for the job, with a key pair, authorized_keys and a config that root owns.
#   on each other host:  KEYS=job-keys several_hosts.sh wait
#   on the first host:   KEYS=job-keys several_hosts.sh first:8,second:8 CONFIG [--KEY VALUE...]
set -euo pipefail

if [ ! -d "${KEYS:-}" ] || [ "$KEYS" -ef "$HOME/.ssh" ] || [ "$KEYS" -ef "$HOME" ]; then
    echo "Set KEYS to a folder with ssh keys for this job alone, not to your own ~/.ssh." >&2
    exit 2
fi
port=${PORT:-12345}
options=(--rm --init --gpus all --ipc=host --network=host --stop-timeout 120 --ulimit memlock=-1)
# Without these, NCCL falls back from InfiniBand to TCP, and says nothing.
if [ -e /dev/infiniband ]; then
    options+=(--device /dev/infiniband --cap-add IPC_LOCK)
fi
in_image() {
    exec docker run "${options[@]}" --volume "$(realpath "$KEYS"):/root/.ssh:ro" \
        --volume "$PWD:/job" --workdir /job "${IMAGE:-uniter}" "$@"
}

if [ "$1" = wait ]; then
    in_image /opt/uniter/scripts/docker/start_sshd.sh "$port"
fi
hosts=$1
ranks=$(tr , '\n' <<<"$hosts" | awk -F: '{total += $2} END {print total}')
in_image horovodrun --gloo -np "$ranks" -H "$hosts" -p "$port" \
    python /opt/uniter/scripts/pretrain.py --config "${@:2}"
