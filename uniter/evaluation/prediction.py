"""`predict`: a task's answer for every example, and with labels, what the image contributes."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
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
    ImageLmdbGroup,
    InputError,
    RowDataset,
)
from uniter_data.storage.joined_images import image_folders

CHUNK_EXAMPLES = 4096
_CHUNK_TOKENS = 4_000_000  # which keeps the progress bar moving where examples are large


@dataclass(kw_only=True)
class PredictionJob(EvaluationJob):
    task: str | None = None
    plugins: Sequence[str | Path] = ()
    writes_csv: bool = False
    image_dir: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the task's `predicting_options`


def predict(job: PredictionJob, engine: Engine | None = None) -> dict[str, Any] | None:
    """Every rank calls this, and gets what metrics.json holds, or None without labels."""
    engine = engine or Engine()
    with ExitStack() as stack:
        with engine.together():
            compute = choose_compute(engine, job.precision)
            restored = restore_model(job.checkpoint, job.model_config, job.plugins)
            task = restored.predicting_task(job.task, job.options)
            task.config = replace(task.config, val_batch_size=job.batch_size)
            if job.writes_csv and task.submission and not task.submission.endswith(".csv"):
                raise InputError(f"{task.name} writes {task.submission}. Leave out --format.")
            dataset, notes = _open_dataset(job, restored, task)
            conditions = task.conditions(dataset)
            model = restored.model.to(compute.device)
        with engine.together():
            if engine.is_main:
                prepare_output_dir(job.output_dir)
                files = stack.enter_context(PredictionFiles(job, task, dataset, notes))
        loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
        size = min(CHUNK_EXAMPLES, _CHUNK_TOKENS // int(dataset.sizes(0).mean()))
        size = max(size, engine.world_size)
        for number, (name, examples) in enumerate(conditions.items()):
            if number and not engine.on_main(lambda: files.has_labels):
                break
            reading = Reading(examples, model, task.read_outputs)
            title = name if number else "predicting"
            with closing(loop.chunks([reading], size, title=title)) as chunks:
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
        for folder in image_folders(job.img_db):
            img_db = open_images_for(restored, folder, job.region_options)
            images.path2imgdb[folder.resolve()] = img_db
    if job.image_dir is not None and not job.image_dir.is_dir():
        raise InputError(f"--image_dir {job.image_dir} is not a folder. Check the path.")
    positions = restored.model.config.max_position_embeddings
    most = positions if task.cuts_long_text else None
    source = Source(job.txt_db, job.img_db, False, -1, images, {}, most, True, task.text_db_class)
    if task.reads_text_db:
        check_text_fits(restored, source.txt_db)
        if cut := source.txt_db.shortened:
            notes.append(f"{cut:,} texts are cut to the model's {positions} positions.")
    source.vocabulary = restored.description.vocabulary or source.txt_db.vocabulary
    dataset = task.dataset(source)
    ModelLimits.of(restored.model).check_sample(dataset)
    return dataset, [*notes, dataset.note] if dataset.note else notes
