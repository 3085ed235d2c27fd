"""`predict`: a task's answer for every example, and with labels, what the image contributes."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniter.checkpoints.restore import RestoredModel, restore_model
from uniter.engines.base import Engine
from uniter.evaluation.inputs import (
    EvaluationJob,
    check_text_fits,
    open_images_for,
    prepare_output_dir,
)
from uniter.evaluation.prediction_files import PredictionFiles
from uniter.execution.device import choose_compute
from uniter.execution.limits import ModelLimits
from uniter.execution.loop import Loop, Reading
from uniter.tasks import DownstreamTask, Source
from uniter_data import (
    DetectFeatTxtTokDataset,
    ImageLmdbGroup,
    InputError,
    RowDataset,
)
from uniter_data.datasets.downstream.labelled import WithoutRegions

CHUNK_EXAMPLES = 4096


@dataclass(kw_only=True)
class PredictionJob(EvaluationJob):
    task: str | None = None
    plugins: Sequence[str | Path] = ()
    writes_csv: bool = False
    image_dir: Path | None = None


def predict(job: PredictionJob, engine: Engine | None = None) -> dict[str, Any] | None:
    """Every rank calls this, and gets what metrics.json holds, or None without labels."""
    engine = engine or Engine()
    with ExitStack() as stack:
        with engine.together():
            compute = choose_compute(engine, job.precision)
            restored = restore_model(job.checkpoint, job.model_config, job.plugins)
            task = restored.predicting_task(job.task)
            dataset, notes = _open_dataset(job, restored, task)
            conditions = _conditions(task, dataset)
            model = restored.model.to(compute.device)
        with engine.together():
            if engine.is_main:
                prepare_output_dir(job.output_dir)
                files = stack.enter_context(PredictionFiles(job, task, dataset, notes))
        loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
        for number, (name, examples) in enumerate(conditions.items()):
            if number and not engine.on_main(lambda: files.has_labels):
                break
            reading = Reading(examples, model, task.read_outputs)
            title = name if number else "predicting"
            with closing(loop.chunks([reading], CHUNK_EXAMPLES, title=title)) as chunks:
                for (results,) in chunks:
                    engine.on_main(lambda: files.add(name, results))  # noqa: B023
        return engine.on_main(lambda: files.finish())


def _open_dataset(
    job: PredictionJob, restored: RestoredModel, task: DownstreamTask
) -> tuple[RowDataset, list[str]]:
    images, notes = ImageLmdbGroup(), []
    if not task.needs_regions(task.head_settings):
        notes += [f"{restored.path} was fine-tuned blind, so it ignores images."] * bool(job.img_db)
    elif job.img_db is None:
        raise InputError(f"{restored.path} was fine-tuned with images. Pass --img_db.")
    else:
        img_db = open_images_for(restored, job.img_db, job.region_options)
        images.path2imgdb[job.img_db.resolve()] = img_db
    if job.image_dir is not None and not job.image_dir.is_dir():
        raise InputError(f"--image_dir {job.image_dir} is not a folder. Check the path.")
    positions = restored.model.config.max_position_embeddings
    source = Source(job.txt_db, job.img_db, False, -1, images, {}, positions, predicting=True)
    if task.reads_text_db:
        check_text_fits(restored, source.txt_db)
        if cut := source.txt_db.shortened:
            notes.append(f"{cut:,} texts are cut to the model's {positions} positions.")
    source.vocabulary = restored.description.vocabulary or source.txt_db.vocabulary
    dataset = task.dataset(source)
    ModelLimits.of(restored.model).check_sample(dataset)
    return dataset, [*notes, dataset.note] if dataset.note else notes


def _conditions(task: DownstreamTask, dataset: RowDataset) -> dict[str, RowDataset]:
    """The model's own comes first. The others are run only where there are labels."""
    if not task.needs_regions(task.head_settings):
        return {"blind": dataset}
    conditions = {"image": dataset}
    if task.runs_without_regions:
        conditions["blind"] = WithoutRegions(dataset)
        if isinstance(dataset, DetectFeatTxtTokDataset) and len(dataset.image_keys) > 1:
            conditions["shuffled"] = dataset.with_other_images(0)
    return conditions
