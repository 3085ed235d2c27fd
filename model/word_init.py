"""A start for training from scratch in which words that keep the same company already lie close.

Counting gives in seconds what masking, which sees a word only now and then, takes epochs to learn.
The vectors factorise positive pointwise mutual information (Levy and Goldberg 2014).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.backbone import UniterModel
from uniter_model.heads import WordHead

_OFFSETS = (-2, -1, 1, 2)
_MOST_FACTORS = 128


def first_word_column(width: int) -> int:
    """The columns before it are left to positions."""
    return width // 4


@torch.no_grad()
def start_words_from_counts(model: UniterModel, head: WordHead, text: Tensor) -> None:
    """text: (N,), the ids of sentences one after another, each between CLS and SEP."""
    words, width = model.embeddings.word_embeddings.weight, model.config.hidden_size
    # Rows of about unit length give logits that tell words apart from the first update.
    for table in filter(
        None, [model.embeddings.word_embeddings, model.embeddings.position_embeddings]
    ):
        table.weight *= width**-0.5 / model.config.initializer_range
    ids, numbers, counts = text.unique(return_inverse=True, return_counts=True)
    first = first_word_column(width)
    vectors = _factors(_associations(numbers, counts.double()), width - first)
    words[ids, first:] = (vectors * width**-0.5).to(words.dtype)

    # As Good and Turing estimate, absent words together are as likely as those that came once.
    head.bias.fill_(max(1, int((counts == 1).sum())) / max(1, len(words) - len(ids)))
    # CLS is frequent but never a target, and under `pool_unseen` training would not lower its bias.
    targets = ids != text[0]
    head.bias.clamp_(max=0.5)[ids[targets]] = counts[targets].to(head.bias.dtype)
    head.bias.log_()


def _associations(numbers: Tensor, counts: Tensor) -> Tensor:
    """numbers: (N,), below S. counts: (S,). Sparse (S, 4S): words by neighbours at each offset."""
    size = len(counts)
    span = size * len(_OFFSETS)
    neighbours = [numbers.roll(offset) + n * size for n, offset in enumerate(_OFFSETS)]
    pairs, together = (numbers * span + torch.stack(neighbours)).unique(return_counts=True)
    rows, columns = pairs // span, pairs % span
    by_chance = F.normalize(counts**0.75, p=1, dim=0)  # flattened, or rare neighbours would rule
    values = (together / counts[rows] / by_chance[columns % size]).log().clamp(min=0)
    lengths = torch.zeros_like(counts).index_add_(0, rows, values**2).sqrt().clamp(min=1e-6)
    values *= (counts**0.25 / lengths)[rows]
    places = torch.stack([rows, columns])
    return torch.sparse_coo_tensor(places, values, (size, span), check_invariants=True).coalesce()


def _factors(matrix: Tensor, width: int) -> Tensor:
    """matrix: sparse (S, C). Returns (S, width) of unit variance, spread over all columns."""
    rank = min(_MOST_FACTORS, width, len(matrix))
    left, strengths, _ = torch.svd_lowrank(matrix, rank)
    rotation, _ = torch.linalg.qr(torch.randn(width, rank, dtype=matrix.dtype))
    vectors = F.normalize(left * strengths.sqrt(), dim=1) @ rotation.T
    vectors -= vectors.mean(0)
    return vectors / vectors.std().clamp(min=1e-6)
