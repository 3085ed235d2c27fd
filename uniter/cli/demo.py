"""`uniter demo`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.flag("output_dir", "a new folder", type=Path, default=Path("runs/demo"))


def run(args: argparse.Namespace) -> None:
    from uniter.demo.run import run_demo

    run_demo(args.output_dir)
