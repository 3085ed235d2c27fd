"""What differs between one label for a row, several, and a number."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from uniter.tasks.downstream.classifier import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Classifier
from uniter.tasks.downstream.label_metrics import auroc, macro_f1, marked_rows, resampled_f1
from uniter.tasks.downstream.report_hooks import LabelCounts, Outputs
from uniter_data import Batch
from uniter_data.datasets.downstream.labelled import (
    NUMBER,
    ONE_LABEL,
    SEVERAL_LABELS,
    NumberTargets,
    SeveralTargets,
    Targets,
)
from uniter_model.losses import independent_labels_loss, label_loss, squared_error

THRESHOLDS, DEFAULT_THRESHOLD = "thresholds", 0.5  # among head_settings, by label
_DIGITS = 6
_UNKNOWN = "(not in training)"


class OneLabel:
    targets: ClassVar[type[Targets]] = Targets
    best_metric, baseline_name = "accuracy", "majority"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings, self.labels = settings, settings["labels"]
        self.width = len(self.labels)

    def as_classifier(self, scores: Callable[..., Tensor]) -> Classifier:
        return Classifier(self.labels, SINGLE_LABEL, scores)

    def losses(self, scores: Tensor, batch: Batch, is_weighted: bool) -> Tensor:
        """scores: (B, width). Returns (B,)."""
        losses = label_loss(scores, batch["labels"].clamp(min=0))
        return losses * batch["label_weights"] if is_weighted else losses

    def hits(self, scores: Tensor, batch: Batch) -> Tensor | None:
        """scores: (B, width). Returns (B,)."""
        return scores.argmax(1) == batch["labels"]

    def answers(self, scores: Tensor) -> dict[str, Tensor]:
        """scores: (B, width)."""
        return {"probabilities": scores.softmax(1), "predicted": scores.argmax(1)}

    def mistakes(self, answers: Mapping[str, Tensor], batch: Batch) -> Tensor:
        return answers["probabilities"].amax(1) * (answers["predicted"] != batch["labels"])

    def for_metrics(self, outputs: Outputs) -> Outputs:
        kept = {name: outputs[name] for name in ("predicted", "truth")}
        return kept | ({"score": outputs["probabilities"][:, 1]} if self.width == 2 else {})

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        predicted, truth = outputs["predicted"], outputs["truth"]
        counts = (each[: self.width] for each in self._counts(outputs))
        metrics = {"accuracy": float((predicted == truth).mean()), "macro_f1": macro_f1(*counts)}
        if "score" in outputs and (truth == 0).any() and (truth == 1).any():
            metrics["auroc"] = auroc(outputs["score"][truth == 1], outputs["score"][truth == 0])
        return metrics

    def _counts(self, outputs: Outputs) -> list[np.ndarray]:
        """Count the right, the predicted and the true. An unknown label comes after the others."""
        predicted, truth = outputs["predicted"], outputs["truth"]
        counted = truth[predicted == truth], predicted, np.where(truth < 0, self.width, truth)
        return [np.bincount(each, minlength=self.width) for each in counted]

    def label_counts(self, outputs: Outputs) -> LabelCounts | None:
        right, predicted, true = self._counts(outputs)
        right, predicted = (
            np.pad(each, (0, len(true) - self.width)) for each in (right, predicted)
        )
        return LabelCounts([*self.labels, _UNKNOWN][: len(true)], right, predicted, true)

    def baseline(self, outputs: Outputs) -> Outputs:
        constant = {name: np.zeros_like(values) for name, values in outputs.items()}
        constant["predicted"] += np.argmax(self.settings["counts"])
        return constant | {"truth": outputs["truth"]}

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray] | None:
        """Return the classes that occur, and their counts (true, predicted)."""
        truth = np.where(outputs["truth"] < 0, self.width, outputs["truth"])
        classes, places = np.unique([truth, outputs["predicted"]], return_inverse=True)
        counts = np.zeros((len(classes), len(classes)), np.int32)
        np.add.at(counts, tuple(places.reshape(2, -1)), 1)
        return [[*self.labels, _UNKNOWN][number] for number in classes], counts

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        probabilities = output["probabilities"].astype(float).round(_DIGITS).tolist()
        label = self.named(output["predicted"])
        return {"label": label, "probabilities": dict(zip(self.labels, probabilities))}

    def named(self, value: Any) -> Any:
        return self.labels[value] if value >= 0 else _UNKNOWN

    def explanation(self, output: Mapping[str, Any]) -> str:
        said = f"{self.named(output['predicted'])} ({output['probabilities'].max():.0%})"
        return f"Predicted {said}; labelled {self.named(output['truth'])}"


class SeveralLabels(OneLabel):
    targets = SeveralTargets
    best_metric = "macro_f1"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        tuned = settings.get(THRESHOLDS, {})
        self.thresholds = [tuned.get(label, DEFAULT_THRESHOLD) for label in self.labels]

    def as_classifier(self, scores: Callable[..., Tensor]) -> Classifier:
        return Classifier(self.labels, MULTI_LABEL, scores, "logits", self.thresholds)

    def losses(self, scores: Tensor, batch: Batch, is_weighted: bool) -> Tensor:
        weights = batch["label_weights"] if is_weighted else None
        return independent_labels_loss(scores, batch["labels"], weights)

    def hits(self, scores: Tensor, batch: Batch) -> Tensor | None:
        return ((scores > 0) == (batch["labels"] > 0)).all(1) & ~batch["has_unknown"]

    def answers(self, scores: Tensor) -> dict[str, Tensor]:
        probabilities = scores.sigmoid()
        is_given = probabilities > probabilities.new_tensor(self.thresholds)
        return {"probabilities": probabilities, "predicted": is_given}

    def mistakes(self, answers: Mapping[str, Tensor], batch: Batch) -> Tensor:
        is_wrong = answers["predicted"] != (batch["labels"] > 0)
        return ((answers["probabilities"] - batch["labels"]).abs() * is_wrong).amax(1)

    def for_metrics(self, outputs: Outputs) -> Outputs:
        """A bit for each label, as there may be thousands."""
        marks = {name: np.packbits(outputs[name] > 0, axis=1) for name in ("predicted", "truth")}
        return marks | {"has_unknown": outputs["has_unknown"]}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return self.resampled_metrics(outputs, [np.arange(len(outputs["truth"]))])[0]

    def resampled_metrics(
        self, outputs: Outputs, resamples: Sequence[np.ndarray]
    ) -> list[dict[str, float]]:
        predicted, truth = outputs["predicted"], outputs["truth"]
        is_right = (predicted == truth).all(1) & ~outputs["has_unknown"]
        figures = zip(resamples, *resampled_f1(predicted, truth, resamples))
        return [
            {"accuracy": float(is_right[rows].mean()), "macro_f1": macro, "micro_f1": micro}
            for rows, macro, micro in figures
        ]

    def _counts(self, outputs: Outputs) -> list[np.ndarray]:
        predicted, truth = outputs["predicted"], outputs["truth"]
        return [marked_rows(marks)[: self.width] for marks in (predicted & truth, predicted, truth)]

    def baseline(self, outputs: Outputs) -> Outputs:
        is_usual = np.packbits(2 * np.array(self.settings["counts"]) > self.settings["rows"])
        return outputs | {"predicted": np.broadcast_to(is_usual, outputs["truth"].shape)}

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray] | None:
        return None

    def named(self, value: Any) -> Any:
        return [self.labels[place] for place in np.flatnonzero(value)]

    def explanation(self, output: Mapping[str, Any]) -> str:
        said, true = (", ".join(self.named(output[n])) or "nothing" for n in ("predicted", "truth"))
        return f"Predicted {said}; labelled {true}"


class Number(OneLabel):
    """The head predicts in standard deviations of the training labels, whatever their unit."""

    targets = NumberTargets
    best_metric, baseline_name = "rmse", "mean"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.width, self._mean, self._deviation = 1, settings["mean"], settings["deviation"]

    def as_classifier(self, scores: Callable[..., Tensor]) -> Classifier:
        return Classifier(["label"], REGRESSION, scores, mean=self._mean, deviation=self._deviation)

    def losses(self, scores: Tensor, batch: Batch, is_weighted: bool) -> Tensor:
        standard = ((batch["labels"] - self._mean) / self._deviation).float()
        return squared_error(scores[:, 0], torch.where(batch["labelled"], standard, 0))

    def hits(self, scores: Tensor, batch: Batch) -> Tensor | None:
        return None

    def answers(self, scores: Tensor) -> dict[str, Tensor]:
        return {"predicted": scores[:, 0].double() * self._deviation + self._mean}

    def mistakes(self, answers: Mapping[str, Tensor], batch: Batch) -> Tensor:
        return (answers["predicted"] - batch["labels"]).abs()

    def for_metrics(self, outputs: Outputs) -> Outputs:
        return {name: outputs[name] for name in ("predicted", "truth")}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        predicted, truth = outputs["predicted"], outputs["truth"]
        errors = np.abs(predicted - truth)
        metrics = {"rmse": float(np.sqrt(np.mean(errors**2))), "mae": float(errors.mean())}
        if np.ptp(predicted) > 0 and np.ptp(truth) > 0:
            metrics["pearson"] = float(np.corrcoef(predicted, truth)[0, 1])
        return metrics

    def baseline(self, outputs: Outputs) -> Outputs:
        return outputs | {"predicted": np.full_like(outputs["truth"], self._mean)}

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray] | None:
        return None

    def label_counts(self, outputs: Outputs) -> LabelCounts | None:
        return None

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        return {"label": float(output["predicted"])}

    def explanation(self, output: Mapping[str, Any]) -> str:
        return f"Predicted {output['predicted']:.4g}; labelled {output['truth']:.4g}"


KINDS = {ONE_LABEL: OneLabel, SEVERAL_LABELS: SeveralLabels, NUMBER: Number}
