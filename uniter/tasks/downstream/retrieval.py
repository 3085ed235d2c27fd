"""Image-text retrieval: a ranking head, trained on random or hard negatives."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from uniter.tasks import uniter_heads
from uniter.tasks.downstream.published import PublishedTask, task_keys
from uniter.tasks.downstream.report_hooks import Exhibit, Outputs, Photo, Wording, text_of
from uniter.tasks.downstream.submission_hooks import Stage
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, InputError, ItmRankDataset, ItmValDataset, RowDataset
from uniter_data.datasets.downstream.retrieval import HardNegativeGroups, ImagesWithCaptions
from uniter_data.storage.json_files import write_json
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.downstream.heads import RankHead
from uniter_model.downstream.ranking import (
    group_cross_entropy,
    hardest_scores,
    hinge_loss,
    scores_in_passes,
)

RECALL_AT = (1, 5, 10)


def rivals(scores: np.ndarray, is_own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many others outrank each caption's image, and each image's best caption.

    Both arguments: (images, captions). A tie counts against the model.
    """
    own = np.where(is_own, scores, -np.inf)
    images, captions = (~is_own & ~(scores < own.max(axis, keepdims=True)) for axis in (0, 1))
    return images.sum(0), captions.sum(1)


@register_task("retrieval")
class RetrievalTask(PublishedTask):
    """In evaluation, an example is an image with all of the captions."""

    options = task_keys(
        "negative_size", "hard_neg_size", "train_loss", "margin", "full_val", "inf_minibatch_size"
    )
    traits = Traits(
        cuts_long_text=True,
        head_keys=(),
        head_format=uniter_heads.RETRIEVAL,
        fallback_metrics=tuple(f"recall_{k}" for k in RECALL_AT),
        python_call="rank",
    )
    counts_examples = ("train_batch_size",)
    best_metric = "r_mean"
    submission = "predictions.npz"
    wording = Wording(
        "chance", "images", {"image": "the model's ranking", "chance": "a random ranking"}
    )
    _is_quick = False

    @classmethod
    def finetuning_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Hard negatives go through the model a pair of groups at a time, to bound the memory."""
        if not values.get("options", {}).get("hard_neg_size"):
            return {"train_batch_size": 40, **values}
        keys = {"train_batch_size": 8, "gradient_accumulation_steps": 1, **values}
        shared = ("gradient_accumulation_steps", "batches_per_update")
        counts = {n: keys[n] for n in ("train_batch_size", *shared) if keys.get(n) is not None}
        if not all(type(count) is int and count > 0 for count in counts.values()):
            return keys  # for the config's own check to refuse
        groups = counts.pop("train_batch_size")
        return keys | {name: n * groups for name, n in counts.items()} | {"train_batch_size": 1}

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        keys = self.training_keys(sources)
        if keys.hard_neg_size > keys.negative_size:
            raise InputError(
                f"hard_neg_size ({keys.hard_neg_size}) is chosen among negative_size "
                f"({keys.negative_size}). Raise that."
            )
        return {
            "margin": keys.margin,
            "hard_neg_size": keys.hard_neg_size,
            "train_loss": keys.train_loss or "rank",
        }

    def build_head(self, config: UniterConfig) -> nn.Module:
        return RankHead(config)

    def adapt_model(self, model: UniterForPretraining) -> None:
        """A new head starts as the pretrained matching head."""
        if (report := model.load_report) and f"task_heads.{self.name}" not in report.fresh_parts:
            return
        row = {f"rank_output.{name}": w[1:] for name, w in model.itm_output.state_dict().items()}
        self.head(model).load_state_dict(row)

    def dataset(self, source: Source) -> RowDataset:
        keys, data = self.keys(source), (source.txt_db, source.img_db)
        if not source.training:
            self._is_quick = not (source.predicting or keys.full_val)
            images = keys.inf_minibatch_size if self._is_quick else len(source.txt_db)
            return ImagesWithCaptions(ItmValDataset(*data, images))
        if hard_size := self.head_settings["hard_neg_size"]:
            return HardNegativeGroups(*data, keys.negative_size, hard_size)
        return ItmRankDataset(*data, keys.negative_size)

    @property
    def _margin(self) -> float:
        return self.head_settings.get("margin", 0.2)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        after_true = batch["after_true"]
        if hard_size := self.head_settings["hard_neg_size"]:
            firsts = (after_true == 0).nonzero()[:, 0].tolist()
            sizes = np.diff([*firsts, len(after_true)]).tolist()
            head = cast(RankHead, self.head(model))
            groups = hardest_scores(head, model.uniter, batch, sizes, hard_size)
            places = after_true[after_true <= hard_size]
            return {"loss": self._sum_over_negatives(torch.cat(groups), places)["loss"]}
        return self._sum_over_negatives(self.scores(model, batch), after_true)

    def _sum_over_negatives(self, scores: Tensor, after_true: Tensor) -> dict[str, Tensor]:
        """scores: (B,). after_true: (B,), how far each row is behind its group's true one."""
        true_rows = torch.arange(len(scores), device=scores.device) - after_true
        positives = scores[true_rows]
        if self.head_settings["train_loss"] == "cls":
            losses = group_cross_entropy(scores, true_rows)
        else:
            losses = hinge_loss(positives, scores, self._margin)
        return {"loss": (losses * (after_true > 0)).sum(), "acc": (positives > scores).sum()}

    def counts(self, batch: Batch) -> dict[str, int]:
        """The two kinds of hard groups each have a mean of their own, and those are added."""
        return {"loss": len(batch["targets"]) // (2 if self.head_settings["hard_neg_size"] else 1)}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        head = cast(RankHead, self.head(model))
        flat = scores_in_passes(head, model.uniter, batch, self.config.val_batch_size)
        is_own, places = batch["is_own"], (batch["row_examples"], batch["captions"])
        scores = flat.new_full(is_own.shape, -torch.inf).index_put_(places, flat)
        own = scores.masked_fill(~is_own, -torch.inf).amax(1)
        is_rival = ~is_own & (scores > -torch.inf)
        hinges = hinge_loss(own[:, None], scores, self._margin) * is_rival
        return {
            "scores": scores,
            "is_own": is_own,
            "loss": hinges.sum(1) / is_rival.sum(1).clamp(min=1),
            "mistake": scores.amax(1) - own,
        }

    def for_metrics(self, outputs: Outputs) -> Outputs:
        return {name: outputs[name] for name in ("scores", "is_own")}

    def over_all(self, outputs: Outputs) -> Outputs:
        """For each image, at each of RECALL_AT: its captions that find it, and if it finds one."""
        is_own, image_of = outputs["is_own"], outputs["is_own"].argmax(0)
        images_ahead, captions_ahead = rivals(outputs["scores"], is_own)
        found = [np.bincount(image_of, images_ahead < k, len(is_own)) for k in RECALL_AT]
        finds = captions_ahead[:, None] < np.array(RECALL_AT)
        return {"captions": is_own.sum(1), "found": np.stack(found, 1), "finds": finds}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        found = outputs["found"].sum(0) / outputs["captions"].sum()
        if self._is_quick:
            return {f"recall_{k}": float(recall) for k, recall in zip(RECALL_AT, found)}
        metrics: dict[str, float] = {}
        for name, recalls in (("img", found), ("txt", outputs["finds"].mean(0))):
            metrics |= {f"{name}_r{k}": float(recall) for k, recall in zip(RECALL_AT, recalls)}
            metrics[f"{name}_r_mean"] = float(recalls.mean())
        return metrics | {"r_mean": (metrics["img_r_mean"] + metrics["txt_r_mean"]) / 2}

    def baseline(self, outputs: Outputs) -> Outputs:
        own, tops = outputs["captions"][:, None], np.array(RECALL_AT)
        left = (own.sum() - np.arange(tops.max())).clip(1)
        misses = (1 - own / left).clip(0).cumprod(1)[:, tops - 1]
        return outputs | {"found": own * (tops / len(own)).clip(max=1), "finds": 1 - misses}

    def conditions(self, dataset: RowDataset) -> dict[str, RowDataset]:
        return {"image": dataset}

    def exhibit(self, dataset: Any, index: int, output: Mapping[str, Any]) -> Exhibit:
        gallery, scores, is_own = dataset.gallery, output["scores"], output["is_own"]
        chosen, own = int(scores.argmax()), int(np.where(is_own, scores, -np.inf).argmax())
        rank, text = int((scores >= scores[own]).sum()), text_of(gallery, own)
        explanation = f"ranked first, but another image's. Its own came at {rank}: {text}"
        photo = Photo(gallery.img_db, gallery.all_img_ids[index])
        return Exhibit.of(gallery, chosen, explanation, [photo])

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        gallery = dataset.gallery
        ids = {"txt_ids": list(gallery.txt_db.caption_ids), "img_ids": gallery.all_img_ids}
        with stage(self.submission).open("wb") as file:
            np.savez(file, score_matrix=outputs["scores"].T, **ids)
        write_json(stage("scores.json"), self.metrics(self.over_all(outputs)))
