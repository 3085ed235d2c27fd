"""`uniter prepare-task`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser
from uniter.cli.collector import collector_paused
from uniter.cli.prepare_text import add_database_flags, write_database

_SHOWN_LABELS = 20


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "task", type=str.lower, choices=["classify"], help="what the labels are for"
    )
    parser.add_argument("files", type=Path, nargs="+", help="tables of id, image, text and label")
    for role in ("id", "text", "label"):
        parser.flag(f"{role}_column", f"the table's {role} column")
    parser.flag("multi_label", "a row may have several labels, or none", action="store_true")
    parser.flag("label_separator", "between a row's labels (default: any of , ; |)")
    parser.flag("regression", "the label is a number to predict", action="store_true")
    parser.flag("decimal_comma", "such a number is written as 1,5", action="store_true")
    add_database_flags(parser)


@collector_paused()
def run(args: argparse.Namespace) -> None:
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
