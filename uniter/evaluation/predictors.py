"""The model that predicts, its blind control, and the examples that each of them reads."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from uniter.checkpoints.restore import RestoredModel, restore_model
from uniter.config.commands import PredictionOptions
from uniter.evaluation.inputs import check_text_fits, open_images_for
from uniter.evaluation.zero_shot import predicting_task
from uniter.runtime.limits import ModelLimits
from uniter.runtime.loop import EvalJob
from uniter.tasks import DownstreamTask, Source
from uniter.tasks.downstream.base import read_outputs
from uniter.tasks.downstream.label_kinds import THRESHOLDS
from uniter_data import DetectFeatLmdb, ImageLmdbGroup, InputError, RowDataset
from uniter_data.storage.joined_images import image_folders


@dataclass
class Predictor:
    restored: RestoredModel
    task: DownstreamTask

    @classmethod
    def of(cls, job: PredictionOptions) -> Self:
        restored = restore_model(job.checkpoint, job.model_config)
        task = predicting_task(restored, job.task and job.task.lower(), job.task_options)
        task.config = replace(task.config, val_batch_size=job.batch_size)
        return cls(restored, task)

    @property
    def needs_images(self) -> bool:
        return self.task.needs_regions(self.task.head_settings)

    def blinded(self) -> Self:
        """The same model without images, if its task can do without them."""
        task = type(self.task)(self.task.name, self.task.config)
        task.head_settings = {**self.task.head_settings, "blind": True}
        return replace(self, task=task)

    def control(self, job: PredictionOptions) -> "Predictor":
        """Load --blind_checkpoint, which must choose among the same labels."""
        name = str(job.blind_checkpoint)
        if not self.needs_images:
            raise InputError(
                f"{self.restored.path} was trained blind itself. Pass it as --blind_checkpoint, "
                "and a model that saw images as --checkpoint."
            )
        restored = restore_model(name, job.model_config if Path(name).is_file() else None)
        if restored.last_saw_images:
            raise InputError(
                f"{restored.path} was last trained with images, so it is no control. Give "
                "--blind_checkpoint a run of `finetune --blind`, or leave it out."
            )
        task = predicting_task(restored, self.task.name, job.task_options)
        ours, theirs = self.task.head_settings, task.head_settings
        for key in filter(lambda k: ours.get(k) != theirs.get(k), task.traits.head_keys or ()):
            raise InputError(
                f"{restored.path} and {self.restored.path} differ in their {key}, so their figures "
                "do not compare. Train the control on the same data."
            )
        if (THRESHOLDS in ours) != (THRESHOLDS in theirs):
            raise InputError(
                f"Only one of {restored.path} and {self.restored.path} has tuned thresholds, which "
                "is unfair. Repeat the other's finetune command with --tune_thresholds."
            )
        return Predictor(restored, task).blinded()

    def open_images(self, job: PredictionOptions) -> list[DetectFeatLmdb]:
        if not self.needs_images:
            return []
        if job.img_db is None:
            raise InputError(f"{self.restored.path} was trained with images. Pass --img_db.")
        folders = image_folders(job.img_db)
        return [open_images_for(self.restored, folder, job.region_options) for folder in folders]

    def dataset(self, txt_db: Path, img_dbs: list[DetectFeatLmdb]) -> tuple[RowDataset, list[str]]:
        """Return the examples, and notes on them for the user."""
        restored, traits, images = self.restored, self.task.traits, ImageLmdbGroup()
        images.path2imgdb.update({db.img_dir.resolve(): db for db in img_dbs})
        positions, notes = restored.model.config.max_position_embeddings, []
        source = Source(
            txt_db,
            Path(";".join(str(db.img_dir) for db in img_dbs)) if img_dbs else None,
            training=False,
            max_txt_len=-1,
            images=images,
            positions=positions if traits.cuts_long_text else None,
            predicting=True,
            open_text=traits.text_db_class,
        )
        if traits.reads_text_db:
            check_text_fits(restored, source.txt_db)
            if cut := source.txt_db.shortened:
                notes.append(f"{cut:,} texts are cut to the model's {positions} positions.")
        source.vocabulary = restored.description.vocabulary or source.txt_db.vocabulary
        dataset = self.task.dataset(source)
        ModelLimits.of(restored.model).check_sample(dataset)
        return dataset, [*notes, dataset.note] if dataset.note else notes

    def job(self, dataset: RowDataset) -> EvalJob:
        return EvalJob(dataset, self.restored.model, partial(read_outputs, self.task))
