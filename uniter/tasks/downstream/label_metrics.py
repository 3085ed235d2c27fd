"""F1 and AUROC with scikit-learn's values, fast enough for a bootstrap over thousands of labels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.kernels.linear import linear

_BYTES_AT_ONCE = 48
_BIT_PLACES = np.arange(8, dtype=np.uint8)[::-1, None]
_SPARSE_SHARE = 0.1  # of bytes with a mark; beyond it, a matrix product is faster


def macro_f1(right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> float:
    """All: (classes,) counts. The mean is over the classes that are true or predicted at all."""
    occurs = predicted + true > 0
    return float(np.mean(2 * right[occurs] / (predicted + true)[occurs])) if occurs.any() else 0.0


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """How often a positive outscores a negative. A tie counts as half."""
    ordered = np.sort(negatives)
    beaten = sum(np.searchsorted(ordered, positives, side).sum() for side in ("left", "right"))
    return float(beaten / 2 / len(positives) / len(negatives))


def marked_rows(marks: np.ndarray) -> np.ndarray:
    """marks: (rows, labels / 8) of packed bits. Returns how many rows mark each label."""
    return np.stack([(marks >> place & 1).sum(0) for place in _BIT_PLACES], 1).ravel().astype(int)


def resampled_f1(
    predicted: np.ndarray, truth: np.ndarray, resamples: Sequence[np.ndarray]
) -> tuple[list[float], list[float]]:
    """Each resample's macro and micro F1. predicted, truth: (rows, labels / 8) of packed bits."""
    drawn = np.empty((len(resamples), len(truth)), np.float32)
    for times, rows in zip(drawn, resamples):
        times[:] = np.bincount(rows, minlength=len(truth))
    counts = partial(_counts, torch.from_numpy(drawn), torch.from_numpy(drawn).T.contiguous())
    totals = torch.zeros(4, len(resamples), dtype=torch.float64)
    for first in range(0, truth.shape[1], _BYTES_AT_ONCE):
        said, true = (marks[:, first : first + _BYTES_AT_ONCE] for marks in (predicted, truth))
        twice_right = 2 * counts(said & true).double()
        marked = (counts(said) + counts(true)).double()
        scores = twice_right / marked.clamp(min=1)
        totals += torch.stack(
            [each.sum(0) for each in (scores, marked.sign(), twice_right, marked)]
        )
    macro, micro = totals[0::2] / totals[1::2].clamp(min=1)
    return macro.tolist(), micro.tolist()


def _counts(by_resample: Tensor, by_row: Tensor, marks: np.ndarray) -> Tensor:
    """How often each label is marked in each resample: (labels, resamples).

    by_resample: (resamples, rows), how often each row was drawn. by_row: its transpose.
    marks: (rows, labels / 8).
    """
    labels, has_mark = 8 * marks.shape[1], marks != 0
    if np.count_nonzero(has_mark) > _SPARSE_SHARE * marks.size:
        bits = torch.from_numpy(marks.T.copy()[:, None] >> _BIT_PLACES & 1).flatten(0, 1)
        return linear(bits.float(), by_resample, torch.zeros(len(by_resample)))
    rows, places = np.divmod(np.flatnonzero(has_mark), marks.shape[1])
    entries, in_byte = np.nonzero(np.unpackbits(marks[rows, places][:, None], axis=1))
    marked = 8 * places[entries] + in_byte
    order = np.argsort(marked)
    firsts = torch.from_numpy(np.searchsorted(marked[order], np.arange(labels)))
    return F.embedding_bag(torch.from_numpy(rows[entries][order]), by_row, firsts, mode="sum")
