"""Every loss, unreduced, for the tasks and for UNITER's `forward` alike."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.padded import Batch
from uniter_model.transport import alignment_distances

if TYPE_CHECKING:
    from uniter_model.pretraining import UniterForPretraining


def mlm(model: "UniterForPretraining", batch: Batch, compute_loss: bool) -> Tensor:
    """The loss (N,), or logits (N, V), at the masked tokens."""
    if compute_loss:
        return word_loss(model, batch)[0]
    return model.word_head(model.uniter.encode(batch))


def word_loss(model: "UniterForPretraining", batch: Batch) -> tuple[Tensor, Tensor]:
    """The loss (N,) and top-1 hits (N,) at the outputs."""
    return model.word_head.loss(model.uniter.encode(batch), batch["targets"])


def sentence_and_word_states(model: "UniterForPretraining", batch: Batch) -> tuple[Tensor, Tensor]:
    """For BERT's rows, whose outputs are CLS and then the masked words: (B, H) and (N, H)."""
    hidden, words = model.uniter.encode(batch), batch["words_of_row"]
    rows, targets = (torch.arange(len(t), device=t.device) for t in (words, batch["targets"]))
    word_ends = words.cumsum(0)
    cls_places = word_ends - words + rows
    word_places = targets + torch.searchsorted(word_ends, targets, right=True) + 1
    # Fillers' places may lie past the end.
    cls, masked = (hidden.index_select(0, at % len(hidden)) for at in (cls_places, word_places))
    return model.uniter.pooler(cls), masked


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
    result = label_loss(scores, batch["targets"]) if compute_loss else scores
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


def label_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """scores: (N, classes). labels: (N,). Returns (N,)."""
    return F.cross_entropy(scores, labels, reduction="none")


def pooled_states(model: "UniterForPretraining", batch: Batch) -> Tensor:
    """(B, H), for rows whose only output is CLS."""
    return model.uniter.pooler(model.uniter.encode(batch))


def answer_losses(scores: Tensor, targets: Tensor) -> Tensor:
    """Both, and the result: (N, answers). Each answer is judged on its own."""
    return F.binary_cross_entropy_with_logits(scores, targets, reduction="none")


def independent_labels_loss(scores: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """scores, targets: (N, labels). weights: the same, of positive targets. Returns (N,)."""
    losses = answer_losses(scores, targets)
    return (losses if weights is None else losses * (1 + (weights - 1) * targets)).sum(1)


def squared_error(predicted: Tensor, targets: Tensor) -> Tensor:
    """All: (N,)."""
    return F.mse_loss(predicted, targets, reduction="none")


def alignment_loss(distances: Tensor, matches: Tensor) -> Tensor:
    """Both, and the result: (B,). It pulls matched pairs together and pushes the others apart."""
    return distances * (2 * matches - 1)


def likeliest_class(scores: Tensor) -> Tensor:
    """(N, classes) → (N,), never the background at index 0."""
    return scores[:, 1:].argmax(1) + 1


def class_loss(scores: Tensor, soft_labels: Tensor) -> Tensor:
    """Both: (N, classes). Returns (N,)."""
    return label_loss(scores, likeliest_class(soft_labels))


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
