"""Pictures of regions: those that words attend to, or the one that a phrase means."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

_COLUMNS = 5


def attention_picture(
    words: Sequence[str], boxes: np.ndarray, weights: np.ndarray, photograph: Image.Image | None
) -> Image.Image:
    """A panel for each word, its boxes filled by weight. boxes: (R, 4). weights: (words, R)."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    columns = min(_COLUMNS, len(words))
    rows = -(-len(words) // columns)
    aspect = photograph.height / photograph.width if photograph else 0.75
    figure = Figure(figsize=(2.2 * columns, (2.2 * aspect + 0.35) * rows), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for panel in panels:
        panel.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], visible=False)
    for panel, word, of_word in zip(panels, words, weights):
        if photograph is not None:
            panel.imshow(np.asarray(photograph), extent=(0, 1, 1, 0))
        panel.set(aspect=aspect, visible=True)
        panel.set_title(f"{word} ({of_word.sum():.0%})", fontsize=11, parse_math=False)
        for (x1, y1, x2, y2), weight in zip(boxes, of_word / max(weights.max(), 1e-9)):
            size = x2 - x1, y2 - y1
            # A box as large as the picture shows in its outline alone, or it would hide the rest.
            opacity = 0.5 * weight * (1 - np.clip(size[0] * size[1], 0, 1))
            fill, edge = (1, 0, 0.7, opacity), (1, 0, 0.7, min(1, 0.15 + 0.85 * weight))
            panel.add_patch(Rectangle((x1, y1), *size, fc=fill, ec=edge, lw=0.5 + 2.5 * weight))
    return _rendered(figure)


def box_picture(
    title: str, boxes: np.ndarray, chosen: int, photograph: Image.Image | None
) -> Image.Image:
    """boxes: (R, 4)."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    aspect = photograph.height / photograph.width if photograph else 0.75
    figure = Figure(figsize=(5, 5 * aspect + 0.4), layout="constrained")
    panel = figure.subplots()
    if photograph is not None:
        panel.imshow(np.asarray(photograph), extent=(0, 1, 1, 0))
    panel.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], aspect=aspect, facecolor="0.7")
    panel.set_title(textwrap.fill(title, 56), fontsize=11, parse_math=False)
    for number, (x1, y1, x2, y2) in enumerate(boxes):
        colour, width = ("#ff00b3", 4) if number == chosen else ("white", 1)
        style: dict[str, Any] = {"fill": False, "ec": colour, "lw": width, "zorder": width}
        panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, **style))
    return _rendered(figure)


def _rendered(figure: Any) -> Image.Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return Image.open(buffer).convert("RGB")
