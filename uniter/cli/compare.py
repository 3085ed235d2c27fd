"""`uniter compare`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="run folders")
    parser.flag("output_dir", "where report.html and runs.csv go", type=Path, required=True)
    parser.flag("overwrite", "replace files that another command wrote", action="store_true")


def run(args: argparse.Namespace) -> None:
    from uniter.comparison.report import compare

    compare(args.runs, args.output_dir, args.overwrite)
