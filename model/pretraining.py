"""The encoder with its pretraining heads."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from uniter_model.backbone import UniterModel
from uniter_model.config import UniterConfig
from uniter_model.errors import ModelError
from uniter_model.heads import ClassHead, FeatureHead, WordHead
from uniter_model.objectives import OBJECTIVES
from uniter_model.padded import Batch, pack_batch
from uniter_model.weights import (
    IMG_DIM,
    IMG_LABEL_DIM,
    LoadReport,
    load_weights,
    sized_for,
    widths_of,
    with_uniter_names,
)


class UniterForPretraining(nn.Module):
    def __init__(
        self, config: UniterConfig, img_dim: int = IMG_DIM, img_label_dim: int = IMG_LABEL_DIM
    ) -> None:
        super().__init__()
        self.config, self.img_dim, self.img_label_dim = config, img_dim, img_label_dim
        self.uniter = UniterModel(config, img_dim)
        self.cls = nn.ModuleDict({"predictions": WordHead(self.uniter.embeddings.word_embeddings)})
        self.feat_regress = FeatureHead(self.uniter.img_embeddings.img_linear)
        self.region_classifier = ClassHead(config.hidden_size, img_label_dim)
        self.itm_output = nn.Linear(config.hidden_size, 2)
        self.task_heads = nn.ModuleDict()  # heads that UNITER does not have
        self.load_report: LoadReport | None = None
        self.apply(self.init_weights)

    @property
    def word_head(self) -> WordHead:
        return cast(WordHead, self.cls["predictions"])

    def init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def grow_embeddings(self, vocab_size: int = 0, types: Sequence[int] = ()) -> None:
        """To `vocab_size` words, drawn anew, and `len(types)` types, each a copy of the row named.

        Rows that are there already stay, so a grown checkpoint may be grown again.
        """
        words = self.uniter.embeddings.word_embeddings
        kinds = self.uniter.embeddings.token_type_embeddings
        drawn = words.weight.new_empty(max(0, vocab_size - len(words.weight)), words.embedding_dim)
        nn.init.normal_(drawn, std=self.config.initializer_range)
        for parameter, rows in (
            (words.weight, drawn),
            (self.word_head.bias, drawn.new_zeros(len(drawn))),
            (kinds.weight, kinds.weight.data[list(types[len(kinds.weight) :])]),
        ):
            parameter.data = torch.cat([parameter.data, rows])  # in place, which keeps the ties
        words.num_embeddings, kinds.num_embeddings = len(words.weight), len(kinds.weight)
        self.config = self.uniter.config = sized_for(self.config, self.state_dict())

    @classmethod
    def from_pretrained(
        cls,
        config_file: str | os.PathLike[str] | UniterConfig,
        state_dict: Mapping[str, Tensor],
        img_dim: int | None = None,
        img_label_dim: int | None = None,
    ) -> Self:
        """An empty `state_dict` gives random weights. Widths default to the file's own."""
        state = with_uniter_names(state_dict)
        if not isinstance(config_file, UniterConfig):
            config_file = UniterConfig.from_json_file(config_file)
        widths = widths_of(state)
        model = cls(config_file, img_dim or widths[0], img_label_dim or widths[1])
        if state_dict:
            try:
                model.load_report = load_weights(model, state)
            except ModelError as error:
                raise ModelError(f"The state_dict does not fit: {error}") from None
            if model.load_report.concerns:
                warnings.warn(str(model.load_report), stacklevel=2)
        return model

    def forward(self, batch: Batch, task: str, compute_loss: bool = True) -> Any:
        """The unreduced loss of a padded or packed batch, or its scores."""
        if task not in OBJECTIVES:
            raise ValueError(f"Unknown task {task!r}. Choose from: {', '.join(OBJECTIVES)}.")
        order = None
        if "row_lens" not in batch:
            batch, order = pack_batch(batch)
        result = OBJECTIVES[task](self, batch, compute_loss)
        return result if order is None else result[order]
