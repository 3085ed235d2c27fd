"""Giving every rank the weights and resume state that rank 0 read, as hosts may share no disk."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from uniter.checkpoints.folder import OPTIMIZER, STATE
from uniter.checkpoints.locate import Checkpoint, read_checkpoint
from uniter.distributed.base import Engine
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map
from uniter_model.weights import State


def shared_checkpoint(engine: Engine, name: str | Path) -> Checkpoint:
    weights: State = {}

    def read() -> Checkpoint:
        checkpoint = read_checkpoint(name)
        weights.update(checkpoint.weights)
        return Checkpoint(checkpoint.path, {}, checkpoint.description)

    checkpoint = engine.on_main(read)
    checkpoint.weights = _shared_tensors(engine, weights)
    return checkpoint


def shared_resume_state(engine: Engine, folder: Path) -> tuple[State, dict[str, Any]]:
    tensors: State = {}

    def read() -> dict[str, Any]:
        try:
            tensors.update(load_file(folder / OPTIMIZER))
        except SafetensorError as error:
            raise InputError(
                f"{folder / OPTIMIZER} is damaged ({error}). "
                "Remove that checkpoint's folder to continue from the one before."
            ) from None
        return read_json_map(folder / STATE)

    state = engine.on_main(read)
    return _shared_tensors(engine, tensors), state


def _shared_tensors(engine: Engine, tensors: State) -> State:
    """Broadcast rank 0's tensors as float32 copies, since their file may be pruned."""
    shapes = engine.gather({name: tensor.shape for name, tensor in tensors.items()})[0]
    flat = torch.empty(sum(shape.numel() for shape in shapes.values()))
    parts = flat.split([shape.numel() for shape in shapes.values()])
    shared = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts)}
    for name, tensor in tensors.items():
        shared[name].copy_(tensor)
    for chunk in flat.split(64 << 20):
        engine.broadcast(chunk)
    return shared
