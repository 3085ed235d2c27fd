"""The files that `predict` writes."""

import copy
import csv
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import numpy as np
from toolz import dissoc, groupby

from uniter.config.commands import PredictionOptions
from uniter.errors import RunError
from uniter.evaluation.label_table import first_rows, label_figures, label_table
from uniter.evaluation.predictors import Predictor
from uniter.evaluation.seeds import training_of
from uniter.evaluation.task_metrics import compare_conditions, conditions_table, resampled_units
from uniter.outputs import (
    METRICS,
    PER_LABEL,
    REPORT,
    claim_prediction,
    earlier_predictions,
    list_predictions,
    save_json,
)
from uniter.reports.pages import write_page
from uniter.reports.pairs import photo_thumbnails
from uniter.reports.tables import ResultTable, csv_text
from uniter.runtime.loop import Results
from uniter.tasks.downstream.base import labelled
from uniter.tasks.downstream.label_kinds import THRESHOLDS
from uniter.tasks.downstream.promptable import PROMPT_KEYS, PromptableTask
from uniter.tasks.downstream.report_hooks import Exhibit, Outputs, Photo
from uniter.tasks.downstream.submission_hooks import as_cell
from uniter.terminal import say, say_table, warn
from uniter_data import RowDataset, TxtTokDataset
from uniter_data.storage.staging import staged_file

CONTROL = "control"
_LEFT_OUT = "left_out.csv"
_SHOWN_MISTAKES, _SHOWN_CLASSES, _REPORTED_LABELS = 24, 20, 200
_MEANINGS = {
    "image": "each text with its own image",
    "blind": "without any image",
    "shuffled": "with another text's image",
    CONTROL: "another model, trained without images",
    "majority": "always the commonest answer in training",
    "mean": "always the mean of the training labels",
}

_VERDICTS = {  # by control: where the model does not beat it, and where it does
    "shuffled": (
        "Nothing here shows that the model uses the image: another one serves about as well.",
        "The model uses the image: with another one, it does measurably worse.",
    ),
    CONTROL: (
        "It does not do measurably better than the control, which was trained without images.",
        "It does measurably better than the control, which was trained without images.",
    ),
    "chance": (
        "The model does not do measurably better than chance.",
        "The model does measurably better than chance.",
    ),
}


class PredictionFiles(ExitStack):
    """A context manager. Predictions are streamed out, and no file appears before `finish`."""

    def __init__(
        self,
        job: PredictionOptions,
        own: Predictor,
        control: Predictor | None,
        dataset: RowDataset,
        notes: list[str],
    ) -> None:
        super().__init__()
        self._job, self._task, self._dataset, self._notes = job, own.task, dataset, notes
        self._checkpoint, self._control = own.restored.path, control and control.restored.path
        self._earlier = earlier_predictions(job.output_dir)
        self._kept: dict[str, list[Outputs]] = defaultdict(list)  # by condition
        self._labelled: list[np.ndarray] = []  # the examples' indices
        self._shown: list[tuple[float, int, dict[str, Any]]] = []  # how wrong, index, outputs
        self._loss: float | None = None  # summed over the labelled
        self._submitted: list[Outputs] = []
        self._names: list[str] = []
        suffixes = () if own.task.submission else dict.fromkeys(["jsonl", job.format])
        paths = (self._stage(f"predictions.{suffix}") for suffix in suffixes)
        self._files = [self.enter_context(p.open("w", encoding="utf-8", newline="")) for p in paths]
        self._csv: csv.DictWriter | None = None

    def _stage(self, name: str) -> Path:
        claim_prediction(self._job.output_dir / name)
        self._names.append(name)
        return self.enter_context(staged_file(self._job.output_dir / name))

    def write_left_out(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._stage(_LEFT_OUT).write_text(csv_text(rows), "utf-8", "backslashreplace", newline="")

    @property
    def has_labels(self) -> bool:
        return any(map(len, self._labelled))

    def add(self, condition: str, results: Results) -> None:
        """Take a chunk of outputs. Those of the first condition are the predictions to write."""
        outputs, indices = results.arrays(), results.first + np.arange(results.count)
        for values in outputs.values():
            if not (is_finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
                raise RunError(
                    f"The scores of the {self._dataset.describe(indices[is_finite.argmin()])} are "
                    "not finite. Run `uniter check` on the data, or use --precision fp32."
                )
        if condition == next(iter(self._kept), condition):
            self._labelled.append(labelled(outputs | {"index": indices})["index"])
            if self._task.submission:
                self._submitted.append(outputs)
            else:
                self._write(indices, outputs)
            self._note_mistakes(indices, outputs)
            if "loss" in outputs:
                self._loss = (self._loss or 0) + float(labelled(outputs)["loss"].sum(dtype=float))
        self._kept[condition].append(self._task.for_metrics(labelled(outputs)))

    def _id(self, index: int) -> str:
        is_text = isinstance(self._dataset, TxtTokDataset)
        return self._dataset.caption_id(index) if is_text else str(index)  # type: ignore[attr-defined]

    def _write(self, indices: np.ndarray, outputs: Outputs) -> None:
        for place, index in enumerate(indices.tolist()):
            line = {"id": self._id(index), **self._task.prediction(_row(outputs, place))}
            self._files[0].write(json.dumps(line, ensure_ascii=False) + "\n")
            if self._job.format == "csv":
                cells = dict(_cells(line))
                if self._csv is None:
                    self._csv = csv.DictWriter(self._files[1], list(cells))
                    self._csv.writeheader()
                self._csv.writerow(cells)

    def _note_mistakes(self, indices: np.ndarray, outputs: Outputs) -> None:
        wrong = outputs.get("mistake", np.zeros(0))
        for place in np.argsort(-wrong, kind="stable")[:_SHOWN_MISTAKES]:
            if wrong[place] > 0:
                row = copy.deepcopy(_row(outputs, place))  # a view would keep its whole chunk
                self._shown.append((-float(wrong[place]), int(indices[place]), row))
        self._shown = sorted(self._shown, key=lambda shown: shown[:2])[:_SHOWN_MISTAKES]

    def finish(self) -> None:
        folder, task = self._job.output_dir, self._task
        if task.submission:
            task.write_submission(self._stage, self._dataset, _joined(self._submitted))
        conditions = self._conditions()
        if (metrics := self._metrics(conditions)) is not None:
            table = conditions_table(metrics["conditions"], task.best_metric)
            by_label = label_table(metrics[PER_LABEL]) if PER_LABEL in metrics else None
            self._write_report(metrics, table, by_label, next(iter(conditions.values())))
            save_json(folder / METRICS, metrics)
            self._names += [METRICS, REPORT, *table.write(folder, "predict")]
            if by_label:
                self._names += by_label.write(folder, "predict", PER_LABEL)
                say_table(by_label.header, first_rows(by_label, _SHOWN_CLASSES).rows)
                say("")
            say_table(table.header, table.rows)
        elif self._control:
            self._notes.append(f"Without labels, there is nothing to compare {self._control} on.")
        self.close()
        for name in set(self._earlier) - set(self._names):  # or they would pass for this model's
            (folder / name).unlink()
        list_predictions(folder, self._names)
        for note in self._notes:
            warn(note)
        why = "" if metrics else " There are no labels, so there are no metrics."
        count = f"{len(self._dataset):,} {task.wording.example_noun}"
        say(f"Wrote {', '.join(self._names)} for {count} in {folder}.{why}")

    def _conditions(self) -> dict[str, Outputs]:
        kept = self._kept if self.has_labels else {}
        return {name: self._task.over_all(_joined(chunks)) for name, chunks in kept.items()}

    def _metrics(self, conditions: dict[str, Outputs]) -> dict[str, Any] | None:
        own, task = next(iter(conditions), None), self._task
        if own is None or not task.metrics(conditions[own]):
            return None
        if (baseline := task.baseline(conditions[own])) is not None:
            conditions[task.wording.baseline_name] = baseline
        indices = np.concatenate(self._labelled)
        compared = compare_conditions(task, conditions, resampled_units(self._dataset)[indices])
        counts = {"examples": len(self._dataset), "labelled": len(indices)}
        loss = {"loss": self._loss / len(indices)} if self._loss is not None else {}
        inputs: dict[str, Any] = {"checkpoint": str(self._checkpoint), **self._job.data_names()}
        inputs |= training_of([self._checkpoint])
        inputs |= {key: task.head_settings[key] for key in PROMPT_KEYS if key in task.head_settings}
        if self._job.labels:
            inputs["labels"] = sorted(cast(PromptableTask, task).label_names())
        if thresholds := task.head_settings.get(THRESHOLDS, {}):
            inputs["tuned_thresholds"] = True
        if self._control:
            trained = dissoc(training_of([self._control]), "step")  # which is no figure
            compared[CONTROL] |= {"checkpoint": str(self._control), **trained}
        figures = {**counts, **loss, **compared[own], "conditions": compared}
        if label_counts := task.label_counts(conditions[own]):
            figures[PER_LABEL] = label_figures(label_counts, thresholds)
        return {"task": task.name, **inputs, **figures}

    def _write_report(
        self,
        metrics: Mapping[str, Any],
        table: ResultTable,
        by_label: ResultTable | None,
        outputs: Outputs,
    ) -> None:
        dataset, conditions = self._dataset, metrics["conditions"]
        exhibits = (self._task.exhibit(dataset, index, row) for _, index, row in self._shown)
        meanings = _MEANINGS | dict(self._task.wording.meanings)
        confusion = self._task.confusion(outputs)
        # Photographs that were read just now are found by their origins.
        image_dir = self._job.image_dir if self._job.img_db else None
        write_page(
            self._job.output_dir / REPORT,
            "predictions.html",
            title="Predictions",
            checkpoint=str(self._job.checkpoint),
            data=metrics["txt_db"] or metrics["input"],
            metrics=metrics,
            table=table,
            by_label=by_label and first_rows(by_label, _REPORTED_LABELS),
            meanings=[(name, meanings[name]) for name in conditions if name in meanings],
            noun=self._task.wording.example_noun,
            verdict=_verdict(conditions),
            notes=self._notes,
            confusion=confusion and _largest_classes(*confusion),
            mistakes=_cards(list(filter(None, exhibits)), image_dir),
        )


def _joined(chunks: list[Outputs]) -> Outputs:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _cards(exhibits: list[Exhibit], image_dir: Path | None) -> list[tuple[Exhibit, list[Any]]]:
    """Pair each exhibit with its photographs' keys, thumbnails and boxes."""
    thumbnails: dict[str, str] = {}
    photos = (photo for exhibit in exhibits for photo in exhibit.photos)
    for img_db, own in groupby(lambda photo: photo.img_db, photos).items():
        names = {photo.key: photo.file_name or photo.key for photo in own}
        thumbnails.update(photo_thumbnails(img_db, names, image_dir))

    def shown(photo: Photo) -> dict[str, Any]:
        boxes = [(title, (100 * np.float64(box)).round(1).tolist()) for title, box in photo.boxes]
        return {"key": photo.key, "url": thumbnails.get(photo.key), "boxes": boxes}

    return [(exhibit, list(map(shown, exhibit.photos))) for exhibit in exhibits]


def _row(outputs: Outputs, place: int) -> dict[str, Any]:
    return {name: values[place] for name, values in outputs.items()}


def _cells(line: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A map becomes a column for each key. No text may pass for a spreadsheet's formula."""
    for name, value in line.items():
        if isinstance(value, dict):
            yield from _cells({f"{name}.{key}": inner for key, inner in value.items()})
            continue
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        yield name, as_cell(value)


def _verdict(conditions: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Say whether the image helps. The blind condition is no fair test, as it was not trained."""

    def beats(control: str) -> bool | None:
        interval = conditions.get(control, {}).get("gain", {}).get("interval")
        return interval[0] > 0 if interval else None

    verdicts = (_VERDICTS[name][found] for name in _VERDICTS if (found := beats(name)) is not None)
    return " ".join(verdicts) or None


def _largest_classes(classes: list[str], counts: np.ndarray) -> dict[str, Any]:
    """Cut a confusion matrix (true, predicted) down to its commonest classes."""
    totals = counts.sum(1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:_SHOWN_CLASSES])
    return {
        "classes": [classes[n] for n in shown],
        "rows": [(classes[n], counts[n, shown].tolist(), int(totals[n])) for n in shown],
        "hidden": len(classes) - len(shown),
    }
