"""Each head's scores for a packed batch. Attribute names are those of UNITER's checkpoints."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter_model.backbone import UniterModel
from uniter_model.config import UniterConfig
from uniter_model.embeddings import layer_norm
from uniter_model.heads import AnswerHead
from uniter_model.kernels.attention import attend
from uniter_model.kernels.dropout import dropout
from uniter_model.layout import padded_runs, run_starts
from uniter_model.padded import Batch

PADDING_SCORE = -1e4


class UniterHead(nn.Module):
    """A head whose parts stand at the top level of a stored checkpoint."""

    def scores(self, uniter: UniterModel, batch: Batch) -> Tensor:
        """Run the encoder and this head on a packed batch. The scores are float32."""
        raise NotImplementedError


class VqaHead(UniterHead):
    """Scores (B, answers), for visual entailment too."""

    def __init__(self, config: UniterConfig, answers: int) -> None:
        super().__init__()
        self.vqa_output = AnswerHead(config.hidden_size, answers)

    def scores(self, uniter: UniterModel, batch: Batch) -> Tensor:
        return self.vqa_output(uniter.pooled(batch)).float()


class Nlvr2Head(UniterHead):
    """Scores (examples, 2), from the pooled states of an example's `rows` adjacent rows."""

    def __init__(self, config: UniterConfig, rows: int) -> None:
        super().__init__()
        self.nlvr2_output = nn.Linear(rows * config.hidden_size, 2)

    def scores(self, uniter: UniterModel, batch: Batch) -> Tensor:
        joined = self._row_states(uniter, batch).reshape(-1, self.nlvr2_output.in_features)
        return self.nlvr2_output(joined).float()

    def _row_states(self, uniter: UniterModel, batch: Batch) -> Tensor:
        return uniter.pooled(batch)


class CrossAttention(nn.Module):
    """Attention from one row to another. Its weights are those of `nn.MultiheadAttention`."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.dropout_prob = config.attention_probs_dropout_prob
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, own: Tensor, other: Tensor, other_bias: Tensor) -> Tensor:
        """own, other, and the result: (B, S, H). other_bias: (B, S), -inf at padding."""
        projections = zip(self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3))
        query, key, value = (
            F.linear(states, *projection).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for states, projection in zip((own, other, other), projections)
        )
        p = self.dropout_prob if self.training else 0.0
        context = attend(query, key, value, other_bias[:, None, None], p)
        return self.out_proj(context.transpose(1, 2).flatten(2))


class Nlvr2AttentionHead(Nlvr2Head):
    """The left and right rows attend to each other. The batch must ask for all outputs."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config, rows=2)
        width = config.hidden_size
        self.attn1, self.attn2 = CrossAttention(config), CrossAttention(config)
        self.fc = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU())
        self.attn_pool = nn.ModuleDict({"fc": nn.Sequential(nn.Linear(width, 1), nn.ReLU())})
        self._dropout_probs = config.hidden_dropout_prob, config.attention_probs_dropout_prob

    def _row_states(self, uniter: UniterModel, batch: Batch) -> Tensor:
        lens = batch["row_lens"]
        states, is_real = padded_runs(
            uniter.encode(batch), run_starts(lens), lens, batch["max_row_len"]
        )
        # An empty row must see something, or its softmax is NaN.
        bias = torch.where(is_real | (lens == 0)[:, None], 0.0, -torch.inf)
        left, right = states[0::2], states[1::2]
        attended = [self.attn1(left, right, bias[1::2]), self.attn2(right, left, bias[0::2])]
        state_p, weight_p = self._dropout_probs if self.training else (0.0, 0.0)
        mixed = torch.cat([torch.stack(attended, 1).flatten(0, 1).to(states.dtype), states], 2)
        mixed = dropout(self.fc(mixed), state_p)
        weights = dropout((self.attn_pool["fc"](mixed)[:, :, 0] + bias).softmax(1), weight_p)
        return (weights[:, :, None] * mixed).sum(1)


class RankHead(UniterHead):
    """Scores (B,): how well each row's caption and image fit."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.rank_output = nn.Linear(config.hidden_size, 1)

    def scores(self, uniter: UniterModel, batch: Batch) -> Tensor:
        pooled = uniter.pooled(batch)
        # Half precision would tie scores that ranking has to tell apart.
        with torch.autocast(pooled.device.type, enabled=False):
            return self.rank_output(pooled.to(self.rank_output.weight.dtype))[:, 0].float()


class RegionHead(UniterHead):
    """Scores (B, most regions), for a batch whose outputs are its regions."""

    def __init__(self, config: UniterConfig, mlp: int) -> None:
        super().__init__()
        if mlp not in (1, 2):
            raise ValueError(f"mlp must be 1 or 2, not {mlp!r}")
        width = config.hidden_size
        self.re_output: nn.Module = nn.Linear(width, 1)
        if mlp == 2:
            inner = nn.Linear(width, width), nn.GELU(), layer_norm(width)
            self.re_output = nn.Sequential(*inner, self.re_output)

    def scores(self, uniter: UniterModel, batch: Batch) -> Tensor:
        flat, counts = self.re_output(uniter.encode(batch))[:, 0].float(), region_counts(batch)
        scores, is_region = padded_runs(flat, run_starts(counts), counts, batch["max_num_bb"])
        return scores.masked_fill(~is_region, PADDING_SCORE)


def region_counts(batch: Batch) -> Tensor:
    """The number of regions in each row, (B,)."""
    return batch["row_lens"] - batch["txt_lens"]


class VcrHead(UniterHead):
    """Logits (B, 2), of which the second is a choice's score."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, 2 * config.hidden_size
        self.vcr_output = nn.Sequential(
            nn.Linear(width, inner), nn.ReLU(), layer_norm(inner), nn.Linear(inner, 2)
        )

    def scores(self, uniter: UniterModel, batch: Batch) -> Tensor:
        return self.vcr_output(uniter.pooled(batch)).float()
