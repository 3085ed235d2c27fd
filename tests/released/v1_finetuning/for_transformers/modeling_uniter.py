"""A UNITER-style encoder of text and image regions, for transformers' Auto classes.

This file is copied beside exported weights, so it imports only torch and transformers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput

_REGION_EPS = 1e-12


class UniterConfig(PreTrainedConfig):
    """BERT's keys, with `img_dim`, the width of a region's features, and `norm_eps`."""

    model_type = "uniter"


def _parts(**modules: nn.Module) -> Any:
    return nn.ModuleDict(modules)


def _dense_and_norm(config: UniterConfig, inputs: int) -> Any:
    width = config.hidden_size
    return _parts(dense=nn.Linear(inputs, width), LayerNorm=nn.LayerNorm(width, config.norm_eps))


class UniterLayer(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        projections = _parts(**{n: nn.Linear(width, width) for n in ("query", "key", "value")})
        self.attention: Any = nn.ModuleDict(
            {"self": projections, "output": _dense_and_norm(config, width)}
        )
        self.intermediate = _parts(dense=nn.Linear(width, config.intermediate_size))
        self.output = _dense_and_norm(config, config.intermediate_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: Tensor, is_real: Tensor) -> Tensor:
        """hidden: (B, S, H). is_real: (B, S) bool."""
        query, key, value = (
            project(hidden).unflatten(2, (self.config.num_attention_heads, -1)).transpose(1, 2)
            for project in self.attention["self"].values()
        )
        p = self.config.attention_probs_dropout_prob * self.training
        context = F.scaled_dot_product_attention(query, key, value, is_real[:, None, None], p)
        hidden = self._add(self.attention["output"], context.transpose(1, 2).flatten(2), hidden)
        return self._add(self.output, F.gelu(self.intermediate.dense(hidden)), hidden)

    def _add(self, part: Any, update: Tensor, hidden: Tensor) -> Tensor:
        return part.LayerNorm(hidden + self.dropout(part.dense(update)))


class UniterPreTrainedModel(PreTrainedModel):
    config_class = UniterConfig
    base_model_prefix = "uniter"
    _keys_to_ignore_on_load_unexpected = [  # noqa: RUF012
        "mask_embedding",
        r"^(cls|feat_regress|region_classifier|itm_output|task_heads)\.",
    ]


class UniterModel(UniterPreTrainedModel):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embeddings = _parts(
            word_embeddings=nn.Embedding(config.vocab_size, width),
            position_embeddings=nn.Embedding(config.max_position_embeddings, width),
            token_type_embeddings=nn.Embedding(config.type_vocab_size, width),
            LayerNorm=nn.LayerNorm(width, config.norm_eps),
        )
        self.img_embeddings = _parts(
            img_linear=nn.Linear(config.img_dim, width),
            img_layer_norm=nn.LayerNorm(width, _REGION_EPS),
            pos_linear=nn.Linear(7, width),
            pos_layer_norm=nn.LayerNorm(width, _REGION_EPS),
            LayerNorm=nn.LayerNorm(width, _REGION_EPS),
        )
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        layers = nn.ModuleList(UniterLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = _parts(layer=layers)
        self.pooler = _parts(dense=nn.Linear(width, width))
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        region_features: Tensor | None = None,
        region_boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        output_hidden_states: bool = False,
        return_dict: bool = True,
    ) -> Any:
        """States (B, L + R, H): the text's, then the regions'.

        input_ids, attention_mask, token_type_ids: (B, L), from the tokenizer.
        region_features: (B, R, img_dim). region_mask: (B, R), 0 at padding.
        region_boxes: (B, R, 4), x1, y1, x2, y2 as fractions of the image; or (B, R, 6), with the
        width and the height after them.
        """
        is_real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        positions = (is_real.cumsum(1) - 1).clamp(min=0)  # so that padding may be on either side
        first_tokens = is_real.int().argmax(1)
        text = self.embeddings
        hidden = text.word_embeddings(input_ids) + text.position_embeddings(positions)
        hidden = text.LayerNorm(hidden + text.token_type_embeddings(types))
        if (region_features is None) != (region_boxes is None):
            raise ValueError("region_features and region_boxes go together. Pass both.")
        if region_features is not None and region_boxes is not None:
            regions = self._embed_regions(region_features.to(hidden), region_boxes.to(hidden))
            present = is_real.new_ones(regions.shape[:2]) if region_mask is None else region_mask
            hidden, is_real = torch.cat([hidden, regions], 1), torch.cat([is_real, present != 0], 1)
        states = [self.dropout(hidden)]
        for layer in self.encoder.layer:
            states = [*states * output_hidden_states, layer(states[-1], is_real)]
        pooled = self.pooler.dense(states[-1][range(len(hidden)), first_tokens]).tanh()
        output = BaseModelOutputWithPooling(
            states[-1], pooled, tuple(states) if output_hidden_states else None
        )
        return output if return_dict else output.to_tuple()

    def _embed_regions(self, features: Tensor, boxes: Tensor) -> Tensor:
        """features: (B, R, img_dim). boxes: (B, R, 4 or 6)."""
        if boxes.size(2) not in (4, 6) or (boxes > 2).any():
            raise ValueError("region_boxes are x1, y1, x2, y2 as fractions. Divide by the size.")
        sizes = boxes[..., 4:] if boxes.size(2) == 6 else boxes[..., 2:] - boxes[..., :2]
        geometry = torch.cat([boxes[..., :4], sizes, sizes.prod(2, keepdim=True)], 2)
        parts = self.img_embeddings
        summed = parts.img_layer_norm(parts.img_linear(features))
        summed = summed + parts.pos_layer_norm(parts.pos_linear(geometry))
        return parts.LayerNorm(summed + self.embeddings.token_type_embeddings.weight[1])


class UniterForMaskedLM(UniterPreTrainedModel):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(config)
        head = _parts(transform=_dense_and_norm(config, config.hidden_size))
        head.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.cls: Any = nn.ModuleDict({"predictions": head})
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        region_features: Tensor | None = None,
        region_boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
        return_dict: bool = True,
    ) -> Any:
        """Logits (B, L, V), from UniterModel's inputs. labels: (B, L), -100 to leave one out."""
        regions = region_features, region_boxes, region_mask
        encoded = self.uniter(
            input_ids, attention_mask, token_type_ids, *regions, output_hidden_states
        )
        head, words = self.cls.predictions, encoded.last_hidden_state[:, : input_ids.size(1)]
        words = head.transform.LayerNorm(F.gelu(head.transform.dense(words)))
        logits = F.linear(words, self.uniter.embeddings.word_embeddings.weight, head.bias)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        output = MaskedLMOutput(loss, logits, encoded.hidden_states)
        return output if return_dict else output.to_tuple()
