"""`uniter prepare-task`."""

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, options_from, positive
from uniter.cli.collector import collector_paused
from uniter.cli.prepare_text import add_database_flags, input_files, text_job, write_databases
from uniter.cli.reading import add_reader_flags

if TYPE_CHECKING:
    from uniter_data import Vocabulary
    from uniter_data.prepare.text import Written

_SHOWN_LABELS = 20
_LABEL_FLAGS = "multi_label single_label regression label_separator decimal_comma similar_labels"
_COLUMN_FLAGS = "id_column image_column text_column label_column group_column stratify"
# The flags that only some tasks read.
_OWN_FLAGS = {
    "classify": f"{_COLUMN_FLAGS} {_LABEL_FLAGS}",
    "vqa": f"{_COLUMN_FLAGS} answers min_count image_prefix",
    "ve": _COLUMN_FLAGS,
    "nlvr2": _COLUMN_FLAGS,
    "retrieval": "image_column text_column group_column",
    "referring": "id_column text_column",
    "vcr": "id_column image_column group_column",
}


def add_prepare_task_flags(parser: Parser) -> None:
    parser.add_argument("task", type=str.lower, choices=list(_OWN_FLAGS), help="what it is for")
    parser.add_argument("files", type=Path, nargs="+", help="tables, or the task's published files")
    parser.flag("multi_label", "a row may have several labels, or none", action="store_true")
    parser.flag("single_label", "even if labels look like lists or amounts", action="store_true")
    parser.flag("label_separator", "between a row's labels (default: any of , ; |)")
    parser.flag("similar_labels", "such as Yes and yes, or 1 and 1.0", choices=["merge", "keep"])
    parser.flag("regression", "the label is a number to predict", action="store_true")
    parser.flag("decimal_comma", "such a number is written as 1,5", action="store_true")
    parser.flag("answers", "vqa: ans2label.json (default: made from the annotations)", type=Path)
    parser.flag(
        "min_count", "vqa: times an answer is chosen to be listed (default: 9)", type=positive
    )
    parser.flag("image_prefix", "vqa: of UNITER's image keys, as in coco_val2014 or vg")
    add_database_flags(parser, can_append=False)
    parser.flag(
        "stratify", "with --val_fraction: keep each class on both sides", action="store_true"
    )
    add_reader_flags(parser, "id", "text", "image", "label", "group")


@collector_paused()
def run_prepare_task(args: argparse.Namespace, vocabulary: "Vocabulary | None" = None) -> None:
    """`vocabulary` is used unless the flags name a tokenizer."""
    from uniter_data import InputError, Vocabulary
    from uniter_data.prepare.task_files import TaskOptions, open_task_files
    from uniter_data.tokenization import DEFAULT_TOKENIZER

    for flag in set(" ".join(_OWN_FLAGS.values()).split()) - set(_OWN_FLAGS[args.task].split()):
        if getattr(args, flag):
            raise InputError(f"The task {args.task} takes no --{flag}. Leave it out.")
    files = input_files(args)
    if len(files.img_dbs) > (2 if args.task == "vcr" else 1):
        raise InputError(
            f"--img_db names {len(files.img_dbs)} folders. Only vcr takes two, as a;b."
        )
    if args.tokenizer or vocabulary is None:
        vocabulary = Vocabulary.load(args.tokenizer or DEFAULT_TOKENIZER)
    job = text_job(args, files, vocabulary)
    source = open_task_files(args.task, files, vocabulary, options_from(args, TaskOptions))
    summary = write_databases(args, source, job)
    if args.task == "classify":
        _say_labels(summary.written, args.stratify)


def _say_labels(written: "list[Written]", is_stratified: bool) -> None:
    from uniter.terminal import say, warn

    counts = sum((each.classes for each in written), Counter[str]())
    if counts:
        shown = ", ".join(
            f"{name!r} {count:,}" for name, count in counts.most_common(_SHOWN_LABELS)
        )
        more = ", ..." if len(counts) > _SHOWN_LABELS else ""
        say(f"The table has {len(counts):,} labels: {shown}{more}")
    unlabelled = sum(each.unlabelled for each in written)
    if 0 < unlabelled < sum(each.rows for each in written):
        warn(f"{unlabelled:,} rows have no label. They can be predicted, but not trained on.")
    for side, each in zip(("training", "validation"), written if len(written) > 1 else ()):
        if absent := sorted(counts.keys() - each.classes.keys()):
            named = ", ".join(map(repr, absent[:_SHOWN_LABELS]))
            why = "Too few images or groups have them." if is_stratified else "Try --stratify."
            warn(f"The {side} side lacks {len(absent):,} labels: {named}. {why}")
