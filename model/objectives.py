"""UNITER's objectives, each from a packed batch to its unreduced loss or its scores."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from uniter_model.padded import Batch

if TYPE_CHECKING:
    from uniter_model.pretraining import UniterForPretraining


def mlm(model: "UniterForPretraining", batch: Batch, compute_loss: bool) -> Tensor:
    """The loss (N,), or logits (N, V), at the masked tokens."""
    hidden = model.uniter.encode(batch)
    head = model.word_head
    return head.loss(hidden, batch["targets"])[0] if compute_loss else head(hidden)


OBJECTIVES: dict[str, Callable[["UniterForPretraining", Batch, bool], Any]] = {
    "mlm": mlm,
    "blind_mlm": mlm,
}
