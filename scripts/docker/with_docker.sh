# shellcheck shell=bash
# How check_image.sh builds and runs with docker, whose own settings name any mirror or proxy.

has_image() { docker image inspect "$1" >/dev/null 2>&1; }
pull() { docker pull --quiet "$1"; }
import_folder() { tar --create --directory "$1" . | docker import - "$2"; }
build() { docker build --tag "$@"; }

# Usage: run_confined IMAGE USER FOLDER COMMAND
run_confined() {
    docker run --rm --init --read-only --network none --shm-size 1g --user "$2" --volume "$3:/out" \
        "$1" "${@:4}"
}

size_of() { docker images --format '{{.Size}}' "$1"; }
