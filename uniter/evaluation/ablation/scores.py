"""Each phrase's scores under each condition, and their means with intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from toolz import merge_with

from uniter.checkpoints.restore import RestoredModel
from uniter.errors import RunError
from uniter.evaluation.bootstrap import BITS_IN_A_NAT, ImageSums
from uniter.evaluation.token_scores import score_batch
from uniter.evaluation.totals import nll_figures
from uniter.runtime.loop import EvalJob, Loop
from uniter_data import Batch
from uniter_data.batching.gather import starts
from uniter_data.datasets.pretraining.ablation import Phrases, RegionAblation, WordAblation
from uniter_model import UniterForPretraining
from uniter_model.losses import class_divergence, squared_error

WORD_CONDITIONS = ("none", "object", "elsewhere", "all")
REGION_CONDITIONS = ("none", "phrase", "all")
REGION_HEADS = {"mrfr": "feat_regress", "mrckl": "region_classifier"}
_CHUNK_PHRASES = 2048
Arrays = dict[str, np.ndarray]


@dataclass
class WordScores:
    """For S runs and N phrases, under one condition."""

    nll: np.ndarray  # (S, N), summed over each phrase's tokens
    hits: np.ndarray  # (S, N): the tokens that were the top guess
    hidden: np.ndarray  # (N,): the number of hidden regions


@dataclass
class Scores:
    phrases: Phrases
    words: dict[float, dict[str, WordScores]]  # by overlap, then by condition
    regions: dict[str, Arrays]  # by condition, then by loss: (S, N), at the first overlap

    @property
    def tokens(self) -> np.ndarray:
        return np.array([len(example.places) for example in self.phrases.examples])

    def _sums(self, scores: Sequence[np.ndarray], counts: np.ndarray, chosen: np.ndarray) -> Any:
        """Sum the `chosen` phrases' scores, each (S, N). Returns that, and each one's rows."""
        sums = ImageSums()
        stacked = np.vstack([each[:, chosen] for each in scores])
        sums.add(self.phrases.image_of[chosen], stacked, counts[chosen])
        return sums, np.arange(len(stacked)).reshape(len(scores), -1).tolist()

    def word_metrics(self, overlap: float, chosen: np.ndarray) -> dict[str, Any]:
        """The figures of the `chosen` phrases (n,). A condition's cost is its loss over `none`."""
        conditions, tokens, words = self.words[overlap], self.tokens, {}
        sums, rows = self._sums([each.nll for each in conditions.values()], tokens, chosen)
        for (name, scores), own in zip(conditions.items(), rows):
            words[name] = nll_figures(sums, own) | {
                "top1": float(scores.hits[:, chosen].mean(0).sum()) / sums.count,
                "hidden_regions": float(scores.hidden[chosen].mean()),
            }
            if name != "none":
                words[name]["cost"] = sums.difference(own, rows[0]).in_bits()
        metrics = {"phrases": len(chosen), "words": words}
        # The control is fair only where enough other regions were left to hide.
        sides = conditions["object"], conditions["elsewhere"]
        if len(matched := chosen[sides[0].hidden[chosen] == sides[1].hidden[chosen]]):
            sums, rows = self._sums([side.nll for side in sides], tokens, matched)
            difference = sums.difference(*rows).in_bits()
            by_run = (sums.means(rows[0]) - sums.means(rows[1])) * BITS_IN_A_NAT
            controlled = {"phrases": len(matched), **difference, "by_run": by_run.tolist()}
            metrics["object_over_elsewhere"] = controlled
        return metrics

    def region_metrics(self, chosen: np.ndarray) -> dict[str, Any]:
        regions: dict[str, Any] = {name: {"regions": len(chosen)} for name in self.regions}
        for loss in self.regions.get("none", ()):
            scores = [of_condition[loss] for of_condition in self.regions.values()]
            sums, rows = self._sums(scores, np.ones_like(self.phrases.image_of), chosen)
            for name, own in zip(regions, rows):
                regions[name] |= dict(zip((loss, f"{loss}_low", f"{loss}_high"), sums.mean(own)))
                regions[name][f"{loss}_by_run"] = sums.means(own).tolist()
                if name != "none":
                    regions[name][f"{loss}_cost"] = sums.difference(own, rows[0])._asdict()
        return {"regions": regions} if regions else {}


def score_phrases(
    phrases: Phrases,
    models: Sequence[RestoredModel],
    overlaps: Sequence[float],
    region_losses: Sequence[str],
    unknown_token: int | None,
    loop: Loop,
) -> Scores:
    """Every rank calls this, and gets all scores."""

    def key(condition: str, overlap: float) -> tuple[str, float]:
        return condition, overlaps[0] if condition in ("none", "all") else overlap

    word_keys = dict.fromkeys(key(name, x) for x in overlaps for name in WORD_CONDITIONS)
    work: list[tuple[Any, Any]] = [
        (WordAblation(phrases, *each), partial(_read_words, unknown_token)) for each in word_keys
    ]
    for name in REGION_CONDITIONS if region_losses else ():
        dataset = RegionAblation(phrases, name, overlaps[0])
        dataset.reads_labels = "mrckl" in region_losses
        work.append((dataset, partial(_read_regions, region_losses)))
    jobs = [EvalJob(dataset, each.model, read) for dataset, read in work for each in models]
    chunks = loop.chunks(jobs, _CHUNK_PHRASES, title="phrases")
    by_job = zip(*([results.arrays() for results in chunk] for chunk in chunks))
    joined = [merge_with(np.concatenate, parts) for parts in by_job]
    stacked = [
        merge_with(np.stack, joined[first : first + len(models)])
        for first in range(0, len(jobs), len(models))
    ]
    with loop.engine.together():
        _check_finite(phrases, stacked)
    found = {}
    for each, arrays in zip(word_keys, stacked):
        hidden = [phrases.hidden(index, *each).sum() for index in range(len(phrases.examples))]
        found[each] = WordScores(arrays["nll"], arrays["hits"], np.array(hidden))
    words = {x: {name: found[key(name, x)] for name in WORD_CONDITIONS} for x in overlaps}
    return Scores(phrases, words, dict(zip(REGION_CONDITIONS, stacked[len(word_keys) :])))


def _read_words(unknown_token: int | None, model: UniterForPretraining, batch: Batch) -> Arrays:
    nll, guesses, _ = score_batch(model, batch)
    targets, firsts = batch.targets.cpu().numpy(), starts(batch.counts.cpu().numpy())
    hits = (guesses[:, 0].cpu().numpy() == targets) & (targets != unknown_token)
    by_token = {"nll": nll.cpu().numpy(), "hits": hits}
    return {name: np.add.reduceat(each, firsts, dtype=float) for name, each in by_token.items()}


def _read_regions(losses: Sequence[str], model: UniterForPretraining, batch: Batch) -> Arrays:
    """The losses (B,) as validation reports them."""
    states, found = model.uniter.encode(batch), {}
    if "mrfr" in losses:
        predicted = model.feat_regress(states).float()
        found["mrfr"] = squared_error(predicted, batch.true_features.float()).mean(1)
    if "mrckl" in losses:
        scores = model.region_classifier(states).float()
        found["mrckl"] = class_divergence(scores, batch.true_labels).sum(1)
    return {name: values.cpu().numpy().astype(float) for name, values in found.items()}


def _check_finite(phrases: Phrases, scores: Sequence[Mapping[str, np.ndarray]]) -> None:
    is_finite = np.isfinite(np.vstack([a for arrays in scores for a in arrays.values()])).all(0)
    if not is_finite.all():
        raise RunError(
            f"The scores of {phrases.examples[is_finite.argmin()].source.where} are not finite. "
            "Run `uniter check` on the image database, or use --precision fp32."
        )
