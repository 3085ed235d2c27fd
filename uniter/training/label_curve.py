"""`label-curve`: fine-tuning on shares of the labels, from a checkpoint and without it."""

import gc
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from uniter.checkpoints.checksums import file_digest
from uniter.checkpoints.folder import RECORD
from uniter.checkpoints.locate import read_checkpoint
from uniter.config.commands import LabelCurveOptions
from uniter.config.files import ConfigSource, read_config_values
from uniter.config.finetuning import FinetuningConfig
from uniter.distributed.base import Engine
from uniter.errors import RunStopped
from uniter.outputs import save_json
from uniter.reports.comparison.report import compare
from uniter.terminal import say
from uniter.training.finetune import check_test, read_finetuning_config, train_and_test
from uniter.training.initial import model_config_of
from uniter_data import InputError, Vocabulary
from uniter_data.storage.json_files import read_json_map

_OWN_KEYS = {"seed": "--seeds", "train_fraction": "--fractions"}
_INPUTS, _SIZE, _DATA = "inputs.json", "scratch_model.json", "data"  # in the curve's folder
_DATA_KEYS = ("train_txt_db", "test_txt_db", "train_datasets")
# Prepares the table as a config's training and test databases, for a model with that vocabulary.
Prepare = Callable[[FinetuningConfig, Vocabulary | None], None]


def label_curve(
    job: LabelCurveOptions,
    source: ConfigSource,
    flags: Mapping[str, Any],
    engine: Engine,
    prepare: Prepare,
) -> None:
    """Each run resumes or is finished already, so the same command goes on where it stopped."""
    with engine.together():
        keys = _shared_keys(job, source, flags)
        config = read_finetuning_config(source, keys)
        folder = Path(config.output_dir)
        starts = _starts(job, config)
        configs = [
            read_finetuning_config(
                source,
                keys
                | start
                | {"seed": seed, "train_fraction": fraction}
                | {"output_dir": str(folder / f"{name}-{fraction:g}-seed{seed}")},
            )
            for fraction, seed, (name, start) in product(
                sorted(set(job.fractions)), dict.fromkeys(job.seeds), starts.items()
            )
        ]
    engine.on_main(lambda: _write_inputs(job, config, prepare))
    for number, each in enumerate(configs, 1):
        if engine.is_main:
            say(f"Run {number} of {len(configs)}: {each.output_dir}")
        if not train_and_test(each, engine, None).is_finished:
            raise RunStopped("The label curve is stopped. Run the same command to continue.")
        gc.collect()  # or several runs' models would be held at once
    engine.on_main(lambda: compare([Path(c.output_dir) for c in configs], folder / "compared"))


def _shared_keys(
    job: LabelCurveOptions, source: ConfigSource, flags: Mapping[str, Any]
) -> dict[str, Any]:
    for key in _OWN_KEYS.keys() & flags.keys():
        raise InputError(f"label-curve varies {key} itself. Pass {_OWN_KEYS[key]} in its place.")
    given, keys = read_config_values(source) | dict(flags), dict(flags)
    for key in ("checkpoint", "output_dir"):
        if not given.get(key):
            raise InputError(f"label-curve needs --{key}. Pass it.")
    if "task" not in given:
        keys["task"] = "classify"
    if job.input is None:
        if not given.get("test_txt_db"):
            raise InputError("Pass a table as --input, or --train_txt_db and --test_txt_db.")
        return keys
    if named := [key for key in _DATA_KEYS if given.get(key)]:
        raise InputError(f"--input takes the place of {named[0]}. Pass only one of them.")
    data = Path(given["output_dir"]) / _DATA
    return keys | {"train_txt_db": str(data / "train"), "test_txt_db": str(data / "test")}


def _starts(job: LabelCurveOptions, config: FinetuningConfig) -> dict[str, dict[str, Any]]:
    if job.baseline:
        return {"pretrained": {}, "baseline": {"checkpoint": job.baseline}}
    scratch = {"checkpoint": None, "model_config": str(Path(config.output_dir) / _SIZE)}
    # Random weights must all be trained.
    return {"pretrained": {}, "scratch": scratch | {"freeze": [], "lora_rank": None}}


def _write_inputs(job: LabelCurveOptions, config: FinetuningConfig, prepare: Prepare) -> None:
    """A curve's runs begin one after another, so each alone cannot tell that an input changed."""
    folder, start = Path(config.output_dir), read_checkpoint(str(config.checkpoint))
    inputs = {
        "--checkpoint": start.digest(),
        "--baseline": job.baseline and read_checkpoint(job.baseline).digest(),
        "--input": job.input and job.input.is_file() and file_digest(job.input),
        "--test_fraction": job.input and job.test_fraction,
    }
    earlier = read_json_map(folder / _INPUTS) if (folder / _INPUTS).is_file() else {}
    if earlier.keys() != inputs.keys():
        for name in (_INPUTS, _SIZE, *([_DATA] if job.input else [])):
            if (folder / name).exists():
                raise InputError(
                    f"{folder / name} is not from label-curve, so it is kept. Name another "
                    "--output_dir."
                )
    elif earlier != inputs and any(folder.glob(f"*-seed*/{RECORD}")):
        flag = next(flag for flag in inputs if inputs[flag] != earlier[flag])
        raise InputError(
            f"The curve in {folder} began with another {flag}. Pass what it began with, or name "
            "another --output_dir."
        )
    size = model_config_of(config, start).to_dict()
    if job.input:
        prepare(config, start.description.vocabulary)
    check_test(config)
    folder.mkdir(parents=True, exist_ok=True)
    save_json(folder / _INPUTS, inputs)
    if not job.baseline:
        save_json(folder / _SIZE, size)
