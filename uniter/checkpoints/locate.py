"""Reading whatever `--checkpoint` names."""

import os
from dataclasses import dataclass
from pathlib import Path

from uniter.checkpoints.checksums import CHECKSUMS, altered_file
from uniter.checkpoints.folder import (
    CHECKPOINTS,
    CONFIG,
    STATE,
    WEIGHTS,
    Description,
    checkpoints_of,
    damage,
    ranked,
)
from uniter.checkpoints.head_names import as_built
from uniter.checkpoints.text_encoders import encoder_config, encoder_weights, is_text_encoder
from uniter.terminal import warn
from uniter_data import InputError, Vocabulary
from uniter_data.hub import fetch_files
from uniter_data.storage.json_files import read_json_map
from uniter_model import read_weights
from uniter_model.weights import State, part_of

EXPORTED_WEIGHTS = "model.pt"
_WEIGHTS_FILES = (WEIGHTS, EXPORTED_WEIGHTS, "pytorch_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")


@dataclass
class Checkpoint:
    path: Path
    weights: State
    description: Description

    @property
    def trained_weights(self) -> State:
        untrained = self.description.untrained
        return {name: w for name, w in self.weights.items() if part_of(name) not in untrained}

    @property
    def untrained_weights(self) -> State:
        return {name: self.weights[name] for name in self.weights.keys() - self.trained_weights}


def read_checkpoint(name: str | os.PathLike[str]) -> Checkpoint:
    """A run folder, a checkpoint's folder, a weights file, or a name on the Hub."""
    path = Path(name).expanduser()
    if not path.exists():
        path = _download(str(name))
    if path.is_file():
        is_ours = path.name in _WEIGHTS_FILES and (path.parent / CONFIG).is_file()
        if path.name == WEIGHTS:
            _check_weights(path.parent)
        return _read(path, path, str(name) if is_ours else None)
    if (path / CHECKPOINTS).is_dir():
        path = _best_or_newest(path)
    else:
        _check_weights(path)
    file = next((path / file for file in _WEIGHTS_FILES if (path / file).is_file()), None)
    if file is None or not (path / CONFIG).is_file():
        raise InputError(
            f"{path} holds no checkpoint. Name a run folder, a folder with {WEIGHTS} and {CONFIG}, "
            "or a .pt file."
        )
    return _read(path, file, str(name))


def _read(path: Path, file: Path, name: str | None) -> Checkpoint:
    """`name` is None for a file that has no config beside it."""
    folder, description = file.parent, Description()
    values = read_json_map(folder / CONFIG) if name else {}
    if is_text_encoder(values):
        description.config = encoder_config(values, str(name))
        weights = encoder_weights(values, read_weights(file))
    else:
        description, weights = Description.read(folder) if name else description, read_weights(file)
    if name and not description.vocabulary and any((folder / f).exists() for f in _VOCABULARIES):
        description.vocabulary = Vocabulary.load(folder)
        description.vocabulary.name = name
    weights, description.tasks = as_built(weights, description.tasks, file)
    return Checkpoint(path, weights, description)


def _check_weights(folder: Path) -> None:
    if (folder / WEIGHTS).is_file() and (altered := altered_file(folder, STATE, [WEIGHTS])):
        raise InputError(
            f"{folder / altered} does not match its checksum. Copy it again or name another "
            f"checkpoint; if you changed it yourself, remove {CHECKSUMS}."
        )


def _best_or_newest(run: Path) -> Path:
    """Only a fine-tuning run's checkpoints have scores."""
    folders = checkpoints_of(run)
    for folder in dict.fromkeys([*ranked(folders, "score", True), *reversed(folders)]):
        if (problem := damage(folder)) is None:
            return folder
        warn(f"{folder} is passed over: {problem}.")
    raise InputError(f"{run} has no whole checkpoint. Train it further, or name another run.")


def _download(name: str) -> Path:
    path = Path(name)
    is_local = (
        path.suffix in (".pt", ".pth", ".bin", ".safetensors") or Path(path.parts[0]).exists()
    )
    folder = None if is_local else fetch_files(name, _WEIGHTS_FILES, (CONFIG, *_TOKENIZER_FILES))
    if folder is None:
        hub = "" if is_local else ", and no such model is within reach on the Hugging Face Hub"
        raise InputError(f"The checkpoint {name} does not exist{hub}. Check the path.")
    return folder
