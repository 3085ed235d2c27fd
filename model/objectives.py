"""UNITER's objectives, each from a packed batch to its unreduced loss or its scores."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from uniter_model.padded import Batch
from uniter_model.transport import alignment_distances

if TYPE_CHECKING:
    from uniter_model.pretraining import UniterForPretraining


def mlm(model: "UniterForPretraining", batch: Batch, compute_loss: bool) -> Tensor:
    """The loss (N,), or logits (N, V), at the masked tokens."""
    hidden = model.uniter.encode(batch)
    head = model.word_head
    return head.loss(hidden, batch["targets"])[0] if compute_loss else head(hidden)


def mrfr(model: "UniterForPretraining", batch: Batch, compute_loss: bool) -> Tensor:
    """The squared error, or the predicted features, at the masked regions: (N, d)."""
    predicted = model.feat_regress(model.uniter.encode(batch)).float()
    return (
        F.mse_loss(predicted, batch["targets"].float(), reduction="none")
        if compute_loss
        else predicted
    )


def mrc(model: "UniterForPretraining", batch: Batch, compute_loss: bool) -> Tensor:
    """The loss (N,), or logits (N, classes), at the masked regions."""
    scores = model.region_classifier(model.uniter.encode(batch)).float()
    return class_loss(scores, batch["targets"]) if compute_loss else scores


def mrckl(model: "UniterForPretraining", batch: Batch, compute_loss: bool) -> Tensor:
    """The divergence, or logits, at the masked regions: (N, classes)."""
    scores = mrc(model, batch, compute_loss=False)
    return class_divergence(scores, batch["targets"]) if compute_loss else scores


def itm(
    model: "UniterForPretraining", batch: Batch, compute_loss: bool
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The loss (B,) or logits (B, 2), and any distances of the matched and mismatched pairs."""
    scores, distances = match_scores(model, batch)
    result = F.cross_entropy(scores, batch["targets"], reduction="none") if compute_loss else scores
    if distances is None:
        return result, None
    return result, (distances[batch["targets"] == 1], distances[batch["targets"] == 0])


def match_scores(model: "UniterForPretraining", batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Logits (B, 2), and transport distances (B,) unless the batch asks only for CLS."""
    hidden, distances = model.uniter.encode(batch), None
    if "outputs" not in batch:
        distances = alignment_distances(hidden, batch)
        hidden = hidden.index_select(0, batch["row_lens"].cumsum(0) - batch["row_lens"])
    return model.itm_output(model.uniter.pooler(hidden)).float(), distances


def likeliest_class(scores: Tensor) -> Tensor:
    """(N, classes) → (N,), never the background at index 0."""
    return scores[:, 1:].argmax(1) + 1


def class_loss(scores: Tensor, soft_labels: Tensor) -> Tensor:
    """Both: (N, classes). Returns (N,)."""
    return F.cross_entropy(scores, likeliest_class(soft_labels), reduction="none")


def class_divergence(scores: Tensor, soft_labels: Tensor) -> Tensor:
    """Both, and the result: (N, classes)."""
    return F.kl_div(scores.log_softmax(1), soft_labels.float(), reduction="none")


OBJECTIVES: dict[str, Callable[["UniterForPretraining", Batch, bool], Any]] = {
    "mlm": mlm,
    "blind_mlm": mlm,
    "mrfr": mrfr,
    "mrc": mrc,
    "mrckl": mrckl,
    "mrc-kl": mrckl,
    "itm": itm,
}
