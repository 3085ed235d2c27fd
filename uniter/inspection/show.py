"""Printing one record, decoded."""

import numpy as np

from uniter.terminal import say
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb
from uniter_data.prepare.image_keys import KeyMatcher


def show_record(name: str, txt_db: TxtTokLmdb | None, img_db: DetectFeatLmdb | None) -> None:
    key = None
    if txt_db is not None and name in txt_db.store:
        record, vocabulary = txt_db[name], txt_db.vocabulary
        say(f"caption {name}")
        say(f"  decoded: {''.join(map(vocabulary.piece, record['input_ids'])).strip()}")
        say(f"  pieces: {' '.join(map(vocabulary.token, record['input_ids']))}")
        for field, value in record.items():
            say(f"  {field}: {value}")
        key = record.get("img_fname")
    elif img_db is None or (key := KeyMatcher(img_db, img_db.img_dir).find(name)) is None:
        raise InputError(f"There is no caption or image {name!r}. Caption ids are in id2len.json.")
    if img_db is not None and key is not None:
        arrays = img_db.get_dump(key)
        say(f"image {key}")
        for field, array in arrays.items():
            say(f"  {field}: shape {array.shape}, from {array.min():.3g} to {array.max():.3g}")
        say("  boxes (x1, y1, x2, y2):\n" + np.array2string(arrays["norm_bb"][:, :4], precision=3))
