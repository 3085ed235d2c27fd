"""The encoder with its pretraining heads, and each objective's way through them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from uniter_model.backbone import UniterModel
from uniter_model.config import UniterConfig
from uniter_model.heads import ClassHead, FeatureHead, WordHead
from uniter_model.losses import class_divergence, class_loss, label_loss, squared_error
from uniter_model.padded import Batch, pack_batch
from uniter_model.transport import alignment_distances
from uniter_model.weights import (
    IMG_DIM,
    IMG_LABEL_DIM,
    LoadReport,
    load_state,
    widths_of,
    with_uniter_names,
)

HEADS = ("uniter.pooler", "cls", "feat_regress", "region_classifier", "itm_output")
TASK_HEADS = "task_heads"


class UniterForPretraining(nn.Module):
    def __init__(
        self, config: UniterConfig, img_dim: int = IMG_DIM, img_label_dim: int = IMG_LABEL_DIM
    ) -> None:
        super().__init__()
        self.config, self.img_dim, self.img_label_dim = config, img_dim, img_label_dim
        self.uniter = UniterModel(config, img_dim)
        words = self.uniter.embeddings.word_embeddings
        self.cls = nn.ModuleDict({"predictions": WordHead(words, config.norm_eps)})
        self.feat_regress = FeatureHead(self.uniter.img_embeddings.img_linear)
        self.region_classifier = ClassHead(config.hidden_size, img_label_dim)
        self.itm_output = nn.Linear(config.hidden_size, 2)
        self.task_heads = nn.ModuleDict()  # heads that UNITER does not have
        self.load_report: LoadReport | None = None
        self.apply(self.init_weights)

    @property
    def word_head(self) -> WordHead:
        return cast(WordHead, self.cls["predictions"])

    def shared_parameters(self) -> list[nn.Parameter]:
        """Those that no head owns: the embeddings', the encoder's, and any that a change added."""
        of_heads = tuple(f"{name}." for name in (*HEADS, TASK_HEADS))
        return [p for name, p in self.named_parameters() if not name.startswith(of_heads)]

    def init_weights(self, module: nn.Module) -> None:
        self.uniter.init_weights(module)

    def grow_embeddings(self, vocab_size: int = 0, types: Sequence[int] = ()) -> None:
        """Grow the encoder's embeddings, and the word head's bias with them."""
        self.uniter.grow_embeddings(vocab_size, types)
        self.config, bias = self.uniter.config, self.word_head.bias
        bias.data = torch.cat([bias.data, bias.new_zeros(self.config.vocab_size - len(bias))])

    @classmethod
    def from_pretrained(
        cls,
        config_file: str | os.PathLike[str] | UniterConfig,
        state_dict: Mapping[str, Tensor],
        img_dim: int | None = None,
        img_label_dim: int | None = None,
        allow_partial: bool = False,
    ) -> Self:
        """An empty `state_dict` gives random weights. Widths default to the file's own."""
        state = with_uniter_names(state_dict)
        if not isinstance(config_file, UniterConfig):
            config_file = UniterConfig.from_json_file(config_file)
        widths = widths_of(state)
        model = cls(config_file, img_dim or widths[0], img_label_dim or widths[1])
        model.load_report = load_state(model, state, allow_partial) if state_dict else None
        return model

    def forward(self, batch: Batch, task: str, compute_loss: bool = True) -> Any:
        """The unreduced loss of a padded or packed batch, or its scores."""
        if task not in OBJECTIVES:
            raise ValueError(f"Unknown task {task!r}. Choose from: {', '.join(OBJECTIVES)}.")
        order = None
        if "row_lens" not in batch:
            batch, order = pack_batch(batch)
        result = OBJECTIVES[task](self, batch, compute_loss)
        return result if order is None else result[order]


def mlm(model: UniterForPretraining, batch: Batch, compute_loss: bool) -> Tensor:
    """The loss (N,), or logits (N, V), at the masked tokens."""
    hidden = model.uniter.encode(batch)
    return (
        model.word_head.loss(hidden, batch["targets"])[0]
        if compute_loss
        else model.word_head(hidden)
    )


def sentence_and_word_states(model: UniterForPretraining, batch: Batch) -> tuple[Tensor, Tensor]:
    """For BERT's rows, whose outputs are CLS and then the masked words: (B, H) and (N, H)."""
    hidden, words = model.uniter.encode(batch), batch["words_of_row"]
    rows, targets = (torch.arange(len(t), device=t.device) for t in (words, batch["targets"]))
    word_ends = words.cumsum(0)
    cls_places = word_ends - words + rows
    word_places = targets + torch.searchsorted(word_ends, targets, right=True) + 1
    # Fillers' places may lie past the end.
    cls, masked = (hidden.index_select(0, at % len(hidden)) for at in (cls_places, word_places))
    return model.uniter.pooler(cls), masked


def mrfr(model: UniterForPretraining, batch: Batch, compute_loss: bool) -> Tensor:
    """The squared error, or the predicted features, at the masked regions: (N, d)."""
    predicted = model.feat_regress(model.uniter.encode(batch)).float()
    return squared_error(predicted, batch["targets"].float()) if compute_loss else predicted


def mrc(model: UniterForPretraining, batch: Batch, compute_loss: bool) -> Tensor:
    """The loss (N,), or logits (N, classes), at the masked regions."""
    scores = model.region_classifier(model.uniter.encode(batch)).float()
    return class_loss(scores, batch["targets"]) if compute_loss else scores


def mrckl(model: UniterForPretraining, batch: Batch, compute_loss: bool) -> Tensor:
    """The divergence, or logits, at the masked regions: (N, classes)."""
    scores = mrc(model, batch, compute_loss=False)
    return class_divergence(scores, batch["targets"]) if compute_loss else scores


def itm(
    model: UniterForPretraining, batch: Batch, compute_loss: bool
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The loss (B,) or logits (B, 2), and any distances of the matched and mismatched pairs."""
    scores, distances = match_scores(model, batch)
    result = label_loss(scores, batch["targets"]) if compute_loss else scores
    if distances is None:
        return result, None
    return result, (distances[batch["targets"] == 1], distances[batch["targets"] == 0])


def match_scores(model: UniterForPretraining, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Logits (B, 2), and transport distances (B,) unless the batch asks only for CLS."""
    hidden, distances = model.uniter.encode(batch), None
    if "outputs" not in batch:
        distances = alignment_distances(hidden, batch)
        hidden = hidden.index_select(0, batch["row_lens"].cumsum(0) - batch["row_lens"])
    return model.itm_output(model.uniter.pooler(hidden)).float(), distances


OBJECTIVES: dict[str, Callable[[UniterForPretraining, Batch, bool], Any]] = {
    "mlm": mlm,
    "blind_mlm": mlm,
    "mrfr": mrfr,
    "mrc": mrc,
    "mrckl": mrckl,
    "mrc-kl": mrckl,
    "itm": itm,
}
