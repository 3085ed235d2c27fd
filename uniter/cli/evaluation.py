"""`uniter eval-mlm`, `ablate`, `eval-retrieval`, `predict` and `compare`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser, options_from
from uniter.cli.reading import add_reader_flags, read_options
from uniter.config.commands import (
    AblationOptions,
    MlmSeriesOptions,
    PredictionOptions,
    RetrievalOptions,
)


def add_eval_mlm_flags(parser: Parser) -> None:
    parser.flags_of(MlmSeriesOptions)


def run_eval_mlm(args: argparse.Namespace) -> None:
    from uniter.distributed.launch import launched
    from uniter.evaluation.series import evaluate_series

    with launched() as engine:
        evaluate_series(options_from(args, MlmSeriesOptions), engine)


def add_ablate_flags(parser: Parser) -> None:
    parser.flags_of(AblationOptions)
    add_reader_flags(parser, "image", "text", "phrase", "boxes")


def run_ablate(args: argparse.Namespace) -> None:
    from uniter.distributed.launch import launched
    from uniter.evaluation.ablation.run import ablate

    with launched() as engine:
        ablate(options_from(args, AblationOptions), read_options(args), engine)


def add_eval_retrieval_flags(parser: Parser) -> None:
    parser.flags_of(RetrievalOptions)


def run_eval_retrieval(args: argparse.Namespace) -> None:
    from uniter.distributed.launch import launched
    from uniter.evaluation.retrieval import evaluate_retrieval

    with launched() as engine:
        evaluate_retrieval(options_from(args, RetrievalOptions), engine)


def add_predict_flags(parser: Parser) -> None:
    parser.flags_of(PredictionOptions)
    add_reader_flags(parser, "id", "text", "image", "label", format_flag="input_format")


def run_predict(args: argparse.Namespace) -> None:
    from uniter.distributed.launch import launched
    from uniter.evaluation.prediction import predict

    with launched() as engine:
        predict(options_from(args, PredictionOptions), engine, read_options(args))


def add_compare_flags(parser: Parser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=Path, help="run folders, or evaluations' folders"
    )
    parser.flag("output_dir", "where the report, tables and plots go", type=Path, required=True)


def run_compare(args: argparse.Namespace) -> None:
    from uniter.reports.comparison.report import compare

    compare(args.runs, args.output_dir)
