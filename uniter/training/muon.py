"""Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for everything else."""

import re
from typing import Any

import torch
from toolz import groupby
from torch import Tensor

MOMENTUM = 0.9
_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_ADAMS_RMS = 0.2  # an update is scaled to AdamW's usual size, so that one rate serves both
_HIDDEN = re.compile(r"uniter\.encoder\.|cls\.predictions\.transform\.|.*\.img_linear\.")
_STACKED_ELEMENTS = 1 << 24  # bounds the step's extra memory


def is_hidden_matrix(name: str, parameter: Tensor) -> bool:
    return parameter.dim() == 2 and _HIDDEN.match(name) is not None


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """(n, rows, columns), rows ≤ columns, with singular values near 1, by Newton and Schulz."""
    x = matrices.to(dtype)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Groups with `muon` take its step. Nothing waits for the device, so a graph can hold it."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **options: Any) -> None:
        super().__init__(groups, fused=True, **options)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in (group for group in groups if group["muon"]):
            moving = (p for p in group["params"] if p.grad is not None)
            for (rows, columns), alike in groupby(lambda p: tuple(sorted(p.shape)), moving).items():
                count = max(1, _STACKED_ELEMENTS // (rows * columns))
                for first in range(0, len(alike), count):
                    self._step_alike(alike[first : first + count], group)

    def _step_alike(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Of one shape but for transposing. `found_inf` is the loss scaler's, on an overflow."""
        overflow, rate = getattr(self, "found_inf", None), group["lr"]
        directions = []
        for parameter in parameters:
            if not (state := self.state[parameter]):
                # torch's AdamW expects a step in every state that it loads.
                state.update(step=parameter.new_zeros(()), momentum=torch.zeros_like(parameter))
            grad, momentum = parameter.grad, state["momentum"]
            grad = grad if overflow is None else torch.where(overflow > 0, momentum, grad)
            directions.append(_wide(grad.lerp(momentum.lerp_(grad, 1 - MOMENTUM), MOMENTUM)))
        rate = rate if overflow is None else rate * (overflow == 0)
        updates = orthogonalised(torch.stack(directions), self._dtype).to(parameters[0].dtype)
        updates *= rate * _ADAMS_RMS * updates.size(2) ** 0.5
        kept = 1 - rate * group["weight_decay"]
        for parameter, update in zip(parameters, updates):
            _wide(parameter).mul_(kept).sub_(update)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.size(0) > matrix.size(1) else matrix
