"""`uniter eval-mlm`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser, evaluation_options


def add_arguments(parser: Parser) -> None:
    parser.checkpoint_flags(several=True)
    parser.flag("txt_db", "the text database", type=Path, required=True)
    parser.flag("img_db", "the image database; without it, only blind", type=Path)
    parser.flag("blind_checkpoint", "controls trained on text alone, one for each seed", nargs="+")
    parser.flag("image_dir", "the photographs, to show in the report", type=Path)
    parser.flag("no_shuffled", "leave out the shuffled condition", action="store_true")
    parser.evaluation_flags()


def run(args: argparse.Namespace) -> None:
    from uniter.engines.launch import launched
    from uniter.evaluation.conditions import MlmJob
    from uniter.evaluation.mlm import evaluate_mlm

    job = MlmJob(
        blind_checkpoint=args.blind_checkpoint,
        image_dir=args.image_dir,
        shuffled=not args.no_shuffled,
        **evaluation_options(args),
    )
    with launched() as engine:
        evaluate_mlm(job, engine)
