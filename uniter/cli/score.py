"""`uniter score`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser
from uniter.cli.loading import add_model_flags, add_sentence_flags, load_model, open_table


def add_arguments(parser: Parser) -> None:
    parser.flag(
        "input",
        "a table of text or of caption and foil, maybe with image",
        type=Path,
        required=True,
    )
    parser.flag("output", "a JSON Lines file", type=Path, required=True)
    parser.flag("method", "what to mask", choices=["token", "word-l2r"], default="token")
    add_sentence_flags(parser)
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from uniter.inference.score_file import check_output, open_sentences, score_file

    check_output(args.output, args.input, args.checkpoint, args.model_config)
    table = open_table(args, open_sentences)
    runner = load_model(args, "image" in table.names).runner
    runner.images.folders = [args.image_dir or args.input.parent]
    score_file(runner, table, args.output, args.method)
