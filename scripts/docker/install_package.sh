#!/usr/bin/env bash
# Install this checkout beside the image's torch.
set -euo pipefail

here=$(dirname "$0")
"$here/keep_torch.sh" "${PYTHON:-python}" -m pip install --no-cache-dir "$here/../.."
