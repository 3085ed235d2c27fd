"""Input embeddings of text and of regions."""

import torch
from torch import Tensor, nn

from uniter_model.config import NORM_EPS, UniterConfig
from uniter_model.kernels.linear import compute_dtype, linear

BOX_FEATURES = 7


def layer_norm(width: int, eps: float = NORM_EPS) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=eps)


class TextEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = layer_norm(config.hidden_size, config.norm_eps)

    def forward(self, ids: Tensor, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """ids, positions, types: (T,). Returns (T, H), before dropout."""
        table = self.token_type_embeddings
        type_vectors = table.weight[0] if types is None else table(types)
        summed = self.word_embeddings(ids) + self.position_embeddings(positions) + type_vectors
        return self.LayerNorm(summed)


class RegionEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        super().__init__()
        self.img_linear = nn.Linear(img_dim, config.hidden_size)
        self.img_layer_norm = layer_norm(config.hidden_size)
        self.pos_layer_norm = layer_norm(config.hidden_size)
        self.pos_linear = nn.Linear(BOX_FEATURES, config.hidden_size)
        self.mask_embedding = nn.Embedding(2, img_dim)
        self.LayerNorm = layer_norm(config.hidden_size)

    def forward(
        self, features: Tensor, boxes: Tensor, type_vector: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """features: (R, d). boxes: (R, 7). type_vector: (H,) or (R, H). mask: (R,) bool."""
        dtype = compute_dtype(self.img_linear.weight)
        projected = linear(features.to(dtype), self.img_linear.weight, self.img_linear.bias)
        if mask is not None:
            # Swapping after the projection spares a gradient as large as the features.
            masked = self.img_linear(self.mask_embedding.weight[1])
            projected = torch.where(mask[:, None], masked, projected)
        placed = self.pos_layer_norm(self.pos_linear(boxes.to(dtype)))
        return self.LayerNorm(self.img_layer_norm(projected) + placed + type_vector)
