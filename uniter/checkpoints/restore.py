"""From a checkpoint to a model that is ready to use."""

import os
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import torch

from uniter.checkpoints.folder import Description
from uniter.checkpoints.locate import Checkpoint, read_checkpoint
from uniter.config.files import SIZES, read_model_config
from uniter_data import InputError, Vocabulary
from uniter_model import LoadReport, ModelError, UniterConfig, UniterForPretraining, load_weights
from uniter_model.pretraining import IMG_DIM, IMG_LABEL_DIM
from uniter_model.weights import CLASSIFIER, IMG_LINEAR, WORD_EMBEDDINGS, State

REGION_LAYERS = "uniter.img_embeddings"


@dataclass
class RestoredModel:
    path: Path
    model: UniterForPretraining
    description: Description
    stored_dtype: torch.dtype

    @property
    def sees_regions(self) -> bool:
        return REGION_LAYERS not in self.description.untrained

    def require(self, part: str, fix: str) -> None:
        if part in self.description.untrained:
            raise InputError(f"{self.path} has no trained {part}. {fix}")


def restore_model(
    checkpoint: str | os.PathLike[str], model_config: str | None = None
) -> RestoredModel:
    """The model in evaluation mode, on the CPU."""
    found = read_checkpoint(checkpoint)
    config = config_for(found, model_config) if model_config else found.description.config
    if config is None:
        raise InputError(f"{found.path} does not hold the model's size. Pass --model_config too.")
    model = UniterForPretraining(config, *widths_of(found.weights))
    report = load_into(model, found, found.weights)
    if report.concerns:
        raise InputError(
            f"{found.path} does not fit: {'; '.join(report.concerns)}. Check --model_config."
        )
    untrained = sorted({*found.description.untrained, *report.fresh_parts})
    description = replace(found.description, config=config, untrained=untrained)
    stored_dtype = reduce(
        torch.promote_types, (w.dtype for w in found.weights.values()), torch.half
    )
    return RestoredModel(found.path, model.eval(), description, stored_dtype)


def config_for(checkpoint: Checkpoint, model_config: str) -> UniterConfig:
    """A named size takes its vocabulary from the checkpoint."""
    config = read_model_config(model_config)
    if model_config.lower() in SIZES and WORD_EMBEDDINGS in checkpoint.weights:
        config = replace(config, vocab_size=len(checkpoint.weights[WORD_EMBEDDINGS]))
    stored = checkpoint.description.config
    # No weight's shape would give this one away.
    if stored is not None and stored.num_attention_heads != config.num_attention_heads:
        raise InputError(
            f"{checkpoint.path} has {stored.num_attention_heads} attention heads, but model_config "
            f"{model_config} has {config.num_attention_heads}. Use the checkpoint's config.json."
        )
    return config


def widths_of(weights: State) -> tuple[int, int]:
    """The width of the features and the number of region classes."""
    return (
        weights[IMG_LINEAR].size(-1) if IMG_LINEAR in weights else IMG_DIM,
        weights[CLASSIFIER].size(0) if CLASSIFIER in weights else IMG_LABEL_DIM,
    )


def load_into(model: UniterForPretraining, checkpoint: Checkpoint, weights: State) -> LoadReport:
    try:
        return load_weights(model, weights)
    except ModelError as error:
        raise InputError(f"The checkpoint {checkpoint.path} does not fit: {error}") from None


def check_same_tokenizer(
    data: Vocabulary, data_path: Path | str, other: Vocabulary | None, other_path: Path | str
) -> None:
    if other is not None and not data.matches(other):
        raise InputError(
            f"{data_path} and {other_path} have different tokenizers ({data.name}, vocabulary of "
            f"{data.size:,}, and {other.name}, {other.size:,}), so their ids mean different words. "
            "Run `uniter prepare-text` again with the matching --tokenizer."
        )
