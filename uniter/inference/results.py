"""What a loaded model's methods return."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from uniter.reports.attention import attention_picture, box_picture
from uniter_data import InputError


class Prediction(dict[str, Any]):
    """A task's fields, such as `label` and `probabilities`, as keys or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass
class Ranked:
    image: Any  # as it was given
    index: int  # among those
    score: float


@dataclass
class Found:
    phrase: str
    boxes: np.ndarray  # (R, 4): x1, y1, x2, y2 as fractions of the image
    probabilities: np.ndarray  # (R,)
    photograph: Image.Image | None = field(default=None, repr=False)

    @property
    def index(self) -> int:
        return int(self.probabilities.argmax())

    @property
    def box(self) -> list[float]:
        return self.boxes[self.index].tolist()

    def picture(self) -> Image.Image:
        """The chosen box in bold, among the others."""
        title = f"{self.phrase} ({self.probabilities.max():.0%})"
        return box_picture(title, self.boxes, self.index, self.photograph)


@dataclass
class Guess:
    token: str
    id: int
    probability: float


@dataclass
class Score:
    tokens: list[str]
    log_probs: list[float]
    pll: float  # their sum, in nats


@dataclass
class Embedding:
    tokens: np.ndarray  # (L, H), with CLS and SEP
    regions: np.ndarray  # (R, H)
    pooler_output: np.ndarray | None = field(repr=False)  # None where the pooler is untrained

    @property
    def mean(self) -> np.ndarray:
        """(H,): over the words, or over the regions if there are no words."""
        words = self.tokens[1:-1]
        return (words if len(words) else self.regions).mean(0)

    @property
    def pooled(self) -> np.ndarray:
        """(H,)."""
        if self.pooler_output is None:
            raise InputError(
                "Only itm and fine-tuning train the pooler, and neither has. Use .mean."
            )
        return self.pooler_output


@dataclass
class Attention:
    words: list[str]  # the tokens, without CLS and SEP
    boxes: np.ndarray  # (R, 4): x1, y1, x2, y2 as fractions of the image
    weights: np.ndarray  # (words, R), the mean over heads; the rest of a word's weight is on text
    photograph: Image.Image | None = field(default=None, repr=False)

    def picture(self) -> Image.Image:
        return attention_picture(self.words, self.boxes, self.weights, self.photograph)
