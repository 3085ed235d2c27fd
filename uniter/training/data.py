"""Opening a config's datasets, and checking them before the first update."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from uniter.checkpoints.restore import check_same_tokenizer
from uniter.config.finetuning import FinetuningConfig
from uniter.config.schema import DatasetConfig, TrainingConfig
from uniter.plugins import load_plugin
from uniter.runtime.limits import ModelLimits, check_budget, evenly_spaced
from uniter.tasks import DownstreamTask, Source, Task
from uniter.tasks.registry import make_task
from uniter.training.recorded import source_name
from uniter_data import (
    ConcatDatasetWithLens,
    DetectFeatLmdb,
    DetectFeatTxtTokDataset,
    ImageLmdbGroup,
    InputError,
    RowDataset,
    TxtTokDataset,
    TxtTokLmdb,
    Vocabulary,
)
from uniter_data.batching.plan import plan_batches
from uniter_data.datasets.shares import keep_share
from uniter_data.errors import suggest
from uniter_data.fit import text_warnings
from uniter_data.storage.task_dbs import is_vcr
from uniter_data.tokenization import DEFAULT_TOKENIZER

_FINGERPRINTED_EXAMPLES = 64


@dataclass
class TaskDataset:
    """One task on one dataset."""

    dataset_name: str
    task: Task
    dataset: RowDataset
    weight: float
    by_count: bool = False  # whether its batch size counts examples, not tokens
    # For a blind control: (N,) the regions that each example would have, and the name of the
    # sighted stream. Its batches are planned with both, and so hold the same examples.
    unseen_regions: np.ndarray | None = None
    stream_name: str | None = None

    @property
    def name(self) -> str:
        return f"{self.dataset_name}/{self.task.name}"

    @property
    def parts(self) -> list[RowDataset]:
        """A dataset for each `db`."""
        return getattr(self.dataset, "datasets", [self.dataset])

    def sizes(self, seed: int) -> np.ndarray:
        """The number of tokens (N,) that each example counts for in a batch."""
        sizes = self.dataset.sizes(seed)
        return sizes if self.unseen_regions is None else sizes + self.unseen_regions

    def plan(self, batch_size: int, seed: int) -> list[np.ndarray]:
        """An epoch's batches."""
        return plan_batches(self.sizes(seed), batch_size, seed, self.by_count)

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
        for part in self.parts:
            digest.update(part.masking_digest)
        return digest.hexdigest()

    def text_fingerprint(self) -> str:
        """The same for any features of the images, and for any rate of masking."""
        digest, dataset = hashlib.sha256(self.dataset.label_digest), self.dataset
        digest.update(str(len(dataset)).encode())
        for part in self.parts:
            for index in evenly_spaced(len(part), _FINGERPRINTED_EXAMPLES).tolist():
                if isinstance(part, TxtTokDataset):
                    ids = part.tokens(index)
                else:
                    ids = part.rows(np.array([index]), 0)[0].input_ids.tolist()
                digest.update(str(ids).encode())
        return digest.hexdigest()


def image_group(config: TrainingConfig) -> ImageLmdbGroup:
    rule = config.conf_th, config.max_bb, config.min_bb, config.num_bb
    return ImageLmdbGroup(*rule, config.compressed_db or None)


class RunData:
    """`fallback` is the vocabulary for data that names no tokenizer, if the config names none.

    `positions` are the model's, for the tasks that cut long text. `first_rows` are by
    `source_name`, for the databases that have been appended to since the run began.
    """

    def __init__(
        self,
        config: TrainingConfig,
        fallback: Vocabulary | None = None,
        positions: int | None = None,
        first_rows: Mapping[str, int] | None = None,
        is_new_run: bool = False,
    ) -> None:
        self._first_rows = first_rows or {}
        self._config, self._positions = config, positions
        self._is_finetuning = isinstance(config, FinetuningConfig)
        for plugin in config.plugins:
            load_plugin(plugin)
        entries = [*config.train_datasets, *config.val_datasets]
        self.tasks = {name: make_task(name, config) for entry in entries for name in entry.tasks}
        self._images, self._unseen_images = image_group(config), image_group(config)
        self._text_sources: dict[str, Source] = {}
        self._dataset_notes: list[str] = []
        train = [(entry, self._sources(entry, True)) for entry in config.train_datasets]
        val = [(entry, self._sources(entry, False)) for entry in config.val_datasets]
        self.sources = [source for _, sources in train + val for source in sources]
        self.vocabulary = self._common_vocabulary(fallback)
        for source in self.sources:
            source.vocabulary, source.is_new_run = self.vocabulary, is_new_run
        for name, task in self.tasks.items():
            own = [source for entry, sources in train if name in entry.tasks for source in sources]
            settings = task.fit_head_settings(own)
            task.head_settings = json.loads(json.dumps(dict(settings)))
            task.unknown_token = -1 if self.vocabulary.unk is None else self.vocabulary.unk
        if isinstance(config, FinetuningConfig) and config.train_fraction < 1:
            self._keep_a_share(config, train)  # after the head has got all of the data's labels
        self.train = [
            each for opened in train for each in self._task_datasets(*opened) if each.weight
        ]
        self.val = [each for opened in val for each in self._task_datasets(*opened)]
        self.img_dbs: list[DetectFeatLmdb] = list(self._images.path2imgdb.values())
        self.img_dim = self._common_width(0, "features")
        uses_labels = any("region_classifier" in task.heads for task in self.tasks.values())
        self.img_label_dim = self._common_width(1, "soft_labels") if uses_labels else None

    @property
    def text_sources(self) -> list[Source]:
        """The sources whose `db` is a text database."""
        return list(self._text_sources.values())

    @property
    def rows(self) -> dict[str, int]:
        return {name: source.txt_db.listed_rows for name, source in self._text_sources.items()}

    @property
    def txt_dbs(self) -> list[TxtTokLmdb]:
        return [source.txt_db for source in self.text_sources]

    def img_dbs_of(self, training: bool) -> list[DetectFeatLmdb]:
        sources = (source for source in self.sources if source.training == training)
        return list(dict.fromkeys(db for source in sources for db in source.opened_img_dbs))

    def check_against(self, limits: ModelLimits) -> None:
        for txt_db in self.txt_dbs:
            limits.check_text_db(txt_db)
        for task_datasets, key in ((self.train, "train_batch_size"), (self.val, "val_batch_size")):
            for task_dataset in task_datasets:
                sizes = (
                    task_dataset.dataset.largest_sizes()
                    if task_dataset.unseen_regions is None
                    else task_dataset.sizes(0)
                )
                if not len(sizes):
                    raise InputError(f"The dataset {task_dataset.name} is empty. Name other data.")
                if not (task_dataset.by_count or task_dataset.dataset.is_divisible):
                    check_budget(task_dataset.dataset, sizes, getattr(self._config, key), key)
                limits.check_sample(task_dataset.dataset)

    def notes(self) -> list[str]:
        """What was left out of the data, and why."""
        too_long = [
            f"{db.db_dir}: {db.too_long:,} captions longer than max_txt_len are left out. They "
            f"have over {db.max_txt_len:,} tokens."
            for db in self.txt_dbs
            if db.too_long
        ]
        cut = [
            f"{db.db_dir}: {db.shortened:,} texts are cut to the model's positions."
            for db in self.txt_dbs
            if db.shortened
        ]
        grown = [
            f"{source.db} has been appended to. This run keeps the {source.first_rows:,} rows "
            "that it began with."
            for source in self.text_sources
            if source.first_rows is not None
        ]
        return too_long + cut + grown + self._dataset_notes

    def warnings(self) -> list[str]:
        return list(
            dict.fromkeys(line for txt_db in self.txt_dbs for line in text_warnings(txt_db))
        )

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
        positions = self._positions if all(task.traits.cuts_long_text for task in tasks) else None
        kind = next(filter(None, (task.traits.text_db_class for task in tasks)), None)
        sources = {}
        for place, (db, img) in enumerate(zip_longest(map(Path, entry.db), map(Path, entry.img))):
            longest = self._max_txt_len(db, is_cut=positions is not None) if training else -1
            shared = training, longest, self._images, entry.options, positions
            name = source_name(entry, place, training)
            sources[name] = Source(
                db, img, *shared, open_text=kind, first_rows=self._first_rows.get(name)
            )
        if any(task.traits.reads_text_db for task in tasks):
            self._text_sources |= sources
        return list(sources.values())

    def _keep_a_share(
        self, config: FinetuningConfig, train: list[tuple[DatasetConfig, list[Source]]]
    ) -> None:
        own = [
            source for entry, sources in train if config.task in entry.tasks for source in sources
        ]
        if not (own and self.tasks[config.task].traits.reads_text_db):
            raise InputError(
                f"train_fraction needs a text database of {config.task}. Leave it out."
            )
        txt_dbs, traits = [source.txt_db for source in own], self.tasks[config.task].traits
        note = keep_share(txt_dbs, config.train_fraction, config.seed, traits.classes_of)
        self._dataset_notes.append(note)

    def _max_txt_len(self, db: Path, is_cut: bool) -> int:
        if self._config.max_txt_len is not None:
            return self._config.max_txt_len
        # VCR's lengths are of four choices together.
        return -1 if is_cut or self._positions is None or is_vcr(db) else self._positions - 2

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

    def _task_datasets(self, entry: DatasetConfig, sources: list[Source]) -> list[TaskDataset]:
        # A task with labels takes rows without one out of the database, which the others share.
        order = sorted(entry.tasks, key=lambda n: not isinstance(self.tasks[n], DownstreamTask))
        parts_of = {name: list(map(self.tasks[name].dataset, sources)) for name in order}
        task_datasets = []
        for name, weight in zip(entry.tasks, entry.mix_ratio):
            parts = parts_of[name]
            self._dataset_notes += [part.note for part in parts if part.note]
            dataset = parts[0] if len(parts) == 1 else ConcatDatasetWithLens(parts)
            key = "train_batch_size" if sources[0].training else "val_batch_size"
            # In `pretrain`, one batch size serves a mix of tasks, and so always counts tokens.
            by_count = key in self.tasks[name].counts_examples and self._is_finetuning
            task_dataset = TaskDataset(entry.name, self.tasks[name], dataset, weight, by_count)
            if sources[0].training and entry.img and self._config.match_sighted_batches:
                self._plan_as_if_sighted(task_dataset, entry, sources)
            task_datasets.append(task_dataset)
        return task_datasets

    def _plan_as_if_sighted(
        self, task_dataset: TaskDataset, entry: DatasetConfig, sources: list[Source]
    ) -> None:
        task = task_dataset.task
        if task.needs_regions(entry.options) or not (task.uses_regions or task.traits.control_of):
            return
        sighted = [
            DetectFeatTxtTokDataset(
                source.txt_db, replace(source, images=self._unseen_images).img_db
            )
            for source in sources
        ]
        counts = np.concatenate([part.region_counts[part.image_of] for part in sighted])
        if len(counts) == len(task_dataset.dataset):
            task_dataset.unseen_regions = counts
            if task.traits.control_of and task.traits.control_of not in entry.tasks:
                task_dataset.stream_name = f"{entry.name}/{task.traits.control_of}"

    def _common_width(self, which: int, name: str) -> int | None:
        widths = {db.widths[which]: db.img_dir for db in self.img_dbs if db.widths[which]}
        if len(widths) > 1:
            listed = " and ".join(f"{width} in {path}" for width, path in widths.items())
            raise InputError(f"The width of {name} is {listed}. Use databases of one kind.")
        return next(iter(widths), None)
