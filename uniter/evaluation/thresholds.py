"""For rows with several labels: the probability above which each label is given."""

from pathlib import Path

import numpy as np

from uniter.checkpoints.folder import store_tuned_settings
from uniter.config.commands import PredictionOptions
from uniter.distributed.base import Engine
from uniter.evaluation.predictors import Predictor
from uniter.runtime.device import choose_compute
from uniter.runtime.loop import Loop
from uniter.tasks.downstream.base import labelled
from uniter.tasks.downstream.label_kinds import DEFAULT_THRESHOLD, THRESHOLDS
from uniter.terminal import say
from uniter_data import InputError, RowDataset, TxtTokLmdb
from uniter_data.datasets.downstream.labelled import SEVERAL_LABELS

_TUNED_ON = "thresholds_tuned_on"  # a digest of the validation labels


def check_tunable(val_txt_db: str | None) -> None:
    if val_txt_db is None:
        raise InputError("tune_thresholds needs validation data. Pass --val_txt_db.")
    task = TxtTokLmdb(val_txt_db, 0).meta.get("task")
    if not isinstance(task, dict) or task.get("kind") != SEVERAL_LABELS:
        raise InputError(
            f"tune_thresholds is for rows with several labels, and {val_txt_db} has no such rows. "
            "Leave it out, or run `prepare-task classify` with --multi_label."
        )


def tune_thresholds(job: PredictionOptions, engine: Engine) -> None:
    """Choose them on the job's data, and store them with its checkpoint. Every rank calls this."""
    with engine.together():
        compute, own = choose_compute(engine, job.precision), Predictor.of(job)
        dataset, _ = own.dataset(Path(str(job.txt_db)), own.open_images(job))
        own.restored.model.to(compute.device)
    loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
    outputs = labelled(loop.whole([own.job(dataset)])[0].arrays())
    labels, columns = (
        own.task.head_settings["labels"],
        (outputs["probabilities"].T, outputs["truth"].T > 0),
    )
    thresholds = dict(zip(labels, map(best_threshold, *columns)))
    settings = {THRESHOLDS: thresholds, _TUNED_ON: dataset.label_digest.hex()}
    engine.on_main(lambda: store_tuned_settings(own.restored.path, own.task.name, settings))
    if engine.is_main:
        absent = int((~outputs["truth"].any(0)).sum())
        say(f"Tuned the thresholds on {job.txt_db}, and stored them in {own.restored.path}.")
        if absent:
            say(f"{absent:,} labels never occur there, and keep {DEFAULT_THRESHOLD}.")


def best_threshold(probabilities: np.ndarray, is_true: np.ndarray) -> float:
    """Both: (rows,), of one label. Returns the threshold with the best F1.

    It lies halfway between two rows. The default stays if it is as good.
    """
    if not is_true.any():
        return DEFAULT_THRESHOLD
    between = np.unique(np.append(probabilities, 0).astype(probabilities.dtype))
    candidates = np.append(between[:-1] + np.diff(between) / 2, DEFAULT_THRESHOLD)
    candidates = candidates[np.argsort(abs(candidates - DEFAULT_THRESHOLD))]

    def above(values: np.ndarray) -> np.ndarray:
        return len(values) - np.searchsorted(np.sort(values), candidates, "right")

    f1 = 2 * above(probabilities[is_true]) / (above(probabilities) + is_true.sum())
    return float(candidates[f1.argmax()])


def threshold_notes(own: Predictor, dataset: RowDataset) -> list[str]:
    if own.task.head_settings.get(_TUNED_ON) != dataset.label_digest.hex():
        return []
    return ["The thresholds were tuned on these rows, so the figures flatter the model."]
