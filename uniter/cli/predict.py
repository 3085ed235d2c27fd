"""`uniter predict`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser, evaluation_options


def add_arguments(parser: Parser) -> None:
    parser.checkpoint_flags()
    parser.flag("txt_db", "the text database, with labels or without", type=Path, required=True)
    parser.flag("img_db", 'the image database; for vcr, "annotated;detected"', type=Path)
    parser.flag(
        "task", "where the checkpoint has several; retrieval also works zero-shot", type=str.lower
    )
    parser.flag("plugins", "Python files that define its task", nargs="+", type=Path)
    formats = ["jsonl", "csv"]
    parser.flag(
        "format", "csv is written as well", type=str.lower, choices=formats, default="jsonl"
    )
    parser.flag("answers", "vqa: ans2label.json, if the checkpoint lacks it", type=Path)
    parser.flag("save_logits", "vqa: write logits.npz too", action="store_true", default=None)
    truths = ["true", "false"]
    parser.flag("use_img_type", "nlvr2: as a .pt file was trained", type=str.lower, choices=truths)
    parser.flag("image_dir", "the report's photographs, if not where they were read", type=Path)
    parser.evaluation_flags()


def run(args: argparse.Namespace) -> None:
    from uniter.engines.launch import launched
    from uniter.evaluation.prediction import PredictionJob, predict

    options = {
        "answers": args.answers,
        "save_logits": args.save_logits,
        "use_img_type": args.use_img_type and args.use_img_type == "true",
    }
    job = PredictionJob(
        options={name: value for name, value in options.items() if value is not None},
        task=args.task,
        plugins=args.plugins or (),
        writes_csv=args.format == "csv",
        image_dir=args.image_dir,
        **evaluation_options(args),
    )
    with launched() as engine:
        predict(job, engine)
