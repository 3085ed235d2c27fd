"""Claiming a run folder, and deciding where a run in it continues. Rank 0 alone uses this."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from uniter.checkpoints.folder import CHECKPOINTS, DECAY_START, LOCK, RECORD, checkpoints_of, damage
from uniter.checkpoints.run_log import logged_lines
from uniter.config.differences import BATCHES, setting_differences
from uniter.config.files import read_model_config
from uniter.config.masking import described_words
from uniter.config.schema import TrainingConfig
from uniter.outputs import remove_predictions
from uniter.terminal import say, warn
from uniter.training.logging.tracker_feed import forget_tracked_runs
from uniter.training.schedule import decay_start
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_data.storage.locks import lock
from uniter_data.storage.ownership import content_of
from uniter_data.storage.staging import staged_file
from uniter_data.storage.versions import FORMAT_VERSION, check_format_version

_LOG_SUFFIXES = (".log", ".out", ".err")
_KNOWN_ONCE_OPENED = (
    "match_sighted_batches",
    "train_datasets",
    "precision",
    "muon_precision",
    "tokenizer",
)
TEST = "test"  # the folder of a fine-tuning run's predictions
_MAY_DIFFER_IN_A_BRANCH = ("num_train_steps", "decay", "decay_share", "branch_from", DECAY_START)


def fixed_settings(config: TrainingConfig, world_size: int) -> dict[str, Any]:
    """What may not change on resuming, as it decides the weights, as far as a config tells."""
    values = asdict(config)
    settings = {
        field.name: values[field.name]
        for field in fields(config)
        if not field.metadata["neutral"] and field.name not in _KNOWN_ONCE_OPENED
    }
    del settings["gradient_accumulation_steps"], settings["batches_per_update"]
    settings[BATCHES] = config.batches_in_an_update(world_size)
    # The shape alters the weights only through what dropout draws.
    settings["static_shapes"] = config.static_shapes and config.dropout > 0
    settings["mask_words"] = described_words(config.mask_words)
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
        self._lock: BaseFileLock | None = None

    def inspect(self) -> PastRun:
        if self.path.is_file():
            raise InputError(f"output_dir {self.path} is a file. Name a folder.")
        self._check_writable()
        if not (self.path / RECORD).exists():
            if foreign := [
                entry.name for entry in content_of(self.path) if self._is_foreign(entry)
            ]:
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
        return PastRun(record["outcome"] if any(logged_lines(self.path)) else None)

    def record(self, branch_from: str | None) -> dict[str, Any] | None:
        """run.json, if the run has got anywhere. A new branch has its trunk's."""
        run = self.path
        if branch_from and not (run / RECORD).is_file():
            run = Path(branch_from).expanduser().absolute().parent.parent
        if not (run / RECORD).is_file() or not (checkpoints_of(run) or any(logged_lines(run))):
            return None
        record = read_json_map(run / RECORD)
        check_format_version(record, run)
        return record

    def check_same_settings(self, past: PastRun, outcome: Mapping[str, Any]) -> None:
        if past.trunk and (
            differences := setting_differences(past.trunk, outcome, _MAY_DIFFER_IN_A_BRANCH)
        ):
            raise InputError(
                f"{past.checkpoint} is from a run with other settings: {differences}. Restore them "
                "to branch from it, or name it as checkpoint to take only its weights."
            )
        if past.outcome is None:
            return
        before, now = past.outcome["num_train_steps"], outcome["num_train_steps"]
        free = (DECAY_START, "num_train_steps") if now > before else (DECAY_START,)
        if differences := setting_differences(past.outcome, outcome, free):
            raise InputError(
                f"{self.path} holds a run with other settings: {differences}. "
                "Restore them to continue it, or choose another output_dir."
            )

    def begin(self, past: PastRun, record: Mapping[str, Any]) -> None:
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
        remove_predictions(self.path / TEST)  # they are of a model that is about to change
        with staged_file(self.path / RECORD) as path:
            write_json(path, {"format_version": FORMAT_VERSION, **record})

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        inside = [CHECKPOINTS, "tensorboard", LOCK]
        for path in [nearest, *filter(Path.exists, map(self.path.joinpath, inside))]:
            if not os.access(path, os.W_OK):
                raise InputError(
                    f"{path} is read-only. Make it writable, or choose another output_dir; to "
                    "continue a run there, copy its folder first."
                )

    def _claim(self) -> None:
        message = f"Another live run is using {self.path}. Stop it, or choose another output_dir."
        self._lock = lock(self.path / LOCK, message)

    def _is_foreign(self, entry: Path) -> bool:
        """A job's log and the config itself may be there before the run is."""
        is_config = self._config_file is not None and entry.resolve() == self._config_file.resolve()
        return not (entry.name.startswith(".") or entry.suffix in _LOG_SUFFIXES or is_config)


def _set_aside(folder: Path, suffix: str) -> str:
    names = (folder.name + suffix * times for times in count(1))
    return folder.rename(next(p for p in map(folder.with_name, names) if not p.exists())).name
