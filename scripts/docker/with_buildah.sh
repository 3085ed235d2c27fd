# shellcheck shell=bash
# How check_image.sh builds and runs with buildah, which needs no engine. `work` is its folder.
# shellcheck disable=SC2154

has_image() { buildah inspect --type image "$1" >/dev/null 2>&1; }
pull() { buildah pull --quiet "$1"; }

import_folder() {
    local container
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$1" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" "$2"
}

# Prints HOST_PATH:IMAGE_PATH for this host's settings of apt and pip, and for the files they name.
package_settings() {
    if command -v apt-config >/dev/null; then
        apt-config dump | grep -E '^Acquire::(Check-|https?::Proxy|Retries)' >"$work/apt.conf" || true
        echo "$work/apt.conf:/etc/apt/apt.conf.d/99borrowed"
    fi
    local key value path
    local -A settings=()
    while IFS='=' read -r key value; do
        key=${key#*.} value=${value#\'}
        # Those from the environment are listed first, and outrank the files.
        : "${settings[$key]:=${value%\'}}"
    done < <(python3 -m pip config list 2>/dev/null |
        grep -E '^(global|install|:env:)\.((extra-)?index-url|find-links|cert|trusted-host|proxy)=')
    echo "[global]" >"$work/pip.conf"
    for key in "${!settings[@]}"; do
        value=${settings[$key]//\\n/ }
        if [ "$key" = cert ]; then
            echo "$value:/run/borrowed.crt"
            value=/run/borrowed.crt
        else
            for path in ${value//file:\/\//}; do
                # A local index links to files beside its own folder.
                [[ $key != *index-url ]] || path=${path%/*}
                if [[ $path = /?* && -e $path ]]; then echo "$path:$path"; fi
            done
        fi
        echo "$key = $value" >>"$work/pip.conf"
    done
    echo "$work/pip.conf:/etc/pip.conf"
}

# Usage: build IMAGE ARGUMENT... The settings are mounted for each step, and so are in no layer.
build() {
    local mount borrowed volumes=() container root
    mapfile -t borrowed < <(package_settings | sort -u)
    for mount in "${borrowed[@]}"; do volumes+=(--volume "$mount:ro"); done
    buildah build --isolation chroot --layers --format docker --pull-never "${volumes[@]}" --tag "$@"

    # Each mount has left an empty file or folder behind.
    container=$(buildah from --pull-never "$1")
    root=$(buildah mount "$container")
    for mount in "${borrowed[@]}"; do
        find "$root${mount##*:}" -maxdepth 0 -empty -delete
    done
    buildah commit --quiet --rm --format docker "$container" "$1"
}

# Usage: run_confined IMAGE USER FOLDER COMMAND. chroot isolation has no flags for a read-only root
# or for no network, so the container runs in namespaces that are set up here.
run_confined() {
    local container root status=0
    container=$(buildah from --pull-never "$1")
    root=$(buildah mount "$container")
    # buildah cannot make its mount points once the root is read-only, and removes the one in /run.
    mkdir "$root/out"
    touch "$root"/etc/{hosts,hostname,resolv.conf}
    # shellcheck disable=SC2016
    unshare --mount --net sh -ec 'ip link set lo up; mount -o remount,bind,ro "$0"
        mount -t tmpfs -o mode=755 tmpfs "$0/run"; exec "$@"' \
        "$root" buildah run --isolation chroot --user "$2" --volume "$3:/out" "$container" -- \
        "${@:4}" || status=$?
    buildah rm "$container" >/dev/null
    return $status
}

size_of() { buildah images --format '{{.Size}}' "$1"; }
