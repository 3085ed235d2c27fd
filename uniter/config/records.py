"""A run's keys, from the record that it keeps in run.json."""

from collections.abc import Mapping
from typing import Any

RATES = ("mlm_prob", "mrm_prob", "itm_neg_prob")


def is_record(values: Mapping[str, Any]) -> bool:
    return all(isinstance(values.get(key), dict) for key in ("config", "outcome"))


def recorded_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config. A key that is younger than the run has the value that it behaved as."""
    keys = record["config"]
    rates = {f"val_{name}": keys[name] for name in RATES if name in keys}
    return rates | {"match_sighted_batches": False, "keep_every": None} | keys


def keys_to_repeat(record: Mapping[str, Any]) -> dict[str, Any]:
    """The same, without the values that the run worked out from others, or used only once."""
    keys: dict[str, Any] = {"muon_precision": "fp32"} | recorded_keys(record)
    dropped = ["profile_step", *(["num_train_steps"] if keys.get("num_train_epochs") else [])]
    dropped += record.get("derived_keys", [])
    # Fine-tuning spells its databases out as datasets.
    if keys.get("train_txt_db") == keys["train_datasets"][0]["db"]:
        dropped.append("train_datasets")
    if keys.get("val_txt_db"):
        keys["val_datasets"] = keys["val_datasets"][:-1]
    return {name: value for name, value in keys.items() if name not in dropped}
