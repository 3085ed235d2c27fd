"""Reading a training config and the model sizes, from users' files or the shipped ones."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from uniter.config.schema import DatasetConfig, TrainingConfig
from uniter_data.errors import InputError, suggest
from uniter_data.storage.json_files import read_json_map
from uniter_model import UniterConfig

Config = TypeVar("Config", bound=TrainingConfig)
Keys = TypeVar("Keys")
Source = str | os.PathLike[str] | Mapping[str, Any] | None  # a file, a shipped recipe, or keys
SIZES = ("tiny", "tiny-deep", "small", "base", "large")
# UNITER adds these to the hps.json that it saves; they describe a launch, not a recipe.
_LAUNCH_KEYS = ("config", "rank", "n_gpu")


def shipped(name: str) -> Path:
    return Path(str(resources.files("uniter_config"))) / f"{name}.json"


def read_model_config(name: str) -> UniterConfig:
    if name.lower() in SIZES:
        return UniterConfig.from_json_file(shipped(f"uniter-{name.lower()}"))
    if not Path(name).is_file():
        # UNITER's configs point into its own checkout, at files that we ship too.
        if match := re.search(r"(?:^|/)config/(uniter-(?:base|large))\.json$", name):
            return UniterConfig.from_json_file(shipped(match[1]))
        raise InputError(
            f"model_config {name!r} is neither a file nor a size. {suggest(name, SIZES)}"
        )
    return UniterConfig.from_json_file(name)


def read_config_values(source: Source) -> dict[str, Any]:
    if source is None or isinstance(source, Mapping):
        return dict(source or {})
    path, recipe = Path(source).expanduser(), shipped(Path(source).name)
    is_recipe = len(path.parts) == 1 and recipe.is_file() and not path.is_file()
    return read_json_map(recipe if is_recipe else path, is_typed=True)


def source_name(source: Source) -> str:
    return "The config" if isinstance(source, Mapping) else str(source or "The command line")


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> TrainingConfig:
    values = {**read_config_values(source), **(overrides or {})}
    return parse_config(values, source_name(source))


def parse_config(values: Mapping[str, Any], where: str = "The config") -> TrainingConfig:
    return completed(validated(values, TrainingConfig, where), where)


def validated(values: Mapping[str, Any], schema: type[Keys], where: str) -> Keys:
    """With every key known, and of its type."""
    values = {name: value for name, value in values.items() if name not in _LAUNCH_KEYS}
    _check_keys(values, schema, where)
    for split in ("train_datasets", "val_datasets"):
        entries = values.get(split)
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            if isinstance(entry, dict):
                _check_keys(entry, DatasetConfig, f"{where}: {split}[{number}]")
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        raise InputError(f"{where}: {_explain(error.errors()[0])}") from None


def completed(config: Config, where: str) -> Config:
    """With its ranges checked, and the defaults that depend on other keys."""
    if problem := _range_problem(config):
        raise InputError(f"{where}: {problem}.")
    for split in ("train_datasets", "val_datasets"):
        _complete_datasets(getattr(config, split), split, where)
    config.output_dir = os.path.expanduser(config.output_dir)
    config.model_config = os.path.expanduser(config.model_config)
    config.checkpoint = os.path.expanduser(config.checkpoint) if config.checkpoint else None
    config.save_steps = config.save_steps or config.valid_steps
    return config


def _check_keys(values: Mapping[str, Any], schema: type, where: str) -> None:
    known = [field.name for field in fields(schema)]
    for name in values:
        if name not in known:
            raise InputError(f"{where}: unknown key {name!r}. {suggest(name, known)}")


def _explain(error: Mapping[str, Any]) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    if error["type"] == "missing":
        return f"{place[1:]} is required. Add it."
    return f"{place[1:]} is {error['input']!r}. {error['msg']}."


def _range_problem(config: TrainingConfig) -> str | None:
    for name in ("grad_norm", "max_txt_len", "keep_checkpoints"):
        if not (getattr(config, name) > 0 or getattr(config, name) == -1):
            return f"{name} is {getattr(config, name)}. Make it positive, or -1 for no limit"
    if config.min_bb > config.max_bb:
        return "min_bb is above max_bb. Lower it"
    if not config.train_datasets:
        return "train_datasets is empty. Add a dataset"
    if not config.model_config and not config.checkpoint:
        return (
            "model_config is required. Pass --checkpoint to start from, or --model_config to "
            "start from nothing"
        )
    if not config.output_dir:
        return "output_dir is empty. Name a folder"
    return None


def _complete_datasets(datasets: list[DatasetConfig], split: str, where: str) -> None:
    pairs = set()
    for number, dataset in enumerate(datasets):
        place = f"{where}: {split}[{number}]"
        if not dataset.db or not dataset.tasks:
            raise InputError(f"{place} needs at least one db and one task. Add them.")
        dataset.db = [os.path.expanduser(path) for path in dataset.db]
        dataset.img = [os.path.expanduser(path) for path in dataset.img]
        dataset.name = dataset.name or Path(dataset.db[0]).name
        dataset.mix_ratio = dataset.mix_ratio or [1.0] * len(dataset.tasks)
        if dataset.img and len(dataset.img) != len(dataset.db):
            raise InputError(
                f"{place} has {len(dataset.db)} db but {len(dataset.img)} img. "
                "They pair up: give one img for each db."
            )
        if len(dataset.mix_ratio) != len(dataset.tasks):
            raise InputError(
                f"{place} has {len(dataset.tasks)} tasks but {len(dataset.mix_ratio)} mix_ratio "
                "values. Give one for each task."
            )
        for task in dataset.tasks:
            if (dataset.name, task) in pairs:
                raise InputError(f"{place} repeats {dataset.name}/{task}. Give it another name.")
            pairs.add((dataset.name, task))
    if split == "train_datasets" and not any(any(entry.mix_ratio) for entry in datasets):
        raise InputError(f"{where}: every mix_ratio is 0. Make one positive.")
