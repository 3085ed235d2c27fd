"""The flags of the commands that call a trained model."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, positive, region_options

if TYPE_CHECKING:
    from uniter.inference.model import Model


def add_model_flags(parser: Parser) -> None:
    parser.checkpoint_flags()
    parser.flag("tokenizer", "for a .pt file (default: bert-base-cased)")
    parser.flag("img_db", "an image database, so that images can be named by key", type=Path)
    parser.flag("batch_size", "tokens in a batch", type=positive, default=10240)
    parser.region_flags()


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
