"""`predict`: a task's answer for every example, and with labels, what the image contributes."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from uniter.checkpoints.restore import RestoredModel, restore_model
from uniter.config.commands import PredictionOptions
from uniter.distributed.base import Engine
from uniter.evaluation.inputs import check_text_fits, open_images_for
from uniter.evaluation.prediction_files import PredictionFiles
from uniter.evaluation.zero_shot import predicting_task
from uniter.outputs import claim_folder
from uniter.reports.pairs import check_image_dir
from uniter.runtime.device import choose_compute
from uniter.runtime.limits import ModelLimits
from uniter.runtime.loop import EvalJob, Loop
from uniter.tasks import DownstreamTask, Source
from uniter.tasks.downstream.base import read_outputs
from uniter_data import ImageLmdbGroup, InputError, RowDataset
from uniter_data.storage.joined_images import image_folders

CHUNK_EXAMPLES = 4096
_CHUNK_TOKENS = 4_000_000  # which keeps the progress bar moving where examples are large


def predict(job: PredictionOptions, engine: Engine) -> None:
    """Every rank calls this, and rank 0 writes the results."""
    with ExitStack() as stack:
        with engine.together():
            compute = choose_compute(engine, job.precision)
            restored = restore_model(job.checkpoint, job.model_config)
            task = predicting_task(restored, job.task and job.task.lower(), job.task_options)
            task.config = replace(task.config, val_batch_size=job.batch_size)
            if job.format == "csv" and task.submission and not task.submission.endswith(".csv"):
                raise InputError(f"{task.name} writes {task.submission}. Leave out --format.")
            dataset, notes = _open_dataset(job, restored, task)
            conditions = task.conditions(dataset)
            model = restored.model.to(compute.device)
        with engine.together():
            if engine.is_main:
                claim_folder(job.output_dir, "predict")
                files = stack.enter_context(
                    PredictionFiles(job, restored.path, task, dataset, notes)
                )
        loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
        size = min(CHUNK_EXAMPLES, _CHUNK_TOKENS // int(dataset.sizes(0).mean()))
        size = max(size, engine.world_size)
        for number, (name, examples) in enumerate(conditions.items()):
            if number and not engine.on_main(lambda: files.has_labels):
                break
            work = EvalJob(examples, model, partial(read_outputs, task))
            title = name if number else "predicting"
            with closing(loop.chunks([work], size, title=title)) as chunks:
                for (results,) in chunks:
                    engine.on_main(lambda: files.add(name, results))  # noqa: B023
        engine.on_main(lambda: files.finish())


def _open_dataset(
    job: PredictionOptions, restored: RestoredModel, task: DownstreamTask
) -> tuple[RowDataset, list[str]]:
    images, notes = ImageLmdbGroup(), []
    if not task.needs_regions(task.head_settings):
        if job.img_db:
            notes.append(f"{restored.path} was trained blind, so it ignores images.")
    elif job.img_db is None:
        raise InputError(f"{restored.path} was trained with images. Pass --img_db.")
    else:
        for folder in image_folders(job.img_db):
            img_db = open_images_for(restored, folder, job.region_options)
            images.path2imgdb[folder.resolve()] = img_db
    check_image_dir(job.image_dir)
    positions = restored.model.config.max_position_embeddings
    most = positions if task.traits.cuts_long_text else None
    source = Source(
        job.txt_db, job.img_db, False, -1, images, {}, most, True, task.traits.text_db_class
    )
    if task.traits.reads_text_db:
        check_text_fits(restored, source.txt_db)
        if cut := source.txt_db.shortened:
            notes.append(f"{cut:,} texts are cut to the model's {positions} positions.")
    source.vocabulary = restored.description.vocabulary or source.txt_db.vocabulary
    dataset = task.dataset(source)
    ModelLimits.of(restored.model).check_sample(dataset)
    return dataset, [*notes, dataset.note] if dataset.note else notes
