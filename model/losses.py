"""Every loss, unreduced, for the tasks and for UNITER's `forward` alike."""

import torch.nn.functional as F
from torch import Tensor


def label_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy (N,) between scores (N, classes) and labels (N,)."""
    return F.cross_entropy(scores, labels, reduction="none")


def answer_losses(scores: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy (N, answers) between scores and targets of that shape."""
    return F.binary_cross_entropy_with_logits(scores, targets, reduction="none")


def independent_labels_loss(scores: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """Summed binary cross-entropy (N,). All inputs are (N, labels); weights apply to positives."""
    losses = answer_losses(scores, targets)
    return (losses if weights is None else losses * (1 + (weights - 1) * targets)).sum(1)


def squared_error(predicted: Tensor, targets: Tensor) -> Tensor:
    """Each element's squared error, between predictions and targets of one shape."""
    return F.mse_loss(predicted, targets, reduction="none")


def alignment_loss(distances: Tensor, matches: Tensor) -> Tensor:
    """Pull matched pairs together, and push the others apart. distances, matches: (B,)."""
    return distances * (2 * matches - 1)


def likeliest_class(scores: Tensor) -> Tensor:
    """The top class (N,) of scores (N, classes), other than the background at index 0."""
    return scores[:, 1:].argmax(1) + 1


def class_loss(scores: Tensor, soft_labels: Tensor) -> Tensor:
    """Cross-entropy (N,) against the likeliest class. scores, soft_labels: (N, classes)."""
    return label_loss(scores, likeliest_class(soft_labels))


def class_divergence(scores: Tensor, soft_labels: Tensor) -> Tensor:
    """The terms (N, classes) of the KL divergence. scores, soft_labels: (N, classes)."""
    return F.kl_div(scores.log_softmax(1), soft_labels.float(), reduction="none")
