"""`uniter embed`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser
from uniter.cli.loading import add_model_flags, add_sentence_flags, load_model, open_table


def add_arguments(parser: Parser) -> None:
    parser.flag("txt_db", "embed its captions; with --img_db, beside their images", type=Path)
    parser.flag("input", "or a table of text, maybe with id and image", type=Path)
    parser.flag("output_dir", "a new folder", type=Path, required=True)
    kinds = ["pooled", "mean", "words", "regions"]
    parser.flag("vectors", "which to write", nargs="+", choices=kinds, default=["pooled"])
    parser.flag("dtype", "of the files", choices=["float32", "float16"], default="float32")
    parser.flag("overwrite", "replace earlier vectors", action="store_true")
    add_sentence_flags(parser)
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from uniter.inference import embed_files as files
    from uniter.inference.score_file import open_texts
    from uniter.terminal import say, warn
    from uniter_data import InputError

    if (args.txt_db and args.input) or not (args.txt_db or args.input or args.img_db):
        raise InputError("Pass one of: --txt_db; --input; --img_db alone, for its images.")
    table = open_table(args, open_texts) if args.input else None
    has_images = "image" in table.names if table else bool(args.img_db)
    runner = load_model(args, has_images).runner
    if "regions" in args.vectors and not (has_images and runner.restored.sees_regions):
        raise InputError("regions need images, and a model trained with them. Pass --img_db.")
    if "words" in args.vectors and not (args.txt_db or table):
        raise InputError("words need text. Pass --txt_db or --input.")
    if "pooled" in args.vectors and "uniter.pooler" in runner.restored.description.untrained:
        warn("This model's pooler was never trained, as only itm does so. Try --vectors mean.")
    if table:
        runner.images.folders = [args.image_dir or args.input.parent]
        items = files.table_items(runner, table)
    else:
        items = (
            files.caption_items(runner, args.txt_db) if args.txt_db else files.image_items(runner)
        )
    inputs = [args.input, args.txt_db, args.img_db, args.checkpoint]
    counts = files.write_vectors(
        runner, items, args.vectors, args.output_dir, args.dtype, args.overwrite, inputs
    )
    written = ", ".join(f"{kind}.npy ({count:,} vectors)" for kind, count in counts.items())
    say(f"Wrote ids.jsonl, {written} in {args.output_dir}.")
