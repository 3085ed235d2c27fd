"""What a fine-tuned task tells an export, so that other code can give its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from uniter_data import Batch
from uniter_model import UniterForPretraining

# transformers' names for the kinds of label
SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"


@dataclass
class Classifier:
    labels: Sequence[str]
    problem_type: str
    scores: Callable[[UniterForPretraining, Batch], Tensor]  # (B, labels)
    # Under a prompt, a label's score is the mean of these over its tokens.
    word_scores: Literal["log_probs", "logits", "log_odds"] = "log_probs"
    thresholds: Sequence[float] | None = None  # for several labels
    mean: float = 0.0  # a number is its score times the deviation, plus the mean
    deviation: float = 1.0
