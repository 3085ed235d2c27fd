"""Reading every record of an image database."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import compress

import numpy as np
from toolz import partition_all

from uniter.checks.findings import Findings, Kind, say_histogram
from uniter.terminal import ProgressBar, say
from uniter_data import DetectFeatLmdb, InputError
from uniter_data.storage.image_identity import twins_among
from uniter_data.storage.image_layout import are_fractions
from uniter_data.storage.image_records import KEYS_RECORD
from uniter_data.storage.origins import read_origins

_AGAIN = "Run `uniter prepare-images` again."
_DAMAGED = Kind("damaged images", _AGAIN, True)
_NOT_FINITE = Kind("images with non-finite features, boxes or labels", _AGAIN, True)
_OTHER_WIDTH = Kind("images whose features differ in width from the first's", _AGAIN, True)
_IN_PIXELS = Kind("images with boxes far outside 0..1", "Divide pixels by the image's size.", True)
_OUTSIDE = Kind("images with boxes a little outside 0..1", "They are used as they are.", False)
_STALE_COUNT = Kind("stale entries in the count file", "Delete it to count anew.", False)
_STALE_KEYS = Kind(f"stale entries in {KEYS_RECORD}", "Only UNITER's own code reads it.", False)
_MAPPED_AT_ONCE = 256
_BOX_SLACK = 2e-3  # float16 rounding


def scan_images(img_db: DetectFeatLmdb, is_used: Callable[[str], bool], findings: Findings) -> None:
    """Check every record and print a summary. A fault is fatal only in an image that `is_used`."""
    path, counts, damaged = img_db.img_dir, Counter[int](), set[str]()
    width, classes = img_db.widths
    marks = np.arange(len(img_db))  # a hash of each one's first region

    def add(kind: Kind, key: str) -> None:
        if kind.is_fatal and not is_used(key):
            kind = Kind(f"unused {kind.what}", kind.fix, False)
        findings.add(path, kind, repr(key))

    with ProgressBar("images", len(img_db)) as bar:
        for number, key in enumerate(img_db):
            bar.advance()
            if number % _MAPPED_AT_ONCE == 0:  # or the whole file would count as our memory
                img_db.store.forget_pages()
            try:
                arrays = img_db.get_dump(key)
            except InputError:
                add(_DAMAGED, key)
                damaged.add(key)
                continue
            features, boxes = arrays["features"], arrays["norm_bb"]
            counts[len(features)] += 1
            marks[number] = hash(features[0].tobytes())
            if img_db.name2nbb.get(key) != len(features):
                add(_STALE_COUNT, key)
            if not all(np.isfinite(array).all() for array in arrays.values()):
                add(_NOT_FINITE, key)
            if features.shape[1] != width:
                add(_OTHER_WIDTH, key)
            if not are_fractions(boxes):
                add(_IN_PIXELS, key)
            elif boxes.min() < -_BOX_SLACK or boxes.max() > 1 + _BOX_SLACK:
                add(_OUTSIDE, key)
    if (listed := img_db.store.get(KEYS_RECORD)) is not None:
        differing = set(json.loads(bytes(listed)))
        for keys in partition_all(4096, img_db):
            differing.symmetric_difference_update(keys)
        for key in sorted(differing):
            add(_STALE_KEYS, key)

    labels = f"{classes:,} classes" if classes else "no soft labels"
    say(f"{img_db.store.folder}: {counts.total():,} images, features {width:,} wide, {labels}")
    if extractor := img_db.meta.get("extractor"):
        say(f"  extractor: {json.dumps(extractor)}")
    twins = twins_among(img_db, _may_be_twins(img_db, marks) - damaged)
    named = "".join(f", such as {key!r} of {twins[key]!r}" for key in list(twins)[:1])
    say(f"  twin photographs, which repeat another under a second key: {len(twins):,}{named}")
    say_histogram("regions of an image", counts)


def _may_be_twins(img_db: DetectFeatLmdb, marks: np.ndarray) -> set[str]:
    """Return the images that share a mark or a file's fingerprint. marks: (images,)."""

    def is_shared(values: np.ndarray) -> np.ndarray:
        _, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
        return counts[numbers] > 1

    def photographs() -> Iterator[tuple[str, int]]:
        origins = read_origins(img_db.img_dir)
        return ((key, origin.fingerprint) for key, origin in origins if origin.fingerprint)

    fingerprints = np.fromiter((mark for _, mark in photographs()), np.int64)
    by_file = (key for key, _ in compress(photographs(), is_shared(fingerprints)))
    return {*compress(img_db, is_shared(marks)), *filter(img_db.__contains__, by_file)}
