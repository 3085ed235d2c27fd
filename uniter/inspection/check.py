"""`check`: read all of the data, and say whether training would work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uniter.checkpoints.locate import read_checkpoint
from uniter.config.files import load_config, read_config_values
from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine
from uniter.inspection.findings import Findings, Kind
from uniter.inspection.image_scan import scan_images
from uniter.inspection.text_scan import keys_in, scan_text
from uniter.reports.pairs import PairsReport
from uniter.terminal import say
from uniter.training.finetune import load_finetuning_config
from uniter.training.pretrain import build_trainer
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb
from uniter_data.storage.joined_images import image_folders
from uniter_data.storage.task_dbs import open_any_text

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
    report: PairsReport | None = None,
) -> None:
    parts = [_Part(txt_db, img_db, True)]
    parts += [] if val_db is None else [_Part(val_db, img_db, False)]
    _conclude(_scan(parts), parts, report)


def check_config(source: str, report: PairsReport | None = None, task: str | None = None) -> None:
    """Makes every check that training makes at its start, then reads every record."""
    if task or read_config_values(source).keys() & {"task", "train_txt_db", "train_txt_dbs"}:
        config: TrainingConfig = load_finetuning_config(source, {"task": task} if task else {})
    else:
        config = load_config(source)
    start = read_checkpoint(config.checkpoint) if config.checkpoint else None
    data = build_trainer(config, Engine(), start).data
    for pair in data.train:
        say(f"{pair.name}: {len(pair.dataset):,} examples")
    for note in data.notes():
        say(note)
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
    findings = _scan(parts)
    findings.doubts += data.extractor_doubts(start)
    _conclude(findings, parts, report)


def _scan(parts: Sequence[_Part]) -> Findings:
    findings = Findings()
    captions: dict[Path, dict[str, list[str]]] = {}
    used: dict[DetectFeatLmdb, set[str] | None] = {}
    images_of_split: dict[bool, set[str]] = {True: set(), False: set()}
    for part in parts:
        if part.txt_db is None:
            if part.img_db is not None:
                used[part.img_db] = None
            continue
        path = part.txt_db.db_dir
        if path not in captions:
            captions[path] = scan_text(part.txt_db, findings)
        images_of_split[part.training].update(captions[path])
        if part.img_db is not None:
            wanted = keys_in(part.txt_db, part.img_db, captions[path])
            if (keys := used.setdefault(part.img_db, set())) is not None:
                keys.update(wanted)
            fix = "Name the matching image database, or run `uniter prepare-text` with --img_db."
            missing = Kind(f"images missing from {part.img_db.img_dir}", fix, True)
            for key, ids in wanted.items():
                if key not in part.img_db:
                    findings.add(path, missing, f"{key!r} of caption {ids[0]!r}")
    for img_db, keys in used.items():
        scan_images(img_db, keys, findings)
    for key in sorted(images_of_split[True] & images_of_split[False]):
        findings.add("The splits", _SHARED, repr(key))
    return findings


def _conclude(findings: Findings, parts: Sequence[_Part], report: PairsReport | None) -> None:
    if report is not None:
        messages = findings.messages(fatal=True) + findings.messages(fatal=False)
        report.write([(part.txt_db, part.img_db) for part in parts], messages)
        say(f"Sampled captions and their images are in {report.path}.")
    for message in findings.messages(fatal=False):
        say(f"warning: {message}")
    if errors := findings.messages(fatal=True):
        raise InputError(f"Training would fail. {' '.join(errors)}")
    doubted = ", but see the warnings" * bool(findings.messages(fatal=False))
    say(f"Nothing here would stop training{doubted}.")
