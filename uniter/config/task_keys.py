"""The keys of the downstream tasks. Each is an option of the tasks that declare it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, Json

from uniter.config.schema import AnyCase, Count, NonNegative, Probability, key


@dataclass(kw_only=True)
class TaskKeys:
    prompt: str | None = key("classify, vqa: score labels at its [MASK], with no new head", None)
    label_words: Json[dict[str, str]] | dict[str, str] | None = key(
        "a JSON map from labels to words for the prompt", None
    )
    answers: str | None = key("vqa: ans2label.json; default: the training database's", None)
    model: Annotated[Literal["paired", "paired-attn", "triplet"], AnyCase] = key(
        "nlvr2: paired, paired-attn or triplet", "paired-attn"
    )
    use_img_type: bool = key("nlvr2: give the two images types of their own", True)
    negative_size: Count = key("retrieval: negatives of each kind", 1)
    hard_neg_size: Annotated[int, Field(ge=0)] = key("retrieval: train on so many of those", 0)
    full_val: bool = key("retrieval: validate on all pairs", False)
    inf_minibatch_size: Count = key("retrieval: images for a caption, unless full_val", 400)
    margin: NonNegative = key("retrieval, referring: of the ranking loss", 0.2)
    mlp: Literal[1, 2] = key("referring: layers of the head", 1)
    train_loss: Annotated[Literal["cls", "rank"], AnyCase] | None = key(
        "cls or rank; default: cls for referring, rank for retrieval", None
    )
    hard_ratio: Probability = key("referring: how often rank takes the hardest region", 0.3)
    checkpoint_from: Annotated[Literal["pretrain", "vcr_pretrain"], AnyCase] = key(
        "vcr: accepted, but the checkpoint's shapes decide", "pretrain"
    )
