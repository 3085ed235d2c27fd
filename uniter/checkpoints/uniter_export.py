"""Writing a model as UNITER's own code expects it."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from uniter.checkpoints.folder import CONFIG
from uniter.checkpoints.head_names import as_stored, heads_in
from uniter.checkpoints.locate import EXPORTED_WEIGHTS
from uniter.checkpoints.restore import RestoredModel
from uniter.privacy import public_settings
from uniter.tasks import Task
from uniter_data import InputError, RegionRule
from uniter_data.storage.json_files import write_json
from uniter_data.storage.ownership import TOKENIZER_FILES, FolderKind
from uniter_data.storage.staging import staged_folder
from uniter_data.storage.task_dbs import PERSON_TOKENS
from uniter_model import UniterConfig
from uniter_model.backbone import NLVR2_TYPES, VCR_TYPES
from uniter_model.pretraining import TASK_HEADS
from uniter_model.weights import State, standalone_weights, without_parts

_OURS = {"answers", "blind"}  # settings that are no keys of UNITER's
_EXPORT = FolderKind(
    "an exported model",
    rf"model\.(pt|json)|config\.json|{TOKENIZER_FILES}|log/((hps|model)\.json)?"
    r"|ckpt/(model_step_0\.pt|ans2label\.json)?",
    stamped=CONFIG,
    required=EXPORTED_WEIGHTS,
)


def export(restored: RestoredModel, output_dir: Path, overwrite: bool = False) -> list[str]:
    """Returns the tasks whose heads UNITER does not have, and which are left out."""
    restored.require_plain_network("UNITER's code")
    if keys := restored.model.config.block_keys():
        raise InputError(
            f"UNITER's code has no layers with {', '.join(keys)}. Pass --format transformers."
        )
    stored = as_stored(standalone_weights(restored.model))
    left_out = sorted({*heads_in(stored), *restored.unbuilt})
    kept = [
        t
        for name, t in restored.tasks.items()
        if t.traits.head_format.parts and name in restored.model.task_heads and name not in left_out
    ]
    weights = {
        name: tensor.to(restored.stored_dtype)
        for name, tensor in stored.items()
        if not name.startswith(f"{TASK_HEADS}.")
    }
    files = {"model.json": _before_growth(restored).to_dict()}
    if kept:
        weights = _without_pretraining_heads(weights, kept)
        files |= _run_files(restored, kept, weights) | {"log/model.json": files["model.json"]}
    # Without config.json beside it, random weights would pass for trained ones.
    needed = {task.traits.head_format.starts_from for task in kept}
    weights = without_parts(weights, set(restored.description.untrained) - needed)
    with staged_folder(output_dir, overwrite, _EXPORT, [restored.path]) as stage:
        # torch before 1.6 cannot read the zip format.
        torch.save(weights, stage / EXPORTED_WEIGHTS, _use_new_zipfile_serialization=False)
        if kept:
            (stage / "log").mkdir()
            (stage / "ckpt").mkdir()
            shutil.copyfile(stage / EXPORTED_WEIGHTS, stage / "ckpt" / "model_step_0.pt")
        for name, content in files.items():
            write_json(stage / name, public_settings(content))
        tasks = {
            name: settings
            for name, settings in restored.description.tasks.items()
            if name not in left_out and not (kept and name not in restored.model.task_heads)
        }
        tasks |= {task.name: dict(task.head_settings) for task in kept}
        replace(restored.description, tasks=tasks).for_export().write(stage, restored.model)
    return left_out


def _before_growth(restored: RestoredModel) -> UniterConfig:
    """UNITER's code grows the embeddings itself, before it loads NLVR2's or VCR's weights."""
    config = restored.model.config
    if config.type_vocab_size == len(VCR_TYPES) and config.vocab_size > PERSON_TOKENS:
        return replace(config, vocab_size=config.vocab_size - PERSON_TOKENS, type_vocab_size=2)
    is_nlvr2 = config.type_vocab_size == len(NLVR2_TYPES)
    return replace(config, type_vocab_size=2) if is_nlvr2 else config


def _without_pretraining_heads(weights: State, tasks: Sequence[Task]) -> State:
    parts = {"uniter", *(part for task in tasks for part in task.traits.head_format.parts)}
    parts |= {task.traits.head_format.starts_from or "" for task in tasks}
    return {name: w for name, w in weights.items() if name.partition(".")[0] in parts}


def _run_files(restored: RestoredModel, tasks: Sequence[Task], weights: State) -> dict[str, Any]:
    """What its inference scripts read from a run folder."""
    rule = restored.description.region_rule or RegionRule()
    config = asdict(rule) | {"compressed_db": False, "max_txt_len": -1, "fp16": True}
    files: dict[str, Any] = {"log/hps.json": config}
    for task in tasks:
        config |= {k: v for k, v in task.head_settings.items() if k in task.options.keys() - _OURS}
        files |= task.traits.head_format.for_export(weights, task.head_settings)
    return files
