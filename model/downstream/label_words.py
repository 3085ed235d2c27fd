"""Scoring labels by their words, through the word head."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALMOST_ONE = 1 - 1e-6


class LabelWords:
    """An example has M masks: one row of k masks for each length k of label, shortest first."""

    def __init__(self, label_ids: Sequence[Sequence[int]]) -> None:
        lengths = sorted(set(map(len, label_ids)))
        first_mask = dict(zip(lengths, accumulate([0, *lengths])))
        self._masks = sum(lengths)
        places, ids = torch.zeros(2, len(label_ids), lengths[-1], dtype=torch.long)
        weights = torch.zeros(len(label_ids), lengths[-1])
        for label, own in enumerate(label_ids):
            places[label, : len(own)] = first_mask[len(own)] + torch.arange(len(own))
            ids[label, : len(own)] = torch.tensor(own)
            weights[label, : len(own)] = 1 / len(own)
        self._by_device = {weights.device: (places, ids, weights)}

    def scores(self, token_scores: Tensor) -> Tensor:
        """token_scores: (B * M, V), at the masks. Returns each label's mean, (B, labels).

        A word's pieces imply each other, so a sum of log-probabilities would count it twice.
        """
        if (device := token_scores.device) not in self._by_device:
            places, ids, weights = next(iter(self._by_device.values()))
            self._by_device[device] = places.to(device), ids.to(device), weights.to(device)
        places, ids, weights = self._by_device[device]
        return (token_scores.unflatten(0, (-1, self._masks))[:, places, ids] * weights).sum(2)


def log_odds(scores: Tensor) -> Tensor:
    """(B, labels) → (B, labels), whose sigmoid is the softmax of `scores`."""
    log_probs = scores.log_softmax(1)
    return log_probs - torch.log1p(-log_probs.exp().clamp(max=_ALMOST_ONE))
