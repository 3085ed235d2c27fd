"""Random numbers as a function of position, so that no worker or rank holds any state."""

import hashlib
import random
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def fresh_seed() -> int:
    """Draw a seed from `random`, which DataLoader seeds differently in each worker."""
    return random.getrandbits(63)


def uniform(seed: int, *coordinates: ArrayLike) -> np.ndarray:
    """Floats in [0, 1), one for each point of the broadcast integer `coordinates`.

    A whole batch is drawn in one call, yet no example's numbers depend on its neighbours.
    """
    state: Any = seed % 2**64
    for coordinate in coordinates:
        if isinstance(coordinate, int):
            state = _splitmix(_splitmix(state) ^ coordinate % 2**64)
        else:
            state = _splitmix(np.atleast_1d(coordinate).astype(np.uint64) ^ _splitmix(state))
    return np.atleast_1d(state >> 11) * 2.0**-53


def _splitmix(state: Any) -> Any:
    """Mix a uint64 array, or one Python int, which is many times quicker than an array of one."""
    if isinstance(state, int):
        state = (state + _INCREMENT) % 2**64
        for shift, factor in _ROUNDS:
            state = (state ^ state >> shift) * factor % 2**64
    else:
        state = state + _INCREMENT
        for shift, factor in _ROUNDS:
            state ^= state >> shift
            state *= factor
    return state ^ state >> 31
