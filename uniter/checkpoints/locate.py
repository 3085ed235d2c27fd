"""Reading whatever `--checkpoint` names."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from toolz import merge

from uniter.checkpoints.checksums import CHECKSUMS, altered_file
from uniter.checkpoints.folder import (
    CHECKPOINTS,
    CONFIG,
    EXTRACTOR_LIST,
    STATE,
    WEIGHTS,
    Description,
    best_checkpoints,
    checkpoints_of,
    damage,
)
from uniter.checkpoints.head_names import as_built
from uniter.checkpoints.text_encoders import encoder_config, encoder_weights, is_text_encoder
from uniter.terminal import warn
from uniter_data import InputError, Vocabulary
from uniter_data.hub import hub_has, model_file
from uniter_data.storage.json_files import read_json_map
from uniter_data.tokenization import NoVocabularyError
from uniter_model import read_weights
from uniter_model.weights import State, without_parts

EXPORTED_WEIGHTS = "model.pt"
_INDEX = ".index.json"  # of weights in several shards
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_WEIGHTS_FILES = (
    WEIGHTS,
    EXPORTED_WEIGHTS,
    WEIGHTS + _INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin" + _INDEX,
)


@dataclass
class Checkpoint:
    path: Path
    weights: State
    description: Description

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.weights.items()):
            digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def trained_weights(self) -> State:
        return without_parts(self.weights, self.description.untrained)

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
        weights = encoder_weights(values, _weights_in(file))
    else:
        description, weights = Description.read(folder) if name else description, _weights_in(file)
    is_local = bool(name) and os.path.exists(os.path.expanduser(str(name)))
    has_tokenizer = not is_local or any(any(folder.glob(files)) for files in _TOKENIZER_FILES)
    if name and has_tokenizer and not description.vocabulary and "format_version" not in values:
        with suppress(NoVocabularyError):
            description.vocabulary = Vocabulary.load(folder if is_local else name)
            description.vocabulary.name = name
    weights, description.tasks = as_built(weights, description.tasks, file)
    return Checkpoint(path, weights, description)


def _shards_of(file: Path) -> list[str]:
    if not file.name.endswith(_INDEX):
        return [file.name]
    shards = read_json_map(file).get("weight_map")
    if not isinstance(shards, dict) or any(
        Path(str(name)).name != name for name in shards.values()
    ):
        raise InputError(f"{file} does not list the files beside it. Copy it again.")
    return sorted(set(shards.values()))


def _weights_in(file: Path) -> State:
    return merge(read_weights(file.with_name(name)) for name in _shards_of(file))


def _check_weights(folder: Path) -> None:
    if (folder / WEIGHTS).is_file() and (altered := altered_file(folder, STATE, [WEIGHTS])):
        raise InputError(
            f"{folder / altered} does not match its checksum. Copy it again or name another "
            f"checkpoint; if you changed it yourself, remove {CHECKSUMS}."
        )


def _best_or_newest(run: Path) -> Path:
    """Pick a fine-tuning run's best whole checkpoint, or a pretraining run's newest."""
    folders = checkpoints_of(run)
    for folder in dict.fromkeys([*best_checkpoints(folders, "score"), *reversed(folders)]):
        if (problem := damage(folder)) is None:
            return folder
        warn(f"{folder} is passed over: {problem}.")
    raise InputError(f"{run} has no whole checkpoint. Train it further, or name another run.")


def _download(name: str) -> Path:
    path = Path(name)
    is_local = (
        path.suffix in (".pt", ".pth", ".bin", ".safetensors") or Path(path.parts[0]).exists()
    )
    is_offline = is_local or not hub_has(name)
    found = (model_file(name, file, is_offline) for file in _WEIGHTS_FILES if not is_local)
    if (weights := next(filter(None, found), None)) is None:
        hub = "" if is_local else ", and no such model is within reach on the Hugging Face Hub"
        raise InputError(f"The checkpoint {name} does not exist{hub}. Check the path.")
    for file in (CONFIG, "tokenizer.json", "tokenizer_config.json", *_shards_of(weights)):
        model_file(name, file, is_offline)
    if (config := weights.with_name(CONFIG)).is_file():
        for file in read_json_map(config).get(EXTRACTOR_LIST, ()):
            model_file(name, file, is_offline)
    return weights.parent
