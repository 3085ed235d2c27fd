"""NLVR2: is a sentence true of two images?"""

import csv
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from uniter.tasks import uniter_heads
from uniter.tasks.downstream.published import (
    PublishedTask,
    task_keys,
    with_labels,
)
from uniter.tasks.downstream.report_hooks import Exhibit, Outputs, Photo, Wording
from uniter.tasks.downstream.submission_hooks import Stage, as_cell
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, Nlvr2PairedDataset, Nlvr2TripletDataset, Regions, Row, RowDataset
from uniter_data.datasets.downstream.labelled import WithoutRegions
from uniter_data.datasets.downstream.nlvr2 import nlvr2_rows
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.backbone import NLVR2_TYPES
from uniter_model.downstream.heads import Nlvr2AttentionHead, Nlvr2Head
from uniter_model.losses import label_loss

_LABELS = ["False", "True"]


@register_task("nlvr2")
class Nlvr2Task(PublishedTask):
    options = task_keys("model", "use_img_type")
    traits = Traits(
        cuts_long_text=True,
        head_keys=("model",),
        head_format=uniter_heads.NLVR2,
        predicting_options=("use_img_type",),
        python_call="verify",
    )
    submission = "predictions.csv"
    wording = Wording(
        meanings={
            "image": "each sentence with its own two images",
            "shuffled": "with another sentence's two images",
        }
    )

    @property
    def _rows(self) -> int:
        return 1 if self.head_settings["model"] == "triplet" else 2

    @property
    def _attends(self) -> bool:
        return self.head_settings["model"] == "paired-attn"

    @property
    def heads(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.head_settings and self._attends else ("uniter.pooler",)

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        keys, txt_db = self.training_keys(sources), sources[0].txt_db
        true = sum(txt_db[id_].get("target") == 1 for id_ in txt_db.caption_ids)
        commonest = int(2 * true >= len(txt_db))
        return {"model": keys.model, "use_img_type": keys.use_img_type, "commonest": commonest}

    def adapt_model(self, model: UniterForPretraining) -> None:
        model.grow_embeddings(types=NLVR2_TYPES)

    def build_head(self, config: UniterConfig) -> nn.Module:
        return Nlvr2AttentionHead(config) if self._attends else Nlvr2Head(config, self._rows)

    def dataset(self, source: Source) -> RowDataset:
        kind = Nlvr2PairedDataset if self._rows == 2 else Nlvr2TripletDataset
        types = self.head_settings["use_img_type"]
        data = self.own_text_db(source), source.img_db
        return with_labels(source, lambda: kind(*data, types, self._attends))

    def example_rows(self, input_ids: np.ndarray, images: Sequence[Regions]) -> list[Row]:
        """Build the rows for a sentence and two images that come from Python."""
        rows = nlvr2_rows(input_ids, images, self._rows == 2, self.head_settings["use_img_type"])
        for row in rows:
            row.outputs = None if self._attends else row.outputs
        return rows

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        values = _judged(self.scores(model, batch), batch["labels"][:: self._rows])
        is_real = batch["row_lens"][:: self._rows] > 0
        return {name: (value * is_real).sum() for name, value in values.items()}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch["row_lens"]) // self._rows}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        scores = self.scores(model, batch)
        outputs = {"answer": scores.argmax(1), "probabilities": scores.softmax(1)}
        if "labels" not in batch:
            return outputs
        truth, sentences = (batch[name][:: self._rows] for name in ("labels", "sentences"))
        outputs |= _judged(scores, truth.clamp(min=0))
        if "commonest" in self.head_settings:
            outputs["baseline_acc"] = truth == self.head_settings["commonest"]
        mistake = outputs["probabilities"].amax(1) * ~outputs["acc"] * (truth >= 0)
        return outputs | {
            "truth": truth,
            "sentence": sentences,
            "labelled": truth >= 0,
            "mistake": mistake,
        }

    def over_all(self, outputs: Outputs) -> Outputs:
        """Each example carries its share of its sentence, so that examples can be resampled."""
        sentence = outputs["sentence"]
        wrong = np.bincount(sentence, ~outputs["acc"])
        share = 1 / np.bincount(sentence)[sentence]
        return outputs | {"share": share, "consistent": wrong[sentence] == 0}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        consistency = np.average(outputs["consistent"], weights=outputs["share"])
        return super().metrics(outputs) | {"consistency": float(consistency)}

    def baseline(self, outputs: Outputs) -> Outputs | None:
        constant = super().baseline(outputs)
        return constant and self.over_all(constant)

    def conditions(self, dataset: Any) -> dict[str, RowDataset]:
        shuffled = {"shuffled": dataset.with_other_images(0)} if len(dataset.pairs) > 1 else {}
        return {"image": dataset, "blind": WithoutRegions(dataset), **shuffled}

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray]:
        cells = np.bincount(2 * outputs["truth"] + outputs["answer"], minlength=4)
        return _LABELS, cells.reshape(2, 2)

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        return {"label": bool(output["answer"]), "probability": float(output["probabilities"][1])}

    def explanation(self, output: Mapping[str, Any]) -> str:
        said, truth = _LABELS[output["answer"]], _LABELS[output["truth"]]
        return f"said {said} ({output['probabilities'].max():.0%}), but it is {truth}"

    def exhibit(self, dataset: Any, index: int, output: Mapping[str, Any]) -> Exhibit:
        keys = dataset.image_keys_of(index)
        photos = [Photo(dataset.img_db, key, key.removeprefix("nlvr2_")) for key in keys]
        return Exhibit.of(dataset, index, self.explanation(output), photos)

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        labels = (_LABELS[answer] for answer in outputs["answer"].tolist())
        with stage(self.submission).open("w", encoding="utf-8", newline="") as file:
            ids = map(as_cell, dataset.txt_db.caption_ids)
            csv.writer(file, lineterminator="\n").writerows(zip(ids, labels))


def _judged(scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """scores: (n, 2). labels: (n,)."""
    return {"loss": label_loss(scores, labels), "acc": scores.argmax(1) == labels}
