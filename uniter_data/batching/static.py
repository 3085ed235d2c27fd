"""Padding every packed batch of a task to one shape."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uniter_data.batching.packing import Batch

FILLER_TARGET = -100  # which cross-entropy ignores; all other fillers are zeros
# Fillers that all named one position would serialise the backward scatter.
_INDEX_KEYS = ("token_ids", "token_positions", "token_source", "outputs")


def token_count(batch: Batch) -> int:
    return len(batch["token_source" if "token_source" in batch else "token_ids"])


class Slot(NamedTuple):
    """The room for one tensor of a batch."""

    capacity: int
    item_shape: torch.Size
    dtype: torch.dtype
    spread: int = 0  # fillers count up to this, again and again


@dataclass(frozen=True)
class StaticShape:
    tokens: int
    slots: dict[str, Slot]
    maxima: dict[str, int]  # for the batch's whole numbers, such as max_row_len

    def holds(self, batch: Batch) -> bool:
        """One filler token is always left, so that an empty row begins at a token."""
        return (
            batch.keys() == self.slots.keys() | self.maxima.keys()
            and all(_fits(batch[name], slot) for name, slot in self.slots.items())
            and all(batch[name] <= most for name, most in self.maxima.items())
            and token_count(batch) < self.tokens
        )


def _fits(value: object, slot: Slot) -> bool:
    return (
        isinstance(value, Tensor)
        and (value.shape[1:], value.dtype) == (slot.item_shape, slot.dtype)
        and value.dim() > 0
        and len(value) <= slot.capacity
    )


class StaticBatch:
    """Lasting tensors of one shape, which each batch is copied into.

    Real entries come first in every tensor. The added rows are empty, and no real row sees a
    filler token.
    """

    def __init__(self, shape: StaticShape, device: torch.device) -> None:
        self._fillers = {name: _fillers(name, slot, device) for name, slot in shape.slots.items()}
        self._tensors = {
            name: filler.contiguous().clone() for name, filler in self._fillers.items()
        }
        self._numbers = {**shape.maxima, "has_fillers": True}
        if "targets" in shape.slots:
            self._places = torch.arange(shape.slots["targets"].capacity, device=device)
            self._tensors["target_is_real"] = self._places < 0

    @property
    def batch(self) -> Batch:
        return Batch(self._tensors | self._numbers)

    def fill(self, batch: Batch) -> None:
        """`batch` must be one that the shape holds."""
        for name, filler in self._fillers.items():
            values = batch[name]
            if name == "token_source":  # regions lie behind the text, which has grown
                text = len(batch["token_ids"])
                values = values.add(values >= text, alpha=len(self._fillers["token_ids"]) - text)
            torch.cat([values, filler[len(values) :]], out=self._tensors[name])
        if "targets" in batch:
            torch.lt(self._places, len(batch["targets"]), out=self._tensors["target_is_real"])


def _fillers(name: str, slot: Slot, device: torch.device) -> Tensor:
    if name in _INDEX_KEYS:
        return torch.arange(slot.capacity, dtype=slot.dtype, device=device) % slot.spread
    is_label = name == "targets" and slot.dtype.is_signed and not slot.dtype.is_floating_point
    value = torch.full((), FILLER_TARGET * is_label, dtype=slot.dtype, device=device)
    return value.expand(slot.capacity, *slot.item_shape)
