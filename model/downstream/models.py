"""UNITER's fine-tuning classes: the encoder and a head, on its collators' padded batches."""

import os
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from uniter_model.backbone import NLVR2_TYPES, VCR_TYPES, UniterModel
from uniter_model.config import UniterConfig
from uniter_model.downstream.heads import (
    Nlvr2AttentionHead,
    Nlvr2Head,
    RankHead,
    RegionHead,
    UniterHead,
    VcrHead,
    VqaHead,
    region_counts,
)
from uniter_model.downstream.ranking import hardest_scores, hinge_loss, region_loss
from uniter_model.layout import run_starts
from uniter_model.losses import answer_losses, label_loss
from uniter_model.padded import Batch, pack_model_inputs
from uniter_model.weights import (
    LoadReport,
    load_state,
    sized_for,
    widths_of,
    with_uniter_names,
)


class _WithEncoder(UniterHead):
    """`model(batch)` gives the loss, and with `compute_loss=False` the scores."""

    load_report: LoadReport | None = None

    def _add_encoder(self, config: UniterConfig, img_dim: int) -> None:
        self.uniter, self.img_dim = UniterModel(config, img_dim), img_dim
        self._own_words = config.vocab_size
        self.apply(self.uniter.init_weights)

    @property
    def config(self) -> UniterConfig:
        return self.uniter.config

    @classmethod
    def from_pretrained(
        cls,
        config_file: str | os.PathLike[str] | UniterConfig,
        state_dict: Mapping[str, Tensor],
        img_dim: int | None = None,
        *args: Any,
        allow_partial: bool = False,
        **options: Any,
    ) -> Self:
        """An empty `state_dict` gives random weights. Its embeddings may have grown."""
        state = with_uniter_names(state_dict)
        if not isinstance(config_file, UniterConfig):
            config_file = UniterConfig.from_json_file(config_file)
        model = cls(sized_for(config_file, state), img_dim or widths_of(state)[0], *args, **options)
        model._own_words = config_file.vocab_size
        model.load_report = load_state(model, state, allow_partial) if state_dict else None
        return model

    def _packed(self, padded: Batch) -> Batch:
        batch = pack_model_inputs(padded)
        return batch | {"outputs": run_starts(batch["row_lens"]), "max_outputs": 1}

    def _scores_of(self, padded: Batch) -> Tensor:
        return self.scores(self.uniter, self._packed(padded))


class UniterForVisualQuestionAnswering(_WithEncoder, VqaHead):
    def __init__(self, config: UniterConfig, img_dim: int, num_answer: int) -> None:
        VqaHead.__init__(self, config, num_answer)
        self._add_encoder(config, img_dim)

    def forward(self, batch: Batch, compute_loss: bool = True) -> Tensor:
        """Return the loss or the scores, each (n, answers)."""
        scores = self._scores_of(batch)
        return answer_losses(scores, batch["targets"]) if compute_loss else scores


class UniterForVisualEntailment(UniterForVisualQuestionAnswering):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        super().__init__(config, img_dim, 3)


class _Nlvr2(_WithEncoder):
    def init_type_embedding(self) -> None:
        self.uniter.grow_embeddings(types=NLVR2_TYPES)

    def forward(self, batch: Batch, compute_loss: bool = True) -> Tensor:
        """The loss (n,), or scores (n, 2)."""
        scores = self._scores_of(batch)
        return label_loss(scores, batch["targets"]) if compute_loss else scores


class UniterForNlvr2Triplet(_Nlvr2, Nlvr2Head):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        Nlvr2Head.__init__(self, config, rows=1)
        self._add_encoder(config, img_dim)


class UniterForNlvr2Paired(_Nlvr2, Nlvr2Head):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        Nlvr2Head.__init__(self, config, rows=2)
        self._add_encoder(config, img_dim)


class UniterForNlvr2PairedAttn(_Nlvr2, Nlvr2AttentionHead):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        Nlvr2AttentionHead.__init__(self, config)
        self._add_encoder(config, img_dim)

    def _packed(self, padded: Batch) -> Batch:
        return pack_model_inputs(padded)


class UniterForImageTextRetrieval(_WithEncoder, RankHead):
    def __init__(self, config: UniterConfig, img_dim: int, margin: float = 0.2) -> None:
        RankHead.__init__(self, config)
        self.itm_output, self.margin = nn.Linear(config.hidden_size, 2), margin
        self._add_encoder(config, img_dim)

    @torch.no_grad()
    def init_output(self) -> None:
        """Start `rank_output` from the pretrained head, unless a trained one was loaded."""
        if self.load_report is None or "rank_output" in self.load_report.fresh_parts:
            self.rank_output.weight.copy_(self.itm_output.weight[1:])
            self.rank_output.bias.copy_(self.itm_output.bias[1:])

    def forward(self, batch: Batch, compute_loss: bool = True) -> Tensor:
        """The loss (groups, negatives), or scores (rows, 1)."""
        scores = self._scores_of(batch)
        if not compute_loss:
            return scores[:, None]
        groups = scores.view(-1, int(batch["sample_size"]))
        return hinge_loss(groups[:, :1], groups[:, 1:], self.margin)


class UniterForImageTextRetrievalHardNeg(UniterForImageTextRetrieval):
    def __init__(
        self, config: UniterConfig, img_dim: int, margin: float = 0.2, hard_size: int = 16
    ) -> None:
        super().__init__(config, img_dim, margin)
        self.hard_size = hard_size

    def forward(  # type: ignore[override]
        self, batch: Batch, sample_from: str = "t", compute_loss: bool = True
    ) -> Tensor:
        """For one group: the loss (1, hard_size), or scores (rows, 1).

        The text or the image that all rows share may be given once, whatever `sample_from` says.
        """
        if sample_from not in ("t", "i"):
            raise ValueError(f"sample_from must be 't' or 'i', not {sample_from!r}")
        rows = len(batch["attn_masks"])
        shared = ("input_ids", "img_feat", "img_pos_feat")
        batch = batch | {name: batch[name].expand(rows, *batch[name].shape[1:]) for name in shared}
        if not compute_loss:
            return self._scores_of(batch)[:, None]
        (scores,) = hardest_scores(self, self.uniter, self._packed(batch), [rows], self.hard_size)
        return hinge_loss(scores[0], scores[1:], self.margin)[None]


class UniterForReferringExpressionComprehension(_WithEncoder, RegionHead):
    def __init__(
        self,
        config: UniterConfig,
        img_dim: int,
        loss: str = "cls",
        margin: float = 0.2,
        hard_ratio: float = 0.3,
        mlp: int = 1,
    ) -> None:
        if loss not in ("cls", "rank"):
            raise ValueError(f"loss must be 'cls' or 'rank', not {loss!r}")
        RegionHead.__init__(self, config, mlp)
        self.loss, self.margin, self.hard_ratio = loss, margin, hard_ratio
        self._add_encoder(config, img_dim)

    def forward(self, batch: Batch, compute_loss: bool = True) -> Tensor:
        """The loss (n,), or scores (n, most regions)."""
        packed = pack_model_inputs(batch)
        is_region = packed["token_source"] >= len(packed["token_ids"])
        packed |= {"outputs": is_region.nonzero()[:, 0], "max_outputs": packed["max_num_bb"]}
        scores = self.scores(self.uniter, packed)
        if not compute_loss:
            return scores
        targets, counts = batch["targets"].flatten(), region_counts(packed)
        return region_loss(scores, targets, counts, None, self.loss, self.margin, self.hard_ratio)


class UniterForVisualCommonsenseReasoning(_WithEncoder, VcrHead):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        VcrHead.__init__(self, config)
        self._add_encoder(config, img_dim)

    def init_type_embedding(self) -> None:
        self.uniter.grow_embeddings(types=VCR_TYPES)

    def init_word_embedding(self, num_special_tokens: int) -> None:
        """So many more words than the config file has, unless the checkpoint brought them."""
        self.uniter.grow_embeddings(self._own_words + num_special_tokens)

    def forward(self, batch: Batch, compute_loss: bool = True) -> Tensor:
        """The mean loss over the rows, or scores (rows, 1)."""
        logits = self._scores_of(batch)
        if not compute_loss:
            return logits[:, 1:]
        return label_loss(logits, batch["targets"].flatten()).mean()
