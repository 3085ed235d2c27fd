"""Rotary positions (Su et al. 2021) and windowed attention.

Regions have no order. Their position is REGION: they are not rotated, and no window hides them.
"""

import torch
from torch import Tensor

REGION = -1


def rotated(states: Tensor, positions: Tensor, heads: int, base: float) -> Tensor:
    """states: (T, H), queries or keys. positions: (T,). Returns (T, H)."""
    first, second = states.float().unflatten(1, (heads, 2, -1)).unbind(2)
    pairs = first.size(2)
    frequencies = 1 / base ** (torch.arange(pairs, device=states.device) / pairs)
    angles = positions.clamp(min=0)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=2)
    return turned.flatten(1).to(states.dtype)


def within_window(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """The positions of queries (B, Q) and keys (B, S) give which keys are in sight, (B, Q, S)."""
    queries, keys = queries[:, :, None], keys[:, None, :]
    return ((queries - keys).abs() <= window // 2) | (queries == REGION) | (keys == REGION)
