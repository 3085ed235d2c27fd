"""The heads. Attribute names are those of UNITER's checkpoints."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter_model.config import NORM_EPS
from uniter_model.embeddings import layer_norm
from uniter_model.kernels.vocabulary_loss import vocabulary_logits, vocabulary_loss


class _Transform(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.dense = nn.Linear(width, width)
        self.LayerNorm = layer_norm(width, eps)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.LayerNorm(F.gelu(self.dense(hidden)))


class WordHead(nn.Module):
    """BERT's MLM head, whose decoder is the word embedding."""

    def __init__(self, word_embeddings: nn.Embedding, eps: float = NORM_EPS) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(word_embeddings.num_embeddings))
        self.transform = _Transform(word_embeddings.embedding_dim, eps)
        self.decoder = nn.ParameterDict({"weight": word_embeddings.weight})
        self.seen: Tensor | None
        self.register_buffer("seen", None, persistent=False)

    def pool_unseen(self, seen: Tensor) -> None:
        """In training, let all tokens outside `seen` (S,), ascending ids, share one logit.

        Never being a target, they would all move alike, yet they can be most of the vocabulary.
        """
        self.seen = seen if len(seen) < len(self.bias) else None

    def forward(self, hidden: Tensor) -> Tensor:
        """(..., H) → logits (..., V)."""
        return vocabulary_logits(self.transform(hidden), self.decoder["weight"], self.bias)

    def loss(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """hidden: (N, H). targets: (N,), negative to ignore. Returns the loss and hits, (N,)."""
        weight: Tensor = self.decoder["weight"]
        bias: Tensor = self.bias
        if self.seen is not None and self.training:
            weight, bias = _pooled(weight, self.seen), _pooled(bias, self.seen)
            bias[-1] += math.log(len(self.bias) - len(self.seen))
            targets = torch.where(targets < 0, targets, torch.searchsorted(self.seen, targets))
        return vocabulary_loss(self.transform(hidden), weight, bias, targets)


def _pooled(rows: Tensor, kept: Tensor) -> Tensor:
    """(V, ...) → (S + 1, ...): the rows `kept` (S,), then the mean of all others."""
    chosen = rows.index_select(0, kept)
    others = (rows.sum(0) - chosen.sum(0)) / (len(rows) - len(kept))
    return torch.cat([chosen, others[None]])


class FeatureHead(nn.Module):
    """Regresses region features through the transposed input projection."""

    def __init__(self, img_linear: nn.Linear) -> None:
        super().__init__()
        width = img_linear.out_features
        self.weight = img_linear.weight
        self.bias = nn.Parameter(torch.zeros(img_linear.in_features))
        self.net = nn.Sequential(nn.Linear(width, width), nn.GELU(), layer_norm(width))

    def forward(self, hidden: Tensor) -> Tensor:
        """(N, H) → (N, d)."""
        return F.linear(self.net(hidden), self.weight.T, self.bias)


class ClassHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), layer_norm(width), nn.Linear(width, classes)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        """(N, H) → logits (N, classes)."""
        return self.net(hidden)


class AnswerHead(nn.Sequential):
    """Pooled states (B, H) → scores (B, answers), as UNITER's for VQA."""

    def __init__(self, width: int, answers: int) -> None:
        inner = 2 * width
        super().__init__(
            nn.Linear(width, inner), nn.GELU(), layer_norm(inner), nn.Linear(inner, answers)
        )
