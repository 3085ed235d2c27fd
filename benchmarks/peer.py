"""The peer: UNITER's embeddings and head around transformers' BertEncoder with SDPA."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertEncoder

from uniter.runtime.device import Compute
from uniter.runtime.loader import Request, to_device
from uniter_data import RowDataset, mlm_collate
from uniter_data.batching.padding import PaddedBatch
from uniter_model import UniterConfig
from uniter_model.embeddings import RegionEmbeddings, TextEmbeddings
from uniter_model.heads import WordHead

Collate = Callable[[Sequence[tuple]], PaddedBatch]


class Peer(nn.Module):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.embeddings = TextEmbeddings(config)
        self.img_embeddings = RegionEmbeddings(config, img_dim)
        self.encoder = BertEncoder(BertConfig(**config.to_dict(), attn_implementation="sdpa"))
        self.head = WordHead(self.embeddings.word_embeddings)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=config.initializer_range)

    def hidden(self, batch: PaddedBatch) -> Tensor:
        """(B, S, H) for a padded batch."""
        text = self.embeddings(batch["input_ids"], batch["position_ids"])
        type_vector = self.embeddings.token_type_embeddings.weight[1]
        regions = self.img_embeddings(batch["img_feat"], batch["img_pos_feat"], type_vector)
        index = batch["gather_index"][:, :, None].expand(-1, -1, text.size(2))
        joined = self.dropout(torch.cat([text, regions], dim=1).gather(1, index))
        return self.encoder(joined, attention_mask=batch["attn_masks"][:, None, None].bool())[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """(N, H) → (N, V): our head, computed as transformers computes BERT's."""
        return F.linear(self.head.transform(hidden), self.head.decoder["weight"], self.head.bias)

    def forward(self, batch: PaddedBatch) -> Tensor:
        """The mean MLM loss, with the vocabulary projected at masked positions only."""
        labels = batch["txt_labels"]
        masked = self.hidden(batch)[:, : labels.size(1)][labels != -1]
        return F.cross_entropy(self.logits(masked), labels[labels != -1])

    @torch.no_grad()
    def evaluate(self, batch: PaddedBatch) -> tuple[Tensor, Tensor]:
        """Each token's nll (N,) and top five ids (N, 5), for an `mlm_eval_collate` batch."""
        captions, positions = (batch["txt_labels"] != -1).nonzero(as_tuple=True)
        logits = self.logits(
            self.hidden(batch)[batch["gather_tgt"][captions, positions], positions + 1]
        )
        nll = F.cross_entropy(logits, batch["txt_labels"][captions, positions], reduction="none")
        return nll, logits.topk(5).indices


class PeerTrainer:
    def __init__(
        self,
        config: UniterConfig,
        img_dim: int,
        compute: Compute,
        compiled: bool = False,
        kind: type[Peer] = Peer,
    ) -> None:
        self.model, self._compute = kind(config, img_dim).to(compute.device), compute
        if compiled:
            self.model.encoder.compile()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), 5e-5, (0.9, 0.98), 1e-6, fused=True
        )

    def train(self, batches: Sequence[PaddedBatch]) -> None:
        for batch in batches:
            with self._compute.autocast():
                loss = self.model(batch)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 5.0, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()


def padded_batch(
    dataset: RowDataset, request: Request, compute: Compute, collate: Collate = mlm_collate
) -> PaddedBatch:
    """The same examples and masks as ours, padded and on the device."""
    items = [dataset[index, request.seed] for index in request.indices.tolist()]
    return to_device(collate(items), compute.device)
