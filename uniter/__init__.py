"""UNITER-style models: `pretrain` and `finetune` train one, and `load` opens one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uniter.inference.model import load
    from uniter.runs import Run
    from uniter.training.calls import finetune, pretrain

__all__ = ["Run", "finetune", "load", "pretrain"]
_HOMES = {
    "Run": "runs",
    "finetune": "training.calls",
    "load": "inference.model",
    "pretrain": "training.calls",
}


def __getattr__(name: str) -> Any:
    """Imports torch only when one of these is used."""
    if name in _HOMES:
        return getattr(import_module(f"uniter.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'uniter' has no attribute {name!r}")
