"""`uniter prepare-task`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, positive
from uniter.cli.collector import collector_paused
from uniter.cli.prepare_text import add_database_flags, kept_columns, write_database

if TYPE_CHECKING:
    from uniter_data import Vocabulary
    from uniter_data.files.captions import CaptionFile

_SHOWN_LABELS = 20
_ROLES = ("id", "image", "text", "label")
_COLUMN_FLAGS = " ".join(f"{role}_column" for role in _ROLES)
# The flags that only some tasks read.
_OWN_FLAGS = {
    "classify": f"{_COLUMN_FLAGS} multi_label label_separator regression decimal_comma "
    "key_by_content",
    "vqa": f"{_COLUMN_FLAGS} answers min_count image_prefix",
    "ve": _COLUMN_FLAGS,
    "nlvr2": "id_column text_column label_column",
    "retrieval": "image_column text_column key_by_content",
    "referring": "",
    "vcr": "",
}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("task", type=str.lower, choices=list(_OWN_FLAGS), help="what it is for")
    parser.add_argument("files", type=Path, nargs="+", help="tables, or the task's published files")
    for role in ("id", "text", "label"):
        parser.flag(f"{role}_column", f"the table's {role} column")
    parser.flag("multi_label", "a row may have several labels, or none", action="store_true")
    parser.flag("label_separator", "between a row's labels (default: any of , ; |)")
    parser.flag("regression", "the label is a number to predict", action="store_true")
    parser.flag("decimal_comma", "such a number is written as 1,5", action="store_true")
    parser.flag("answers", "vqa: ans2label.json (default: made from the annotations)", type=Path)
    parser.flag(
        "min_count", "vqa: times an answer is chosen to be listed (default: 9)", type=positive
    )
    parser.flag("image_prefix", "vqa: of UNITER's image keys, as in coco_val2014 or vg")
    add_database_flags(parser)


@collector_paused()
def run(args: argparse.Namespace) -> None:
    from uniter_data import InputError, Vocabulary

    for flag in set(" ".join(_OWN_FLAGS.values()).split()) - set(_OWN_FLAGS[args.task].split()):
        if getattr(args, flag):
            raise InputError(f"The task {args.task} takes no --{flag}. Leave it out.")
    if args.task == "classify":
        return _prepare_labelled_tables(args)
    vocabulary = Vocabulary.load(args.tokenizer)
    source, inputs = _published(args, vocabulary), [*args.files, args.answers]
    write_database(args, inputs, source, "examples", {"task": {"name": args.task}}, vocabulary)


def _published(args: argparse.Namespace, vocabulary: "Vocabulary") -> "CaptionFile":
    from uniter_data import InputError
    from uniter_data.files.caption_tables import CaptionOptions
    from uniter_data.prepare.caption_formats import open_caption_inputs
    from uniter_data.prepare.downstream import refs, statements, vcr, vqa
    from uniter_data.prepare.downstream.annotations import TaskFiles
    from uniter_data.storage.image_db import open_any_layout
    from uniter_data.storage.joined_images import image_folders

    reading = {n: getattr(args, n) for n in ("delimiter", "encoding", "skip_lines", "sheet")}
    img_dbs = list(map(open_any_layout, image_folders(args.img_db or "")))
    if len(img_dbs) > 1 + (args.task == "vcr"):
        raise InputError(f"--img_db names {len(img_dbs)} folders. Only vcr takes two, as a;b.")
    columns = {role: getattr(args, f"{role}_column") for role in _ROLES}
    files = TaskFiles(paths=args.files, img_dbs=img_dbs, columns=columns, **reading)
    match args.task:
        case "vqa":
            min_count = args.min_count or vqa.MIN_COUNT
            return vqa.VqaFiles(files, args.answers, min_count, args.image_prefix).open()
        case "ve":
            return statements.open_ve(files)
        case "nlvr2":
            return statements.open_nlvr2(files)
        case "referring":
            return refs.RefFiles(files, args.split or ()).open()
        case "vcr":
            return vcr.VcrFiles(files, vocabulary).open()
    options = CaptionOptions(
        image_column=args.image_column,
        caption_columns=[args.text_column] if args.text_column else (),
        keep_columns=kept_columns(args),
        key_by_content=args.key_by_content,
        **reading,
    )
    return open_caption_inputs(args.files, options)


def _prepare_labelled_tables(args: argparse.Namespace) -> None:
    from uniter.terminal import say, warn
    from uniter_data import InputError
    from uniter_data.prepare.labelled_tables import (
        NUMBER,
        ONE_LABEL,
        SEVERAL_LABELS,
        LabelledTables,
    )

    if args.multi_label and args.regression:
        raise InputError("Pass --multi_label or --regression, not both.")
    if args.label_separator and not args.multi_label:
        raise InputError("--label_separator needs --multi_label. Pass both, or neither.")
    kind = SEVERAL_LABELS if args.multi_label else NUMBER if args.regression else ONE_LABEL
    names = (
        "id_column image_column text_column label_column label_separator decimal_comma delimiter "
        "encoding skip_lines sheet key_by_content"
    )
    tables = LabelledTables(
        paths=args.files,
        kind=kind,
        with_images=args.img_db is not None,
        **{name: getattr(args, name) for name in names.split()},
    )
    meta = {"task": {"name": args.task, "kind": kind}}
    write_database(args, args.files, tables.open(), "rows", meta)
    unlabelled = tables.counts.pop(None, 0)
    if tables.counts and kind != NUMBER:
        shown = ", ".join(
            f"{n!r} {count:,}" for n, count in tables.counts.most_common(_SHOWN_LABELS)
        )
        more = ", ..." * (len(tables.counts) > _SHOWN_LABELS)
        say(f"The table has {len(tables.counts):,} labels: {shown}{more}")
    if tables.counts and unlabelled:
        warn(f"{unlabelled:,} rows have no label. They can be predicted, but not trained on.")
    for doubt in tables.doubts():
        warn(doubt)
