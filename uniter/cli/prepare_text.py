"""`uniter prepare-text`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser
from uniter.cli.collector import collector_paused

_NAMED_IMAGES = 20


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", type=Path, help="the captions")
    parser.flag("output_dir", "the new text database", type=Path, required=True)
    parser.flag("tokenizer", "a Hugging Face name or folder", default="bert-base-cased")
    parser.flag("img_db", "match captions to this image database", type=Path)
    parser.flag("images", "keep only the images in this file, one to a line", type=Path)
    parser.flag(
        "split", "keep only these splits, as in train,restval", action="append", default=None
    )
    formats = ["coco", "karpathy", "flickr", "cc", "vg", "table", "csv", "tsv", "jsonl"]
    parser.flag("format", "default: recognised by content", type=str.lower, choices=formats)
    parser.flag("image_column", "the table's image column")
    parser.flag("caption_column", "the table's caption column")
    parser.table_flags()
    parser.writing_flags()


@collector_paused()
def run(args: argparse.Namespace) -> None:
    from uniter.terminal import ProgressBar, say, warn
    from uniter_data import Vocabulary
    from uniter_data.files.lines import TextFile
    from uniter_data.prepare.caption_formats import open_captions
    from uniter_data.prepare.skipping import Skipper
    from uniter_data.prepare.text import Selection, prepare_text
    from uniter_data.storage.image_db import open_any_layout

    file = TextFile(args.file, args.encoding)
    source = open_captions(
        file, args.format, args.image_column, args.caption_column, args.delimiter
    )
    say(f"Reading {file} as {source.description}.")
    selection = Selection(
        args.split or (),
        TextFile(args.images) if args.images else None,
        open_any_layout(args.img_db) if args.img_db else None,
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
            inputs=[args.file, args.images],
        )
    if absent := summary.without_image:
        names = ", ".join(list(absent)[:_NAMED_IMAGES])
        more = f" and {len(absent) - _NAMED_IMAGES:,} more" if len(absent) > _NAMED_IMAGES else ""
        warn(f"{absent.total():,} captions are left out, as {args.img_db} lacks {names}{more}.")
    if summary.unused_listed:
        warn(f"{summary.unused_listed:,} lines of {args.images} name no image with a caption.")
    if summary.unselected:
        say(f"{summary.unselected:,} captions are outside the selection.")
    if skipper.count:
        say(f"Broken rows left out: {skipper.count:,}.")
    say(f"Wrote {summary.captions:,} captions of {summary.images:,} images to {args.output_dir}.")
