"""The padded batches of UNITER's collators."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from uniter_data.batching.gather import get_gather_index


class Item(tuple):
    """A dataset's item: a plain tuple that also tells its collator the pad id."""

    pad_id = 0

    @classmethod
    def of(cls, pad_id: int, *fields: Any) -> Self:
        item = cls(fields)
        item.pad_id = pad_id
        return item


PaddedBatch = dict[str, Any]  # under UNITER's keys


def pad_id_of(items: Sequence[tuple]) -> int:
    return getattr(items[0], "pad_id", 0)


def pad_tensors(
    tensors: Sequence[Tensor], lens: Sequence[int] | None = None, pad: float = 0
) -> Tensor:
    """B × (T, ...) → (B, max T, ...)."""
    return stack_pad_tensors([tensor[None] for tensor in tensors], lens, pad=pad)


def stack_pad_tensors(
    tensors: Sequence[Tensor],
    lens: Sequence[int] | None = None,
    ns: Sequence[int] | None = None,
    pad: float = 0,
) -> Tensor:
    """N × (Bi, T, ...) → (ΣBi, max T, ...)."""
    lens = [tensor.size(1) for tensor in tensors] if lens is None else lens
    ns = [tensor.size(0) for tensor in tensors] if ns is None else ns
    padded = tensors[0].new_full((sum(ns), max(lens), *tensors[0].shape[2:]), pad)
    first = 0
    for tensor, length, count in zip(tensors, lens, ns):
        padded[first : first + count, :length] = tensor[:, :length]
        first += count
    return padded


def expand_tensors(tensors: Sequence[Tensor], ns: Sequence[int]) -> list[Tensor]:
    """Each tensor with a new first axis of size n, as a view."""
    return [tensor.expand(count, *tensor.shape) for tensor, count in zip(tensors, ns)]


def pad_inputs(
    pad_id: int,
    input_ids: Sequence[Tensor],
    attn_masks: Sequence[Tensor],
    img_feats: Sequence[Tensor] | None = None,
    img_pos_feats: Sequence[Tensor] | None = None,
) -> PaddedBatch:
    """Pad the inputs into the keys that all of UNITER's collators share.

    input_ids: N × (L,), or N × (k, L) for k copies that share the other arguments.
    attn_masks: N × (L+R,). img_feats: N × (R, d). img_pos_feats: N × (R, 7).
    """
    copies = [torch.atleast_2d(ids) for ids in input_ids]
    ns = [len(ids) for ids in copies]
    padded_ids = stack_pad_tensors(copies, pad=pad_id)
    batch = {
        "input_ids": padded_ids,
        "position_ids": torch.arange(padded_ids.size(1))[None],
        "attn_masks": stack_pad_tensors(expand_tensors(attn_masks, ns)),
    }
    if img_feats is not None and img_pos_feats is not None:
        txt_lens = [ids.size(1) for ids in copies for _ in range(len(ids))]
        num_bbs = [len(feat) for feat, count in zip(img_feats, ns) for _ in range(count)]
        batch["img_feat"] = stack_pad_tensors(expand_tensors(img_feats, ns))
        batch["img_pos_feat"] = stack_pad_tensors(expand_tensors(img_pos_feats, ns))
        batch["gather_index"] = get_gather_index(
            txt_lens, num_bbs, sum(ns), padded_ids.size(1), batch["attn_masks"].size(1)
        )
    return batch
