"""Opening a config's datasets, and checking them before the first update."""

import hashlib
import json
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from uniter.checkpoints.locate import Checkpoint
from uniter.checkpoints.restore import check_same_tokenizer
from uniter.config.finetuning import FinetuningConfig
from uniter.config.schema import DatasetConfig, TrainingConfig
from uniter.execution.limits import ModelLimits, check_budget, evenly_spaced
from uniter.tasks import Source, Task
from uniter.tasks.registry import load_plugin, make_task
from uniter_data import (
    ConcatDatasetWithLens,
    DetectFeatLmdb,
    ImageLmdbGroup,
    InputError,
    RowDataset,
    TxtTokLmdb,
    Vocabulary,
)
from uniter_data.batching.plan import plan_batches
from uniter_data.doubts import box_doubts, extractor_doubts, text_doubts
from uniter_data.errors import suggest
from uniter_data.tokenization import DEFAULT_TOKENIZER
from uniter_model.weights import IMG_LINEAR

_FINGERPRINTED_EXAMPLES = 64


@dataclass
class TaskDataset:
    """One task on one dataset."""

    dataset_name: str
    task: Task
    dataset: RowDataset
    weight: float
    by_count: bool = False  # whether its batch size counts examples, not tokens

    @property
    def name(self) -> str:
        return f"{self.dataset_name}/{self.task.name}"

    def plan(self, batch_size: int, seed: int) -> list[np.ndarray]:
        """An epoch's batches."""
        return plan_batches(self.dataset.sizes(seed), batch_size, seed, self.by_count)

    def tokens_in(self, batch_size: int) -> int:
        """The budget of a batch of that size."""
        return batch_size * int(self.dataset.sizes(0).max()) if self.by_count else batch_size

    def fingerprint(self) -> str:
        """Tells data that has moved from data that has changed."""
        sizes = self.dataset.sizes(0)
        digest = hashlib.sha256(sizes.astype(np.int32).tobytes())
        for row in self.dataset.rows(evenly_spaced(len(sizes), _FINGERPRINTED_EXAMPLES), 0):
            digest.update(row.input_ids.astype(np.int64).tobytes())
            if row.regions is not None:
                digest.update(row.regions.features.tobytes())
        digest.update(self.dataset.label_digest)
        return digest.hexdigest()


Pair = TaskDataset  # its released name


class RunData:
    """`fallback` is the vocabulary for data that names no tokenizer, if the config names none.

    `positions` are the model's, for the tasks that cut long text.
    """

    def __init__(
        self,
        config: TrainingConfig,
        fallback: Vocabulary | None = None,
        positions: int | None = None,
    ) -> None:
        self._config, self._positions = config, positions
        self._is_finetuning = isinstance(config, FinetuningConfig)
        for plugin in config.plugins:
            load_plugin(plugin)
        entries = [*config.train_datasets, *config.val_datasets]
        self.tasks = {name: make_task(name, config) for entry in entries for name in entry.tasks}
        self._images = ImageLmdbGroup(
            config.conf_th,
            config.max_bb,
            config.min_bb,
            config.num_bb,
            config.compressed_db or None,
        )
        self.txt_dbs: list[TxtTokLmdb] = []
        self._dataset_notes: list[str] = []
        train = [(entry, self._sources(entry, True)) for entry in config.train_datasets]
        val = [(entry, self._sources(entry, False)) for entry in config.val_datasets]
        self.sources = [source for _, sources in train + val for source in sources]
        self.vocabulary = self._common_vocabulary(fallback)
        for source in self.sources:
            source.vocabulary = self.vocabulary
        for name, task in self.tasks.items():
            own = [source for entry, sources in train if name in entry.tasks for source in sources]
            task.head_settings = json.loads(json.dumps(dict(task.fit_head_settings(own))))
        self.train = [pair for opened in train for pair in self._pairs(*opened) if pair.weight]
        self.val = [pair for opened in val for pair in self._pairs(*opened)]
        self.img_dbs: list[DetectFeatLmdb] = list(self._images.path2imgdb.values())
        self.img_dim = self._common_width(0, "features")
        uses_labels = any(task.predicts_region_classes for task in self.tasks.values())
        self.img_label_dim = self._common_width(1, "soft_labels") if uses_labels else None

    def check_against(self, limits: ModelLimits) -> None:
        for txt_db in self.txt_dbs:
            limits.check_text_db(txt_db)
        for pairs, key in ((self.train, "train_batch_size"), (self.val, "val_batch_size")):
            for pair in pairs:
                sizes = pair.dataset.largest_sizes()
                if not len(sizes):
                    raise InputError(f"The dataset {pair.name} is empty. Name other data.")
                if not (pair.by_count or pair.dataset.is_divisible):
                    check_budget(pair.dataset, sizes, getattr(self._config, key), key)
                limits.check_sample(pair.dataset)

    def notes(self) -> list[str]:
        """What was left out of the data, and why."""
        too_long = [
            f"{db.db_dir}: {db.too_long:,} captions longer than max_txt_len are left out."
            for db in self.txt_dbs
            if db.too_long
        ]
        cut = [
            f"{db.db_dir}: {db.shortened:,} texts are cut to the model's positions."
            for db in self.txt_dbs
            if db.shortened
        ]
        return too_long + cut + self._dataset_notes

    def doubts(self, start: Checkpoint | None) -> list[str]:
        """What would train without an error, and teach little."""
        found = [doubt for txt_db in self.txt_dbs for doubt in text_doubts(txt_db)]
        found += [doubt for img_db in self.img_dbs for doubt in box_doubts(img_db)]
        return list(dict.fromkeys(found + self.extractor_doubts(start)))

    def extractor_doubts(self, start: Checkpoint | None) -> list[str]:
        if start is None or IMG_LINEAR not in start.trained_weights:
            return []
        trained_on = start.description.extractor
        return [d for db in self.img_dbs for d in extractor_doubts(db, start.path, trained_on)]

    def _sources(self, entry: DatasetConfig, training: bool) -> list[Source]:
        tasks = [self.tasks[name] for name in entry.tasks]
        for task in tasks:
            if task.needs_regions(entry.options) and not entry.img:
                raise InputError(
                    f"The dataset {entry.name!r} has no img, which the task {task.name} needs. "
                    "Add img, or use a task without images, such as blind_mlm."
                )
        known = {option: types for task in tasks for option, types in task.options.items()}
        for option, value in entry.options.items():
            if option not in known:
                fix = suggest(option, known) if known else "Remove it."
                raise InputError(f"No task of {entry.name!r} has the option {option!r}. {fix}")
            if not isinstance(value, known[option]):
                wanted = known[option][0].__name__
                raise InputError(
                    f"The option {option} of {entry.name!r} is {value!r}. Make it a {wanted}."
                )
        max_txt_len = self._config.max_txt_len if training else -1
        images = map(Path, entry.img)
        positions = self._positions if all(task.cuts_long_text for task in tasks) else None
        kind = next(filter(None, (task.text_db_class for task in tasks)), None)
        shared = training, max_txt_len, self._images, entry.options, positions
        sources = [
            Source(Path(db), img, *shared, open_text=kind)
            for db, img in zip_longest(entry.db, images)
        ]
        if any(task.reads_text_db for task in tasks):
            self.txt_dbs += [source.txt_db for source in sources]
        return sources

    def _common_vocabulary(self, fallback: Vocabulary | None) -> Vocabulary:
        named = self._config.tokenizer
        if not self.txt_dbs:
            return (
                fallback if fallback and not named else Vocabulary.load(named or DEFAULT_TOKENIZER)
            )
        first = self.txt_dbs[0]
        for other in self.txt_dbs[1:]:
            check_same_tokenizer(first.vocabulary, first.db_dir, other.vocabulary, other.db_dir)
        if named:
            vocabulary = Vocabulary.load(named)
            check_same_tokenizer(first.vocabulary, first.db_dir, vocabulary, "the key tokenizer")
            return vocabulary
        return first.vocabulary

    def _pairs(self, entry: DatasetConfig, sources: list[Source]) -> list[TaskDataset]:
        pairs = []
        for name, weight in zip(entry.tasks, entry.mix_ratio):
            parts = [self.tasks[name].dataset(source) for source in sources]
            self._dataset_notes += [part.note for part in parts if part.note]
            dataset = parts[0] if len(parts) == 1 else ConcatDatasetWithLens(parts)
            key = "train_batch_size" if sources[0].training else "val_batch_size"
            # In `pretrain`, one batch size serves a mix of tasks, and so always counts tokens.
            by_count = key in self.tasks[name].counts_examples and self._is_finetuning
            pairs.append(TaskDataset(entry.name, self.tasks[name], dataset, weight, by_count))
        return pairs

    def _common_width(self, which: int, name: str) -> int | None:
        widths = {db.widths[which]: db.img_dir for db in self.img_dbs if db.widths[which]}
        if len(widths) > 1:
            listed = " and ".join(f"{width} in {path}" for width, path in widths.items())
            raise InputError(f"The width of {name} is {listed}. Use databases of one kind.")
        return next(iter(widths), None)
