"""The conditions that an MLM evaluation compares."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uniter.checkpoints.restore import RestoredModel, restore_model
from uniter.evaluation.inputs import EvaluationJob, check_text_fits, open_images_for, open_text_for
from uniter.execution.limits import ModelLimits, check_budget
from uniter_data import BlindMlmEvalDataset, InputError, MlmEvalDataset, TxtTokDataset
from uniter_model import UniterForPretraining

Checkpoints = str | Path | Sequence[str | Path]  # several differ only in their seeds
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
    checkpoint: Checkpoints  # type: ignore[assignment]
    blind_checkpoint: Checkpoints | None = None
    image_dir: Path | None = None
    shuffled: bool = True


@dataclass
class Condition:
    name: str
    model: UniterForPretraining
    dataset: TxtTokDataset


def open_conditions(job: MlmJob) -> tuple[list[Condition], list[str]]:
    """The conditions, `image` first if it is among them, and notes on those left out.

    With several checkpoints, a name comes once for each, in their order.
    """
    models, controls = (
        _restore_all(job.checkpoint, job),
        _restore_all(job.blind_checkpoint, job, True),
    )
    restored = models[0]
    txt_db = open_text_for(restored, job.txt_db)
    for other in (*models[1:], *controls):
        check_text_fits(other, txt_db)
    if odd := [other.path for other in models if other.sees_regions != restored.sees_regions]:
        raise InputError(
            f"Only one of {restored.path} and {odd[0]} was trained with images. Pass runs of one "
            "recipe as --checkpoint, and controls as --blind_checkpoint."
        )
    blind, notes = BlindMlmEvalDataset(txt_db), []
    conditions = [Condition("blind", each.model, blind) for each in models]
    if job.img_db is not None and not restored.sees_regions:
        notes.append(f"{restored.path} was trained on text alone, so it is evaluated blind.")
    elif job.img_db is not None:
        img_db, *_ = (open_images_for(each, job.img_db, job.region_options) for each in models)
        sighted = MlmEvalDataset(txt_db, img_db)
        conditions[:0] = [Condition("image", each.model, sighted) for each in models]
        notes += [_BLIND_CAVEAT, _coverage(len(models), len(controls))]
        if job.shuffled and len(sighted.image_keys) > 1:
            shuffled = sighted.with_other_images(0)
            conditions += [Condition("shuffled", each.model, shuffled) for each in models]
        elif job.shuffled:
            notes.append("There is only one image, so there is no shuffled condition.")
    for control in controls:
        conditions.append(Condition("control", control.model, blind))
        if control.sees_regions and not control.path.is_file():
            notes.append(f"{control.path} was trained with regions, so it is not a fair control.")
    if job.image_dir is not None and not job.image_dir.is_dir():
        raise InputError(f"--image_dir {job.image_dir} is not a folder. Check the path.")
    first = conditions[0].dataset
    check_budget(first, first.row_lens(), job.batch_size, "--batch_size")
    ModelLimits.of(restored.model).check_sample(first)
    return conditions, notes


def listed(checkpoints: Checkpoints | None) -> list[str | Path]:
    return [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints or ())


def _restore_all(
    checkpoints: Checkpoints | None, job: MlmJob, are_controls: bool = False
) -> list[RestoredModel]:
    found: dict[Path, RestoredModel] = {}
    for name in listed(checkpoints):
        has_own_size = are_controls and not Path(name).is_file()
        restored = restore_model(name, None if has_own_size else job.model_config)
        restored.require("cls.predictions", "Use a checkpoint that was trained with mlm.")
        if found.setdefault(restored.path.resolve(), restored) is not restored:
            raise InputError(f"{restored.path} is named twice. Name each seed's run once.")
    return list(found.values())


def _coverage(models: int, controls: int) -> str:
    """What the intervals cover, and what they leave out."""
    if models > 1 and controls != 1:
        both = f" and {controls} controls" * bool(controls)
        return (
            f"Figures are means over {models} runs{both}. Intervals cover seeds as well as images."
        )
    flags = ["--checkpoint"] * (models == 1) + ["--blind_checkpoint"] * (controls == 1)
    whose = " the control" if models > 1 else " the model" * (controls > 1)
    return (
        f"Intervals cover the choice of images, but not the luck of training{whose}, which can be "
        f"larger. Give runs of several seeds to {' and '.join(flags)} to cover that too."
    )
