"""`predict`: a task's answer for every example, and with labels, what the image contributes."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from uniter.config.commands import PredictionOptions, TableOptions
from uniter.distributed.base import Engine
from uniter.evaluation.prediction_files import CONTROL, PredictionFiles
from uniter.evaluation.predictors import Predictor
from uniter.evaluation.table_input import TableInput
from uniter.evaluation.thresholds import threshold_notes
from uniter.outputs import claim_folder
from uniter.reports.pairs import check_image_dir
from uniter.runtime.device import Compute, choose_compute
from uniter.runtime.loop import Loop
from uniter_data import InputError
from uniter_data.readers.options import ReadOptions

CHUNK_EXAMPLES = 4096
_CHUNK_TOKENS = 4_000_000  # which keeps the progress bar moving where examples are large


def predict(job: PredictionOptions, engine: Engine, reading: ReadOptions | None = None) -> None:
    """Every rank calls this, and rank 0 writes the results. `reading` is for --input."""
    reading = reading or ReadOptions()
    with ExitStack() as stack:
        with engine.together():
            _check_flags(job, reading, engine)
            compute = choose_compute(engine, job.precision)
            own = Predictor.of(job)
            if job.format == "csv" and (name := own.task.submission) and not name.endswith(".csv"):
                raise InputError(f"{own.task.name} writes {name}. Leave out --format.")
            control = own.control(job) if job.blind_checkpoint else None
            table = None
            if job.input:
                predictors = [own, control] if control else [own]
                table = _read_table(job, reading, predictors, compute, stack)
                txt_db, img_dbs = table.txt_db, [] if table.img_db is None else [table.img_db]
            else:
                txt_db, img_dbs = Path(str(job.txt_db)), own.open_images(job)
            dataset, notes = own.dataset(txt_db, img_dbs)
            notes = list(map(table.named, notes)) if table else notes
            if not own.needs_images and (job.img_db or (table and job.image_dir)):
                notes.insert(0, f"{own.restored.path} was trained blind, so it ignores images.")
            notes += threshold_notes(own, dataset)
            conditions = {
                name: own.job(each) for name, each in own.task.conditions(dataset).items()
            }
            if control:
                conditions[CONTROL] = control.job(control.dataset(txt_db, [])[0])
            for work in conditions.values():
                work.model.to(compute.device)
        with engine.together():
            if engine.is_main:
                claim_folder(job.output_dir, "predict")
                files = stack.enter_context(PredictionFiles(job, own, control, dataset, notes))
                if table and table.left_out:
                    files.write_left_out(table.left_out)
        loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
        size = min(CHUNK_EXAMPLES, _CHUNK_TOKENS // int(dataset.sizes(0).mean()))
        size = max(size, engine.world_size)
        for number, (name, work) in enumerate(conditions.items()):
            if number and not engine.on_main(lambda: files.has_labels):
                break
            with closing(
                loop.chunks([work], size, title=name if number else "predicting")
            ) as chunks:
                for (results,) in chunks:
                    engine.on_main(lambda: files.add(name, results))  # noqa: B023
        engine.on_main(lambda: files.finish())


def _check_flags(job: PredictionOptions, reading: ReadOptions, engine: Engine) -> None:
    if bool(job.input) == bool(job.txt_db):
        raise InputError("Pass a table as --input, or a text database as --txt_db, and not both.")
    if job.input and engine.world_size > 1:
        raise InputError(
            "--input runs in one process. Leave out the launcher, or run prepare-images and "
            "prepare-task, and pass --txt_db and --img_db."
        )
    if job.txt_db:
        defaults = vars(TableOptions()) | vars(ReadOptions())
        given = vars(job) | vars(reading)
        for name in (name for name, default in defaults.items() if given[name] != default):
            flag = f"{next(iter(reading.columns))}_column" if name == "columns" else name
            raise InputError(f"--{flag} is for reading --input. Leave it out.")
    check_image_dir(job.image_dir)


def _read_table(
    job: PredictionOptions,
    reading: ReadOptions,
    predictors: Sequence[Predictor],
    compute: Compute,
    stack: ExitStack,
) -> TableInput:
    """`predictors` are the model, and any control."""
    own, prompts = predictors[0], [each.task.head_settings.get("prompt", "") for each in predictors]
    table = stack.enter_context(TableInput(job, reading, own.restored, own.task, prompts))
    if table.reads_photographs:
        keys = table.check_rows()
        for blind in (each.blinded() for each in predictors):  # before the slow part
            if not blind.needs_images:
                blind.dataset(table.txt_db, [])
        claim_folder(job.output_dir, "predict")
        table.read_photographs(keys, compute)
    table.store_rows()
    return table
