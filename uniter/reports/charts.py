"""The look that all line charts share. They hold no text of a user's; the page around them does."""

import io
from collections.abc import Sequence
from typing import Any, TypeVar

from uniter.reports.pages import data_url

T = TypeVar("T")
_MOST_POINTS = 1000


def new_axes(x_label: str, width: float = 5) -> Any:
    from matplotlib.figure import Figure

    left = 0.75 / width
    axes = Figure(figsize=(width, 2.6)).add_axes((left, 0.18, 0.97 - left, 0.74), xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def thinned(points: Sequence[T]) -> Sequence[T]:
    """Few enough to draw, and with the last."""
    return points[:: -(len(points) // _MOST_POINTS + 1)][::-1]


def chart_url(axes: Any) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return data_url("svg+xml", buffer.getvalue())
