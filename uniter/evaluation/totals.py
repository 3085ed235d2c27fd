"""Each condition's figures, and the image's gain over it, for all tokens or for a group."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from uniter.evaluation.bootstrap import ImageSums
from uniter.evaluation.token_scores import Chunk, rows_by_name


class Totals:
    """`names` has the condition of each of a chunk's rows."""

    def __init__(self, names: Sequence[str], unknown_token: int | None) -> None:
        self._runs, self._unknown_token = rows_by_name(names), unknown_token
        self._nll = ImageSums()
        self._top1, self._top5 = np.zeros(len(names)), np.zeros(len(names))

    def add(self, chunk: Chunk, images: np.ndarray, chosen: np.ndarray | slice) -> None:
        """Add the `chosen` of the chunk's tokens. images: (T,), each token's."""
        self._nll.add(images[chosen], chunk.nll[:, chosen])
        targets = chunk.targets[chosen]
        hits = chunk.guesses[:, chosen] == targets[:, None]
        hits[:, targets == self._unknown_token] = False  # it says nothing of the word
        self._top1 += hits[..., 0].sum(1)
        self._top5 += hits.any(2).sum(1)

    def metrics(self) -> dict[str, dict[str, Any]]:
        """Return each condition's figures, averaged over the runs that share its name."""
        metrics: dict[str, dict[str, Any]] = {}
        for name, rows in self._runs.items():
            metrics[name] = nll_figures(self._nll, rows)
            tokens, nll = metrics[name]["tokens"], metrics[name]["nll"]
            metrics[name] |= {
                "perplexity": math.exp(min(nll, 700)),
                "top1": float(self._top1[rows].mean()) / tokens,
                "top5": float(self._top5[rows].mean()) / tokens,
            }
            if name != "image" and "image" in self._runs:
                # A control's seed has nothing to do with a model's; the other conditions pair up.
                gain = self._nll.difference(rows, self._runs["image"], name != "control")
                metrics[name]["gain"] = gain.in_bits()
        return metrics


def nll_figures(sums: ImageSums, rows: Sequence[int]) -> dict[str, Any]:
    nll, low, high = sums.mean(rows)
    by_run = {"nll_by_run": sums.means(rows).tolist()} if len(rows) > 1 else {}
    return {"tokens": sums.count, "nll": nll, "nll_low": low, "nll_high": high, **by_run}
