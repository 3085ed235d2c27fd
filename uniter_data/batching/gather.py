"""The order in which the encoder sees text and regions."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike


def starts(lens: np.ndarray) -> np.ndarray:
    """Where each run begins when runs of these lengths are laid end to end."""
    return np.cumsum(lens) - lens


def concat_ranges(firsts: ArrayLike, lens: np.ndarray) -> np.ndarray:
    """`arange(first, first + length)` for each pair, end to end."""
    return np.arange(lens.sum()) + np.repeat(np.asarray(firsts) - starts(lens), lens)


def joined_order(
    txt_starts: np.ndarray, txt_lens: np.ndarray, img_starts: np.ndarray, num_bbs: np.ndarray
) -> np.ndarray:
    """Row after row, the indices of its text and then of its regions. All arguments: (B,)."""
    firsts = np.stack([txt_starts, img_starts], axis=1).ravel()
    return concat_ranges(firsts, np.stack([txt_lens, num_bbs], axis=1).ravel())


def get_gather_index(
    txt_lens: Sequence[int], num_bbs: Sequence[int], batch_size: int, max_len: int, out_size: int
) -> torch.Tensor:
    """(batch_size, out_size): turns [padded text, padded regions] into text, regions, padding."""
    text, regions = np.asarray(txt_lens, np.int64), np.asarray(num_bbs, np.int64)
    index = np.tile(np.arange(out_size), (batch_size, 1))
    index[index < (text + regions)[:, None]] = joined_order(
        np.zeros_like(text), text, np.full_like(text, max_len), regions
    )
    return torch.from_numpy(index)
