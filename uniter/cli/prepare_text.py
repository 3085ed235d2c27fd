"""`uniter prepare-text`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uniter.cli.arguments import Parser, natural
from uniter.cli.collector import collector_paused

if TYPE_CHECKING:
    from uniter_data import Vocabulary
    from uniter_data.files.captions import CaptionFile
    from uniter_data.prepare.skipping import Skipper
    from uniter_data.prepare.text import HeldOut, TextSummary

_NAMED_IMAGES = 20


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", type=Path, help="the captions: a table, a shard or a folder")
    parser.add_argument("more", type=Path, nargs="*", default=[], help="further inputs")
    formats = ["coco", "karpathy", "flickr", "cc", "vg", "table", "csv", "tsv", "jsonl"]
    parser.flag("format", "default: recognised by content", type=str.lower, choices=formats)
    parser.flag("caption_column", "the caption columns, as in a or a,b", action="append")
    parser.flag("first_row", "of images that go by row number (default: 0)", type=natural)
    parser.flag("empty_rows", "whether they take a row number", choices=["skip", "count"])
    parser.flag("caption_lines", "captions in a .txt: one, or each line", choices=["one", "each"])
    add_database_flags(parser)


def add_database_flags(parser: Parser) -> None:
    """Those of `write_database`, and of any table."""
    parser.flag("output_dir", "the new text database", type=Path, required=True)
    parser.flag("tokenizer", "a Hugging Face name or folder", default="bert-base-cased")
    parser.flag("img_db", "match the rows to this image database", type=Path)
    parser.flag("images", "keep only the images in this file, one to a line", type=Path)
    parser.flag("split", "keep only these splits, as in train,restval", action="append")
    parser.key_flags()
    parser.flag("match_by_name", "even an image of another folder or content", action="store_true")
    parser.flag("keep_columns", "carry these into the records", nargs="+", action="extend")
    parser.flag("val_fraction", "hold out this share of the images", type=_fraction)
    parser.flag("val_output_dir", "for those (default: the output_dir, with _val)", type=Path)
    parser.flag("seed", "of that choice (default: 0)", type=int, default=0)
    parser.table_flags()
    parser.writing_flags()


@collector_paused()
def run(args: argparse.Namespace) -> None:
    from uniter_data.files.caption_tables import CaptionOptions
    from uniter_data.prepare.caption_formats import open_caption_inputs

    names = (
        "format image_column delimiter encoding skip_lines sheet first_row empty_rows "
        "caption_lines key_by_content"
    )
    options = CaptionOptions(
        **{name: getattr(args, name) for name in names.split()},
        caption_columns=args.caption_column or (),
        keep_columns=kept_columns(args),
    )
    inputs = [args.file, *args.more]
    write_database(args, inputs, open_caption_inputs(inputs, options), "captions")


def write_database(
    args: argparse.Namespace,
    inputs: list[Path],
    source: "CaptionFile",
    noun: str,
    meta: dict[str, Any] | None = None,
    vocabulary: "Vocabulary | None" = None,
) -> None:
    from uniter.terminal import ProgressBar, say, say_examples, warn
    from uniter_data import Vocabulary
    from uniter_data.doubts import box_doubts, unknown_tokens
    from uniter_data.files.lines import TextFile
    from uniter_data.prepare.skipping import Skipper
    from uniter_data.prepare.text import Selection, prepare_text
    from uniter_data.storage.image_db import open_any_layout
    from uniter_data.storage.joined_images import image_folders

    held_out = _held_out(args)
    say(f"Reading {inputs[0]} as {source.description}.")
    selection = Selection(
        args.split or (),
        TextFile(args.images) if args.images else None,
        open_any_layout(image_folders(args.img_db)[0]) if args.img_db else None,
        args.match_by_name,
    )
    vocabulary, skipper = vocabulary or Vocabulary.load(args.tokenizer), Skipper(warn, args.strict)
    with ProgressBar("tokenizing", None) as bar:
        summary = prepare_text(
            source,
            args.output_dir,
            vocabulary,
            selection,
            skipper,
            args.overwrite,
            bar.advance,
            [*inputs, args.images],
            held_out,
            kept_columns(args),
            meta,
        )
    doubts = unknown_tokens(inputs[0], summary.unknown_tokens, summary.tokens, vocabulary.name)
    for doubt in doubts + (box_doubts(selection.img_db) if selection.img_db else []):
        warn(doubt)
    _say_left_out(args, summary, skipper, noun)
    captions, images = summary.captions - summary.held_out[0], summary.images - summary.held_out[1]
    say(f"Wrote {captions:,} {noun} of {images:,} images to {args.output_dir}.")
    if held_out:
        captions, images = summary.held_out
        say(f"Wrote {captions:,} {noun} of {images:,} images to {held_out.output_dir}.")
    say_examples(
        (row.where, key, (f"[{label}] " if (label := row.shown_label()) else "") + row.text)
        for row, key in summary.pairs
    )


def kept_columns(args: argparse.Namespace) -> list[str]:
    names = (name.strip() for names in args.keep_columns or () for name in names.split(","))
    return list(filter(None, names))


def _held_out(args: argparse.Namespace) -> "HeldOut | None":
    from uniter_data import InputError
    from uniter_data.prepare.text import HeldOut

    if args.val_fraction is None:
        if args.val_output_dir:
            raise InputError("--val_output_dir needs --val_fraction. Pass both, or neither.")
        return None
    beside = Path(f"{args.output_dir}_val")
    return HeldOut(args.val_output_dir or beside, args.val_fraction, args.seed)


def _say_left_out(
    args: argparse.Namespace, summary: "TextSummary", skipper: "Skipper", noun: str
) -> None:
    from uniter.terminal import say, warn

    if absent := summary.without_image:
        names = ", ".join(list(absent)[:_NAMED_IMAGES])
        more = f" and {len(absent) - _NAMED_IMAGES:,} more" if len(absent) > _NAMED_IMAGES else ""
        warn(f"{absent.total():,} {noun} are left out, as {args.img_db} lacks {names}{more}.")
    if summary.namesake:
        warn(summary.namesake)
    if summary.unused_listed:
        warn(f"{summary.unused_listed:,} lines of {args.images} name no image with a caption.")
    if summary.unselected:
        say(f"{summary.unselected:,} {noun} are outside the selection.")
    if skipper.count:
        say(f"Broken rows left out: {skipper.count:,}.")
    say(skipper.account(summary.captions))


def _fraction(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number between 0 and 1, such as 0.1")
