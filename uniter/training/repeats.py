"""What a run records so that it can be repeated, and how a repeat differs from it."""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from toolz import groupby

from uniter.checkpoints.checksums import file_digest
from uniter.checkpoints.locate import Checkpoint
from uniter.config.differences import BATCHES, setting_differences
from uniter.config.schema import TrainingConfig
from uniter.runtime.limits import evenly_spaced
from uniter.training.data import TaskDataset
from uniter.training.trainer import Trainer
from uniter_data import DetectFeatTxtTokDataset, TxtTokDataset
from uniter_data.storage.json_files import read_json_map

_PACKAGES = ("uniter-pretrain", "torch", "transformers")
_DIGESTED_CAPTIONS = 50_000
_THEN = ", then "


def environment_of(
    trainer: Trainer, start: Checkpoint | None, record: Mapping[str, Any] | None
) -> dict[str, str]:
    """What decides the weights beside a run's fixed settings. `start` has any initial weights.

    Where the launches of a run differ, a value lists them all.
    """
    engine, compute = trainer.engine, trainer.compute
    now = {name: version(name) for name in _PACKAGES}
    now |= {"python": platform.python_version(), "ranks": str(engine.world_size)}
    if compute.is_gpu:
        now["device"] = torch.cuda.get_device_name(compute.device)
    else:
        now["device"] = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
        now["threads"] = str(torch.get_num_threads())
    now |= {"initial weights": start.digest()[:16]} if start else {}
    now["the digest of the training pairs"] = _pairs_digest(trainer.data.train)
    for plugin in map(Path, trainer.config.plugins):
        now[f"the plugin {plugin.name}"] = file_digest(plugin)[:16]
    earlier = dict(record.get("environment", dict.fromkeys(now, "unknown"))) if record else {}
    for name, value in now.items():
        if earlier.setdefault(name, value).split(_THEN)[-1] != value:
            earlier[name] += _THEN + value
    return earlier


def _pairs_digest(train: Sequence[TaskDataset]) -> str:
    """Of which caption has which image, and of the captions, or a large sample of them."""
    digest = hashlib.sha256()
    parts = (part for each in train for part in each.parts if isinstance(part, TxtTokDataset))
    for txt_db, sharing in groupby(lambda part: part.txt_db, parts).items():
        for index in evenly_spaced(len(txt_db), _DIGESTED_CAPTIONS).tolist():
            digest.update(str(txt_db[txt_db.caption_ids[index]]["input_ids"]).encode())
        for part in (part for part in sharing if isinstance(part, DetectFeatTxtTokDataset)):
            digest.update(part.image_of.tobytes())
    return digest.hexdigest()[:16]


def derived_keys(config: TrainingConfig) -> list[str]:
    """The keys that a repeat works out anew, so that they follow any key that it overrides."""
    keys = ["save_steps", *(["valid_steps"] if config.validates_each_epoch else [])]
    keys += [name for name in ("val_img_db", "test_img_db") if hasattr(config, name)]
    keys += ["warmup_steps"] if config.warmup_steps == config.usual_warmup else []
    return [name for name in keys if name not in config.given.keys]


def repeated_batches(config: TrainingConfig, world_size: int) -> dict[str, Any]:
    """The key, if any, by which a repeat on other ranks keeps the batches in an update."""
    if not config.given.repeats or config.batches_per_update:
        return {}
    record, key = read_json_map(config.given.repeats), "gradient_accumulation_steps"
    batches = record["outcome"][BATCHES]
    is_chosen = key in config.given.flags or getattr(config, key) != record["config"][key]
    if is_chosen or batches < world_size or batches == config.batches_in_an_update(world_size):
        return {}
    return {"batches_per_update": batches}


def repeat_in_words(config: TrainingConfig, record: Mapping[str, Any]) -> str:
    """Compare a new run's `record` with that of the run which it repeats."""
    assert config.given.repeats is not None
    original = read_json_map(config.given.repeats)

    def facts(of: Mapping[str, Any]) -> dict[str, Any]:
        settings = dict(of["outcome"])
        settings["the training data"] = settings.pop("train_datasets")
        settings |= {"the validation data": of["validation"]["data"]} if "validation" in of else {}
        return settings | of.get("environment", {})

    found = [setting_differences(facts(original), facts(record), ())]
    if "environment" not in original:
        found.append("that run recorded no versions")
    if original.get("was_lengthened"):
        found.append("that run was lengthened on the way, so its learning rates were others")
    differences = "; ".join(filter(None, found))
    ending = f"This differs: {differences}." if differences else "Nothing differs."
    return f"Repeating {config.given.repeats}. {ending}"
