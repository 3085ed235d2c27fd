"""`predict --input`: a table, made to look like the databases that every task can read.

Rows and regions pass through temporary files, so memory stays flat, a photograph that many rows
share is extracted once, and the shuffled condition draws from the whole table.
"""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from uniter.checkpoints.restore import RestoredModel, vocabulary_for
from uniter.config.commands import PredictionOptions
from uniter.evaluation.inputs import open_images_for
from uniter.evaluation.table_images import TableImages
from uniter.runtime.device import Compute
from uniter.tasks import DownstreamTask
from uniter.terminal import say, warn
from uniter_data import DetectFeatLmdb, InputError
from uniter_data.datasets.downstream.labelled import NUMBER, ONE_LABEL, SEVERAL_LABELS
from uniter_data.datasets.downstream.prompt_template import kept_columns_of
from uniter_data.prepare.entries import Entries, Entry, InputFiles
from uniter_data.prepare.selection import Selection
from uniter_data.prepare.task_files import TaskOptions, open_task_files
from uniter_data.prepare.text import TextJob, TextSummary, prepare_text
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken
from uniter_data.readers.skipping import Skipper
from uniter_data.storage.spooled_images import SpooledImages

_NAMED_IMAGES = 20


class TableInput(ExitStack):
    """A context manager. Within it, `txt_db` and `img_db` hold the table's rows and images."""

    def __init__(
        self,
        job: PredictionOptions,
        reading: ReadOptions,
        restored: RestoredModel,
        task: DownstreamTask,
        prompts: list[str],
    ) -> None:
        super().__init__()
        if task.traits.text_db_class or not task.traits.reads_text_db:
            raise InputError(
                f"{task.name} needs more than a table's rows and photographs. Run prepare-images "
                "and prepare-task, and pass --txt_db and --img_db in place of --input."
            )
        self._job, self._restored = job, restored
        self._vocabulary = vocabulary_for(restored, job.tokenizer)
        self._columns = [*job.keep_columns, *(n for p in prompts for n in kept_columns_of(p))]
        needs_images = task.needs_regions(task.head_settings)
        self.img_db: DetectFeatLmdb | None = None
        if needs_images and job.img_db:
            self.img_db = open_images_for(restored, job.img_db, job.region_options)
        self._stored = [self.img_db] if self.img_db is not None else []
        self.reads_photographs = needs_images and not job.img_db
        files = InputFiles(job.input, reading, self._stored, self._columns, self.reads_photographs)
        options = _task_options(job, task.head_settings)
        self._source = open_task_files(task.name, files, self._vocabulary, options)
        say(f"Reading {job.input[0]} as {self._source.description}.")
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="uniter-")))
        self.txt_db = self._folder / "rows"
        self._problems: Mapping[str, str] = {}  # by an image's key
        self.left_out: list[dict[str, Any]] = []

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if isinstance(error, InputError):
            raise InputError(self.named(str(error))) from None

    def named(self, message: str) -> str:
        """A message about the temporary rows, with the table's name in their place."""
        return message.replace(str(self.txt_db), str(self._job.input[0]))

    def check_rows(self) -> set[str]:
        """Store the rows without a word, so that a fault shows before any photograph is read."""
        return self._write(Skipper(lambda text: None, self._job.strict)).written[0].keys

    def read_photographs(self, keys: set[str], compute: Compute) -> None:
        job, restored = self._job, self._restored
        spool = SpooledImages(self._folder, restored.model.img_dim, job.output_dir)
        self.callback(spool.close)
        first = job.input[0]
        folder = job.image_dir or (first if first.is_dir() else first.parent)
        images = TableImages(restored, spool, job.input, folder)
        images.read((e for e in self._events() if isinstance(e, Entry)), keys, compute)
        if images.problems and not len(spool):
            key, problem = next(iter(images.problems.items()))
            raise InputError(
                f"No image of {first} can be read, such as {key!r}: {problem.rstrip('.')}. Name "
                "their folder with --image_dir."
            )
        self.img_db, self._problems = cast(DetectFeatLmdb, spool), images.problems

    def store_rows(self) -> None:
        """Store the rows that can be predicted, and name the others."""
        skipper = Skipper(warn, self._job.strict)
        summary = self._write(skipper)
        if absent := summary.left_out.without_image:
            names = ", ".join(list(absent)[:_NAMED_IMAGES])
            warn(f"{absent.total():,} rows are left out, as {self._job.img_db} lacks {names}.")
        say(skipper.account(summary.written[0].rows))

    def _write(self, skipper: Skipper) -> TextSummary:
        selection = Selection(self._job.split, img_db=next(iter(self._stored), None))
        selection.match_by_name = not self._stored
        job = TextJob(
            output_dir=self.txt_db,
            vocabulary=self._vocabulary,
            selection=selection,
            keep_columns=list(dict.fromkeys(self._columns)),
            allow_unknown_tokens=self._job.allow_unknown_tokens,
            overwrite=True,
        )
        source = replace(self._source, events=self._events)
        return prepare_text(source, job, skipper, lambda count: None)

    def _events(self) -> Entries:
        self.left_out = []
        for event in self._source.events():
            id_ = None
            if isinstance(event, Entry) and not self._stored:
                id_, event = event.id, self._with_keys(event)
            if isinstance(event, Broken):
                self.left_out.append({"id": id_, "where": event.where, "problem": event.problem})
            yield event

    def _with_keys(self, entry: Entry) -> Entry | Broken:
        """An image's whole name is its key, as a.jpg and a.png are two files."""
        images = [image._replace(key=image.key or image.name) for image in entry.images]
        for image in images:
            if problem := self._problems.get(str(image.key)):
                return Broken(entry.where, f"the image {image.name!r}: {problem.rstrip('.')}")
        return replace(entry, images=images)


def _task_options(job: PredictionOptions, settings: Mapping[str, Any]) -> TaskOptions:
    """The model says what kind of label the table has."""
    kind = settings.get("kind")
    return TaskOptions(
        single_label=kind == ONE_LABEL,
        multi_label=kind == SEVERAL_LABELS,
        regression=kind == NUMBER,
        known_labels=set(settings.get("labels", ())),
        label_separator=job.label_separator,
        decimal_comma=job.decimal_comma,
        similar_labels=job.similar_labels,
        answers=job.answers,
        min_count=1,
    )
