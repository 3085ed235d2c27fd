"""The transformer's layers. Attribute names are those of UNITER's checkpoints.

A layer has a LayerNorm after each residual sum, as in BERT, or with `pre_norm` before each of its
two blocks. The places that a style does not use hold an identity.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from uniter_model.attention import AnyLayout, KeyValueCache, SelfAttention, at_outputs
from uniter_model.config import UniterConfig
from uniter_model.embeddings import layer_norm
from uniter_model.kernels.dropout import dropout
from uniter_model.kernels.linear import Linear


def _norm_if(is_used: bool, config: UniterConfig) -> nn.Module:
    return layer_norm(config.hidden_size, config.norm_eps) if is_used else nn.Identity()


class ResidualOutput(nn.Module):
    def __init__(self, config: UniterConfig, input_width: int) -> None:
        super().__init__()
        self.dropout_prob = config.hidden_dropout_prob
        self.dense = Linear(input_width, config.hidden_size)
        self.LayerNorm = _norm_if(not config.pre_norm, config)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        """x: (N, input_width). residual: (N, H). Returns (N, H)."""
        p = self.dropout_prob if self.training else 0.0
        return self.LayerNorm(dropout(self.dense(x), p, residual))


class Attention(nn.Module):
    def __init__(self, config: UniterConfig, layer_number: int) -> None:
        super().__init__()
        # The embeddings end in a LayerNorm, so the first layer needs none.
        self.norm = _norm_if(config.pre_norm and layer_number > 0, config)
        self.self = SelfAttention(config, layer_number)
        self.output = ResidualOutput(config, config.hidden_size)

    def forward(
        self, hidden: Tensor, layout: AnyLayout, cache: KeyValueCache | None = None
    ) -> Tensor:
        """(T, H) → (N, H), at the tokens that the layout selects."""
        context = self.self(self.norm(hidden), layout, cache)
        return self.output(context, at_outputs(hidden, layout))


class Intermediate(nn.Module):
    """The first half of the feed-forward block."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        widths = config.hidden_size, config.intermediate_size
        self.norm = _norm_if(config.pre_norm, config)
        self.dense = Linear(*widths)
        self.gate = Linear(*widths) if config.gated_feed_forward else None

    def forward(self, hidden: Tensor) -> Tensor:
        """(N, H) → (N, intermediate_size)."""
        hidden = self.norm(hidden)
        activated = F.gelu(self.dense(hidden))
        return activated if self.gate is None else activated * self.gate(hidden)


class Layer(nn.Module):
    def __init__(self, config: UniterConfig, number: int) -> None:
        super().__init__()
        self.attention = Attention(config, number)
        self.intermediate = Intermediate(config)
        self.output = ResidualOutput(config, config.intermediate_size)

    def forward(
        self, hidden: Tensor, layout: AnyLayout, cache: KeyValueCache | None = None
    ) -> Tensor:
        """(T, H) → (N, H), at the tokens that the layout selects."""
        attended = self.attention(hidden, layout, cache)
        return self.output(self.intermediate(attended), attended)


class Encoder(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(Layer(config, n) for n in range(config.num_hidden_layers))
        self.final_norm = _norm_if(config.pre_norm, config)

    def forward(self, hidden: Tensor, layout: AnyLayout, last_layout: AnyLayout) -> Tensor:
        """(T, H) → (N, H). The last layer computes only the tokens that `last_layout` selects."""
        *earlier, last = self.layer
        for layer in earlier:
            hidden = layer(hidden, layout)
        return self.final_norm(last(hidden, last_layout))

    def all_layers(self, hidden: Tensor, layout: AnyLayout) -> list[Tensor]:
        """(T, H) → each layer's output (T, H)."""
        *earlier, last = [hidden := layer(hidden, layout) for layer in self.layer]
        return [*earlier, self.final_norm(last)]
