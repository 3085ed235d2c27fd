"""The norms of the gradient and of the weights, for each layer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from uniter.training.optimizer import GradientNorms, norms_of

GRADIENT, WEIGHTS = "grad_norm.", "weight_norm."  # before a layer's name, in the log
_PART = re.compile(r"uniter\.(?:encoder\.(layer\.\d+)|((?:img_)?embeddings))\.")


class LayerNorms:
    """The layers are the two embeddings, the encoder's, and `heads` for all else."""

    def __init__(self, model: nn.Module) -> None:
        matches = {p: _PART.match(name) for name, p in model.named_parameters()}
        self._layer_of = {p: m[1] or m[2] if m else "heads" for p, m in matches.items()}

    def of_gradient(self, norms: GradientNorms) -> dict[str, float]:
        return self._by_layer(GRADIENT, norms.parameters, norms.values.tolist()[1:])

    def of_weights(self) -> dict[str, float]:
        norms = norms_of([parameter.detach() for parameter in self._layer_of])
        return self._by_layer(WEIGHTS, self._layer_of, norms.tolist())

    def _by_layer(
        self, prefix: str, parameters: Iterable[nn.Parameter], norms: list[float]
    ) -> dict[str, float]:
        by_layer = defaultdict(list)
        for parameter, norm in zip(parameters, norms):
            by_layer[prefix + self._layer_of[parameter]].append(norm)
        return {name: float(f"{math.hypot(*own):.5g}") for name, own in by_layer.items()}
