"""The flags of the commands that call a trained model."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, positive, region_options

if TYPE_CHECKING:
    from uniter.inference.model import Model
    from uniter_data.files.tables import Table


def add_model_flags(parser: Parser) -> None:
    parser.checkpoint_flags()
    parser.flag("tokenizer", "for a .pt file (default: bert-base-cased)")
    parser.flag("img_db", "an image database, so that images can be named by key", type=Path)
    parser.flag("batch_size", "tokens in a batch", type=positive, default=10240)
    parser.region_flags()


def add_sentence_flags(parser: Parser) -> None:
    parser.flag("image_dir", "where the photographs are (default: beside the input)", type=Path)
    parser.flag("text_column", "the table's text column")
    parser.flag("image_column", "the table's image column")
    parser.table_flags()


def open_table(args: argparse.Namespace, opener: Callable[..., "Table"]) -> "Table":
    from uniter.terminal import say
    from uniter_data import InputError
    from uniter_data.files.lines import TextFile

    file = TextFile(args.input, args.encoding, args.skip_lines, args.sheet)
    table = opener(file, args.text_column, args.image_column, args.delimiter)
    if (args.img_db or args.image_dir) and "image" not in table.names:
        raise InputError(
            f"{file} has no image column among {', '.join(map(repr, table.header[:12]))}, so "
            f"--{'img_db' if args.img_db else 'image_dir'} would be unused. Choose one with "
            "--image_column, or leave that flag out to go without images."
        )
    say(f"Reading {file} as {table}.")
    return table


def load_model(args: argparse.Namespace, has_images: bool) -> "Model":
    from uniter.inference.model import load
    from uniter.terminal import warn

    model = load(
        args.checkpoint,
        args.model_config,
        args.tokenizer,
        args.img_db,
        batch_size=args.batch_size,
        region_options=region_options(args),
    )
    if has_images and not model.runner.restored.sees_regions:
        warn(f"{args.checkpoint} was trained on text alone, and ignores images.")
    return model
