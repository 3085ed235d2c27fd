"""Where the tokens of a flat, unpadded batch sit in the padded grid that attention needs.

Sizes come from Python ints in the batch, so building a layout never waits for the device.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


def run_starts(lens: Tensor) -> Tensor:
    """(B,) → (B,): where each run begins when they are laid end to end."""
    return lens.cumsum(0) - lens


def padded_runs(flat: Tensor, firsts: Tensor, lens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """flat: (T, ...). firsts, lens: (B,). Returns (B, width, ...), and which cells are real."""
    cells = torch.arange(len(lens) * width, device=flat.device).view(len(lens), width)
    is_real = cells[0] < lens[:, None]
    # Padding that all named one token would serialise the backward scatter.
    tokens = torch.where(is_real, firsts[:, None] + cells[0], cells % len(flat))
    return flat.index_select(0, tokens.flatten()).unflatten(0, tokens.shape), is_real


class RowGrid(NamedTuple):
    """T flat tokens in B rows of S cells."""

    token_of_cell: Tensor  # (B, S); a padding cell repeats some real token
    cell_of_token: Tensor  # (T,), into the flattened grid
    is_real: Tensor  # (B, S) bool

    @classmethod
    def of(cls, lens: Tensor, width: int, total: int) -> Self:
        """lens: (B,) tokens in each row, which sum to `total`."""
        starts = run_starts(lens)
        columns = torch.arange(width, device=lens.device)
        shifts = torch.arange(len(lens), device=lens.device) * width - starts
        return cls(
            (starts[:, None] + columns).clamp_(max=max(total - 1, 0)),
            torch.arange(total, device=lens.device)
            + shifts.repeat_interleave(lens, output_size=total),
            columns < lens[:, None],
        )

    def pad(self, flat: Tensor) -> Tensor:
        """(T, ...) → (B, S, ...)."""
        cells = flat.index_select(0, self.token_of_cell.flatten())
        return cells.unflatten(0, self.token_of_cell.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        """(B, S, ...) → (T, ...)."""
        return padded.flatten(0, 1).index_select(0, self.cell_of_token)


class Layout(NamedTuple):
    """Which tokens a layer computes, and which tokens each of them sees."""

    keys: RowGrid
    queries: RowGrid
    selected: Tensor | None  # (N,) the flat tokens to compute; None for all
    bias: Tensor  # (B, 1, 1 or Q, S): 0 where a query sees a key, else -inf
    positions: Tensor | None = None  # (T,), for rotary positions and windows; -1 for a region

    @classmethod
    def of(cls, keys: RowGrid, order: Tensor | None = None) -> Self:
        """order: (T,). A token sees those of its row whose order is not above its own."""
        return cls(keys, keys, None, _bias(keys, keys, order, order))

    def select(self, outputs: Tensor, width: int, order: Tensor | None = None) -> "Layout":
        """outputs: (N,) ascending flat tokens, at most `width` of them in a row."""
        row_ends = self.keys.is_real.sum(1).cumsum(0)
        seen = torch.searchsorted(outputs, row_ends)
        queries = RowGrid.of(seen - F.pad(seen[:-1], (1, 0)), width, len(outputs))
        query_order = None if order is None else order[outputs]
        bias = _bias(self.keys, queries, order, query_order)
        return self._replace(queries=queries, selected=outputs, bias=bias)


def _bias(
    keys: RowGrid, queries: RowGrid, key_order: Tensor | None, order: Tensor | None
) -> Tensor:
    visible = keys.is_real[:, None, :].clone()
    if key_order is not None and order is not None:
        ordered = keys.pad(key_order)[:, None, :] <= queries.pad(order)[:, :, None]
        visible = visible & (ordered | ~queries.is_real[:, :, None])
    # A row without tokens must still see something, or its softmax is NaN.
    visible[:, :, 0] |= ~keys.is_real[:, :1]
    return torch.where(visible, 0.0, -torch.inf)[:, None]
