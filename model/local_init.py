"""A start for training from scratch in which the first layer already looks at neighbouring words.

From BERT's initialisation, attention is uniform, and the loss stays near that of word
frequencies until positions and attention have found each other.
"""

import math

import torch

from uniter_model.backbone import UniterModel
from uniter_model.errors import ModelError

_FREQUENCIES = 16
_PEAK_SCORE = 4.0


@torch.no_grad()
def attend_to_neighbours(model: UniterModel) -> None:
    """Positions become sinusoids, and the heads match them at offsets -1, +1, -2, +2 and so on."""
    config = model.config
    if model.embeddings.position_embeddings is None:
        raise ModelError("local_init needs learnt positions, not rotary_base. Leave one out.")
    width, head_width = config.hidden_size, config.hidden_size // config.num_attention_heads
    count = min(_FREQUENCIES, head_width // 2)
    frequencies = math.pi * (torch.arange(count) + 0.5) / count
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    # Positions then make up half of an embedding's variance.
    amplitude = config.initializer_range * math.sqrt(2 * width / count)
    table = model.embeddings.position_embeddings.weight.zero_()
    table[:, : 2 * count] = amplitude * torch.cat([angles.cos(), angles.sin()], dim=1)

    attention = model.get_submodule("encoder.layer.0.attention.self")
    gain = math.sqrt(2 * _PEAK_SCORE * math.sqrt(head_width) / width)
    for head in range(config.num_attention_heads):
        turn = frequencies * (head // 2 + 1) * (-1, 1)[head % 2]
        cos, sin = turn.cos().diag(), turn.sin().diag()
        block = slice(head * head_width, head * head_width + 2 * count), slice(2 * count)
        rotation = torch.cat([torch.cat([cos, -sin], dim=1), torch.cat([sin, cos], dim=1)])
        attention.get_parameter("query.weight")[block] += gain * rotation
        attention.get_parameter("key.weight")[block] += gain * torch.eye(2 * count)
