#!/usr/bin/env bash
# Build the image uniter-cpu or uniter-gpu, and train on two Horovod ranks inside it.
# Usage: check_image.sh cpu|gpu
#
# It uses buildah where that is installed, and otherwise docker. BASE_IMAGE chooses another base.
# The ranks use the CPU in both images; `make gpu-check` is the test of a GPU.
set -euo pipefail

case ${1:-} in
    cpu | gpu) device=$1 image=uniter-$1 ;;
    *) echo "Usage: $0 cpu|gpu" >&2 && exit 2 ;;
esac
here=$(cd "$(dirname "$0")" && pwd)
if command -v buildah >/dev/null; then
    [ "$(id -u)" = 0 ] || exec buildah unshare "$0" "$@"
    # shellcheck source=scripts/docker/with_buildah.sh
    . "$here/docker/with_buildah.sh"
elif docker info >/dev/null 2>&1; then
    # shellcheck source=scripts/docker/with_docker.sh
    . "$here/docker/with_docker.sh"
else
    echo "There is neither buildah nor a Docker engine. Install buildah, or start Docker." >&2
    exit 2
fi
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT

base=${BASE_IMAGE:-docker.io/library/python:3.11-slim-bookworm}
if ! has_image "$base"; then
    if [ -n "${BASE_IMAGE:-}" ]; then
        pull "$base"
    elif has_image localhost/uniter-base || ! pull "$base"; then
        base=localhost/uniter-base
    fi
fi
if ! has_image "$base"; then
    if [ "$(id -u)" != 0 ] || ! command -v debootstrap >/dev/null; then
        echo "No base image can be pulled. To have one made, install debootstrap and run as root." >&2
        exit 2
    fi
    echo "No base image can be pulled, so $base is made from Debian's packages."
    "$here/docker/make_base.sh" "$work/base"
    import_folder "$work/base" "$base"
fi

started=$SECONDS
build "$image" --build-arg "BASE_IMAGE=$base" --build-arg "DEVICE=$device" "$here/.."
built_in=$((SECONDS - started))

# A user that the image does not know, with a read-only root, no network and one mounted folder.
mkdir --mode 777 "$work/out"
user=$(id -u)
[ "$user" != 0 ] || user=54321
run_confined "$image" "$user:$user" "$work/out" scripts/docker/self_test.sh "$device" /out
echo "$image works. It takes $(size_of "$image"), and was built in $built_in s."
