"""Reading a training config and the model sizes, from users' files or the shipped ones."""

import filecmp
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from uniter.config.records import is_record, keys_to_repeat
from uniter.config.schema import DatasetConfig, Given, TrainingConfig
from uniter.paths import expand_path
from uniter_data.errors import InputError, suggest
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.versions import check_format_version
from uniter_model import UniterConfig

Config = TypeVar("Config", bound=TrainingConfig)
Keys = TypeVar("Keys")
ConfigSource = (
    str | os.PathLike[str] | Mapping[str, Any] | None
)  # a file, a shipped recipe, or keys
SIZES = ("tiny", "tiny-deep", "small", "base", "large")
LENGTH_KEYS = {"num_train_epochs", "num_train_steps"}
# UNITER adds these to the hps.json that it saves; they describe a launch, not a recipe.
_LAUNCH_KEYS = ("config", "rank", "n_gpu")
_PATH_KEYS = re.compile(
    r"output_dir|model_config|checkpoint|tokenizer|plugins|branch_from|answers|mask_words|image_data"
    r"|img|(.*_)?dbs?"
)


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


def read_config_values(source: ConfigSource) -> dict[str, Any]:
    """A config's keys, over those of whatever it `extends`."""
    return merged(*(values for _, values in reversed(_extension_chain(source))))


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Each layer's keys outrank those before it, also where they give the length in another way."""
    values: dict[str, Any] = {}
    for layer in layers:
        lengths = {name: layer[name] for name in LENGTH_KEYS if layer.get(name) is not None}
        if len(lengths) > 1:
            raise InputError("Give num_train_epochs or num_train_steps, not both.")
        if lengths:
            values = {name: value for name, value in values.items() if name not in LENGTH_KEYS}
        values |= {
            name: value for name, value in layer.items() if name not in LENGTH_KEYS
        } | lengths
    return values


def given_in(
    source: ConfigSource,
    in_file: Mapping[str, Any],
    flags: Mapping[str, Any],
    values: Mapping[str, Any],
) -> Given:
    """`values` are all keys together, as the config is built from them."""
    chain = _extension_chain(source)
    last = chain[-1][0] if chain else None
    record = read_json_map(last, is_typed=True) if last else {}
    repeats = last if is_record(record) else None
    sizing = next((path for path, keys in chain if "model_config" in keys), None)
    recipe = sizing and shipped(sizing.stem)
    is_recipe = sizing and recipe and recipe.is_file() and filecmp.cmp(sizing, recipe, False)
    if repeats and sizing == repeats:
        is_recipe = record.get("size_is_a_recipes")
    keys = {name for name, value in values.items() if value is not None}
    return Given(
        in_file, set(flags), bool(is_recipe) and "model_config" not in flags, repeats, keys
    )


def _extension_chain(source: ConfigSource) -> list[tuple[Path | None, dict[str, Any]]]:
    """The file and the own keys of a config, then of the one that it extends, and so on."""
    chain: list[tuple[Path | None, dict[str, Any]]] = []
    folder = Path()
    while source is not None:
        if isinstance(source, Mapping):
            path, values = None, dict(source)
        else:
            path = _config_file(Path(source).expanduser(), folder)
            if any(earlier and earlier.resolve() == path.resolve() for earlier, _ in chain):
                raise InputError(f"{path} extends itself. Check the key extends.")
            values, folder = read_json_map(path, is_typed=True), path.parent
            if is_record(values):
                check_format_version(values, path)
                values = keys_to_repeat(values)
        chain.append((path, values))
        if not isinstance(source := values.pop("extends", None), str | None):
            raise InputError(f"extends is {source!r}. Name one recipe or file.")
    return chain


def _config_file(name: Path, folder: Path) -> Path:
    is_recipe = len(name.parts) == 1 and shipped(name.name).is_file()
    return shipped(name.name) if is_recipe and not (folder / name).is_file() else folder / name


def source_name(source: ConfigSource) -> str:
    return "The config" if isinstance(source, Mapping) else str(source or "The command line")


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> TrainingConfig:
    in_file, flags = read_config_values(source), dict(overrides or {})
    where = source_name(source)
    if "task" in in_file:
        raise InputError(f"{where} has the key 'task', so it is for `uniter finetune`. Run that.")
    values = with_paths_expanded(merged(in_file, flags), where)
    config = parse_config(values, where)
    config.given = given_in(source, in_file, flags, values)
    return config


def parse_config(values: Mapping[str, Any], where: str = "The config") -> TrainingConfig:
    return completed(validated(values, TrainingConfig, where), where)


def validated(values: Mapping[str, Any], schema: type[Keys], where: str) -> Keys:
    """Build the dataclass, and refuse any unknown key or a value of the wrong type."""
    values = {name: value for name, value in values.items() if name not in _LAUNCH_KEYS}
    problems = _unknown_keys(values, schema)
    for split in ("train_datasets", "val_datasets"):
        entries = values.get(split)
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            if isinstance(entry, dict):
                problems += _unknown_keys(entry, DatasetConfig, f"{split}[{number}]: ")
    if problems:
        raise InputError(f"{where}: {' '.join(problems)}")
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        raise InputError(f"{where}: {_explain(error.errors()[0])}") from None


def completed(config: Config, where: str) -> Config:
    """Check a config's ranges, and fill in the defaults that depend on other keys."""
    if problem := _range_problem(config):
        raise InputError(f"{where}: {problem}.")
    for split in ("train_datasets", "val_datasets"):
        _complete_datasets(getattr(config, split), split, where)
    config.checkpoint = config.checkpoint or None
    config.save_steps = config.save_steps or config.valid_steps
    return config


def _unknown_keys(values: Mapping[str, Any], schema: type, place: str = "") -> list[str]:
    known = [field.name for field in fields(schema)]
    unknown = [name for name in values if name not in known]
    advice = {name: suggest(name, known) for name in unknown}
    # The whole list of keys is worth printing only once.
    return [
        f"{place}unknown key {name!r}."
        + (f" {advice[name]}" if name == unknown[-1] or advice[name].endswith("?") else "")
        for name in unknown
    ]


def with_paths_expanded(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """A config's values, with `~` and `$VARIABLE` replaced in every key that names files."""

    def expanded(value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: expanded(inner, key) for key, inner in value.items()}
        if isinstance(value, list):
            return [expanded(inner, name) for inner in value]
        return (
            expand_path(value) if isinstance(value, str) and _PATH_KEYS.fullmatch(name) else value
        )

    try:
        return expanded(values, "")
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def _explain(error: Mapping[str, Any]) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    if error["type"] == "missing":
        return f"{place[1:]} is required. Add it."
    return f"{place[1:]} is {error['input']!r}. {error['msg']}."


def _range_problem(config: TrainingConfig) -> str | None:
    for name in ("grad_norm", "max_txt_len", "keep_checkpoints"):
        if (value := getattr(config, name)) is not None and not (value > 0 or value == -1):
            return f"{name} is {value}. Make it positive, or -1 for no limit"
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
