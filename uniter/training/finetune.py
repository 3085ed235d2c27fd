"""`finetune`: from its keys to a config of the trainer that `pretrain` is."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from uniter.checkpoints.folder import RECORD
from uniter.config.commands import PredictionOptions
from uniter.config.files import (
    ConfigSource,
    completed,
    given_in,
    merged,
    read_config_values,
    source_name,
    validated,
    with_paths_expanded,
)
from uniter.config.finetuning import DEFAULT_EPOCHS, PLURALS, FinetuningConfig
from uniter.config.schema import DatasetConfig
from uniter.config.task_keys import TaskKeys
from uniter.distributed.base import Engine
from uniter.evaluation.prediction import predict
from uniter.evaluation.thresholds import check_tunable, tune_thresholds
from uniter.plugins import load_plugin
from uniter.tasks import DownstreamTask
from uniter.tasks.registry import registered, task_class
from uniter.terminal import warn
from uniter.training.pretrain import pretrain
from uniter.training.run_folder import TEST
from uniter.training.trainer import Trainer
from uniter_data import InputError
from uniter_data.storage.joined_images import image_folders
from uniter_data.storage.json_files import read_json_map

_DATASET = "data"  # one name for both splits, so that the report draws them together
_WITHOUT_EFFECT = ("mask_dir",)


def load_finetuning_config(source: ConfigSource, overrides: Mapping[str, Any]) -> FinetuningConfig:
    """Read a fine-tuning config, and spell out its datasets."""
    config = read_finetuning_config(source, overrides)
    check_test(config)
    return config


def read_finetuning_config(source: ConfigSource, overrides: Mapping[str, Any]) -> FinetuningConfig:
    """The same, where the data need not exist yet."""
    where = source_name(source)
    in_file = read_config_values(source)
    values = with_paths_expanded(_merged(in_file, overrides), where)
    plugins = values.get("plugins") or []
    for plugin in [plugins] if isinstance(plugins, str) else plugins:
        load_plugin(str(plugin))
    if not isinstance(name := values.get("task"), str):
        raise InputError(
            f"{where} names no task. Pass --task, as in --task classify or --task vqa."
        )
    values = _with_task_keys(values, overrides, name.strip().lower(), where)
    config = validated(values, FinetuningConfig, where)
    _add_datasets(config)
    completed(config, where)
    config.given = given_in(source, in_file, overrides, values)
    return config


def _with_task_keys(
    values: dict[str, Any], flags: Collection[str], name: str, where: str
) -> dict[str, Any]:
    """Move the task's own keys into `options`, and add its defaults."""
    task = task_class(name)
    own = task.options.keys() - {f.name for f in fields(FinetuningConfig)}
    for key in {f.name for f in fields(TaskKeys)} & values.keys() - own:
        tasks = " and ".join(n for n, other in registered().items() if key in other.options)
        raise InputError(f"{where}: {key} is a key of {tasks}, not of {name}. Check --task.")
    if moved := {key: values.pop(key) for key in own if key in values}:
        values["options"] = moved | dict(values.get("options") or {})
        values["options"] |= {key: value for key, value in moved.items() if key in flags}
    return task.finetuning_keys(values)


def _merged(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    layers = ({PLURALS.get(name, name): v for name, v in given.items()} for given in (file, flags))
    values = merged({"num_train_epochs": DEFAULT_EPOCHS}, *layers)
    return {name: value for name, value in values.items() if name not in _WITHOUT_EFFECT}


def _add_datasets(config: FinetuningConfig) -> None:
    config.options = {name: value for name, value in config.options.items() if value is not None}
    options = {"class_weights": config.class_weights, "blind": config.blind or None}
    options = {name: value for name, value in options.items() if value is not None} | config.options
    images = config.train_img_db  # a blind run plans its batches by them
    if not config.train_datasets:
        if not config.train_txt_db:
            raise InputError("There is no training data. Pass --train_txt_db.")
        if not images and not config.blind and task_class(config.task).uses_regions:
            raise InputError("Pass --train_img_db, or --blind to train without images.")
        each = images * len(config.train_txt_db) if len(images) == 1 else images
        config.train_datasets = [
            DatasetConfig(
                name=_DATASET,
                db=config.train_txt_db,
                img=each,
                tasks=[config.task],
                options=options,
            )
        ]
    elif not _began_with_these_options(config):
        for entry in (*config.train_datasets, *config.val_datasets):
            if config.task in entry.tasks:
                entry.options = entry.options | options
    config.val_img_db = None if config.blind else config.val_img_db or next(iter(images), None)
    config.test_img_db = None if config.blind else config.test_img_db or config.val_img_db
    if config.val_txt_db:
        img = [config.val_img_db] if config.val_img_db else []
        config.val_datasets = [
            *config.val_datasets,
            DatasetConfig(
                name=_DATASET, db=[config.val_txt_db], img=img, tasks=[config.task], options=options
            ),
        ]


def _began_with_these_options(config: FinetuningConfig) -> bool:
    """A run goes on as it began, also if the task's keys did not reach its datasets then."""
    if not (record := Path(config.output_dir) / RECORD).is_file():
        return False
    recorded = read_json_map(record).get("config", {}).get("train_datasets", ())
    return [e.get("options", {}) for e in recorded] == [e.options for e in config.train_datasets]


def check_test(config: FinetuningConfig) -> None:
    """Refuse now what would otherwise fail only after the training."""
    tested = [config.test_txt_db, *image_folders(config.test_img_db or "")]
    for path in filter(None, tested if config.test_txt_db else []):
        if not Path(path).is_dir():
            raise InputError(f"The test database {path} is not a folder. Check the path.")
    if config.test_txt_db and not issubclass(task_class(config.task), DownstreamTask):
        raise InputError(f"The task {config.task} predicts nothing. Leave out test_txt_db.")
    if config.tune_thresholds:
        check_tunable(config.val_txt_db)


def finetune(
    config: FinetuningConfig, engine: Engine | None = None, config_file: Path | None = None
) -> Trainer:
    """Train, or continue the run in `output_dir`. Every rank calls this."""
    engine = engine or Engine()
    if not config.val_datasets and engine.is_main:
        warn("Without --val_txt_db there is no best checkpoint, and the run stands for its last.")
    return train_and_test(config, engine, config_file)


def train_and_test(config: FinetuningConfig, engine: Engine, config_file: Path | None) -> Trainer:
    trainer = pretrain(config, engine, config_file)
    if config.tune_thresholds and trainer.is_finished:
        tune_thresholds(_prediction(config, config.val_txt_db, config.val_img_db), engine)
    if config.test_txt_db and trainer.is_finished:
        predict(_prediction(config, config.test_txt_db, config.test_img_db), engine)
    return trainer


def _prediction(
    config: FinetuningConfig, txt_db: str | None, img_db: str | None
) -> PredictionOptions:
    """The job that runs the run's best checkpoint on those databases."""
    counts_examples = "val_batch_size" in task_class(config.task).counts_examples
    return PredictionOptions(
        checkpoint=config.output_dir,
        txt_db=Path(str(txt_db)),
        img_db=Path(img_db) if img_db else None,
        output_dir=Path(config.output_dir) / TEST,
        task=config.task,
        batch_size=PredictionOptions.batch_size if counts_examples else config.val_batch_size,
        n_workers=config.n_workers,
    )
