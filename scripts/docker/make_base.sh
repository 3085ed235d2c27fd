#!/usr/bin/env bash
# Make a stand-in for python:3.11-slim-bookworm in a new folder, where no registry can be reached.
# Usage, as root: make_base.sh FOLDER. DEBIAN_MIRROR names another source of Debian's packages.
set -euo pipefail

root=$1
debootstrap --variant=minbase --include=ca-certificates,python3-dev,python3-venv \
    bookworm "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
# Debian keeps pip out of its own Python, and /usr/local/bin comes first in every PATH.
chroot "$root" /usr/bin/python3 -m venv /usr/local

# debootstrap has copied these from this host.
echo "deb http://deb.debian.org/debian bookworm main" >"$root/etc/apt/sources.list"
: >"$root/etc/resolv.conf"
: >"$root/etc/hostname"
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root/var/log/bootstrap.log"
