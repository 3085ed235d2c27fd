"""Counting the validation examples that training has too, with the same text and image."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from uniter.tasks import Source
from uniter_data import DetectFeatLmdb
from uniter_data.storage.image_identity import are_twins, features_digest

# In a larger training database, only the captions of images with validation's names are read.
_WHOLLY_READ = 200_000


class _Examples:
    def __init__(self, source: Source) -> None:
        self.txt_db = source.txt_db
        self.keys, self.image_of = source.txt_db.image_sets
        opened = source.opened_img_dbs
        self._img_db = opened[0] if len(opened) == 1 else None

    def text(self, index: int) -> tuple[int, ...]:
        return tuple(self.txt_db.tokens(index))

    def key(self, index: int) -> str:
        return self.keys[self.image_of.item(index)]

    def holder(self, key: str) -> DetectFeatLmdb | None:
        """The image's database, unless only its name is known."""
        return self._img_db if self._img_db is not None and key in self._img_db else None


def repeated_examples(validation: Source, training: Sequence[Source]) -> int:
    held_out, repeated = _Examples(validation), set[int]()
    by_text: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index in range(len(held_out.txt_db)):
        by_text[held_out.text(index)].append(index)
    for trained in map(_Examples, training):
        repeated |= _repeats(held_out, by_text, trained)
    return len(repeated)


def _repeats(
    held_out: _Examples, by_text: dict[tuple[int, ...], list[int]], trained: _Examples
) -> set[int]:
    candidates = np.arange(len(trained.txt_db))
    if len(candidates) > _WHOLLY_READ:
        names = set(held_out.keys)
        is_named = np.fromiter(map(names.__contains__, trained.keys), bool, len(trained.keys))
        candidates = candidates[is_named[trained.image_of]]
    keys_by_text: dict[tuple[int, ...], set[str]] = defaultdict(set)
    for index in candidates.tolist():
        if (text := trained.text(index)) in by_text:
            keys_by_text[text].add(trained.key(index))

    digests: dict[str, bytes] = {}  # one question may be asked of thousands of images
    repeated = set()
    for text, keys in keys_by_text.items():
        for key in keys - digests.keys():
            digests[key] = _digest(trained, key)
        contents = {digests[key] for key in keys} - {b""}
        for index in by_text[text]:
            key = held_out.key(index)
            is_namesake = key in keys and _is_one_image(held_out, trained, key)
            if is_namesake or _digest(held_out, key) in contents:
                repeated.add(index)
    return repeated


def _digest(examples: _Examples, key: str) -> bytes:
    img_db = examples.holder(key)
    return b"" if img_db is None else features_digest(img_db, key)


def _is_one_image(held_out: _Examples, trained: _Examples, key: str) -> bool:
    """Two databases may each number their images from 0."""
    first, second = held_out.holder(key), trained.holder(key)
    return first is None or second is None or first is second or are_twins(first, key, second, key)
