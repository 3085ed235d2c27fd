"""Keeps the garbage collector away from torch's modules, which it would walk again and again."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Modules live as long as the process, so no later collection need look at them."""
    known = len(sys.modules)
    with collector_paused():
        yield
        if len(sys.modules) > known:  # a program that runs many commands keeps no more garbage
            gc.freeze()


def skip_collection_at_exit() -> None:
    atexit.unregister(_freeze)
    atexit.register(_freeze)


def _freeze() -> None:
    if sys.modules.get("triton"):  # whose bindings would print each frozen object as a leak
        gc.unfreeze()
    else:
        gc.freeze()
