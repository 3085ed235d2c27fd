"""The conditions that an MLM evaluation compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from uniter.checkpoints.restore import RestoredModel, restore_model
from uniter.config.commands import MlmOptions
from uniter.evaluation.inputs import check_text_fits, open_images_for, open_text_for
from uniter.evaluation.seeds import check_seeds_of_one_recipe
from uniter.reports.pairs import check_image_dir
from uniter.runtime.limits import ModelLimits, check_budget
from uniter_data import BlindMlmEvalDataset, InputError, MlmEvalDataset, TxtTokDataset, TxtTokLmdb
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


@dataclass
class Condition:
    name: str
    model: UniterForPretraining
    dataset: TxtTokDataset
    checkpoint: Path

    @classmethod
    def of(cls, name: str, restored: RestoredModel, dataset: TxtTokDataset) -> Self:
        return cls(name, restored.model, dataset, restored.path)


def open_conditions(job: MlmOptions) -> tuple[list[Condition], list[str]]:
    """The conditions, `image` first if it is among them, and notes on those left out.

    With several checkpoints, a name comes once for each, in their order.
    """
    models = restore_seeds(job.checkpoint, job.model_config)
    controls = restore_seeds(job.blind_checkpoint, job.model_config, are_controls=True)
    restored = models[0]
    txt_db = open_text_for(restored, job.txt_db)
    for other in (*models[1:], *controls):
        check_text_fits(other, txt_db)
    if job.whole_words or job.word_classes:
        _find_tokenizer(txt_db, restored)
    blind, notes = BlindMlmEvalDataset(txt_db), []
    blind.words = txt_db.vocabulary.words if job.whole_words else None
    if job.whole_words:
        notes.append("The pieces of a word are masked together.")
    conditions = [Condition.of("blind", each, blind) for each in models]
    if job.img_db is not None and not restored.sees_regions:
        notes.append(f"{restored.path} was trained on text alone, so it is evaluated blind.")
    elif job.img_db is not None:
        img_db, *_ = (open_images_for(each, job.img_db, job.region_options) for each in models)
        sighted = MlmEvalDataset(txt_db, img_db)
        sighted.words = blind.words
        conditions[:0] = [Condition.of("image", each, sighted) for each in models]
        notes += [_BLIND_CAVEAT, coverage(len(models), len(controls))]
        if not job.no_shuffled and len(sighted.image_keys) > 1:
            shuffled = sighted.with_other_images(0)
            conditions += [Condition.of("shuffled", each, shuffled) for each in models]
        elif not job.no_shuffled:
            notes.append("There is only one image, so there is no shuffled condition.")
    conditions += [Condition.of("control", each, blind) for each in controls]
    check_image_dir(job.image_dir)
    first = conditions[0].dataset
    check_budget(first, first.row_lens(), job.batch_size, "--batch_size")
    ModelLimits.of(restored.model).check_sample(first)
    return conditions, notes


def _find_tokenizer(txt_db: TxtTokLmdb, restored: RestoredModel) -> None:
    """A database of UNITER's only names its tokenizer, but the checkpoint may hold it."""
    for vocabulary in filter(None, (txt_db.vocabulary, restored.description.vocabulary)):
        if vocabulary.tokenizer is not None:
            txt_db.vocabulary = vocabulary
            return
    raise InputError(
        f"Finding whole words needs the tokenizer of {txt_db.db_dir}, which is neither stored nor "
        "within reach. Leave out --whole_words and --word_classes, or let it be downloaded once."
    )


def restore_seeds(
    checkpoints: Sequence[str], model_config: str | None, are_controls: bool = False
) -> list[RestoredModel]:
    found: dict[Path, RestoredModel] = {}
    for name in checkpoints:
        has_own_size = are_controls and not Path(name).is_file()
        restored = restore_model(name, None if has_own_size else model_config)
        restored.require_masks()
        if are_controls and restored.last_saw_images:
            raise InputError(
                f"{restored.path} was last trained with images, so it is no control. Give "
                "--blind_checkpoint a run of blind_mlm, or leave it out."
            )
        if found.setdefault(restored.path.resolve(), restored) is not restored:
            raise InputError(f"{restored.path} is named twice. Name each seed's run once.")
    check_seeds_of_one_recipe([each.path for each in found.values()])
    return list(found.values())


def coverage(models: int, controls: int) -> str:
    """Write the note that says what the intervals cover, and what they leave out."""
    if models > 1 and controls != 1:
        both = f" and {controls} controls" if controls else ""
        return (
            f"Figures are means over {models} runs{both}. Intervals cover seeds as well as images."
        )
    counts = {"--checkpoint": models, "--blind_checkpoint": controls}
    flags = [flag for flag, count in counts.items() if count == 1]
    whose = " the control" if models > 1 else " the model" if controls > 1 else ""
    return (
        f"Intervals cover the choice of images, but not the luck of training{whose}, which can be "
        f"larger. Give runs of several seeds to {' and '.join(flags)} to cover that too."
    )
