"""`uniter label-curve`."""

import argparse
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, options_from
from uniter.cli.prepare_task import add_prepare_task_flags, run_prepare_task
from uniter.cli.training import add_finetuning_keys, given_keys
from uniter.config.commands import LabelCurveOptions
from uniter.config.finetuning import FinetuningConfig

if TYPE_CHECKING:
    from uniter_data import Vocabulary


def add_label_curve_flags(parser: Parser) -> None:
    parser.flags_of(LabelCurveOptions)
    add_finetuning_keys(parser)


def run_label_curve(args: argparse.Namespace) -> None:
    from uniter.distributed.launch import launched
    from uniter.training.label_curve import label_curve

    job = options_from(args, LabelCurveOptions)
    keys = given_keys(args, {"config", *(key.name for key in fields(job))})
    with launched() as engine:
        label_curve(job, args.config, keys, engine, partial(_prepare, job))


def _prepare(
    job: LabelCurveOptions, config: FinetuningConfig, vocabulary: "Vocabulary | None"
) -> None:
    """Split the table. The same table and fraction always give the same split."""
    from uniter_data import InputError
    from uniter_data.datasets.downstream.prompt_template import kept_columns_of

    if not 0 < job.test_fraction < 1:
        raise InputError(f"--test_fraction is {job.test_fraction}. Make it above 0 and below 1.")
    flags = [config.task, str(job.input), "--overwrite", f"--val_fraction={job.test_fraction}"]
    flags += [f"--output_dir={config.train_txt_db[0]}", f"--val_output_dir={config.test_txt_db}"]
    flags += [f"--img_db={folder}" for folder in config.train_img_db[:1]]
    flags += ["--stratify"] if config.task == "classify" else []
    flags += [f"--tokenizer={config.tokenizer}"] if config.tokenizer else []
    columns = kept_columns_of(config.options.get("prompt") or "")
    flags += [f"--keep_columns={name}" for name in columns]
    parser = Parser(prog="uniter prepare-task")
    add_prepare_task_flags(parser)
    try:
        run_prepare_task(parser.parse_args(flags), vocabulary)
    except InputError as error:
        raise InputError(
            f"{error} For prepare-task's flags, run it first, and pass its databases as "
            "--train_txt_db and --test_txt_db."
        ) from None
