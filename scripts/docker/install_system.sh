#!/usr/bin/env bash
# System packages for the image: a compiler for Horovod and Triton, and ssh for horovodrun across
# hosts. No key is made here, since every copy of the image would share it; see start_sshd.sh.
set -euo pipefail

export DEBIAN_FRONTEND=noninteractive
had_host_keys=$(compgen -G '/etc/ssh/ssh_host_*' || true)
apt-get update
apt-get install --yes --no-install-recommends g++ openssh-client openssh-server
# NCCL loads these to use InfiniBand. NVIDIA's base has its own, which must stay.
ldconfig -p | grep libibverbs >/dev/null ||
    apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers
apt-get clean
rm -rf /var/lib/apt/lists/*
[ -n "$had_host_keys" ] || rm -f /etc/ssh/ssh_host_*
