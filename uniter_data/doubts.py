"""Data that would train without an error, and teach little."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.prepare.feature_arrays import are_fractions
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb

_HIGH_UNKNOWN_SHARE = 0.05
_SAMPLED_CAPTIONS, _SAMPLED_IMAGES = 2000, 64


def unknown_tokens(where: object, unknown: int, tokens: int, tokenizer: str | None) -> list[str]:
    if not unknown or unknown < _HIGH_UNKNOWN_SHARE * tokens:
        return []
    return [
        f"{where}: {unknown:,} of {tokens:,} tokens are unknown to {tokenizer}, so the model "
        "cannot learn those words. Run prepare-text with a --tokenizer for their language, such as "
        "bert-base-multilingual-cased."
    ]


def text_doubts(txt_db: TxtTokLmdb) -> list[str]:
    """From a sample of the captions."""
    places = np.linspace(0, len(txt_db) - 1, min(len(txt_db), _SAMPLED_CAPTIONS), dtype=int)
    captions = []
    for place in places.tolist():
        with suppress(InputError):  # which is an error once the caption is used
            captions.append(txt_db[txt_db.caption_ids[place]]["input_ids"])
    unknown = sum(ids.count(txt_db.vocabulary.unk) for ids in captions)
    where = f"{txt_db.db_dir}" + ", in a sample" * (len(captions) < len(txt_db))
    return unknown_tokens(where, unknown, sum(map(len, captions)), txt_db.vocabulary.name)


def box_doubts(img_db: DetectFeatLmdb) -> list[str]:
    """From the first images."""
    for key in islice(img_db, _SAMPLED_IMAGES):
        try:
            boxes = img_db.arrays(key, ("features", "norm_bb"))["norm_bb"]
        except InputError:  # which is an error once the image is used
            continue
        if not are_fractions(boxes):
            return [
                f"{img_db.img_dir}: the boxes of {key!r} go from {boxes.min():g} to "
                f"{boxes.max():g}, and should be fractions of the image. Divide pixels by its "
                "width and height, and run prepare-images again."
            ]
    return []


def extractor_doubts(
    img_db: DetectFeatLmdb, checkpoint: object, trained_on: Mapping[str, Any] | None
) -> list[str]:
    """Imported features name no extractor, so two of those cannot be told apart."""
    if (stored := img_db.meta.get("extractor")) == trained_on:
        return []
    theirs, ours = (
        ", ".join(f"{key} {value}" for key, value in extractor.items()) if extractor else "unnamed"
        for extractor in (trained_on, stored)
    )
    return [
        f"{checkpoint} was trained on features of another extractor ({theirs}) than "
        f"{img_db.img_dir} ({ours}), and may make nothing of these. Run prepare-images with the "
        "same --extractor, --grid and --image_size."
    ]
