#!/usr/bin/env bash
# Train on several hosts with horovodrun. Every host needs the data at the same path, and
# KEYS (default ~/.ssh) must hold a key pair, authorized_keys and a config that root owns.
#   on each other host:  several_hosts.sh wait
#   on the first host:   several_hosts.sh first:8,second:8 CONFIG [--KEY VALUE...]
set -euo pipefail

port=${PORT:-12345}
in_image() {
    exec docker run --rm --init --gpus all --ipc=host --network=host --ulimit memlock=-1 \
        --volume "${KEYS:-$HOME/.ssh}:/root/.ssh:ro" --volume "$PWD:/job" --workdir /job \
        "${IMAGE:-uniter}" "$@"
}

if [ "$1" = wait ]; then
    in_image /opt/uniter/scripts/docker/start_sshd.sh "$port"
fi
hosts=$1
ranks=$(tr , '\n' <<<"$hosts" | awk -F: '{total += $2} END {print total}')
in_image horovodrun --gloo -np "$ranks" -H "$hosts" -p "$port" \
    python /opt/uniter/scripts/pretrain.py --config "${@:2}"
