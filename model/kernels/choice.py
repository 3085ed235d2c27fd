"""Whether Triton's kernels run. They are opt-in until they have passed their tests on a GPU."""

import importlib.util
import os
from functools import cache

import torch

from uniter_model.errors import ModelError

VARIABLE = "UNITER_KERNELS"
CHOICES = ("auto", "triton", "plain")


def uses_triton(device: torch.device, static: bool = False) -> bool:
    """`auto` takes them on a GPU for `static` batches, which a user has asked for already."""
    choice = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if choice not in CHOICES:
        raise ModelError(f"{VARIABLE} is {choice!r}. Choose from: {', '.join(CHOICES)}.")
    if choice == "triton" and (reason := triton_unsupported_reason(device)):
        raise ModelError(f"{VARIABLE} is triton, but {reason}. Unset it.")
    if choice == "auto":
        return static and device.type == "cuda" and not triton_unsupported_reason(device)
    return choice == "triton"


@cache
def triton_unsupported_reason(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "the model is not on a GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "this GPU's compute capability is below 8.0"
    return None
