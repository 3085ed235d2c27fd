"""A UNITER-style encoder of text and image regions, for transformers' Auto classes.

This file is copied beside exported weights, so it imports only torch and transformers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MaskedLMOutput,
    SequenceClassifierOutput,
)

_FIXED_EPS = 1e-12  # of the regions' norms and of a classifier's, whatever the text's is
# Not cuDNN, which has been reported to give NaN gradients with a mask.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class UniterConfig(PreTrainedConfig):
    """BERT's keys, with `img_dim`, the width of a region's features, and those below."""

    model_type = "uniter"
    norm_eps = 1e-12
    pre_norm = gated_feed_forward = False
    rotary_base = window_rotary_base = attention_window = global_attention_every = None
    answer_head = ""  # a classifier's module, by its path among the weights
    label_token_ids = word_scores = mask_token_id = None  # in its place, under a prompt
    label_mean, label_deviation = 0.0, 1.0  # of a label that is a number


def _parts(**modules: nn.Module) -> Any:
    return nn.ModuleDict(modules)


def _norm_if(is_used: bool, config: UniterConfig) -> nn.Module:
    return nn.LayerNorm(config.hidden_size, config.norm_eps) if is_used else nn.Identity()


def _dense_and_norm(config: UniterConfig, inputs: int, has_norm: bool) -> Any:
    return _parts(dense=nn.Linear(inputs, config.hidden_size), LayerNorm=_norm_if(has_norm, config))


def _word_head(config: UniterConfig) -> Any:
    head = _parts(transform=_dense_and_norm(config, config.hidden_size, has_norm=True))
    head.bias = nn.Parameter(torch.zeros(config.vocab_size))
    return _parts(predictions=head)


def _word_logits(model: Any, words: Tensor) -> Tensor:
    """(..., H) → (..., V)."""
    head = model.cls.predictions
    words = head.transform.LayerNorm(F.gelu(head.transform.dense(words)))
    return F.linear(words, model.uniter.embeddings.word_embeddings.weight, head.bias)


def _at(states: Tensor, places: Tensor) -> Tensor:
    """states: (B, S, H). places: (B, k). Returns (B, k, H)."""
    return states.gather(1, places[:, :, None].expand(-1, -1, states.size(2)))


def _rotated(states: Tensor, positions: Tensor, base: float) -> Tensor:
    """states: (B, heads, S, d). positions: (B, S), -1 for a region, which is not rotated."""
    first, second = states.float().chunk(2, dim=3)
    frequencies = 1 / base ** (torch.arange(first.size(3), device=first.device) / first.size(3))
    angles = positions.clamp(min=0)[:, None, :, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 3).to(states.dtype)


class UniterLayer(nn.Module):
    def __init__(self, config: UniterConfig, number: int) -> None:
        super().__init__()
        self.config, width, inner = config, config.hidden_size, config.intermediate_size
        every = config.global_attention_every
        self.window = None if every and number % every == 0 else config.attention_window
        self.rotary_base = (self.window and config.window_rotary_base) or config.rotary_base
        projections = _parts(**{n: nn.Linear(width, width) for n in ("query", "key", "value")})
        self.attention: Any = nn.ModuleDict({"self": projections})
        self.attention.norm = _norm_if(config.pre_norm and number > 0, config)
        self.attention.output = _dense_and_norm(config, width, not config.pre_norm)
        self.intermediate = _parts(
            norm=_norm_if(config.pre_norm, config), dense=nn.Linear(width, inner)
        )
        if config.gated_feed_forward:
            self.intermediate.gate = nn.Linear(width, inner)
        self.output = _dense_and_norm(config, inner, not config.pre_norm)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: Tensor, is_real: Tensor, positions: Tensor) -> Tensor:
        """hidden: (B, S, H). is_real: (B, S) bool. positions: (B, S), -1 for a region."""
        context = self._attend(self.attention.norm(hidden), is_real, positions)
        hidden = self._add(self.attention.output, context, hidden)
        normed = self.intermediate.norm(hidden)
        inner = F.gelu(self.intermediate.dense(normed))
        if self.config.gated_feed_forward:
            inner = inner * self.intermediate.gate(normed)
        return self._add(self.output, inner, hidden)

    def _attend(self, hidden: Tensor, is_real: Tensor, positions: Tensor) -> Tensor:
        query, key, value = (
            project(hidden).unflatten(2, (self.config.num_attention_heads, -1)).transpose(1, 2)
            for project in self.attention["self"].values()
        )
        if self.rotary_base:
            query, key = (_rotated(part, positions, self.rotary_base) for part in (query, key))
        visible = is_real[:, None]
        if self.window:
            own, other = positions[:, :, None], positions[:, None]
            visible = visible & (
                ((own - other).abs() <= self.window // 2) | (own < 0) | (other < 0)
            )
        p = self.config.attention_probs_dropout_prob if self.training else 0.0
        with sdpa_kernel(_BACKENDS):
            context = F.scaled_dot_product_attention(query, key, value, visible[:, None], p)
        return context.transpose(1, 2).flatten(2)

    def _add(self, part: Any, update: Tensor, hidden: Tensor) -> Tensor:
        return part.LayerNorm(hidden + self.dropout(part.dense(update)))


class UniterPreTrainedModel(PreTrainedModel):
    config_class = UniterConfig
    base_model_prefix = "uniter"
    _keys_to_ignore_on_load_unexpected = [  # noqa: RUF012
        "mask_embedding",
        r"^(cls|feat_regress|region_classifier|itm_output|vqa_output|task_heads)\.",
    ]


class UniterModel(UniterPreTrainedModel):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embeddings = _parts(
            word_embeddings=nn.Embedding(config.vocab_size, width),
            token_type_embeddings=nn.Embedding(config.type_vocab_size, width),
            LayerNorm=nn.LayerNorm(width, config.norm_eps),
        )
        if not config.rotary_base:
            self.embeddings.position_embeddings = nn.Embedding(
                config.max_position_embeddings, width
            )
        self.img_embeddings = _parts(
            img_linear=nn.Linear(config.img_dim, width),
            img_layer_norm=nn.LayerNorm(width, _FIXED_EPS),
            pos_linear=nn.Linear(7, width),
            pos_layer_norm=nn.LayerNorm(width, _FIXED_EPS),
            LayerNorm=nn.LayerNorm(width, _FIXED_EPS),
        )
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        layers = nn.ModuleList(UniterLayer(config, n) for n in range(config.num_hidden_layers))
        self.encoder = _parts(layer=layers, final_norm=_norm_if(config.pre_norm, config))
        has_pooler = "uniter.pooler" not in getattr(config, "untrained", ())
        self.pooler = _parts(dense=nn.Linear(width, width)) if has_pooler else None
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
        hidden = text.word_embeddings(input_ids)
        if not self.config.rotary_base:
            hidden = hidden + text.position_embeddings(positions)
        hidden = text.LayerNorm(hidden + text.token_type_embeddings(types))
        if (region_features is None) != (region_boxes is None):
            raise ValueError("region_features and region_boxes go together. Pass both.")
        if region_features is not None and region_boxes is not None:
            regions = self._embed_regions(region_features.to(hidden), region_boxes.to(hidden))
            present = is_real.new_ones(regions.shape[:2]) if region_mask is None else region_mask
            hidden, is_real = torch.cat([hidden, regions], 1), torch.cat([is_real, present != 0], 1)
            positions = F.pad(positions, (0, regions.size(1)), value=-1)
        states = [self.dropout(hidden)]
        for layer in self.encoder.layer:
            kept = states if output_hidden_states else []
            states = [*kept, layer(states[-1], is_real, positions)]
        states[-1] = self.encoder.final_norm(states[-1])
        pooled = None
        if self.pooler is not None:
            pooled = self.pooler.dense(_at(states[-1], first_tokens[:, None])[:, 0]).tanh()
        output = BaseModelOutputWithPooling(
            states[-1], pooled, tuple(states) if output_hidden_states else None
        )
        return output if return_dict else output.to_tuple()

    def _embed_regions(self, features: Tensor, boxes: Tensor) -> Tensor:
        """features: (B, R, img_dim). boxes: (B, R, 4 or 6)."""
        if boxes.size(2) not in (4, 6) or (not torch.compiler.is_compiling() and (boxes > 2).any()):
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
        self.uniter, self.cls = UniterModel(config), _word_head(config)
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
        logits = _word_logits(self, encoded.last_hidden_state[:, : input_ids.size(1)])
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        output = MaskedLMOutput(loss, logits, encoded.hidden_states)
        return output if return_dict else output.to_tuple()


class UniterForSequenceClassification(UniterPreTrainedModel):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter, width = UniterModel(config), 2 * config.hidden_size
        if config.label_token_ids:
            self.cls = _word_head(config)
        else:
            head: nn.Module = nn.Sequential(
                nn.Linear(config.hidden_size, width),
                nn.GELU(),
                nn.LayerNorm(width, _FIXED_EPS),
                nn.Linear(width, config.num_labels),
            )
            outermost, *inner = config.answer_head.split(".")
            for name in reversed(inner):
                head = _parts(**{name: head})
            self.add_module(outermost, head)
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
        return_dict: bool = True,
    ) -> Any:
        """Logits (B, labels), from UniterModel's inputs. In regression, the number itself.

        labels: (B,) for one label or a number, and (B, labels) of 0 and 1 for several.
        """
        config, regions = self.config, (region_features, region_boxes, region_mask)
        if config.label_token_ids:
            is_real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            logits = self._prompt_scores(input_ids, is_real, regions)
        else:
            pooled = self.uniter(input_ids, attention_mask, token_type_ids, *regions).pooler_output
            logits = self.get_submodule(config.answer_head)(pooled)
        logits = logits * config.label_deviation + config.label_mean
        output = SequenceClassifierOutput(
            None if labels is None else self._loss(logits, labels), logits
        )
        return output if return_dict else output.to_tuple()

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.config.problem_type == "regression":
            return (
                F.mse_loss(logits[:, 0], labels.to(logits).flatten())
                / self.config.label_deviation**2
            )
        if self.config.problem_type == "multi_label_classification":
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits))
        return F.cross_entropy(logits, labels)

    def _prompt_scores(self, input_ids: Tensor, is_real: Tensor, regions: tuple) -> Tensor:
        """input_ids, is_real: (B, L), with one mask in a row. A label of k tokens gets k masks."""
        label_ids, is_mask = self.config.label_token_ids, input_ids == self.config.mask_token_id
        if not torch.compiler.is_compiling() and (is_mask.sum(1) != 1).any():
            raise ValueError("This model reads a prompt. Let its processor encode the text.")
        at, scores, order = is_mask.int().argmax(1, keepdim=True), [], []
        for masks in sorted({len(ids) for ids in label_ids}):
            places = torch.arange(input_ids.size(1) + masks - 1, device=at.device)[None]
            sources = places - (places - at).clamp(0, masks - 1)
            text = input_ids.gather(1, sources), is_real.gather(1, sources)
            states = self.uniter(*text, None, *regions).last_hidden_state
            words = _word_logits(
                self, _at(states, at + torch.arange(masks, device=at.device))
            ).float()
            if self.config.word_scores != "logits":
                words = words.log_softmax(2)
            own = [number for number, ids in enumerate(label_ids) if len(ids) == masks]
            tokens = torch.tensor([label_ids[number] for number in own], device=at.device).T
            scores.append(words.gather(2, tokens.expand(words.size(0), -1, -1)).mean(1))
            order += own
        joined = torch.cat(scores, 1)[:, sorted(range(len(order)), key=order.__getitem__)]
        if self.config.word_scores != "log_odds":
            return joined
        log_probs = joined.log_softmax(1)
        return log_probs - torch.log1p(-log_probs.exp().clamp(max=1 - 1e-6))
