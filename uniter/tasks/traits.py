"""Facts about the built-in tasks that the commands look up. A plugin can leave them alone."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from uniter.tasks.uniter_heads import HeadFormat
from uniter_data import TxtTokLmdb


@dataclass(frozen=True)
class Traits:
    reads_text_db: bool = True  # False where `db` names a file of the task's own
    text_db_class: type[TxtTokLmdb] | None = None  # where its database is no plain one
    cuts_long_text: bool = False  # to the model's positions, in place of refusing it
    takes_any_row: bool = False  # also one without a text, or without an image
    generates_from: str | None = None  # what `generate` may then be given
    control_of: str | None = None  # the task whose batches a blind one repeats
    loss_keys: tuple[str, ...] = ()  # of the config; runs that differ in one do not compare
    aligns_words: bool = False  # whether its loss can hold a transport distance
    # The head_settings that must be equal for a stored head to be trained on. None means all.
    head_keys: tuple[str, ...] | None = None
    head_format: HeadFormat = HeadFormat()  # noqa: RUF009
    # Their mean picks the best checkpoint where validation does not give `best_metric`.
    fallback_metrics: tuple[str, ...] = ()
    predicting_options: tuple[str, ...] = ()  # settings that `predict` may be given
    # The classes of a text record, or None without a label. `train_fraction` keeps each if it can.
    classes_of: Callable[[Mapping[str, Any]], Iterable[Hashable] | None] | None = None
    # For a loss that compares a batch with all others of its update: see `Task.shared_values`.
    compares_batches: bool = False
    python_call: str = "predict"  # the method of a loaded model that runs it
