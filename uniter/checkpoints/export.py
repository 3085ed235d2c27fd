"""Writing a model as UNITER's own code expects it."""

from pathlib import Path

import torch

from uniter.checkpoints.locate import EXPORTED_WEIGHTS
from uniter.checkpoints.restore import RestoredModel
from uniter_data import InputError
from uniter_data.storage.json_files import write_json
from uniter_data.storage.staging import staged_folder
from uniter_model.weights import standalone_weights


def export(restored: RestoredModel, output_dir: Path, overwrite: bool = False) -> None:
    if overwrite and any(output_dir.glob("*")) and not (output_dir / EXPORTED_WEIGHTS).exists():
        raise InputError(
            f"{output_dir} is not an exported model, so it is kept. Name a new folder."
        )
    weights = {
        name: tensor.to(restored.stored_dtype)
        for name, tensor in standalone_weights(restored.model).items()
        if not name.startswith("task_heads.")
    }
    with staged_folder(output_dir, overwrite) as stage:
        # torch before 1.6 cannot read the zip format.
        torch.save(weights, stage / EXPORTED_WEIGHTS, _use_new_zipfile_serialization=False)
        write_json(stage / "model.json", restored.model.config.to_dict())
        restored.description.write(stage, restored.model)
