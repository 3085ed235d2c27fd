"""Dropout that spends 16 random bits on an element on the CPU, where drawing them is slow."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 16


def draws_own_bits(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def dropout(x: Tensor, p: float, residual: Tensor | None = None) -> Tensor:
    """`residual + dropout(x)`, both of one shape. Pass p = 0 outside training."""
    if p > 0 and draws_own_bits(x):
        threshold = min(round(p * _LEVELS), _LEVELS - 1)
        keep, scale = _keep_mask(x.shape, threshold), _LEVELS / (_LEVELS - threshold)
        if residual is None:
            return (x * keep).mul_(scale)
        return torch.addcmul(residual, x, keep, value=scale)
    x = F.dropout(x, p) if p > 0 else x
    return x if residual is None else residual + x


def _keep_mask(shape: torch.Size, threshold: int) -> Tensor:
    # Seeding from torch keeps manual_seed and activation checkpointing in control.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    bits = generator.random_raw(shape.numel() // 4 + 1).view(np.uint16)[: shape.numel()]
    # torch multiplies by uint8 three times as fast as by bool.
    return torch.from_numpy((bits >= threshold).view(np.uint8)).view(shape)
