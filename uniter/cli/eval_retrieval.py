"""`uniter eval-retrieval`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser, evaluation_options, positive


def add_arguments(parser: Parser) -> None:
    parser.checkpoint_flags()
    parser.flag("txt_db", "the text database", type=Path, required=True)
    parser.flag("img_db", "the image database", type=Path, required=True)
    parser.flag("max_images", "use the first N images", "limit", type=positive, default=1000)
    parser.evaluation_flags()


def run(args: argparse.Namespace) -> None:
    from uniter.engines.launch import launched
    from uniter.evaluation.retrieval import RetrievalJob, evaluate_retrieval

    job = RetrievalJob(max_images=args.max_images, **evaluation_options(args))
    with launched() as engine:
        evaluate_retrieval(job, engine)
