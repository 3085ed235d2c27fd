#!/usr/bin/env bash
# Run a command, and fail if it changed torch: NVIDIA's apex is built for that very one.
set -euo pipefail

describe_torch() {
    "${PYTHON:-python}" -c 'import hashlib, importlib.metadata as m
torch = m.distribution("torch")
print(torch.version, hashlib.sha256((torch.read_text("RECORD") or "").encode()).hexdigest()[:12])'
}

before=$(describe_torch)
"$@"
after=$(describe_torch)
if [ "$before" != "$after" ]; then
    echo "error: '$*' changed torch from $before to $after." >&2
    echo "Use a base image with torch 2.10 or later." >&2
    exit 1
fi
