"""Whether a run's data, initial weights and validation belong together.

A misfit would train without an error and give wrong figures. Each part is checked when it is new
to the run, so a run that has begun always resumes.
"""

from dataclasses import replace
from pathlib import Path

from uniter.checkpoints.folder import Description
from uniter.checkpoints.locate import Checkpoint
from uniter.config.finetuning import FinetuningConfig
from uniter.config.schema import TrainingConfig
from uniter.tasks import Source
from uniter.tasks.base import trained_parameters
from uniter.training.data import RunData, image_group
from uniter.training.overlap import repeated_examples
from uniter_data import DetectFeatLmdb, InputError
from uniter_data.fit import check_boxes, check_extractor
from uniter_model import UniterForPretraining
from uniter_model.weights import IMG_LINEAR, part_of

_STRAY_SHARE = 0.01
_MIXING = ", or set allow_mixed_extractors"


def check_training(
    config: TrainingConfig, data: RunData, model: UniterForPretraining, start: Checkpoint | None
) -> None:
    concerns = model.load_report.concerns if model.load_report else []
    if start is not None and concerns and not config.allow_partial_checkpoint:
        raise InputError(
            f"{start.path} fits only in part: {'; '.join(concerns)}. Use its own model_config, or "
            "set allow_partial_checkpoint."
        )
    known, source = [], None
    if start is not None and IMG_LINEAR in start.trained_weights:
        known, source = start.description.extractors, start.path
    for img_db in data.img_dbs_of(training=True):
        check_boxes(img_db)
        if not config.allow_mixed_extractors:
            check_extractor(img_db, known, source, _MIXING)
        if not known and "extractor" in img_db.meta:
            known, source = [img_db.meta["extractor"]], img_db.img_dir


def check_validation(
    config: TrainingConfig, data: RunData, model: UniterForPretraining, description: Description
) -> list[str]:
    """Returns notes for the log."""
    _check_heads(data, model, description)
    tested = _test_sources(config, data)
    for img_db in [*data.img_dbs_of(False), *(db for s in tested for db in s.opened_img_dbs)]:
        check_boxes(img_db)
        if not config.allow_mixed_extractors:
            check_extractor(img_db, description.extractors, "training", _MIXING)
    training, validation = (
        list({_identity(s): s for s in data.text_sources if s.training == is_training}.values())
        for is_training in (True, False)
    )
    held_out = validation + tested
    return [note for source in held_out for note in _check_overlap(config, source, training)]


def _test_sources(config: TrainingConfig, data: RunData) -> list[Source]:
    """What a fine-tuning run predicts at its end, when a refusal would come too late."""
    if not (isinstance(config, FinetuningConfig) and config.test_txt_db and data.text_sources):
        return []
    images = image_group(config)
    img = Path(config.test_img_db) if config.test_img_db else None
    db = Path(config.test_txt_db)
    source = replace(data.text_sources[0], db=db, img=img, max_txt_len=-1, images=images)
    if img is not None and data.img_dbs:
        _ = source.img_dbs  # which opens them
    return [source]


def _check_heads(data: RunData, model: UniterForPretraining, description: Description) -> None:
    trained = dict.fromkeys(each.task.name for each in data.train)
    parts = {parameter: part_of(name) for name, parameter in model.named_parameters()}
    for task_dataset in data.val:
        used = {parts[parameter] for parameter in trained_parameters(task_dataset.task, model)}
        if untrained := sorted(used.intersection(description.untrained)):
            raise InputError(
                f"{task_dataset.name} is validated, but {untrained[0]} has random weights, which "
                f"none of {', '.join(trained)} trains. Train {task_dataset.task.name} too, or do "
                "not validate it."
            )


def _identity(source: Source) -> tuple[object, ...]:
    img_dbs: list[DetectFeatLmdb] = source.opened_img_dbs
    return source.db.resolve(), *img_dbs


def _check_overlap(config: TrainingConfig, held_out: Source, training: list[Source]) -> list[str]:
    if any(held_out.db.samefile(source.db) for source in training):
        return []  # naming one database twice is deliberate
    total, repeated = len(held_out.txt_db), repeated_examples(held_out, training)
    finding = (
        f"{held_out.db}: {repeated:,} of {total:,} held-out examples are also trained on, with "
        "the same text and image."
    )
    if repeated >= _STRAY_SHARE * total and not config.allow_validation_overlap:
        raise InputError(f"{finding} Take them out of one, or set allow_validation_overlap.")
    return [finding] if repeated else []
