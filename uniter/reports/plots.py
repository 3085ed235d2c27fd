"""Plots of results, drawn alike for a page and for a PDF. Users' text in them stays text."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from uniter.outputs import PLOTS, stamp
from uniter.privacy import without_folders
from uniter.reports.pages import data_url
from uniter.terminal import printable
from uniter_data.storage.staging import staged_file

_COLOURS = "#2f6fd0 #d9730d #2a9d5c #c8321e #8456c9 #8c564b #d452a8 #5a6575 #a3a21c #17a2b8"
_STYLES = list(product(("solid", "dashed", "dotted"), _COLOURS.split()))
MOST_POINTS = 600  # of a line, which is two for each point of a plot's width
_FEW_POINTS = 12  # are each marked
_LONGEST_LABEL, _MOST_TICKS = 60, 7
_SETTINGS: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "",
}


def style_of(number: int) -> tuple[str, str]:
    """A colour, and a kind of line."""
    line, colour = _STYLES[number % len(_STYLES)]
    return colour, line


@dataclass
class Line:
    """Values with their bounds, which may be None. Without a `label`, it is drawn thin."""

    label: str | None
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    style: int | None = None  # by default, its place in the plot

    @classmethod
    def through(cls, label: str, points: Iterable[Sequence[Any]]) -> "Line":
        """Each point is an x, a value, and that value's two bounds."""
        return cls(label, *np.array(list(points), float).reshape(-1, 4).T)

    def thinned(self, most: int = MOST_POINTS) -> "Line":
        """Keep the highest and the lowest point of each stretch, so that no spike is lost."""
        x, y = np.asarray(self.x), np.asarray(self.y)
        if len(x) <= most:
            return self
        low, high = (y, y) if self.low is None else (np.asarray(self.low), np.asarray(self.high))
        kept = {0, len(x) - 1}
        for first, end in pairwise(np.linspace(0, len(x), most // 2).astype(int).tolist()):
            kept |= {first + int(low[first:end].argmin()), first + int(high[first:end].argmax())}
        at = sorted(kept)
        bounds = (None, None) if self.low is None else (low[at], high[at])
        return Line(self.label, x[at], y[at], bounds[0], bounds[1], self.style)


@dataclass
class Plot:
    """With `categories`, a line's x are numbers among them, and each gets a row of dots."""

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    categories: Sequence[str] = ()
    marks: Sequence[float] = ()  # places on the x axis
    y_scale: str = "linear"  # or "from zero", or "log" where the values call for it
    x_ticks: Sequence[float] = ()  # the only values of x, on a logarithmic axis if they call for it

    def url(self, has_text: bool = True) -> str:
        """Without `has_text`, the page itself gives the title and the legend."""
        buffer = io.BytesIO()
        with _drawing():
            figure = self._figure(has_text)
            figure.savefig(buffer, format="svg", metadata={"Date": None}, **_fitted(has_text))
        # A tenth of a point is finer than a screen, and halves a long curve's size.
        shortened = re.sub(
            rb"(?m)^([ML] -?\d+\.\d)\d*( -?\d+\.\d)\d* $", rb"\1\2", buffer.getvalue()
        )
        return data_url("svg+xml", shortened)

    def _figure(self, has_text: bool) -> Any:
        from matplotlib.figure import Figure

        rows = len(self.categories) * (0.16 + 0.06 * len(self.lines))
        axes = Figure(figsize=(4, rows + 0.5 if rows else 2.6)).add_axes((0.17, 0.18, 0.8, 0.74))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        draw = self._draw_dots if self.categories else self._draw_curve
        drawn = [(draw(axes, number, line), line.label) for number, line in enumerate(self.lines)]
        if self.categories:
            axes.set_yticks(range(len(self.categories)), list(map(_shown, self.categories)))
            axes.set(ylim=(len(self.categories) - 0.5, -0.5), xlabel=_shown(self.y_label))
        else:
            self._scale(axes)
        if has_text:
            axes.set_title(_shown(self.title), fontsize=10)
            axes.set_ylabel(_shown(self.x_label if self.categories else self.y_label))
            if named := [(handle, _shown(label)) for handle, label in drawn if label]:
                place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
                legend = axes.legend([h for h, _ in named], [" "] * len(named), **place)
                for text, (_, label) in zip(legend.texts, named):  # it would drop "_name"
                    text.set_text(label)
        return axes.figure

    def _scale(self, axes: Any) -> None:
        from matplotlib.ticker import EngFormatter

        for x in self.marks:
            axes.axvline(x, color="#c8321e", lw=0.8, ls="dotted", zorder=0)
        axes.set(xlabel=self.x_label)
        if self.y_scale == "from zero":
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        elif self.y_scale == "log" and self._spans_decades():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if ticks := self.x_ticks:
            axes.set_xscale("log" if 0 < 8 * min(ticks) <= max(ticks) else "linear")
            shown = ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
            axes.set_xticks(shown, [f"{x:g}" for x in shown])
            axes.set_xticks([], minor=True)
            return
        axes.set_xlim(0, None)
        axes.locator_params(axis="x", nbins=5)
        is_huge = axes.get_xlim()[1] >= 1e6
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if is_huge else "{x:,g}")

    def _spans_decades(self) -> bool:
        """A logarithmic axis over less than that would have only one number on it."""
        values = np.concatenate([np.asarray(line.y) for line in self.lines])
        return values.max() > 100 * values[values > 0].min(initial=np.inf)

    def _draw_curve(self, axes: Any, number: int, line: Line) -> Any:
        colour, dashes = style_of(number if line.style is None else line.style)
        if line.label is None:
            return axes.plot(line.x, line.y, color=colour, lw=0.6)[0]
        is_sparse = np.size(line.x) <= _FEW_POINTS
        if line.low is not None:
            axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.25, lw=0.6)
            if is_sparse:
                axes.vlines(line.x, line.low, line.high, color=colour, lw=1)
        marker = "o" if is_sparse else ""
        return axes.plot(line.x, line.y, color=colour, ls=dashes, marker=marker, ms=3)[0]

    def _draw_dots(self, axes: Any, number: int, line: Line) -> Any:
        colour, _ = style_of(number if line.style is None else line.style)
        rows = np.asarray(line.x) + 0.7 * ((number + 0.5) / len(self.lines) - 0.5)
        if line.low is not None:
            axes.hlines(rows, line.low, line.high, color=colour, lw=1.2)
        return axes.plot(line.y, rows, "o", color=colour, ms=4)[0]


def write_plots(folder: Path, command: str, plots: Sequence[Plot]) -> tuple[str, ...]:
    """Write one PDF, with a page for each plot. Returns its name, if there is any plot."""
    from matplotlib.backends.backend_pdf import PdfPages

    if not plots:
        return ()
    metadata = {"Creator": stamp(command), "CreationDate": None}
    with _drawing(), staged_file(folder / PLOTS) as path, PdfPages(path, metadata=metadata) as pdf:
        for plot in plots:
            pdf.savefig(plot._figure(has_text=True), **_fitted(has_text=True))
    return (PLOTS,)


@contextmanager
def _drawing() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _fitted(has_text: bool) -> dict[str, Any]:
    return {"bbox_inches": "tight"} if has_text else {}


def _shown(text: str) -> str:
    text = " ".join(printable(without_folders(text)).split())
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."
