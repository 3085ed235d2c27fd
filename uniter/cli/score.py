"""`uniter score`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser
from uniter.cli.loading import add_model_flags, load_model


def add_arguments(parser: Parser) -> None:
    parser.flag(
        "input",
        "a table of text or of caption and foil, maybe with image",
        type=Path,
        required=True,
    )
    parser.flag("output", "a JSON Lines file", type=Path, required=True)
    parser.flag("method", "what to mask", choices=["token", "word-l2r"], default="token")
    parser.flag("image_dir", "where the photographs are (default: beside the input)", type=Path)
    parser.flag("text_column", "the table's text column")
    parser.flag("image_column", "the table's image column")
    parser.table_flags()
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from uniter.inference.score_file import check_output, open_sentences, score_file
    from uniter.terminal import say
    from uniter_data import InputError
    from uniter_data.files.lines import TextFile

    check_output(args.output, args.input, args.checkpoint, args.model_config)
    file = TextFile(args.input, args.encoding, args.skip_lines, args.sheet)
    table = open_sentences(file, args.text_column, args.image_column, args.delimiter)
    if (args.img_db or args.image_dir) and "image" not in table.names:
        raise InputError(
            f"{file} has no image column among {', '.join(map(repr, table.header[:12]))}, so "
            f"--{'img_db' if args.img_db else 'image_dir'} would be unused. Choose one with "
            "--image_column, or leave that flag out to score blind."
        )
    say(f"Reading {file} as {table}.")
    runner = load_model(args, "image" in table.names).runner
    runner.images.folders = [args.image_dir or args.input.parent]
    score_file(runner, table, args.output, args.method)
