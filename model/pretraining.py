"""The encoder with its pretraining heads."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from uniter_model.backbone import UniterModel
from uniter_model.config import UniterConfig
from uniter_model.heads import ClassHead, FeatureHead, WordHead
from uniter_model.objectives import OBJECTIVES
from uniter_model.padded import Batch, pack_batch
from uniter_model.weights import (
    IMG_DIM,
    IMG_LABEL_DIM,
    LoadReport,
    load_state,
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
        words = self.uniter.embeddings.word_embeddings
        self.cls = nn.ModuleDict({"predictions": WordHead(words, config.norm_eps)})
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
        self.uniter.init_weights(module)

    def grow_embeddings(self, vocab_size: int = 0, types: Sequence[int] = ()) -> None:
        """As the encoder's, with the word head."""
        self.uniter.grow_embeddings(vocab_size, types)
        self.config, bias = self.uniter.config, self.word_head.bias
        bias.data = torch.cat([bias.data, bias.new_zeros(self.config.vocab_size - len(bias))])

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
        model.load_report = load_state(model, state) if state_dict else None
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
