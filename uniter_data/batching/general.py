"""Collators for any dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from uniter_data.datasets.pretraining.masking import IGNORED


def pad_to_largest(tensors: Sequence[Any], pad: float) -> Tensor:
    """B tensors of one rank → (B, *the largest size on each axis)."""
    tensors = [torch.as_tensor(tensor) for tensor in tensors]
    if len({tensor.dim() for tensor in tensors}) > 1:
        raise ValueError("Tensors of different ranks cannot be padded together.")
    largest = map(max, zip(*(tensor.shape for tensor in tensors)))
    padded = tensors[0].new_full((len(tensors), *largest), pad)
    for target, tensor in zip(padded, tensors):
        target[tuple(map(slice, tensor.shape))] = tensor
    return padded


def pad_collate(items: Sequence[Any], pad: float | Mapping[str, float] = 0) -> Any:
    """Pads tensors, or tuples or dicts of them. `pad` may be a value for each key; strings stay."""
    first = items[0]
    if isinstance(first, Mapping):
        values = pad if isinstance(pad, Mapping) else dict.fromkeys(first, pad)
        return {
            key: pad_collate([item[key] for item in items], values.get(key, 0)) for key in first
        }
    if isinstance(first, tuple):
        return tuple(pad_collate(column, pad) for column in zip(*items))
    if isinstance(first, str):
        return list(items)
    return pad_to_largest(items, 0 if isinstance(pad, Mapping) else pad)


@dataclass
class FixedSizeCollator:
    """Fills a short batch of dicts up to `batch_size`, and adds `is_real` (batch_size,).

    Keys without a value in `pad` get -1 if their name has `label` in it, and else 0, so the
    filler is ignored by a loss and switches masks off.
    """

    batch_size: int
    pad: Mapping[str, float] = field(default_factory=dict)
    collate: Callable[[Sequence[Any]], dict[str, Tensor]] | None = None

    def __call__(self, items: Sequence[Any]) -> dict[str, Tensor]:
        missing = self.batch_size - len(items)
        if missing < 0:
            raise ValueError(f"{len(items)} items do not fit a batch of {self.batch_size}.")
        if self.collate is None:
            batch = pad_collate(items, {key: self._pad_of(key) for key in items[0]})
        else:
            batch = self.collate(items)
        for key, values in batch.items():
            if torch.is_tensor(values) and len(values) == len(items):
                filler = values.new_full((missing, *values.shape[1:]), self._pad_of(key))
                batch[key] = torch.cat([values, filler])
        return batch | {"is_real": torch.arange(self.batch_size) < len(items)}

    def _pad_of(self, key: str) -> float:
        return self.pad.get(key, IGNORED if "label" in key else 0)
