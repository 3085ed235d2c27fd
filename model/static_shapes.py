"""Padding a batch to one of a few shapes, so that compiled layers are not compiled again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.layout import Grid, Layout

WIDTH_STEP = 8
_SHORTEST_ROW = 3


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def pad_to_static(hidden: Tensor, layout: Layout, budget: int) -> tuple[Tensor, Layout]:
    """hidden: (T, H) → (budget, H). The rest of the shape follows from the longest row alone.

    No row sees a filler token, so fillers change no result and get no gradient.
    """
    grid, (rows, width) = layout.keys, layout.keys.is_real.shape
    new_width = _round_up(width, WIDTH_STEP)
    most_rows = max(1, budget // max(new_width - WIDTH_STEP + 1, _SHORTEST_ROW))
    more_columns, more_rows = new_width - width, _round_up(rows, most_rows) - rows
    fillers = _round_up(len(hidden), budget) - len(hidden)

    cells = grid.cell_of_token + grid.cell_of_token // width * more_columns
    padding = (0, more_columns, 0, more_rows)
    grid = Grid(
        F.pad(grid.token_of_cell, padding), F.pad(cells, (0, fillers)), F.pad(grid.is_real, padding)
    )
    more_queries = more_columns if layout.bias.size(2) > 1 else 0
    bias = F.pad(layout.bias, (0, more_columns), value=-torch.inf)
    bias = F.pad(bias, (0, 0, 0, more_queries, 0, 0, 0, more_rows))
    return F.pad(hidden, (0, 0, 0, fillers)), Layout(grid, grid, None, bias)
