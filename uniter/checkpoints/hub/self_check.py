"""Whether an export gives the logits that our own network does."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.checkpoints.hub.contents import Contents
from uniter.checkpoints.hub.processing_uniter import UniterProcessor
from uniter.errors import RunError
from uniter.tasks.downstream.classifier import MULTI_LABEL
from uniter_data import Regions, Row, pack_rows
from uniter_data.datasets.base import CLS_ONLY
from uniter_data.datasets.downstream.prompt_template import columns_of

Inputs = Mapping[str, Tensor]
TOLERANCE = 1e-3
_WORDS = "a dog runs on the grass ,".split()  # noqa: SIM905
# Each batch's rows, as their words and regions.
_BATCHES = ([(4, 3), (2, 5), (6, 0)], [(1, 1)], [(9, 0)], [(600, 12), (3, 2)])
_SURE_LOGIT = 8  # beyond it, log-odds lose their digits, and no probability shows that


def sample_batches(processor: UniterProcessor) -> Iterator[Inputs]:
    generator, settings = np.random.default_rng(0), processor.settings
    for rows in _BATCHES:
        texts: list[Any] = [" ".join(generator.choice(_WORDS, words)) for words, _ in rows]
        if settings["prompt"]:
            texts = [dict.fromkeys(columns_of(settings["prompt"]), text) for text in texts]
        regions = [
            {
                "features": generator.normal(size=(count, settings["img_dim"] or 1)),
                "boxes": np.sort(generator.random((count, 4))),
            }
            if count
            else None
            for _, count in rows
        ]
        yield dict(processor(text=texts, regions=regions))


@torch.no_grad()
def largest_difference(
    contents: Contents, processor: UniterProcessor, logits_of: Callable[[Inputs], Tensor]
) -> float:
    """Over batches of several shapes. A number's is in standard deviations of the labels."""
    differences, classifier = [], contents.classifier
    for inputs in sample_batches(processor):
        ours, theirs = _our_logits(contents, inputs), logits_of(inputs)
        if classifier is None:
            theirs = theirs[inputs["attention_mask"].bool()]
        elif classifier.problem_type == MULTI_LABEL:
            ours, theirs = (each.clamp(-_SURE_LOGIT, _SURE_LOGIT) for each in (ours, theirs))
        else:
            theirs = (theirs - classifier.mean) / classifier.deviation
        differences.append((ours - theirs).abs().max())
    return float(torch.stack(differences).max())


def check_difference(difference: float, checkpoint: Path, runtime: str) -> None:
    if not difference <= TOLERANCE:
        raise RunError(
            f"In {runtime}, the logits of {checkpoint} differ from ours by {difference:.2g}, so "
            "nothing is written. Check that its weights are finite, and upgrade those packages."
        )


def _our_logits(contents: Contents, inputs: Inputs) -> Tensor:
    """A classifier's (B, labels), or else the word logits (tokens, V)."""
    model, rows = contents.restored.model, []
    for number, is_real in enumerate(inputs["attention_mask"].bool()):
        ids, regions = inputs["input_ids"][number, is_real].numpy(), None
        if contents.takes_regions and (count := int(inputs["region_mask"][number].sum())):
            arrays = (inputs[name][number, :count] for name in ("region_features", "region_boxes"))
            regions = Regions(*(array.half().numpy() for array in arrays))
        row = Row(ids, regions, CLS_ONLY if contents.classifier else np.arange(len(ids)))
        rows += contents.prompt.rows(ids[1:-1].tolist(), row) if contents.prompt else [row]
    if contents.classifier:
        return contents.classifier.scores(model, pack_rows(rows))
    return model.word_head(model.uniter.encode(pack_rows(rows)))
