"""The files that `predict` writes."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from uniter.errors import RunError
from uniter.evaluation.task_metrics import compare_conditions, conditions_table
from uniter.execution.loop import Results
from uniter.reports.pages import REPORT, write_page
from uniter.reports.pairs import image_cards
from uniter.tasks.downstream.base import DownstreamTask, Outputs, labelled
from uniter.terminal import say, say_table, warn
from uniter_data import DetectFeatTxtTokDataset, InputError, RowDataset, TxtTokDataset
from uniter_data.prepare.labelled_tables import NO_IMAGE
from uniter_data.storage.json_files import write_json
from uniter_data.storage.staging import staged_file

if TYPE_CHECKING:
    from uniter.evaluation.prediction import PredictionJob

METRICS = "metrics.json"
_SHOWN_MISTAKES, _SHOWN_CLASSES = 24, 20
_MEANINGS = {
    "image": "each text with its own image",
    "blind": "without any image",
    "shuffled": "with another text's image",
    "majority": "always the commonest answer in training",
    "mean": "always the mean of the training labels",
}


class PredictionFiles(ExitStack):
    """A context manager. Predictions are streamed out, and no file appears before `finish`."""

    def __init__(
        self, job: "PredictionJob", task: DownstreamTask, dataset: RowDataset, notes: list[str]
    ) -> None:
        super().__init__()
        self._job, self._task, self._dataset, self._notes = job, task, dataset, notes
        self._kept: dict[str, list[Outputs]] = defaultdict(list)  # by condition
        self._labelled: list[np.ndarray] = []  # the examples' indices
        self._shown: list[tuple[float, int, str]] = []  # how wrong, the index, the explanation
        self._names = ["predictions.jsonl", *["predictions.csv"] * job.writes_csv]
        paths = [self.enter_context(staged_file(job.output_dir / name)) for name in self._names]
        self._files = [self.enter_context(p.open("w", encoding="utf-8", newline="")) for p in paths]
        self._csv: csv.DictWriter | None = None

    @property
    def has_labels(self) -> bool:
        return any(map(len, self._labelled))

    def add(self, condition: str, results: Results) -> None:
        """The first condition is the model's own."""
        outputs, indices = results.arrays(), results.first + np.arange(results.count)
        for values in outputs.values():
            if not (is_finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
                raise RunError(
                    f"The scores of the {self._dataset.describe(indices[is_finite.argmin()])} are "
                    "not finite. Run `uniter check` on the data, or use --precision fp32."
                )
        if condition == next(iter(self._kept), condition):
            self._labelled.append(labelled(outputs | {"index": indices})["index"])
            self._write(indices, outputs)
            self._note_mistakes(indices, outputs)
        self._kept[condition].append(self._task.for_metrics(labelled(outputs)))

    def _id(self, index: int) -> str:
        is_text = isinstance(self._dataset, TxtTokDataset)
        return self._dataset.caption_id(index) if is_text else str(index)  # type: ignore[attr-defined]

    def _write(self, indices: np.ndarray, outputs: Outputs) -> None:
        for place, index in enumerate(indices.tolist()):
            line = {"id": self._id(index), **self._task.prediction(_row(outputs, place))}
            self._files[0].write(json.dumps(line, ensure_ascii=False) + "\n")
            if self._job.writes_csv:
                cells = dict(_cells(line))
                if self._csv is None:
                    self._csv = csv.DictWriter(self._files[1], list(cells))
                    self._csv.writeheader()
                self._csv.writerow(cells)

    def _note_mistakes(self, indices: np.ndarray, outputs: Outputs) -> None:
        wrong = outputs.get("mistake", np.zeros(0))
        for place in np.argsort(-wrong, kind="stable")[:_SHOWN_MISTAKES]:
            if wrong[place] > 0:
                explanation = self._task.explanation(_row(outputs, place))
                self._shown.append((-float(wrong[place]), int(indices[place]), explanation))
        self._shown = sorted(self._shown)[:_SHOWN_MISTAKES]

    def finish(self) -> dict[str, Any] | None:
        folder, metrics = self._job.output_dir, self._metrics()
        if metrics is not None:
            self._write_report(metrics)
            with staged_file(folder / METRICS) as path:
                write_json(path, metrics)
            say_table(*conditions_table(metrics["conditions"], self._task.best_metric))
            self._names += [METRICS, REPORT]
        self.close()
        for note in self._notes:
            warn(note)
        for name in ("predictions.csv", METRICS, REPORT):
            if name not in self._names and (folder / name).exists():
                warn(f"{folder / name} is from before, and is not about these predictions.")
        why = "" if metrics else " There are no labels, so there are no metrics."
        say(f"Wrote {', '.join(self._names)} for {len(self._dataset):,} rows in {folder}.{why}")
        return metrics

    def _outputs(self) -> dict[str, Outputs]:
        return {
            name: {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
            for name, chunks in self._kept.items()
        }

    def _metrics(self) -> dict[str, Any] | None:
        conditions, task = self._outputs(), self._task
        own = next(iter(conditions))
        if not self.has_labels or not task.metrics(conditions[own]):
            return None
        if (baseline := task.baseline(conditions[own])) is not None:
            conditions[task.baseline_name] = baseline
        indices = np.concatenate(self._labelled)
        compared = compare_conditions(task, conditions, self._image_numbers()[indices])
        counts = {"examples": len(self._dataset), "labelled": len(indices)}
        return {"task": task.name, **counts, **compared[own], "conditions": compared}

    def _image_numbers(self) -> np.ndarray:
        """(examples,). Without images, each example stands for itself."""
        if isinstance(self._dataset, TxtTokDataset):
            with suppress(InputError):
                keys, image_of = self._dataset.txt_db.image_index
                return (
                    image_of if len(keys) > 1 or keys[0] != NO_IMAGE else np.arange(len(image_of))
                )
        return np.arange(len(self._dataset))

    def _write_report(self, metrics: Mapping[str, Any]) -> None:
        dataset, conditions = self._dataset, metrics["conditions"]
        cards: list[dict[str, Any]] = []
        if isinstance(dataset, TxtTokDataset):
            img_db = dataset.img_db if isinstance(dataset, DetectFeatTxtTokDataset) else None
            ids = [dataset.caption_id(index) for _, index, _ in self._shown]
            cards = image_cards(dataset.txt_db, img_db, ids, self._job.image_dir)
        header, rows = conditions_table(conditions, self._task.best_metric)
        confusion = self._task.confusion(next(iter(self._outputs().values())))
        write_page(
            self._job.output_dir,
            "predictions.html",
            title="Predictions",
            checkpoint=str(self._job.checkpoint),
            txt_db=str(self._job.txt_db),
            metrics=metrics,
            header=header,
            rows=rows,
            meanings=[(name, _MEANINGS[name]) for name in conditions if name in _MEANINGS],
            verdict=_verdict(conditions),
            notes=self._notes,
            confusion=confusion and _largest_classes(*confusion),
            mistakes=[(card, text) for card, (*_, text) in zip(cards, self._shown)],
        )


def _row(outputs: Outputs, place: int) -> dict[str, Any]:
    return {name: values[place] for name, values in outputs.items()}


def _cells(line: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A map becomes a column for each key. No text may pass for a spreadsheet's formula."""
    for name, value in line.items():
        if isinstance(value, dict):
            yield from _cells({f"{name}.{key}": inner for key, inner in value.items()})
            continue
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        is_formula = isinstance(value, str) and re.match(r"(?!-[\d.]+\Z)\s*[-+=@]", value)
        yield name, f"'{value}" if is_formula else value


def _verdict(conditions: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Removing the image also puts the model out of its depth, so shuffling is the fair test."""
    interval = conditions.get("shuffled", {}).get("gain", {}).get("interval")
    if not interval:
        return None
    if interval[0] > 0:
        return "The model uses the image: with another one, it does measurably worse."
    return "Nothing here shows that the model uses the image: another one serves about as well."


def _largest_classes(classes: list[str], counts: np.ndarray) -> dict[str, Any]:
    """counts: (true, predicted)."""
    totals = counts.sum(1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:_SHOWN_CLASSES])
    return {
        "classes": [classes[n] for n in shown],
        "rows": [(classes[n], counts[n, shown].tolist(), int(totals[n])) for n in shown],
        "hidden": len(classes) - len(shown),
    }
