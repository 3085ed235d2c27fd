"""Opening the databases that a trained model is run on."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from uniter.checkpoints.restore import RestoredModel, check_same_tokenizer
from uniter.runtime.limits import ModelLimits, check_not_empty, evenly_spaced
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb
from uniter_data.fit import check_boxes, check_extractor
from uniter_data.storage.image_db import open_any_layout, open_images

_DIGESTED_IMAGES = 256


def open_text_for(restored: RestoredModel, path: Path) -> TxtTokLmdb:
    txt_db = TxtTokLmdb(path, max_txt_len=-1)
    check_not_empty(txt_db)
    check_text_fits(restored, txt_db)
    return txt_db


def check_text_fits(restored: RestoredModel, txt_db: TxtTokLmdb) -> None:
    vocabulary = restored.description.vocabulary
    check_same_tokenizer(txt_db.vocabulary, txt_db.db_dir, vocabulary, restored.path)
    ModelLimits.of(restored.model).check_text_db(txt_db)


def open_images_for(
    restored: RestoredModel, path: Path, options: Mapping[str, Any] | None = None
) -> DetectFeatLmdb:
    """Open and check an image database. Without `options`, prefer the layout used in training."""
    rule = restored.description.region_rule
    try:
        img_db = open_images(path, **(options or (asdict(rule) if rule else {})))
    except InputError:
        if options or rule is None:
            raise
        img_db = DetectFeatLmdb(path)
    if img_db.widths[0] != restored.model.img_dim:
        raise InputError(
            f"{path} has features {img_db.widths[0]} wide, but {restored.path} takes "
            f"{restored.model.img_dim}. Use features of the kind that it was trained on."
        )
    check_boxes(img_db)
    if restored.sees_regions:
        check_extractor(img_db, restored.description.extractors, restored.path)
    return img_db


def data_digest(txt_path: Path, img_path: Path | None, options: Mapping[str, Any]) -> str:
    """Tells data that has changed from data that has moved. It reads a sample of the images."""
    txt_db, digest = TxtTokLmdb(txt_path, max_txt_len=-1), hashlib.sha256(str(options).encode())
    for id_ in txt_db.caption_ids:
        digest.update(f"{id_}{txt_db[id_]}".encode(errors="backslashreplace"))
    if img_path is not None:
        if not img_path.is_dir():
            raise InputError(f"The image database {img_path} is not a folder. Check the path.")
        img_db, (keys, _) = open_any_layout(img_path), txt_db.image_index
        for number in evenly_spaced(len(keys), _DIGESTED_IMAGES).tolist():
            if keys[number] in img_db:
                arrays = img_db.arrays(keys[number])
                digest.update(arrays["features"].tobytes() + arrays["norm_bb"].tobytes())
    return digest.hexdigest()
