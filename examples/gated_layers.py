"""A change to the network: each layer's feed-forward block gets a learnt gate for every token."""

import torch
from torch import nn

from uniter.tasks import register_model_change


class Gated(nn.Module):
    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.dense = dense
        self.gate = nn.Linear(dense.in_features, 1)
        nn.init.zeros_(self.gate.weight)  # the gate starts at 1, and so changes nothing at first
        nn.init.zeros_(self.gate.bias)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.dense(hidden) * 2 * self.gate(hidden).sigmoid()


@register_model_change("gated")
def gate_every_layer(model: nn.Module) -> None:
    for layer in model.uniter.encoder.layer:
        layer.output.dense = Gated(layer.output.dense)
