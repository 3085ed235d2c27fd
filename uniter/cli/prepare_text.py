"""`uniter prepare-text`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, natural
from uniter.cli.collector import collector_paused

if TYPE_CHECKING:
    from uniter_data.files.caption_tables import CaptionOptions
    from uniter_data.prepare.skipping import Skipper
    from uniter_data.prepare.text import HeldOut, TextSummary

_NAMED_IMAGES = 20


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", type=Path, help="the captions: a table, a shard or a folder")
    parser.add_argument("more", type=Path, nargs="*", default=[], help="further inputs")
    parser.flag("output_dir", "the new text database", type=Path, required=True)
    parser.flag("tokenizer", "a Hugging Face name or folder", default="bert-base-cased")
    parser.flag("img_db", "match captions to this image database", type=Path)
    parser.flag("images", "keep only the images in this file, one to a line", type=Path)
    parser.flag(
        "split", "keep only these splits, as in train,restval", action="append", default=None
    )
    formats = ["coco", "karpathy", "flickr", "cc", "vg", "table", "csv", "tsv", "jsonl"]
    parser.flag("format", "default: recognised by content", type=str.lower, choices=formats)
    parser.flag("caption_column", "the caption columns, as in a or a,b", action="append")
    parser.key_flags()
    parser.flag("keep_columns", "carry these into the records", nargs="+", action="extend")
    parser.flag("val_fraction", "hold out this share of the images", type=_fraction)
    parser.flag("val_output_dir", "for those (default: the output_dir, with _val)", type=Path)
    parser.flag("seed", "of that choice (default: 0)", type=int, default=0)
    parser.flag("first_row", "of images that go by row number (default: 0)", type=natural)
    parser.flag("empty_rows", "whether they take a row number", choices=["skip", "count"])
    parser.flag("caption_lines", "captions in a .txt: one, or each line", choices=["one", "each"])
    parser.flag("match_by_name", "even an image of another folder or content", action="store_true")
    parser.table_flags()
    parser.writing_flags()


@collector_paused()
def run(args: argparse.Namespace) -> None:
    from uniter.terminal import ProgressBar, say, say_examples, warn
    from uniter_data import Vocabulary
    from uniter_data.doubts import box_doubts, unknown_tokens
    from uniter_data.files.lines import TextFile
    from uniter_data.prepare.caption_formats import open_caption_inputs
    from uniter_data.prepare.skipping import Skipper
    from uniter_data.prepare.text import Selection, prepare_text
    from uniter_data.storage.image_db import open_any_layout

    inputs, options, held_out = [args.file, *args.more], _options(args), _held_out(args)
    source = open_caption_inputs(inputs, options)
    say(f"Reading {args.file} as {source.description}.")
    selection = Selection(
        args.split or (),
        TextFile(args.images) if args.images else None,
        open_any_layout(args.img_db) if args.img_db else None,
        args.match_by_name,
    )
    vocabulary, skipper = Vocabulary.load(args.tokenizer), Skipper(warn, args.strict)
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
            options.keep_columns,
        )
    doubts = unknown_tokens(args.file, summary.unknown_tokens, summary.tokens, vocabulary.name)
    for doubt in doubts + (box_doubts(selection.img_db) if selection.img_db else []):
        warn(doubt)
    _say_left_out(args, summary, skipper)
    captions, images = summary.captions - summary.held_out[0], summary.images - summary.held_out[1]
    say(f"Wrote {captions:,} captions of {images:,} images to {args.output_dir}.")
    if held_out:
        captions, images = summary.held_out
        say(f"Wrote {captions:,} captions of {images:,} images to {held_out.output_dir}.")
    say_examples(summary.pairs)


def _options(args: argparse.Namespace) -> "CaptionOptions":
    from uniter_data.files.caption_tables import CaptionOptions

    names = "format image_column delimiter encoding skip_lines sheet first_row empty_rows"
    kept = (name.strip() for names in args.keep_columns or () for name in names.split(","))
    return CaptionOptions(
        **{name: getattr(args, name) for name in names.split()},
        caption_columns=args.caption_column or (),
        keep_columns=list(filter(None, kept)),
        caption_lines=args.caption_lines,
        key_by_content=args.key_by_content,
    )


def _held_out(args: argparse.Namespace) -> "HeldOut | None":
    from uniter_data import InputError
    from uniter_data.prepare.text import HeldOut

    if args.val_fraction is None:
        if args.val_output_dir:
            raise InputError("--val_output_dir needs --val_fraction. Pass both, or neither.")
        return None
    beside = Path(f"{args.output_dir}_val")
    return HeldOut(args.val_output_dir or beside, args.val_fraction, args.seed)


def _say_left_out(args: argparse.Namespace, summary: "TextSummary", skipper: "Skipper") -> None:
    from uniter.terminal import say, warn

    if absent := summary.without_image:
        names = ", ".join(list(absent)[:_NAMED_IMAGES])
        more = f" and {len(absent) - _NAMED_IMAGES:,} more" if len(absent) > _NAMED_IMAGES else ""
        warn(f"{absent.total():,} captions are left out, as {args.img_db} lacks {names}{more}.")
    if summary.namesake:
        warn(summary.namesake)
    if summary.unused_listed:
        warn(f"{summary.unused_listed:,} lines of {args.images} name no image with a caption.")
    if summary.unselected:
        say(f"{summary.unselected:,} captions are outside the selection.")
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
