"""Opening the databases that a trained model is run on."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from uniter.checkpoints.folder import RECORD
from uniter.checkpoints.restore import RestoredModel, check_same_tokenizer
from uniter.execution.limits import ModelLimits, check_not_empty
from uniter.terminal import warn
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb
from uniter_data.doubts import extractor_doubts
from uniter_data.storage.image_db import open_images


@dataclass(kw_only=True)
class EvaluationJob:
    checkpoint: str | Path
    txt_db: Path
    output_dir: Path
    img_db: Path | None = None
    model_config: str | None = None
    batch_size: int = 10240
    precision: str = "fp32"
    n_workers: int = 4
    region_options: dict[str, Any] = field(default_factory=dict)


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
    """Without `options`, in the layout that the model was trained on, if the folder has it."""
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
    if restored.sees_regions and restored.description.region_rule is not None:
        for doubt in extractor_doubts(img_db, restored.path, restored.description.extractor):
            warn(doubt)
    return img_db


def prepare_output_dir(path: Path) -> None:
    if (path / RECORD).exists():
        raise InputError(f"{path} is a training run. Name another folder, such as {path / 'eval'}.")
    path.mkdir(parents=True, exist_ok=True)
