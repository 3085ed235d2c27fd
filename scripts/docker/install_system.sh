#!/usr/bin/env bash
# System packages for the image: a compiler for Horovod, and ssh for horovodrun across hosts.
# No key is made here, since every copy of the image would share it; see start_sshd.sh.
set -euo pipefail

export DEBIAN_FRONTEND=noninteractive
had_host_keys=$(compgen -G '/etc/ssh/ssh_host_*' || true)
apt-get update
apt-get install --yes --no-install-recommends g++ make openssh-client openssh-server
rm -rf /var/lib/apt/lists/*
[ -n "$had_host_keys" ] || rm -f /etc/ssh/ssh_host_*
