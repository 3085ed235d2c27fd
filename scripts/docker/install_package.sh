#!/usr/bin/env bash
# Install this checkout beside the image's torch, for any user.
set -euo pipefail

python=${PYTHON:-python}
cd "$(dirname "$0")/../.."
scripts/docker/keep_torch.sh "$python" -m pip install --no-cache-dir .
rm -rf build ./*.egg-info

packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
install --mode 644 scripts/docker/uniter_any_user.py "$packages"
echo "import uniter_any_user" | install --mode 644 /dev/stdin "$packages/uniter_any_user.pth"

chmod -R a+rX .
mkdir --mode 1777 runs # where `uniter demo` and the recipes write
