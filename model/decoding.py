"""Greedy generation from a prefix, with cached keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.attention import KeyValueCache
from uniter_model.layout import Grid, Layout
from uniter_model.padded import Batch
from uniter_model.pretraining import UniterForPretraining


@torch.no_grad()
def greedy_decode(
    model: UniterForPretraining, batch: Batch, end: int, max_new_tokens: int
) -> list[list[int]]:
    """Each row's tokens before `end`. A row is a prefix and a begin token, its one output.

    A row also stops where the model's positions run out.
    """
    uniter, rows = model.uniter, len(batch["row_lens"])
    caches = [KeyValueCache() for _ in uniter.encoder.layer]
    hidden, layout = uniter.embed(batch)
    first_layout = layout.select(batch["outputs"], 1, batch["attention_order"])
    layouts = [layout] * (len(caches) - 1) + [first_layout]
    bias, positions = first_layout.bias, batch["txt_lens"]
    ones = torch.ones_like(positions)
    one_per_row = Grid.of(ones, 1, rows)

    done = torch.zeros_like(positions, dtype=torch.bool)
    steps: list[Tensor] = []
    for _ in range(max_new_tokens):
        for layer, layer_layout, cache in zip(uniter.encoder.layer, layouts, caches):
            hidden = layer(hidden, layer_layout, cache)
        tokens = model.word_head(hidden).argmax(1).masked_fill(done, end)
        steps.append(tokens)
        done = (tokens == end) | (positions >= model.config.max_position_embeddings)
        if done.all():
            break
        hidden = uniter.embeddings(tokens, positions.masked_fill(done, 0), ones)
        positions, bias = positions + 1, F.pad(bias, (0, 1))
        layouts = [Layout(one_per_row, one_per_row, None, bias)] * len(caches)
    generated = torch.stack(steps, dim=1).tolist()
    return [row[: row.index(end)] if end in row else row for row in generated]
