"""`--append`: a job with the settings that its database records. Others are refused."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.prepare.extractors import ExtractorSettings
from uniter_data.prepare.held_out import HeldOut
from uniter_data.prepare.images import CUT, ImageJob
from uniter_data.prepare.text import SETTINGS, TextJob
from uniter_data.readers.databases import is_text_database
from uniter_data.storage.image_db import open_any_layout
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.task_dbs import open_any_text, task_of
from uniter_data.storage.text_db import TxtTokLmdb


def _check_same(folder: Path, flag: str, given: Any, recorded: Any) -> None:
    """Refuse a flag that differs from the recorded setting. None means that it was not given."""
    if given is not None and given != recorded:
        was = f"with --{flag} {recorded}" if recorded else f"without --{flag}"
        raise InputError(
            f"{folder} was made {was}, and --append goes on alike. Leave out --{flag}, or prepare "
            "a new database."
        )


def _check_target(folder: Path, is_there: bool, overwrite: bool) -> None:
    if overwrite:
        raise InputError("Pass either --append or --overwrite.")
    if not is_there:
        raise InputError(f"{folder} holds no database to add to. Check it, or leave out --append.")


def open_for_appending(folder: Path, overwrite: bool) -> TxtTokLmdb:
    _check_target(folder, is_text_database(folder), overwrite)
    txt_db = open_any_text(folder)
    if task_of(txt_db) not in (None, "retrieval"):
        raise InputError(
            f"{folder} is for the task {task_of(txt_db)}, and --append adds captions. Give "
            "prepare-task all of its files at once."
        )
    return txt_db


def with_recorded_text_settings(
    job: TextJob, txt_db: TxtTokLmdb, seed: int | None, val_dir: Path | None
) -> TextJob:
    """Give the job the database's own settings. `seed` and `val_dir` are the user's flags."""
    folder, recorded = job.output_dir, txt_db.meta.get(SETTINGS)
    val_fraction = job.held_out.fraction if job.held_out else None
    if job.held_out and job.held_out.by_group:
        raise InputError("--append takes no --group_column, as a database keeps no groups.")
    if not job.vocabulary.matches(txt_db.vocabulary):
        _check_same(folder, "tokenizer", job.vocabulary.name or "", txt_db.vocabulary.name or "?")
        raise InputError(f"The tokenizer of {folder} has changed since. Leave out --tokenizer.")
    if recorded is None:
        recorded = _likely_settings(txt_db, val_fraction, seed, val_dir)
    if "training" in recorded or recorded.get("by_group"):
        raise InputError(
            f"{folder} was split by --group_column, and keeps no groups. Prepare it anew."
            if recorded.get("by_group")
            else f"{folder} was split from {recorded['training']}. Append to that, and both grow."
        )
    kept = recorded["keep_columns"]
    _check_same(
        folder, "keep_columns", ",".join(sorted(job.keep_columns)) or None, ",".join(sorted(kept))
    )
    _check_same(folder, "val_fraction", val_fraction, recorded.get("val_fraction"))
    held_out = None
    if "validation" in recorded:
        _check_same(folder, "seed", seed, recorded["seed"])
        val_dir = val_dir or folder.resolve().parent / recorded["validation"]
        if not is_text_database(val_dir):
            raise InputError(
                f"{folder} was split from {val_dir}, whose images it may not get, and that is "
                "gone. Name it with --val_output_dir."
            )
        held_out = HeldOut(val_dir, recorded["val_fraction"], recorded["seed"])
    return replace(
        job,
        vocabulary=txt_db.vocabulary,
        held_out=held_out,
        keep_columns=kept,
        dedupe=job.dedupe or recorded.get("dedupe", False),
        max_images_per_caption=job.max_images_per_caption or recorded.get("max_images_per_caption"),
    )


def _likely_settings(
    txt_db: TxtTokLmdb, val_fraction: float | None, seed: int | None, val_dir: Path | None
) -> dict[str, Any]:
    """Infer unrecorded settings from the first record, and from a `_val` database beside it."""
    is_ours = "format_version" in txt_db.meta and len(txt_db)
    fields = txt_db[txt_db.caption_ids[0]] if is_ours else {}
    settings: dict[str, Any] = {
        "keep_columns": sorted(fields.keys() - {"input_ids", "img_fname", "raw"})
    }
    beside = f"{txt_db.db_dir.resolve().name}_val"
    if val_dir or is_text_database(txt_db.db_dir.resolve().with_name(beside)):
        settings |= {"validation": beside, "val_fraction": val_fraction or 0, "seed": seed or 0}
    return settings


def with_recorded_image_settings(job: ImageJob, region_flags: Mapping[str, Any]) -> ImageJob:
    """Give the job the database's own settings. An empty or 0 setting counts as not given."""
    folder = job.output_dir
    layouts = list(folder.glob("*/data.mdb"))
    _check_target(folder, bool(layouts), job.overwrite)
    if len(layouts) > 1 or len(list(folder.glob("nbb_*.json"))) > 1:
        raise InputError(f"{folder} has several layouts, and only one could grow. Copy that one.")
    img_db = open_any_layout(folder)
    _check_same(folder, "shard", job.shard and list(job.shard), img_db.meta.get("shard"))
    _check_same(folder, "compressed_db", job.compress or None, img_db.compress)
    for name, value in region_flags.items():
        _check_same(folder, name, value, getattr(img_db.rule, name))
    extractor = ExtractorSettings(**img_db.meta.get("extractor", {}))
    for name in ("grid", "image_size", "white_level", "pooled"):
        _check_same(folder, name, getattr(job.extractor, name) or None, getattr(extractor, name))
    is_cut = img_db.meta.get(CUT) or not (img_db.rule == RegionRule() or img_db.is_annotated)
    return replace(
        job,
        extractor=replace(extractor, name=job.extractor.name or extractor.name),
        rule=img_db.rule if is_cut else None,
        shard=img_db.meta.get("shard") and tuple(img_db.meta["shard"]),
    )
