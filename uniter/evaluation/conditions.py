"""The conditions that an MLM evaluation compares."""

from dataclasses import dataclass
from pathlib import Path

from uniter.checkpoints.restore import RestoredModel, restore_model
from uniter.evaluation.inputs import EvaluationJob, check_text_fits, open_images_for, open_text_for
from uniter.execution.limits import ModelLimits, check_budget
from uniter_data import BlindMlmEvalDataset, InputError, MlmEvalDataset, TxtTokDataset
from uniter_model import UniterForPretraining

MEANINGS = {
    "image": "the model with the caption's own image",
    "blind": "the model without regions",
    "shuffled": "the model with another caption's image",
    "control": "a model trained on text alone",
}
_BLIND_CAVEAT = (
    "Removing the regions from a model that always had them overstates their worth: "
    "the fair comparison is with a control trained on text alone (--blind_checkpoint)."
)


@dataclass(kw_only=True)
class MlmJob(EvaluationJob):
    blind_checkpoint: str | Path | None = None
    image_dir: Path | None = None
    shuffled: bool = True


@dataclass
class Condition:
    name: str
    model: UniterForPretraining
    dataset: TxtTokDataset


def open_conditions(job: MlmJob) -> tuple[list[Condition], list[str]]:
    """The conditions, `image` first if it is among them, and notes on those left out."""
    restored = _restore(job.checkpoint, job.model_config)
    txt_db = open_text_for(restored, job.txt_db)
    blind = BlindMlmEvalDataset(txt_db)
    conditions, notes = [Condition("blind", restored.model, blind)], []
    if job.img_db is not None and not restored.sees_regions:
        notes.append(f"{restored.path} was trained on text alone, so it is evaluated blind.")
    elif job.img_db is not None:
        sighted = MlmEvalDataset(txt_db, open_images_for(restored, job.img_db, job.region_options))
        conditions.insert(0, Condition("image", restored.model, sighted))
        notes.append(_BLIND_CAVEAT)
        if job.shuffled and len(sighted.image_keys) > 1:
            conditions.append(Condition("shuffled", restored.model, sighted.with_other_images(0)))
        elif job.shuffled:
            notes.append("There is only one image, so there is no shuffled condition.")
    if job.blind_checkpoint is not None:
        is_file = Path(job.blind_checkpoint).is_file()
        control = _restore(job.blind_checkpoint, job.model_config if is_file else None)
        check_text_fits(control, txt_db)
        conditions.append(Condition("control", control.model, blind))
        if control.sees_regions and not is_file:
            notes.append(f"{control.path} was trained with regions, so it is not a fair control.")
    if job.image_dir is not None and not job.image_dir.is_dir():
        raise InputError(f"--image_dir {job.image_dir} is not a folder. Check the path.")
    first = conditions[0].dataset
    check_budget(first, first.row_lens(), job.batch_size, "--batch_size")
    ModelLimits.of(restored.model).check_sample(first)
    return conditions, notes


def _restore(checkpoint: str | Path, model_config: str | None) -> RestoredModel:
    restored = restore_model(checkpoint, model_config)
    restored.require("cls.predictions", "Use a checkpoint that was trained with mlm.")
    return restored
