"""Writing a model as UNITER's own code expects it."""

from dataclasses import replace
from pathlib import Path

import torch

from uniter.checkpoints.folder import CONFIG
from uniter.checkpoints.locate import EXPORTED_WEIGHTS
from uniter.checkpoints.restore import RestoredModel
from uniter_data.storage.json_files import write_json
from uniter_data.storage.ownership import TOKENIZER_FILES, FolderKind
from uniter_data.storage.staging import staged_folder
from uniter_model.weights import standalone_weights

_EXPORT = FolderKind(
    "an exported model",
    rf"model\.(pt|json)|config\.json|{TOKENIZER_FILES}",
    stamped=CONFIG,
    required=EXPORTED_WEIGHTS,
)


def export(restored: RestoredModel, output_dir: Path, overwrite: bool = False) -> None:
    weights = {
        name: tensor.to(restored.stored_dtype)
        for name, tensor in standalone_weights(restored.model).items()
        if not name.startswith("task_heads.")
    }
    with staged_folder(output_dir, overwrite, _EXPORT, [restored.path]) as stage:
        # torch before 1.6 cannot read the zip format.
        torch.save(weights, stage / EXPORTED_WEIGHTS, _use_new_zipfile_serialization=False)
        write_json(stage / "model.json", restored.model.config.to_dict())
        replace(restored.description, tasks={}).write(stage, restored.model)
