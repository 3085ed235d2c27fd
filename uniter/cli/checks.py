"""`uniter check` and `uniter doctor`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser, options_from
from uniter.config.commands import CheckpointOptions, RegionOptions


def add_check_flags(parser: Parser) -> None:
    parser.flag("config", "check all of a training config's data")
    parser.flag("task", "of a fine-tuning config that names none", type=str.lower)
    parser.flag("txt_db", "a text database", type=Path)
    parser.flag("img_db", "an image database", type=Path)
    parser.flag("val_txt_db", "a second text database, to look for shared images", type=Path)
    parser.flag("show", "print only the caption with this id, or the image with this key")
    parser.flag("report", "write a page of sampled captions under their images", type=Path)
    parser.flag("image_dir", "the report's photographs, if not where they were read", type=Path)
    parser.flags_of(CheckpointOptions, "plugins")
    parser.flags_of(RegionOptions)


def run_check(args: argparse.Namespace) -> None:
    from uniter.checks.check import check_config, check_databases, show_record
    from uniter.reports.pairs import PairsReport
    from uniter_data import DetectFeatLmdb, InputError
    from uniter_data.storage.task_dbs import open_any_text

    if bool(args.config) == bool(args.txt_db or args.img_db) or (args.config and args.show):
        raise InputError("Pass either --config, or one or both of --txt_db and --img_db.")
    if args.report and args.show is not None:
        raise InputError("Pass either --report or --show.")
    report = args.report and PairsReport(args.report, args.image_dir)
    if args.config:
        return check_config(args.config, report, args.task)
    txt_db, val_db = (path and open_any_text(path) for path in (args.txt_db, args.val_txt_db))
    img_db = args.img_db and DetectFeatLmdb(
        args.img_db, **options_from(args, RegionOptions).region_options
    )
    if args.show is not None:
        return show_record(args.show, txt_db, img_db)
    return check_databases(txt_db, val_db, img_db, report)


def add_doctor_flags(parser: Parser) -> None:
    """It takes none."""


def run_doctor(args: argparse.Namespace) -> None:
    from uniter.checks.doctor import doctor
    from uniter.distributed.launch import launched

    with launched() as engine:
        doctor(engine)
