"""Users' own labels: one for each row, several, or a number."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from uniter.tasks.base import sum_over_rows
from uniter.tasks.downstream.classifier import Classifier
from uniter.tasks.downstream.label_kinds import KINDS, OneLabel, SeveralLabels
from uniter.tasks.downstream.promptable import PromptableTask, prompt_settings
from uniter.tasks.downstream.report_hooks import LabelCounts, Outputs, Wording
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, InputError, RowDataset
from uniter_data.datasets.downstream.labelled import (
    KEEP,
    MERGE,
    NUMBER,
    ONE_LABEL,
    SEVERAL_LABELS,
    LabelledDataset,
    LabelledTexts,
    Spellings,
    label_kind,
    read_labels,
)
from uniter_data.errors import suggest
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.heads import AnswerHead

_NAMED_LABELS = 10


@register_task("classify")
class ClassifyTask(PromptableTask):
    traits = Traits(
        cuts_long_text=True,
        takes_any_row=True,
        head_keys=("kind", "labels"),
        classes_of=lambda row: None if row.get("label") is None else _names([row["label"]]),
    )
    options = {
        "class_weights": (str, dict),
        "blind": (bool,),
        "prompt": (str,),
        "label_words": (dict,),
    }
    lower_is_better = ("loss", "rmse", "mae")

    @cached_property
    def _kind(self) -> OneLabel:
        return KINDS[self.head_settings["kind"]](self.head_settings)

    @property
    def _has_seen_labels(self) -> bool:
        return "counts" in self.head_settings or "mean" in self.head_settings

    @property
    def best_metric(self) -> str:  # type: ignore[override]
        return self._kind.best_metric

    @property
    def wording(self) -> Wording:  # type: ignore[override]
        return Wording(self._kind.baseline_name)

    def needs_regions(self, options: Mapping[str, Any]) -> bool:
        return not options.get("blind", False)

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        if not sources:
            raise InputError(
                f"{self.name} is validated, but not trained. Add training data for it."
            )
        kind, where = label_kind(sources[0].txt_db), sources[0].db
        spellings = Spellings()
        read = (
            _labels(source, kind, spellings, None if source.is_new_run else KEEP)
            for source in sources
        )
        labels = [label for of_source in read for label in of_source if label is not None]
        if not labels:
            raise InputError(
                f"{where} has no labels, so it is only for predicting. Prepare a table that has a "
                "label column, or name that with --label_column."
            )
        settings = {"kind": kind, "blind": not self.needs_regions(sources[0].options)}
        settings |= prompt_settings(sources[0].options)
        if kind == NUMBER:
            if "prompt" in settings:
                raise InputError(f"A prompt scores words, but {where} has numbers. Leave it out.")
            spread = {"mean": float(np.mean(labels)), "deviation": float(np.std(labels)) or 1.0}
            return settings | spread | {"labels": []}
        counts = Counter(_names(labels))
        if len(counts) < 1 + (kind == ONE_LABEL):
            raise InputError(f"{where} has only the labels {list(counts)}. Add rows of another.")
        names = sorted(counts)
        return settings | {
            "labels": names,
            "counts": [counts[n] for n in names],
            "rows": len(labels),
        }

    def label_names(self) -> Sequence[str]:
        return self._kind.labels

    def as_classifier(self) -> Classifier:
        return self._kind.as_classifier(self._scores)

    @staticmethod
    def settings_of_labels(labels: Sequence[str]) -> dict[str, Any]:
        return {"kind": ONE_LABEL, "labels": sorted(labels)}

    def dataset(self, source: Source) -> RowDataset:
        txt_db, notes = source.txt_db, []
        if not self._has_seen_labels:
            self._check_given_labels(source)
        labels = _labels(source, self.head_settings["kind"], Spellings(self._kind.labels))
        if not source.predicting and None in labels:
            if labels.count(None) == len(labels):
                raise InputError(f"{source.db} has no labels. Name a database that has some.")
            notes.append(f"{source.db}: {labels.count(None):,} rows without a label are left out.")
            txt_db.keep(np.array([label is not None for label in labels]))
            labels = [label for label in labels if label is not None]
        if unknown := sorted(set(_names(labels)) - set(self._kind.labels)):
            named = ", ".join(map(repr, unknown[:_NAMED_LABELS]))
            lacking = "training" if self._has_seen_labels else "--labels"
            problem = f"{source.db} has {len(unknown):,} labels that {lacking} lacks: {named}."
            if not source.predicting:
                raise InputError(
                    f"{problem} Correct them, move such rows to the training table, or split with "
                    "--stratify."
                )
            notes.append(f"{problem} Their rows count as wrong.")
        targets = self._kind.targets(labels, self._kind.labels, self._class_weights(source))
        dataset: RowDataset = (
            LabelledDataset(txt_db, targets, source.img_db)
            if self.needs_regions(self.head_settings)
            else LabelledTexts(txt_db, targets)
        )
        dataset.note = " ".join(notes) or None
        return self._asked(dataset, source)

    def _check_given_labels(self, source: Source) -> None:
        """These come from --labels, so it is that flag which a message must name."""
        found, labels = label_kind(source.txt_db), read_labels(source.txt_db)
        if found != self.head_settings["kind"] and set(map(type, labels)) - {type(None)}:
            raise InputError(
                f"{source.db} has {found} for each row, which --labels cannot give. "
                "Fine-tune first."
            )
        spellings = Spellings(self._kind.labels)
        for label in sorted(set(_names(labels)) - set(self._kind.labels)):
            if (given := spellings.settle(label, MERGE, source.db)) in self._kind.labels:
                raise InputError(
                    f"--labels has {given!r}, but {source.db} has {label!r}. Spell it as the data "
                    "does, and give it other words with --label_words."
                )

    def _class_weights(self, source: Source) -> np.ndarray:
        """Return each label's weight (labels,). With several in a row, it weighs their presence."""
        given, settings = source.options.get("class_weights"), self.head_settings
        if given is None:
            return np.ones(len(settings["labels"]))
        if settings["kind"] == NUMBER:
            raise InputError("class_weights needs classes, and these are numbers. Leave it out.")
        counts, rows = np.array(settings["counts"]), settings["rows"]
        if given == "balanced":
            is_one = settings["kind"] == ONE_LABEL
            return rows / (len(counts) * counts) if is_one else (rows - counts).clip(1) / counts
        if isinstance(given, str):
            raise InputError('class_weights must be balanced, or a map such as {"rare": 5}.')
        for label, weight in given.items():
            if label not in settings["labels"]:
                fix = suggest(label, settings["labels"][:1000])
                raise InputError(f"class_weights names {label!r}, which is no label. {fix}")
            if not (isinstance(weight, int | float) and 0 <= weight < np.inf):
                raise InputError(f"class_weights gives {label!r} {weight!r}. Make it 0 or more.")
        return np.array([given.get(label, 1.0) for label in settings["labels"]])

    def build_head(self, config: UniterConfig) -> nn.Module | None:
        return None if self.has_prompt else AnswerHead(config.hidden_size, self._kind.width)

    def _scores(self, model: UniterForPretraining, batch: Batch) -> Tensor:
        if self.has_prompt:
            # Several labels can be right at once, so they may not share one probability.
            return self._word_scores(model, batch, self.head_settings["kind"] == ONE_LABEL)
        return model.task_heads[self.name](model.uniter.pooled(batch)).float()

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        scores = self._scores(model, batch)
        values = {"loss": self._kind.losses(scores, batch, is_weighted=True)}
        if (hits := self._kind.hits(scores, batch)) is not None:
            values["accuracy"] = hits
        return {name: sum_over_rows(v, self._first_rows(batch)) for name, v in values.items()}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        scores = self._scores(model, batch)
        answers = self._kind.answers(scores)
        if "labels" not in batch:
            return answers
        answers |= {name: batch[name] for name in ("labelled", "has_unknown") if name in batch}
        return answers | {
            "truth": batch["labels"],
            "loss": self._kind.losses(scores, batch, is_weighted=False),
            "mistake": self._kind.mistakes(answers, batch) * batch["labelled"],
        }

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        return self._kind.prediction(output)

    def for_metrics(self, outputs: Outputs) -> Outputs:
        return self._kind.for_metrics(outputs)

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return self._kind.metrics(outputs)

    def resampled_metrics(
        self, outputs: Outputs, resamples: Sequence[np.ndarray]
    ) -> list[dict[str, float]]:
        if isinstance(self._kind, SeveralLabels):
            return self._kind.resampled_metrics(outputs, resamples)
        return super().resampled_metrics(outputs, resamples)

    def baseline(self, outputs: Outputs) -> Outputs | None:
        return self._kind.baseline(outputs) if self._has_seen_labels else None

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray] | None:
        return self._kind.confusion(outputs)

    def label_counts(self, outputs: Outputs) -> LabelCounts | None:
        return self._kind.label_counts(outputs)

    def explanation(self, output: Mapping[str, Any]) -> str:
        return self._kind.explanation(output)


def _labels(
    source: Source, kind: str, spellings: Spellings, default: str | None = None
) -> list[Any]:
    """A second spelling is settled as the database was told to, or else by the `default`."""
    found, labels = label_kind(source.txt_db), read_labels(source.txt_db)
    if found != kind and any(label is not None for label in labels):
        flag = {NUMBER: "with --regression", SEVERAL_LABELS: "with --multi_label"}
        raise InputError(
            f"{source.db} has {found} for each row, but training has {kind}. Prepare it again "
            f"{flag.get(kind, 'without --multi_label or --regression')}."
        )
    choice = source.txt_db.meta["task"].get("similar_labels", default)
    return [spellings.settle_all(label, choice, source.db) for label in labels]


def _names(labels: Sequence[Any]) -> list[str]:
    lists = (label if isinstance(label, list) else [label] for label in labels)
    return [name for names in lists for name in names if isinstance(name, str)]
