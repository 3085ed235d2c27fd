"""The head and the loss of image-text contrast."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter_model.word_init import first_word_column

_MOST_WIDTH, _FIRST_GAIN = 256, 0.2
_FIRST_SCALE, _LARGEST_SCALE = 1 / 0.07, 100  # as in CLIP


class Pairs(NamedTuple):
    texts: Tensor  # (B, D), of length 1
    images: Tensor  # (B, D), of length 1
    image_ids: Tensor  # (B,), equal for captions of one image


def row_means(hidden: Tensor, row_lens: Tensor) -> Tensor:
    """hidden: (T, H), rows end to end, and then any fillers. row_lens: (B,). Returns (B, H)."""
    tokens = torch.arange(len(hidden), device=hidden.device)
    row_of = torch.searchsorted(row_lens.cumsum(0), tokens, right=True)
    sums = hidden.new_zeros(len(row_lens) + 1, hidden.size(1), dtype=torch.float32)
    return sums.index_add(0, row_of, hidden.float())[:-1] / row_lens.clamp(min=1)[:, None]


class ContrastHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.text = nn.Linear(width, min(width, _MOST_WIDTH), bias=False)
        self.image = nn.Linear(width, min(width, _MOST_WIDTH), bias=False)
        self.log_scale = nn.Parameter(torch.full((1,), math.log(_FIRST_SCALE)))

    @torch.no_grad()
    def start_as_identity(self) -> None:
        """Compare the words' columns as they are, for an encoder in which those agree already."""
        rows, width = self.text.weight.shape
        passing = torch.eye(width)[first_word_column(width) :][:rows]
        for projection in (self.text, self.image):
            projection.weight.zero_()[: len(passing)] = _FIRST_GAIN * passing

    def forward(self, means: Tensor, is_image: bool) -> Tensor:
        """means: (B, H), of `row_means`. Returns unit vectors (B, D) in float32."""
        return F.normalize((self.image if is_image else self.text)(means).float(), dim=1)

    @property
    def scale(self) -> Tensor:
        return self.log_scale.float().exp().clamp(max=_LARGEST_SCALE)


def contrastive_loss(own: Pairs, others: Pairs | None, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of the `own` pairs among all, and how many find their partner. Both are sums.

    `others` are the rest of the update, without gradients. The own vectors are their negatives too,
    so they get the gradient of the others' losses, although those add nothing to the value. All
    batches' gradients then add up to that of one large batch.
    """
    count = len(own.texts)
    texts, images, ids = own if others is None else map(torch.cat, zip(own, others))
    with torch.autocast(texts.device.type, enabled=False):
        cosines = texts @ images.T
    places = torch.arange(len(ids), device=ids.device)
    is_no_negative = (ids[:, None] == ids) & (places[:, None] != places)
    # Each batch trains the scale by its own losses alone.
    scales = torch.where(places < count, scale, scale.detach())[:, None]
    losses, hits = [], []
    for by_query in (cosines, cosines.T):
        logits = (by_query * scales).masked_fill(is_no_negative, -torch.inf)
        losses.append(F.cross_entropy(logits, places, reduction="none"))
        hits.append(logits[:count].argmax(1) == places[:count])
    each = torch.stack(losses).mean(0)
    of_others = each[count:].sum()
    return each[:count].sum() + (of_others - of_others.detach()), torch.cat(hits).sum() / 2
