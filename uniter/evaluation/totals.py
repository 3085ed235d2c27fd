"""Each condition's figures, and the image's gain over it with an interval."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uniter.evaluation.token_scores import Chunk, rows_by_name

RESAMPLES = 2000
_SEED_DRAWS = 50  # for each resample, as Student's tails are long


class Totals:
    """`image_of`: (captions,) each caption's image number, or None without images."""

    def __init__(self, names: Sequence[str], image_of: np.ndarray | None) -> None:
        self._names, self._image_of = list(names), image_of
        images = 1 if image_of is None else int(image_of.max()) + 1
        self._tokens = np.zeros(images)
        self._nll = np.zeros((len(names), images))
        self._top1, self._top5 = np.zeros(len(names)), np.zeros(len(names))

    def add(self, chunk: Chunk) -> None:
        images = np.zeros(len(chunk.targets), np.int64)
        if self._image_of is not None:
            images = np.repeat(self._image_of[chunk.first :][: len(chunk.lens)], chunk.lens)
        np.add.at(self._tokens, images, 1)
        for total, nll in zip(self._nll, chunk.nll):
            np.add.at(total, images, nll)
        hits = chunk.guesses == chunk.targets[:, None]
        self._top1 += hits[..., 0].sum(1)
        self._top5 += hits.any(2).sum(1)

    def metrics(self) -> dict[str, dict[str, Any]]:
        """Means over the runs that share a name."""
        tokens, runs = int(self._tokens.sum()), rows_by_name(self._names)
        metrics: dict[str, dict[str, Any]] = {}
        for name, rows in runs.items():
            each = self._nll[rows].sum(1) / tokens
            metrics[name] = {
                "tokens": tokens,
                "nll": float(each.mean()),
                "perplexity": math.exp(min(each.mean(), 700)),
                "top1": float(self._top1[rows].mean()) / tokens,
                "top5": float(self._top5[rows].mean()) / tokens,
                **({"nll_by_run": each.tolist()} if len(rows) > 1 else {}),
            }
            if name != "image" and "image" in runs:
                own, other = (self._nll[r] / math.log(2) for r in (runs["image"], rows))
                # A control's seed has nothing to do with a model's; the other conditions pair up.
                sides = [own, other] if name == "control" else [other - own]
                seeds = [side.sum(1) / tokens for side in sides]
                saved_bits = other.mean(0) - own.mean(0)
                metrics[name]["gain"] = ratio_with_interval(saved_bits, self._tokens, seeds)
        return metrics


def ratio_with_interval(
    bits: np.ndarray, tokens: np.ndarray, seeds: Sequence[np.ndarray] = ()
) -> dict[str, float | None]:
    """Σbits / Σtokens, with a 95% percentile bootstrap over images. Both: (images,).

    Images are resampled, not tokens, because the captions of one image are not independent.
    Each of `seeds` has some runs' figures (runs,), whose mean's error is added from Student's t:
    resampling three runs would understate it by more than half.
    """
    bits, tokens = bits[tokens > 0], tokens[tokens > 0]
    gain: dict[str, float | None] = {"bits_per_token": bits.sum() / tokens.sum()}
    if len(bits) < 2:
        return gain | {"low": None, "high": None}
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(bits), size=len(bits)) for _ in range(RESAMPLES))
    ratios = np.array([[bits[drawn].sum() / tokens[drawn].sum() for drawn in draws]])
    for runs in (runs for runs in seeds if len(runs) > 1):
        errors = generator.standard_t(len(runs) - 1, (_SEED_DRAWS, RESAMPLES))
        ratios = ratios + errors * runs.std(ddof=1) / math.sqrt(len(runs))
    low, high = np.percentile(ratios, [2.5, 97.5]).tolist()
    return gain | {"low": low, "high": high}


def metrics_table(metrics: Mapping[str, Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and rows, with the conditions side by side."""
    formats = {
        "tokens": ("tokens", ","),
        "nll": ("nll (nats)", ".4f"),
        "perplexity": ("perplexity", ",.2f"),
        "top1": ("top 1", ".1%"),
        "top5": ("top 5", ".1%"),
    }
    rows = [
        [title, *(format(figures[key], spec) for figures in metrics.values())]
        for key, (title, spec) in formats.items()
    ]
    if any(by_run := [figures.get("nll_by_run") for figures in metrics.values()]):
        rows.insert(
            2, ["its range", *(f"{min(r):.3f} to {max(r):.3f}" if r else "" for r in by_run)]
        )
    gains = [figures.get("gain") for figures in metrics.values()]
    if any(gains):
        rows.append(
            ["image's gain (bits)", *(f"{g['bits_per_token']:+.3f}" if g else "" for g in gains)]
        )
        rows.append(["95% interval", *map(_interval_text, gains)])
    return ["", *metrics], rows


def _interval_text(gain: Mapping[str, Any] | None) -> str:
    return f"{gain['low']:+.3f} to {gain['high']:+.3f}" if gain and gain["low"] is not None else ""
