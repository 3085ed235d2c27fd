"""`check`: read all of the data and say whether training would work, or show one record."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from toolz import partition_all

from uniter.checks.findings import Findings, Kind
from uniter.checks.image_scan import scan_images
from uniter.checks.text_scan import UsedImages, keys_in, scan_text
from uniter.config.files import load_config, read_config_values
from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine
from uniter.reports.pairs import Masked, PairsReport
from uniter.terminal import say
from uniter.training.finetune import load_finetuning_config
from uniter.training.messages import describe_data
from uniter.training.pretrain import trainer_of_a_new_run
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb
from uniter_data.datasets.pretraining.mlm import MaskedCaptions
from uniter_data.readers.image_keys import KeyMatcher
from uniter_data.storage.joined_images import image_folders
from uniter_data.storage.task_dbs import open_any_text

_LOOKED_UP_AT_ONCE = 500_000
_SHARED = Kind("images shared by training and validation", "Validation will flatter.", False)


@dataclass
class _Part:
    txt_db: TxtTokLmdb | None
    img_db: DetectFeatLmdb | None
    training: bool


def check_databases(
    txt_db: TxtTokLmdb | None,
    val_db: TxtTokLmdb | None,
    img_db: DetectFeatLmdb | None,
    report: PairsReport | None,
) -> None:
    parts = [_Part(txt_db, img_db, True)]
    if val_db is not None:
        parts.append(_Part(val_db, img_db, False))
    _check(parts, report)


def check_config(source: str, report: PairsReport | None, task: str | None) -> None:
    """Makes every check that training makes at its start, then reads every record."""
    if task or read_config_values(source).keys() & {"task", "train_txt_db", "train_txt_dbs"}:
        config: TrainingConfig = load_finetuning_config(source, {"task": task} if task else {})
    else:
        config = load_config(source)
    trainer = trainer_of_a_new_run(config, Engine())
    data = trainer.data
    describe_data(trainer)
    say("That is for one rank. `--dry_run` under your launcher estimates the time and the memory.")
    text_dbs = {txt_db.db_dir for txt_db in data.txt_dbs}
    parts = [
        _Part(
            open_any_text(source.db) if source.db in text_dbs else None,
            source.images.path2imgdb.get(folder.resolve()) if folder else None,
            source.training,
        )
        for source in data.sources
        for folder in (image_folders(source.img) if source.img else [source.img])
    ]
    masked = [
        (each.name, part)
        for each in data.train + data.val
        for part in each.parts
        if isinstance(part, MaskedCaptions)
    ]
    _check(parts, report, masked)


def _scan(parts: Sequence[_Part]) -> Findings:
    findings = Findings()
    named: dict[Path, UsedImages] = {}
    used: dict[DetectFeatLmdb, list[Container[str]]] = {}
    for part in parts:
        if part.txt_db is not None and part.txt_db.db_dir not in named:
            named[part.txt_db.db_dir] = scan_text(part.txt_db, findings)
        if part.img_db is None:
            continue
        keys: Container[str] = part.img_db
        if part.txt_db is not None:
            keys = _find_images(part.txt_db, part.img_db, named[part.txt_db.db_dir], findings)
        used.setdefault(part.img_db, []).append(keys)
    for img_db, groups in used.items():
        scan_images(img_db, partial(_is_in_any, groups), findings)
    training, validation = (
        [named[p.txt_db.db_dir].numbers for p in parts if p.txt_db and p.training == is_training]
        for is_training in (True, False)
    )
    for key in sorted({key for keys in validation for key in keys if _is_in_any(training, key)}):
        findings.add("The splits", _SHARED, repr(key))
    return findings


def _is_in_any(groups: Sequence[Container[str]], key: str) -> bool:
    return any(key in group for group in groups)


def _find_images(
    txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, named: UsedImages, findings: Findings
) -> set[str]:
    """Report the captions' images that `img_db` lacks, and return all keys that they need."""
    txt_db.check_goes_with(img_db.img_dir)
    fix = "Name the matching image database, or run `uniter prepare-text` with --img_db."
    missing, needed = Kind(f"images missing from {img_db.img_dir}", fix, True), set[str]()
    for chunk in partition_all(_LOOKED_UP_AT_ONCE, keys_in(txt_db, img_db, named)):
        keys, captions = zip(*chunk)
        needed.update(keys)
        for number in np.flatnonzero(img_db.store.locate_all(keys)[:, 1] == 0):
            id_ = txt_db.caption_ids[captions[number]]
            findings.add(txt_db.db_dir, missing, f"{keys[number]!r} of caption {id_!r}")
    return needed


def _check(parts: Sequence[_Part], report: PairsReport | None, masked: Masked = ()) -> None:
    findings = _scan(parts)
    errors, warnings = findings.messages(fatal=True), findings.messages(fatal=False)
    if report is not None:
        report.write([(part.txt_db, part.img_db) for part in parts], errors + warnings, masked)
        say(f"Sampled captions and their images are in {report.path}.")
    for message in warnings:
        say(f"warning: {message}")
    if errors:
        raise InputError(f"Training would fail. {' '.join(errors)}")
    caveat = ", but see the warnings" if warnings else ""
    say(f"Nothing here would stop training{caveat}.")


def show_record(name: str, txt_db: TxtTokLmdb | None, img_db: DetectFeatLmdb | None) -> None:
    key = None
    if txt_db is not None and name in txt_db.store:
        record, vocabulary = txt_db[name], txt_db.vocabulary
        say(f"caption {name}")
        say(f"  decoded: {vocabulary.decode(record['input_ids'])}")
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
