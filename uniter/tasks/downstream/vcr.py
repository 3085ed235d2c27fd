"""Visual commonsense reasoning: choose an answer, and its rationale."""

import csv
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from uniter.tasks import uniter_heads
from uniter.tasks.base import sum_over_rows
from uniter.tasks.downstream.published import PublishedTask, task_keys
from uniter.tasks.downstream.report_hooks import Exhibit, Outputs, Photo, Wording
from uniter.tasks.downstream.submission_hooks import Stage, as_cell
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import (
    Batch,
    ConcatDatasetWithLens,
    RowDataset,
    VcrDataset,
    VcrEvalDataset,
    VcrTxtTokLmdb,
)
from uniter_data.datasets.downstream.vcr import CHOICES
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.downstream.heads import VcrHead
from uniter_model.losses import label_loss

_COLUMNS = [
    f"{name}_{choice}"
    for name in ("answer", *(f"rationale_conditioned_on_a{n}" for n in range(CHOICES)))
    for choice in range(CHOICES)
]


@register_task("vcr")
class VcrTask(PublishedTask):
    """Its database makes the embeddings grow, for the second pretraining too."""

    options = task_keys("checkpoint_from")
    traits = Traits(
        text_db_class=VcrTxtTokLmdb,
        head_keys=(),
        head_format=uniter_heads.VCR,
        python_call="choose",
    )
    counts_examples = ("val_batch_size",)
    metric_names = ("acc", "acc_qa", "acc_qar")
    submission = "predictions.csv"
    wording = Wording("chance", meanings={"chance": "a random choice"})

    @classmethod
    def finetuning_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"val_batch_size": 10, **values}

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        self.training_keys(sources)
        return {"reads_detected": not all(db.is_annotated for db in sources[0].img_dbs)}

    def build_head(self, config: UniterConfig) -> nn.Module:
        return VcrHead(config)

    def dataset(self, source: Source) -> RowDataset:
        txt_db = cast(VcrTxtTokLmdb, source.txt_db)
        if not source.training:
            return VcrEvalDataset("test" if source.predicting else "val", txt_db, *source.img_dbs)
        kinds = (VcrTxtTokLmdb(source.db, source.max_txt_len, kind) for kind in ("qa", "qar"))
        return ConcatDatasetWithLens([VcrDataset(db, *source.img_dbs) for db in kinds])

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self.scores(model, batch), batch["labels"]
        chosen = logits[:, 1].view(-1, CHOICES).argmax(1, keepdim=True)
        hits = labels.view(-1, CHOICES).gather(1, chosen).sum()
        return {"loss": sum_over_rows(label_loss(logits, labels), batch), "choice_acc": hits}

    def counts(self, batch: Batch) -> dict[str, int]:
        return super().counts(batch) | {"choice_acc": len(batch["row_lens"]) // CHOICES}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        is_labelled, truth = batch["true_choices"].amin(1) >= 0, batch["true_choices"].clamp(min=0)
        scores = self.scores(model, batch)[:, 1].view(len(truth), -1, CHOICES)
        after_truth = 1 + truth[:, 0] * (scores.size(1) > 2)
        questions = torch.arange(len(truth), device=truth.device)
        judged = torch.stack([scores[:, 0], scores[questions, after_truth]], 1)
        losses = label_loss(judged.flatten(0, 1), truth.flatten()).view(-1, 2)
        confidence, chosen = judged.softmax(2).max(2)
        is_right = chosen == truth
        return {
            "scores": scores.flatten(1),
            "chosen": chosen,
            "truth": truth,
            "labelled": is_labelled,
            "loss": losses.sum(1),
            "vcr_qa_loss": losses[:, 0],
            "vcr_qar_loss": losses[:, 1],
            "acc_qa": is_right[:, 0],
            "acc_qar": is_right[:, 1],
            "acc": is_right.all(1),
            "mistake": (confidence * ~is_right).amax(1) * is_labelled,
        }

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        losses = (name for name in ("vcr_qa_loss", "vcr_qar_loss") if name in outputs)
        return super().metrics(outputs) | {name: float(outputs[name].mean()) for name in losses}

    def baseline(self, outputs: Outputs) -> Outputs:
        one = 0 * outputs["acc"] + 1 / CHOICES
        return {"acc": one**2, "acc_qa": one, "acc_qar": one}

    def exhibit(self, dataset: Any, index: int, output: Mapping[str, Any]) -> Exhibit:
        record, vocabulary = dataset.txt_db[dataset.caption_id(index)], dataset.txt_db.vocabulary

        def text(ids: list[int]) -> str:
            size = vocabulary.size
            pieces = (vocabulary.pieces([n])[0] if n < size else f" person_{n - size}" for n in ids)
            return "".join(pieces).strip()

        stage = int(output["acc_qa"])
        choices = record[("input_ids_as", "input_ids_rs")[stage]]
        said, truth = (text(choices[output[name][stage]]) for name in ("chosen", "truth"))
        asked = [record["input_ids"], *[record["input_ids_as"][output["truth"][0]]] * stage]
        img_db, key = dataset.images.stored(dataset.image_keys[dataset.image_of[index]])[0]
        tagged = {id_ - vocabulary.size for ids in (*asked, *choices) for id_ in ids}
        regions = img_db.regions(key).boxes[:, [0, 1, 4, 5]] if img_db.is_annotated else []
        boxes = [(f"person_{n}", box) for n, box in enumerate(regions) if n in tagged]
        return Exhibit(
            dataset.caption_id(index),
            " ".join(map(text, asked)),
            f"chose the {('answer', 'rationale')[stage]} {said!r}, but it is {truth!r}",
            [Photo(img_db, key, record.get("img_fn"), boxes)],
        )

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        lines = zip(dataset.txt_db.caption_ids, outputs["scores"].tolist())
        with stage(self.submission).open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["annot_id", *_COLUMNS])
            writer.writerows([as_cell(id_), *scores] for id_, scores in sorted(lines, key=_number))


def _number(line: tuple[str, Any]) -> int:
    digits = re.search(r"\d{1,18}$", line[0])
    return int(digits[0]) if digits else -1
