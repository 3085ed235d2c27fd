"""What a loaded model's methods return."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from uniter.reports.attention import attention_picture, box_picture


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
    pooled: np.ndarray  # (H,)


@dataclass
class Attention:
    words: list[str]  # the tokens, without CLS and SEP
    boxes: np.ndarray  # (R, 4): x1, y1, x2, y2 as fractions of the image
    weights: np.ndarray  # (words, R), the mean over heads; the rest of a word's weight is on text
    photograph: Image.Image | None = field(default=None, repr=False)

    def picture(self) -> Image.Image:
        return attention_picture(self.words, self.boxes, self.weights, self.photograph)
