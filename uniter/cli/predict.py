"""`uniter predict`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser, evaluation_options


def add_arguments(parser: Parser) -> None:
    parser.checkpoint_flags()
    parser.flag("txt_db", "the text database, with labels or without", type=Path, required=True)
    parser.flag("img_db", "the image database", type=Path)
    parser.flag("task", "where the checkpoint has several", type=str.lower)
    parser.flag("plugins", "Python files that define its task", nargs="+", type=Path)
    formats = ["jsonl", "csv"]
    parser.flag(
        "format", "csv is written as well", type=str.lower, choices=formats, default="jsonl"
    )
    parser.flag("image_dir", "the report's photographs, if not where they were read", type=Path)
    parser.evaluation_flags()


def run(args: argparse.Namespace) -> None:
    from uniter.engines.launch import launched
    from uniter.evaluation.prediction import PredictionJob, predict

    job = PredictionJob(
        task=args.task,
        plugins=args.plugins or (),
        writes_csv=args.format == "csv",
        image_dir=args.image_dir,
        **evaluation_options(args),
    )
    with launched() as engine:
        predict(job, engine)
