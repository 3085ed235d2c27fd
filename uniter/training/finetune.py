"""`finetune`: from its keys to a config of the trainer that `pretrain` is."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from uniter.config.files import Source, completed, read_config_values, source_name, validated
from uniter.config.finetuning import DEFAULT_EPOCHS, PLURALS, FinetuningConfig
from uniter.config.schema import DatasetConfig
from uniter.config.task_keys import TaskKeys
from uniter.engines.base import Engine
from uniter.evaluation.prediction import PredictionJob, predict
from uniter.plugins import load_plugin
from uniter.tasks import DownstreamTask
from uniter.tasks.registry import registered, task_class
from uniter.terminal import warn
from uniter.training.data import RunData
from uniter.training.pretrain import pretrain
from uniter.training.trainer import Trainer
from uniter_data import InputError
from uniter_data.batching.plan import plan_batches
from uniter_data.storage.joined_images import image_folders

_DATASET = "data"  # one name for both splits, so that the report draws them together
_LENGTHS = {"num_train_epochs", "num_train_steps"}
_WITHOUT_EFFECT = ("mask_dir",)


def load_finetuning_config(
    source: Source, overrides: Mapping[str, Any], world_size: int = 1
) -> FinetuningConfig:
    """With its datasets spelt out, and its epochs as updates."""
    where = source_name(source)
    values = _merged(read_config_values(source), overrides)
    plugins = values.get("plugins") or []
    for plugin in [plugins] if isinstance(plugins, str) else plugins:
        load_plugin(str(plugin))
    if not isinstance(name := values.get("task"), str):
        raise InputError(
            f"{where} names no task. Pass --task, as in --task classify or --task vqa."
        )
    values = _with_task_keys(values, name.strip().lower(), where)
    config = validated(values, FinetuningConfig, where)
    _add_datasets(config)
    completed(config, where)
    if config.num_train_epochs or "valid_steps" not in values:
        epoch = _updates_in_an_epoch(config, world_size)
        if config.num_train_epochs:
            config.num_train_steps = math.ceil(config.num_train_epochs * epoch)
        if "valid_steps" not in values:
            config.valid_steps = math.ceil(epoch)
            config.save_steps = values.get("save_steps") and config.save_steps
    config.save_steps = config.save_steps or config.valid_steps
    return config


def _with_task_keys(values: dict[str, Any], name: str, where: str) -> dict[str, Any]:
    """The task's own keys move into `options`."""
    task = task_class(name)
    own = task.options.keys() - {f.name for f in fields(FinetuningConfig)}
    for key in {f.name for f in fields(TaskKeys)} & values.keys() - own:
        tasks = " and ".join(n for n, other in registered().items() if key in other.options)
        raise InputError(f"{where}: {key} is a key of {tasks}, not of {name}. Check --task.")
    if moved := {key: values.pop(key) for key in own if key in values}:
        values["options"] = moved | dict(values.get("options") or {})
    return task.finetuning_keys(values)


def _merged(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag outranks the file, also where they give the run's length in different ways."""
    values: dict[str, Any] = {"num_train_epochs": DEFAULT_EPOCHS}
    for given in (file, flags):
        given = {PLURALS.get(name, name): value for name, value in given.items()}
        if lengths := {name: given.pop(name) for name in _LENGTHS if given.get(name) is not None}:
            if len(lengths) > 1:
                raise InputError("Give num_train_epochs or num_train_steps, not both.")
            values = {name: value for name, value in values.items() if name not in _LENGTHS}
        values |= {name: value for name, value in given.items() if name not in _LENGTHS} | lengths
    return {name: value for name, value in values.items() if name not in _WITHOUT_EFFECT}


def _add_datasets(config: FinetuningConfig) -> None:
    options = {"class_weights": config.class_weights, "blind": config.blind or None}
    options = {name: value for name, value in options.items() if value is not None} | config.options
    images = [] if config.blind else config.train_img_db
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
    tested = [config.test_txt_db, *image_folders(config.test_img_db or "")]
    for path in filter(None, tested if config.test_txt_db else []):
        if not Path(path).expanduser().is_dir():
            raise InputError(f"The test database {path} is not a folder. Check the path.")
    if config.test_txt_db and not issubclass(task_class(config.task), DownstreamTask):
        raise InputError(f"The task {config.task} predicts nothing. Leave out test_txt_db.")


def _updates_in_an_epoch(config: FinetuningConfig, world_size: int) -> float:
    """The checkpoint is not read: the run may be resumed after that has gone."""
    data = RunData(replace(config, val_datasets=[]))
    budget = config.train_batch_size
    batches = sum(
        len(plan_batches(p.dataset.sizes(0).clip(max=budget), budget, 0, p.by_count))
        for p in data.train
    )
    return batches / (config.batches_per_update or world_size * config.gradient_accumulation_steps)


def finetune(
    config: FinetuningConfig, engine: Engine | None = None, config_file: Path | None = None
) -> Trainer:
    """Train, or continue the run in `output_dir`. Every rank calls this."""
    engine = engine or Engine()
    if not config.val_datasets and engine.is_main:
        warn("Without --val_txt_db there is no best checkpoint, and the run stands for its last.")
    trainer = pretrain(config, engine, config_file)
    if config.test_txt_db and trainer.is_finished:
        counts_examples = "val_batch_size" in task_class(config.task).counts_examples
        job = PredictionJob(
            checkpoint=trainer.run,
            txt_db=Path(config.test_txt_db).expanduser(),
            img_db=Path(config.test_img_db).expanduser() if config.test_img_db else None,
            output_dir=trainer.run / "test",
            task=config.task,
            batch_size=PredictionJob.batch_size if counts_examples else config.val_batch_size,
            n_workers=config.n_workers,
        )
        predict(job, engine)
    return trainer
