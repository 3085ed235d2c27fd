#!/usr/bin/env bash
# Wait for horovodrun on a secondary host. Usage: start_sshd.sh [PORT]
# Mount the cluster's keys at /root/.ssh; passwords are not accepted.
set -euo pipefail

mkdir -p /run/sshd
ssh-keygen -A
# An ssh session would otherwise lose the image's paths to Python, CUDA and NCCL.
exec /usr/sbin/sshd -D -e -p "${1:-12345}" -o PasswordAuthentication=no -o UsePAM=no \
    -o PermitRootLogin=prohibit-password \
    -o "SetEnv=PATH=$PATH LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}"
