"""Reading every record of an image database."""

import json
from collections.abc import Container

import numpy as np

from uniter.inspection.findings import Findings, Kind, say_histogram
from uniter.terminal import ProgressBar, say
from uniter_data import DetectFeatLmdb, InputError
from uniter_data.storage.image_db import KEYS_RECORD

_AGAIN = "Run `uniter prepare-images` again."
_DAMAGED = Kind("damaged images", _AGAIN, True)
_NOT_FINITE = Kind("images with non-finite features, boxes or labels", _AGAIN, True)
_OTHER_WIDTH = Kind("images whose features differ in width from the first's", _AGAIN, True)
_OUTSIDE = Kind("images with boxes outside 0..1", "Boxes must be fractions of the image.", False)
_STALE_COUNT = Kind("stale entries in the count file", "Delete it to count anew.", False)
_STALE_KEYS = Kind(f"stale entries in {KEYS_RECORD}", "Only UNITER's own code reads it.", False)
_BOX_SLACK = 2e-3  # float16 rounding


def scan_images(img_db: DetectFeatLmdb, used: Container[str] | None, findings: Findings) -> None:
    """Prints a summary. A fault is fatal only in an image that is `used` (None: in any)."""
    path, counts = img_db.img_dir, []
    width, classes = img_db.widths

    def add(kind: Kind, key: str) -> None:
        if kind.is_fatal and used is not None and key not in used:
            kind = Kind(f"unused {kind.what}", kind.fix, False)
        findings.add(path, kind, repr(key))

    with ProgressBar("images", len(img_db)) as bar:
        for key in img_db:
            bar.advance()
            try:
                arrays = img_db.get_dump(key)
            except InputError:
                add(_DAMAGED, key)
                continue
            features, boxes = arrays["features"], arrays["norm_bb"]
            counts.append(len(features))
            if img_db.name2nbb.get(key) != len(features):
                add(_STALE_COUNT, key)
            if not all(np.isfinite(array).all() for array in arrays.values()):
                add(_NOT_FINITE, key)
            if features.shape[1] != width:
                add(_OTHER_WIDTH, key)
            if boxes.min() < -_BOX_SLACK or boxes.max() > 1 + _BOX_SLACK:
                add(_OUTSIDE, key)
    if (listed := img_db.store.get(KEYS_RECORD)) is not None:
        for key in sorted(set(json.loads(bytes(listed))) ^ set(img_db)):
            add(_STALE_KEYS, key)

    labels = f"{classes:,} classes" if classes else "no soft labels"
    say(f"{img_db.store.folder}: {len(counts):,} images, features {width:,} wide, {labels}")
    if extractor := img_db.meta.get("extractor"):
        say(f"  extractor: {json.dumps(extractor)}")
    say_histogram("regions of an image", counts)
