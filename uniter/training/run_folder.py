"""Claiming a run folder, and deciding where a run in it continues. Rank 0 alone uses this."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path
from typing import IO, Any

from uniter.checkpoints.folder import CHECKPOINTS, RECORD, checkpoints_of, damage
from uniter.config.files import read_model_config
from uniter.config.schema import TrainingConfig
from uniter.terminal import say, warn
from uniter.training.metrics_log import read_metrics
from uniter.training.schedule import decay_start
from uniter.training.tracker_feed import forget_tracked_runs
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_data.storage.locks import lock
from uniter_data.storage.staging import staged_file
from uniter_data.storage.versions import FORMAT_VERSION, check_format_version

_LOG_SUFFIXES = (".log", ".out", ".err")
_KNOWN_ONCE_OPENED = ("train_datasets", "precision", "tokenizer")
BATCHES = "ranks × gradient_accumulation_steps"
# For a run that is older than a key: the value that behaves as its release did.
_BEFORE_THE_KEY = {
    "static_shapes": False,
    "lr_mul": 1.0,
    "freeze": [],
    "early_stopping": None,
    "embedding_lr_mul": 1.0,
    "branch_from": None,
    "word_init": False,
    "decay_share": 0.2,
    "muon_precision": "fp32",
}
DECAY_START = "decay_start"
_MAY_DIFFER_IN_A_BRANCH = ("num_train_steps", "decay", "decay_share", "branch_from", DECAY_START)


def fixed_settings(config: TrainingConfig, world_size: int) -> dict[str, Any]:
    """What may not change on resuming, as it decides the weights, as far as a config tells."""
    values = asdict(config)
    settings = {
        field.name: values[field.name]
        for field in fields(config)
        if not field.metadata["neutral"] and field.name not in _KNOWN_ONCE_OPENED
    }
    accumulated = settings.pop("gradient_accumulation_steps") * world_size
    settings[BATCHES] = settings.pop("batches_per_update") or accumulated
    # The shape alters the weights only through what dropout draws.
    settings["static_shapes"] = config.static_shapes and config.dropout > 0
    settings["betas"] = list(config.betas)
    settings["checkpoint"] = config.checkpoint and os.path.normpath(config.checkpoint)
    settings["model_config"] = (
        config.model_config and read_model_config(config.model_config).to_dict()
    )
    settings["branch_from"] = config.branch_from and os.path.normpath(config.branch_from)
    if (start := decay_start(config)) is not None:
        settings[DECAY_START] = start
    if config.early_stopping:  # which counts validations
        settings["early_stopping"] = f"{config.early_stopping} at valid_steps {config.valid_steps}"
    return settings


outcome_of = fixed_settings  # its released name, and that of the key in run.json


@dataclass
class PastRun:
    """What the folder held before this launch."""

    outcome: dict[str, Any] | None = None  # its fixed settings
    checkpoint: Path | None = None  # the newest whole one
    damaged: tuple[Path, ...] = ()  # newer than it
    decayed: tuple[Path, ...] = ()  # newer too, from a decay that a longer run does not follow
    trunk: dict[str, Any] | None = None  # the settings of the run that a new branch starts from


class RunFolder:
    def __init__(self, path: Path, config_file: Path | None = None) -> None:
        self.path, self._config_file = path, config_file
        self._lock: IO[str] | None = None

    def inspect(self) -> PastRun:
        if self.path.is_file():
            raise InputError(f"output_dir {self.path} is a file. Name a folder.")
        self._check_writable()
        if not (self.path / RECORD).exists():
            if foreign := [entry.name for entry in self.path.glob("*") if self._is_foreign(entry)]:
                raise InputError(
                    f"{self.path} exists already and holds {foreign[0]}, but no run that can be "
                    "continued. Nothing is overwritten: choose another output_dir."
                )
            return PastRun()
        self._claim()
        record = read_json_map(self.path / RECORD)
        check_format_version(record, self.path)
        damaged: list[Path] = []
        for folder in reversed(checkpoints_of(self.path)):
            if damage(folder) is None:
                return PastRun(record["outcome"], folder, tuple(damaged))
            damaged.append(folder)
        if damaged:
            raise InputError(
                f"{damaged[0]} is damaged ({damage(damaged[0])}), and no earlier checkpoint is "
                f"whole. Restore it, or remove {self.path / CHECKPOINTS} to train from the start."
            )
        return PastRun(record["outcome"] if read_metrics(self.path) else None)

    def check_same_settings(self, past: PastRun, outcome: Mapping[str, Any]) -> None:
        if past.trunk and (
            differences := _differences(past.trunk, outcome, _MAY_DIFFER_IN_A_BRANCH)
        ):
            raise InputError(
                f"{past.checkpoint} is from a run with other settings: {differences}. Restore them "
                "to branch from it, or name it as checkpoint to take only its weights."
            )
        if past.outcome is None:
            return
        before, now = past.outcome["num_train_steps"], outcome["num_train_steps"]
        free = (DECAY_START, "num_train_steps") if now > before else (DECAY_START,)
        if differences := _differences(past.outcome, outcome, free):
            raise InputError(
                f"{self.path} holds a run with other settings: {differences}. "
                "Restore them to continue it, or choose another output_dir."
            )

    check_same_outcome = check_same_settings  # its released name

    def begin(self, past: PastRun, config: TrainingConfig, outcome: Mapping[str, Any]) -> None:
        """The first write, made only after every check has passed."""
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
            if (self.path / RECORD).exists():
                raise InputError(
                    f"Another run has started in {self.path}. Choose another output_dir."
                )
        for folder in past.damaged:
            warn(f"{folder} is damaged ({damage(folder)}). Using the checkpoint before it.")
            _set_aside(folder, ".damaged")
        if past.decayed:
            forget_tracked_runs(self.path)
        for folder in past.decayed:
            kept = _set_aside(folder, ".decayed")
            say(f"{folder} is from the earlier decay, and is kept as {kept}.")
        for entry in (self.path / CHECKPOINTS).glob(".step_*"):
            if re.fullmatch(r"\.step_\d+\.(partial|replaced|removed)", entry.name):
                shutil.rmtree(entry)
        record = {"format_version": FORMAT_VERSION, "config": asdict(config), "outcome": outcome}
        with staged_file(self.path / RECORD) as path:
            write_json(path, record)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        inside = [CHECKPOINTS, "tensorboard", ".lock"]
        for path in [nearest, *filter(Path.exists, map(self.path.joinpath, inside))]:
            if not os.access(path, os.W_OK):
                raise InputError(
                    f"{path} is read-only. Make it writable, or choose another output_dir; to "
                    "continue a run there, copy its folder first."
                )

    def _claim(self) -> None:
        message = f"Another live run is using {self.path}. Stop it, or choose another output_dir."
        self._lock = lock(self.path / ".lock", message)

    def _is_foreign(self, entry: Path) -> bool:
        """A job's log and the config itself may be there before the run is."""
        is_config = self._config_file is not None and entry.resolve() == self._config_file.resolve()
        return not (entry.name.startswith(".") or entry.suffix in _LOG_SUFFIXES or is_config)


def _set_aside(folder: Path, suffix: str) -> str:
    names = (folder.name + suffix * times for times in count(1))
    return folder.rename(next(p for p in map(folder.with_name, names) if not p.exists())).name


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]) -> str:
    earlier = _BEFORE_THE_KEY | dict(before)
    changed = (key for key, value in now.items() if earlier.get(key, value) != value)
    return "; ".join(_difference(key, earlier[key], now[key]) for key in changed if key not in free)


def _difference(key: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) and isinstance(now, dict):
        changed = sorted(name for name in before | now if before.get(name) != now.get(name))
        return f"{key} differs in {', '.join(changed)}"
    if key == BATCHES:
        return f"{key} was {before}, is now {now} (batches_per_update {before} keeps it as it was)"
    return f"{key} was {before}, is now {now}"
