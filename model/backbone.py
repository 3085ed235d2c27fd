"""The single-stream encoder of text and regions."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter_model.config import UniterConfig
from uniter_model.embeddings import RegionEmbeddings, TextEmbeddings
from uniter_model.encoder import Encoder
from uniter_model.kernels.choice import uses_triton
from uniter_model.kernels.dropout import dropout
from uniter_model.kernels.packed_attention import PackedRows
from uniter_model.layout import Layout, RowGrid
from uniter_model.padded import Batch, pack_inputs
from uniter_model.positions import REGION

# For `grow_embeddings`: the row that each type starts from.
NLVR2_TYPES, VCR_TYPES = (0, 1, 1), (0, 1, 0, 0)


class Pooler(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """hidden: (B, S, H), or (B, H) at CLS. Returns (B, H)."""
        return torch.tanh(self.dense(hidden[:, 0] if hidden.dim() == 3 else hidden))


class UniterModel(nn.Module):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        super().__init__()
        self.config = config
        self.embeddings = TextEmbeddings(config)
        self.img_embeddings = RegionEmbeddings(config, img_dim)
        self.encoder = Encoder(config)
        self.pooler = Pooler(config)
        self.embeddings_may_grow = True  # false while they have a checkpoint's final sizes

    def init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def grow_embeddings(self, vocab_size: int = 0, types: Sequence[int] = ()) -> None:
        """To `vocab_size` words, drawn anew, and `len(types)` types, each a copy of the row named.

        Rows that are there already stay, so a grown checkpoint may be grown again.
        """
        if not self.embeddings_may_grow:
            return
        words, kinds = self.embeddings.word_embeddings, self.embeddings.token_type_embeddings
        drawn = words.weight.new_empty(max(0, vocab_size - len(words.weight)), words.embedding_dim)
        nn.init.normal_(drawn, std=self.config.initializer_range)
        copied = kinds.weight.data[list(types[len(kinds.weight) :])]
        for table, rows in ((words, drawn), (kinds, copied)):
            table.weight.data = torch.cat([table.weight.data, rows])  # in place, which keeps ties
            table.num_embeddings = len(table.weight)
        sizes = {"vocab_size": words.num_embeddings, "type_vocab_size": kinds.num_embeddings}
        self.config = replace(self.config, **sizes)  # type: ignore[arg-type]

    def encode(self, batch: Batch) -> Tensor:
        """The last layer's states for a packed batch: (N, H) at its `outputs`, or else (T, H)."""
        hidden, outputs = self._embedded(batch), batch.get("outputs")
        order, has_fillers = batch.get("attention_order"), batch.get("has_fillers", False)
        if has_fillers or uses_triton(hidden.device):
            sizes = batch["row_lens"], batch["max_row_len"], len(hidden)
            rows = PackedRows.of(*sizes, order, has_fillers)
            rows = rows._replace(positions=self._positions(batch, len(hidden)))
            return self.encoder(hidden, rows, rows._replace(selected=outputs))
        layout = last_layout = self._layout(batch, len(hidden))
        if outputs is not None:
            last_layout = layout.select(outputs, batch["max_outputs"], order)
        return self.encoder(hidden, layout, last_layout)

    def pooled(self, batch: Batch) -> Tensor:
        """The pooled states (B, H) of a packed batch whose only outputs are its rows' CLS."""
        return self.pooler(self.encode(batch))

    def embed(self, batch: Batch) -> tuple[Tensor, Layout]:
        """The encoder's input (T, H) for a packed batch without fillers, and its layout."""
        hidden = self._embedded(batch)
        return hidden, self._layout(batch, len(hidden))

    def _layout(self, batch: Batch, tokens: int) -> Layout:
        grid = RowGrid.of(batch["row_lens"], batch["max_row_len"], tokens)
        layout = Layout.of(grid, batch.get("attention_order"))
        return layout._replace(positions=self._positions(batch, tokens))

    def _positions(self, batch: Batch, tokens: int) -> Tensor | None:
        """Each token's position (T,), where attention depends on it."""
        if not (self.config.rotary_base or self.config.attention_window):
            return None
        words = batch.get("token_positions", batch["row_lens"][:0])
        if "region_features" not in batch and "region_states" not in batch:
            return words
        if len(words) == 0:
            return words.new_full((tokens,), REGION)
        # In `token_source`, all regions come after all words.
        return F.pad(words, (0, 1), value=REGION)[batch["token_source"].clamp(max=len(words))]

    def _embedded(self, batch: Batch) -> Tensor:
        parts = []
        if "token_ids" in batch:
            text = batch["token_ids"], batch["token_positions"], batch.get("token_types")
            parts.append(self.embeddings(*text))
        if "region_states" in batch:
            parts.append(batch["region_states"])
        elif "region_features" in batch:
            parts.append(self.embed_regions(batch))
        hidden = parts[0]
        if len(parts) > 1:
            hidden = torch.cat(parts).index_select(0, batch["token_source"])
        return dropout(hidden, self.config.hidden_dropout_prob if self.training else 0.0)

    def embed_regions(self, batch: Batch) -> Tensor:
        """(R, H). As `region_states`, they may stand for the features in further batches."""
        regions = batch["region_features"], batch["region_boxes"], self._region_types(batch)
        return self.img_embeddings(*regions, batch.get("region_mask"))

    def _region_types(self, batch: Batch) -> Tensor:
        """The regions' type vectors, (1 or R, H)."""
        table = self.embeddings.token_type_embeddings
        if "region_types" in batch:
            return table(batch["region_types"])
        # A region that is asked about takes the text's type, which needs no new weight.
        if (marked := batch.get("region_marked")) is not None:
            return table((~marked).long())
        return table(batch["region_features"].new_ones(1, dtype=torch.long))

    def forward(
        self,
        input_ids: Tensor | None,
        position_ids: Tensor | None,
        img_feat: Tensor | None,
        img_pos_feat: Tensor | None,
        attention_mask: Tensor,
        gather_index: Tensor | None = None,
        img_masks: Tensor | None = None,
        output_all_encoded_layers: bool = True,
        txt_type_ids: Tensor | None = None,
        img_type_ids: Tensor | None = None,
    ) -> list[Tensor] | Tensor:
        """Hidden states (B, S, H) in gathered order, zero at padding. Shapes: see `pack_inputs`."""
        batch = pack_inputs(
            input_ids,
            position_ids,
            img_feat,
            img_pos_feat,
            attention_mask,
            gather_index,
            img_masks,
            txt_type_ids,
            img_type_ids,
        )

        def padded(flat: Tensor) -> Tensor:
            cells = flat.new_zeros(*attention_mask.shape, flat.size(1))
            return cells.index_put((attention_mask.bool(),), flat)

        if output_all_encoded_layers:
            return [padded(hidden) for hidden in self.encoder.all_layers(*self.embed(batch))]
        return padded(self.encode(batch))
