"""Training and evaluation of UNITER-style models. `uniter.load` opens a trained one."""

from typing import TYPE_CHECKING, Any

from uniter import moved as moved

if TYPE_CHECKING:
    from uniter.inference.model import load

__all__ = ["load"]


def __getattr__(name: str) -> Any:
    """Imports torch only when `load` is used."""
    if name == "load":
        from uniter.inference.model import load

        return load
    raise AttributeError(f"module 'uniter' has no attribute {name!r}")
