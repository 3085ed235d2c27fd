"""What a run takes from its own record when it is launched again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from uniter.config.records import RATES, recorded_keys
from uniter.config.schema import DatasetConfig, Given, TrainingConfig
from uniter_data.storage.lmdb_store import read_appends

Config = TypeVar("Config", bound=TrainingConfig)
_VALIDATION_RATES = tuple(f"val_{name}" for name in RATES)
# Left out on resuming, these keep their recorded values. Their defaults would delete checkpoints,
# or differ from those of the release that began the run.
_LASTING = (
    "keep_checkpoints",
    "keep_every",
    "max_txt_len",
    "match_sighted_batches",
    *_VALIDATION_RATES,
)


def with_recorded_values(config: Config, given: Given, record: Mapping[str, Any] | None) -> Config:
    """A flag outranks the record, and so does a value that is new in the config's file."""
    if record is None:
        return config
    recorded, earlier_file = recorded_keys(record), record.get("lasting_keys_in_file", {})
    new = {key for key, value in given.in_file.items() if value != earlier_file.get(key)}
    kept = (key for key in _LASTING if key not in new and key not in given.flags)
    return config.replaced(**{key: recorded[key] for key in kept})


def lasting_keys_in_file(given: Given) -> dict[str, Any]:
    return {key: given.in_file[key] for key in _LASTING if key in given.in_file}


def source_name(entry: DatasetConfig, place: int, is_training: bool) -> str:
    """Name one `db` of a config in a way that does not depend on its path."""
    return f"{'train' if is_training else 'val'}/{entry.name}/{entry.tasks[0]}/{place}"


def rows_before_appending(
    config: TrainingConfig, record: Mapping[str, Any] | None
) -> dict[str, int]:
    """By `source_name`, the rows that a run began with, of the databases that have grown since."""
    if record is None:
        return {}
    rows = {}
    for is_training, entries in ((True, config.train_datasets), (False, config.val_datasets)):
        for entry in entries:
            for place, db in enumerate(entry.db):
                name = source_name(entry, place, is_training)
                earlier = read_appends(Path(db)).get("rows", [])
                # A run that records no rows is older than appending.
                began_with = record.get("rows", {name: next(iter(earlier), None)}).get(name)
                if began_with in earlier:
                    rows[name] = began_with
    return rows


@dataclass
class ValidationRecord:
    """What a run validates on. Only scores on the same data may compete."""

    since: int = 0  # validations up to this update were on other data
    data: dict[str, str] = field(default_factory=dict)  # by dataset and task: a digest of it all
    texts: dict[str, str] = field(default_factory=dict)  # the same, without the images

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> Self:
        return cls(**record.get("validation", {}))

    def continues(self, record: Mapping[str, Any], keys: Mapping[str, Any]) -> bool:
        """Whether the recorded run had this data and these rates. An older one tells only paths."""
        compared = _VALIDATION_RATES
        if "validation" not in record:
            compared += ("val_datasets",)
        elif self.read(record).data != self.data:
            return False
        earlier = recorded_keys(record)
        return all(earlier[key] == keys[key] for key in compared)
