"""Random numbers as a function of position, so that no worker or rank holds any state."""

import hashlib
import random

import numpy as np
from numpy.typing import ArrayLike


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def fresh_seed() -> int:
    """Drawn from `random`, which DataLoader seeds apart in each worker."""
    return random.getrandbits(63)


def uniform(seed: int, *coordinates: ArrayLike) -> np.ndarray:
    """Floats in [0, 1), one for each point of the broadcast integer `coordinates`.

    A whole batch is drawn in one call, yet no example's numbers depend on its neighbours.
    """
    state = np.array([seed % 2**64], dtype=np.uint64)
    for coordinate in coordinates:
        state = _splitmix(_splitmix(state) ^ np.asarray(coordinate).astype(np.uint64))
    return (state >> np.uint64(11)) * 2.0**-53


def _splitmix(state: np.ndarray) -> np.ndarray:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
