"""Input embeddings of text and of regions."""

import torch
from torch import Tensor, nn

from uniter_model.config import NORM_EPS, UniterConfig
from uniter_model.kernels.linear import Linear, compute_dtype

BOX_FEATURES = 7


def layer_norm(width: int, eps: float = NORM_EPS) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=eps)


class TextEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        size = config.max_position_embeddings, config.hidden_size
        self.position_embeddings = None if config.rotary_base else nn.Embedding(*size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = layer_norm(config.hidden_size, config.norm_eps)

    def forward(self, ids: Tensor, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """ids, positions, types: (T,). Returns (T, H), before dropout."""
        summed = self.word_embeddings(ids)
        if self.position_embeddings is not None:
            summed = summed + self.position_embeddings(positions)
        types = ids.new_zeros(1) if types is None else types
        return self.LayerNorm(summed + self.token_type_embeddings(types))


class RegionEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        super().__init__()
        self.img_linear = Linear(img_dim, config.hidden_size)
        self.img_layer_norm = layer_norm(config.hidden_size)
        self.pos_layer_norm = layer_norm(config.hidden_size)
        self.pos_linear = nn.Linear(BOX_FEATURES, config.hidden_size)
        self.mask_embedding = nn.Embedding(2, img_dim)
        self.LayerNorm = layer_norm(config.hidden_size)

    def forward(
        self, features: Tensor, boxes: Tensor, type_vector: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """features: (R, d). boxes: (R, 7). type_vector: (1 or R, H). mask: (R,) bool."""
        dtype = compute_dtype(next(self.parameters()))
        projected = self.img_linear(features.to(dtype))
        if mask is not None:
            # Swapping after the projection spares a gradient as large as the features.
            masked = self.img_linear(self.mask_embedding(mask.new_ones(1, dtype=torch.long)))
            projected = torch.where(mask[:, None], masked, projected)
        placed = self.pos_layer_norm(self.pos_linear(boxes.to(dtype)))
        return self.LayerNorm(self.img_layer_norm(projected) + placed + type_vector)
