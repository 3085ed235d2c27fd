"""Referring expressions: find the region that a sentence means."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from uniter.tasks import uniter_heads
from uniter.tasks.base import sum_over_rows
from uniter.tasks.downstream.published import PublishedTask, task_keys
from uniter.tasks.downstream.report_hooks import Exhibit, Outputs, Photo, Wording
from uniter.tasks.downstream.submission_hooks import Stage
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, InputError, ReDataset, ReEvalDataset, ReTxtTokLmdb, RowDataset
from uniter_data.datasets.downstream.referring import has_annotated_boxes
from uniter_data.storage.json_files import write_json
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.downstream.heads import RegionHead, region_counts
from uniter_model.downstream.ranking import region_loss
from uniter_model.layout import padded_runs, run_starts
from uniter_model.losses import label_loss

_LEAST_OVERLAP = 0.5


@register_task("referring")
class ReferringTask(PublishedTask):
    heads = ()
    options = task_keys("mlp", "train_loss", "margin", "hard_ratio")
    traits = Traits(
        text_db_class=ReTxtTokLmdb,
        cuts_long_text=True,
        head_keys=("mlp",),
        head_format=uniter_heads.REFERRING,
        python_call="find",
    )
    counts_examples = ("train_batch_size", "val_batch_size")
    submission = "predictions.json"
    wording = Wording(
        "largest",
        meanings={
            "shuffled": "the same boxes, with another image's features in them",
            "largest": "always the largest box",
        },
    )

    @classmethod
    def finetuning_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"train_batch_size": 128, "val_batch_size": 128, **values}

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        keys = self.training_keys(sources)
        settings = {name: getattr(keys, name) for name in self.options}
        return settings | {"train_loss": keys.train_loss or "cls"}

    def build_head(self, config: UniterConfig) -> nn.Module:
        return RegionHead(config, self.head_settings["mlp"])

    def dataset(self, source: Source) -> RowDataset:
        txt_db, img_db = cast(ReTxtTokLmdb, source.txt_db), source.img_db
        is_annotated = has_annotated_boxes(txt_db, img_db)
        if not source.training:
            return ReEvalDataset(txt_db, img_db, is_annotated)
        if not is_annotated:
            raise InputError(
                f"{img_db.img_dir} has no annotated boxes for the images of {source.db}, and "
                "training needs them. Make them with `uniter prepare-images PHOTOGRAPHS --boxes "
                "instances.json`."
            )
        return ReDataset(txt_db, img_db)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        scores, labels = self.scores(model, batch), batch["labels"]
        keys = (self.head_settings[key] for key in ("train_loss", "margin", "hard_ratio"))
        losses = region_loss(scores, labels, region_counts(batch), batch.get("draws"), *keys)
        values = {"loss": losses, "acc": scores.argmax(1) == labels}
        return {name: sum_over_rows(value, batch) for name, value in values.items()}

    def counts(self, batch: Batch) -> dict[str, int]:
        """As in UNITER, the loss is a batch's sum."""
        return {"loss": 1, "acc": len(batch["row_lens"])}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        scores, counts = self.scores(model, batch), region_counts(batch)
        firsts, boxes = run_starts(counts), batch["pixel_boxes"]
        areas, is_region = padded_runs(boxes[:, 2:].prod(1), firsts, counts, scores.size(1))
        chosen, largest = (firsts + values.argmax(1) for values in (scores, areas * is_region))
        is_right, confidence = batch["ious"] > _LEAST_OVERLAP, scores.softmax(1).amax(1)
        return {
            "pred_box": boxes[chosen],
            "iou": batch["ious"][chosen],
            "confidence": confidence,
            "acc": is_right[chosen],
            "baseline_acc": is_right[largest],
            "loss": label_loss(scores, batch["labels"]),
            "mistake": confidence * ~is_right[chosen],
        }

    def conditions(self, dataset: Any) -> dict[str, RowDataset]:
        has_others = len(dataset.image_keys) > 1
        return {"image": dataset} | (
            {"shuffled": dataset.with_other_images(0)} if has_others else {}
        )

    def exhibit(self, dataset: Any, index: int, output: Mapping[str, Any]) -> Exhibit:
        size = np.tile(dataset.image_sizes[index], 2)
        boxes = [("meant", dataset.true_boxes[index] / size), ("chosen", output["pred_box"] / size)]
        key, image = dataset.image_keys[dataset.image_of[index]], dataset.txt_db.image_of(index)
        photo = Photo(dataset.img_db, key, image.get("file_name"), boxes)
        explanation = f"chose a box with IoU {output['iou']:.2f} ({output['confidence']:.0%})"
        return Exhibit.of(dataset, index, explanation, [photo])

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        boxes = zip(outputs["pred_box"].tolist(), dataset.true_boxes.tolist())
        lines = [
            {"sent_id": int(id_) if id_.isdecimal() else id_, "pred_box": found, "tgt_box": true}
            for id_, (found, true) in zip(dataset.txt_db.caption_ids, boxes)
        ]
        write_json(stage(self.submission), lines, indent=None)
