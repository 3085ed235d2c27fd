"""Which reader turns each task's files into entries."""

from dataclasses import dataclass
from pathlib import Path

from uniter_data.prepare.captions import CaptionFiles
from uniter_data.prepare.downstream import refs, statements, vcr, vqa
from uniter_data.prepare.entries import EntrySource, InputFiles
from uniter_data.prepare.labelled_tables import LabelledTables, LabelOptions
from uniter_data.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class TaskOptions(LabelOptions):
    """Those of classify, and those of vqa."""

    answers: Path | None = None
    min_count: int | None = None
    image_prefix: str | None = None


def open_task_files(
    task: str, files: InputFiles, vocabulary: Vocabulary, options: TaskOptions
) -> EntrySource:
    """A task that is none of UNITER's six has the tables of classify."""
    match task:
        case "vqa":
            min_count = options.min_count or vqa.MIN_COUNT
            source = vqa.VqaFiles(files, options.answers, min_count, options.image_prefix).open()
        case "ve":
            source = statements.open_ve(files)
        case "nlvr2":
            source = statements.open_nlvr2(files)
        case "referring":
            source = refs.RefFiles(files).open()
        case "vcr":
            source = vcr.VcrFiles(files, vocabulary).open()
        case "retrieval":
            source = CaptionFiles(files).open(vocabulary)
        case _:
            source = LabelledTables(files, options).open()
    source.meta = source.meta or {"task": {"name": task}}
    return source
