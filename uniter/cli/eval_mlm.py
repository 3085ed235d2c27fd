"""`uniter eval-mlm`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser, region_options


def add_arguments(parser: Parser) -> None:
    parser.checkpoint_flags()
    parser.flag("txt_db", "the text database", type=Path, required=True)
    parser.flag("img_db", "the image database; without it, only blind", type=Path)
    parser.flag("output_dir", "where the results go", type=Path, required=True)
    parser.flag("blind_checkpoint", "a model trained on text alone, as the control")
    parser.flag("image_dir", "the photographs, to show in the report", type=Path)
    parser.flag("no_shuffled", "leave out the shuffled condition", action="store_true")
    parser.evaluation_flags()
    parser.region_flags()


def run(args: argparse.Namespace) -> None:
    from uniter.engines.launch import launched
    from uniter.evaluation.conditions import MlmJob
    from uniter.evaluation.mlm import evaluate_mlm

    job = MlmJob(
        checkpoint=args.checkpoint,
        txt_db=args.txt_db,
        output_dir=args.output_dir,
        img_db=args.img_db,
        model_config=args.model_config,
        blind_checkpoint=args.blind_checkpoint,
        image_dir=args.image_dir,
        shuffled=not args.no_shuffled,
        batch_size=args.batch_size,
        precision=args.precision,
        n_workers=args.n_workers,
        region_options=region_options(args),
    )
    with launched() as engine:
        evaluate_mlm(job, engine)
