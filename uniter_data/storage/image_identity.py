"""Telling which stored images are one photograph, whatever their names."""

import hashlib
from collections.abc import Iterable

import numpy as np

from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.origins import read_origins


def features_digest(img_db: DetectFeatLmdb, key: str, regions: int | None = None) -> bytes:
    features = img_db.regions(key, regions).features
    return hashlib.blake2b(np.ascontiguousarray(features).data, digest_size=16).digest()


def are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays are equal but for the last digits, which vary with the batch."""
    if first.shape != second.shape:
        return False
    first = first.astype(np.float32)
    return bool(np.linalg.norm(first - second) <= 1e-3 * np.linalg.norm(first))


def are_twins(first: DetectFeatLmdb, key: str, second: DetectFeatLmdb, other_key: str) -> bool:
    return are_alike(first.regions(key).features, second.regions(other_key).features)


def twins_among(img_db: DetectFeatLmdb, keys: Iterable[str]) -> dict[str, str]:
    """For each of `keys` that repeats another's content, the first such key in sorted order.

    An image is read whole only if its file's fingerprint or its first region is another's.
    """
    keys, origins = set(keys), read_origins(img_db.img_dir)
    fingerprints = {key: origin.fingerprint for key, origin in origins if key in keys}
    firsts: dict[int | bytes | str, str] = {}
    twins: dict[str, str] = {}
    for key in sorted(keys):
        first = firsts.setdefault(fingerprints.get(key) or key, key)
        if first == key:
            first = firsts.setdefault(features_digest(img_db, key, 1), key)
        if first != key and not are_twins(img_db, key, img_db, first):
            first = firsts.setdefault(b"whole" + features_digest(img_db, key), key)
        if first != key:
            twins[key] = twins.get(first, first)
    return twins
