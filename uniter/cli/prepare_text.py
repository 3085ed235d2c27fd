"""`uniter prepare-text`, and what `prepare-task` shares with it: flags, and the final account."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, options_from, positive
from uniter.cli.collector import collector_paused
from uniter.cli.reading import add_reader_flags, read_options

if TYPE_CHECKING:
    from uniter_data import Vocabulary
    from uniter_data.prepare.entries import EntrySource, InputFiles
    from uniter_data.prepare.selection import LeftOut
    from uniter_data.prepare.text import TextJob, TextSummary
    from uniter_data.readers.skipping import Skipper

_NAMED_IMAGES = 20


def add_prepare_text_flags(parser: Parser) -> None:
    help = "the captions: tables, shards, folders or text databases"
    parser.add_argument("files", type=Path, nargs="+", help=help)
    add_database_flags(parser, can_append=True)
    parser.flag("dedupe", "keep one of each pair of caption and image", action="store_true")
    parser.flag("max_images_per_caption", "drop a caption that stands on more", type=positive)
    add_reader_flags(parser, "text", "image", "group")


@collector_paused()
def run_prepare_text(args: argparse.Namespace) -> None:
    from uniter_data import Vocabulary
    from uniter_data.prepare import recorded_settings
    from uniter_data.prepare.captions import CaptionFiles, has_own_ids
    from uniter_data.tokenization import DEFAULT_TOKENIZER

    files = input_files(args)
    vocabulary = Vocabulary.load(args.tokenizer) if args.tokenizer else None
    if args.append:
        txt_db = recorded_settings.open_for_appending(args.output_dir, args.overwrite)
        job = recorded_settings.with_recorded_text_settings(
            text_job(args, files, vocabulary or txt_db.vocabulary),
            txt_db,
            args.seed,
            args.val_output_dir,
        )
        captions = CaptionFiles(replace(files, keep_columns=job.keep_columns))
        source = captions.open(job.vocabulary, may_keep_ids=has_own_ids(txt_db))
    else:
        captions = CaptionFiles(files)
        vocabulary = (
            vocabulary or captions.stored_vocabulary() or Vocabulary.load(DEFAULT_TOKENIZER)
        )
        job, source = text_job(args, files, vocabulary), captions.open(vocabulary)
    write_databases(args, source, job)


def add_database_flags(parser: Parser, can_append: bool) -> None:
    parser.flag("output_dir", "the new text database", type=Path, required=True)
    parser.flag("tokenizer", "a Hugging Face name, folder or file (default: bert-base-cased)")
    parser.flag("img_db", "match the rows to this image database", type=Path)
    parser.flag("images", "keep only the images in this file, one to a line", type=Path)
    parser.flag("split", "keep only these splits, as in train,restval; or all", action="append")
    parser.flag("match_by_name", "even an image of another folder or content", action="store_true")
    parser.flag("allow_unknown_tokens", "even where they are most of the text", action="store_true")
    parser.flag("keep_columns", "carry these into the records", nargs="+", action="extend")
    parser.flag("val_fraction", "hold out this share of the images", type=_fraction)
    parser.flag("val_output_dir", "for those (default: the output_dir, with _val)", type=Path)
    parser.flag("seed", "of that choice (default: 0)", type=int)
    parser.writing_flags(can_append)


def input_files(args: argparse.Namespace) -> "InputFiles":
    from uniter_data.prepare.entries import InputFiles
    from uniter_data.storage.image_db import open_any_layout
    from uniter_data.storage.joined_images import image_folders

    img_dbs = list(map(open_any_layout, image_folders(args.img_db or "")))
    names = (name.strip() for names in args.keep_columns or () for name in names.split(","))
    return InputFiles(args.files, read_options(args), img_dbs, list(filter(None, names)))


def text_job(args: argparse.Namespace, files: "InputFiles", vocabulary: "Vocabulary") -> "TextJob":
    from uniter_data import InputError
    from uniter_data.prepare.held_out import HeldOut
    from uniter_data.prepare.selection import Selection
    from uniter_data.prepare.text import TextJob
    from uniter_data.readers.lines import TextFile

    held_out, stratify = None, getattr(args, "stratify", False)
    if args.val_fraction is not None:
        folder = args.val_output_dir or Path(f"{args.output_dir}_val")
        held_out = HeldOut(
            folder, args.val_fraction, args.seed or 0, stratify, bool(args.group_column)
        )
    else:
        flags = ["stratify", "group_column"]
        if not getattr(args, "append", False):
            flags.append("val_output_dir")
        for flag in filter(vars(args).get, flags):
            raise InputError(f"--{flag} needs --val_fraction. Pass both, or neither.")
    selection = Selection(
        args.split or (),
        TextFile(args.images) if args.images else None,
        next(iter(files.img_dbs), None),
        args.match_by_name,
        [path for path in files.paths if path.is_dir()],
    )
    return options_from(
        args,
        TextJob,
        vocabulary=vocabulary,
        selection=selection,
        held_out=held_out,
        keep_columns=files.keep_columns,
        inputs=[*files.paths, args.images, getattr(args, "answers", None)],
    )


def write_databases(
    args: argparse.Namespace, source: "EntrySource", job: "TextJob"
) -> "TextSummary":
    from uniter.terminal import ProgressBar, say, say_examples, warn
    from uniter_data.fit import unknown_tokens
    from uniter_data.prepare.text import prepare_text
    from uniter_data.readers.skipping import Skipper

    say(f"Reading {args.files[0]} as {source.description}.")
    skipper, tokenizer = Skipper(warn, args.strict), job.vocabulary.name
    with ProgressBar("tokenizing", None) as bar:
        summary = prepare_text(source, job, skipper, bar.advance)
    for warning in unknown_tokens(args.files[0], summary.unknown_tokens, summary.tokens, tokenizer):
        warn(warning)
    _say_left_out(args, summary.left_out, skipper, source.noun)
    say(skipper.account(sum(written.rows for written in summary.written)))
    for folder, written in zip(job.folders, summary.written):
        count = f"{written.rows:,} {source.noun} of {len(written.keys):,} images"
        say(f"{'Added' if job.append else 'Wrote'} {count} to {folder}.")
    say_examples(
        (
            entry.where,
            ", ".join(keys) or "no image",
            (f"[{entry.shown_label}] " if entry.shown_label else "")
            + (entry.text or (f"({len(ids)} tokens)" if ids else "(no text)")),
        )
        for entry, keys, ids in summary.samples
    )
    return summary


def _say_left_out(
    args: argparse.Namespace, left_out: "LeftOut", skipper: "Skipper", noun: str
) -> None:
    from uniter.terminal import say, warn
    from uniter_data.prepare.selection import UNSELECTED

    if absent := left_out.without_image:
        names = ", ".join(list(absent)[:_NAMED_IMAGES])
        more = f" and {len(absent) - _NAMED_IMAGES:,} more" if len(absent) > _NAMED_IMAGES else ""
        warn(f"{absent.total():,} {noun} are left out, as {args.img_db} lacks {names}{more}.")
    if left_out.namesake:
        warn(left_out.namesake)
    if left_out.unused_listed:
        warn(f"{left_out.unused_listed:,} lines of {args.images} name no image with a caption.")
    if unselected := skipper.left_out[UNSELECTED]:
        say(f"{unselected:,} {noun} are outside the selection.")
    if skipper.count:
        say(f"Broken rows left out: {skipper.count:,}.")


def _fraction(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number between 0 and 1, such as 0.1")
