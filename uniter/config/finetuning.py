"""The keys that `finetune` has beside `pretrain`'s."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field

from uniter.config.schema import AnyCase, Count, Datasets, Epochs, Strings, TrainingConfig, key

DEFAULT_EPOCHS = 3
# UNITER's recipes spell these in the singular or the plural, by task.
PLURALS = {"train_txt_dbs": "train_txt_db", "train_img_dbs": "train_img_db"}


@dataclass(kw_only=True)
class FinetuningConfig(TrainingConfig):
    warmup_share: ClassVar[float] = 0.1
    validates_each_epoch: ClassVar[bool] = True
    keeps_best: ClassVar[bool] = True

    task: Annotated[str, AnyCase] = key(
        "classify, vqa, ve, nlvr2, retrieval, referring, vcr, or a plugin's"
    )
    train_datasets: Datasets = key("as for pretrain, in place of train_txt_db", factory=list)
    train_txt_db: Strings = key("text databases to train on", factory=list, neutral=True)
    train_img_db: Strings = key("their image databases, or one for all", factory=list, neutral=True)
    val_txt_db: str | None = key("picks the best checkpoint", None, neutral=True)
    val_img_db: str | None = key("default: the first train_img_db", None, neutral=True)
    test_txt_db: str | None = key("predicted at the end, into RUN/test", None, neutral=True)
    test_img_db: str | None = key("default: val_img_db", None, neutral=True)
    train_fraction: Annotated[float, Field(gt=0, le=1)] = key(
        "train on this share of the images, chosen by the seed", 1.0
    )
    blind: bool = key("train without images, as a control", False)
    class_weights: str | dict[str, float] | None = key("balanced, or a JSON map by label", None)
    tune_thresholds: bool = key(
        "for several labels: at the end, choose each one's threshold on val_txt_db",
        False,
        neutral=True,
    )
    options: dict[str, Any] = key("the task's own, as a JSON map", factory=dict)

    num_train_epochs: Epochs | None = key(
        f"in place of num_train_steps (default: {DEFAULT_EPOCHS})", None, neutral=True
    )
    num_train_steps: Count = key("updates in the run", 1)
    warmup_steps: Annotated[int, Field(ge=0)] | None = key("default: a tenth of the run", None)
    valid_steps: Count = key("updates between validations; default: an epoch", 1, neutral=True)
    log_steps: Count = key("updates between log lines", 25, neutral=True)
    keep_checkpoints: int = key("newest checkpoints to keep beside the best", 1, neutral=True)
    grad_norm: float = key("clip gradients to this norm; -1: never", 2.0)
    max_txt_len: int | None = key("longer training texts are left out; -1: none", -1)
