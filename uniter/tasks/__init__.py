"""The tasks. Importing this package registers the built-in ones."""

from uniter.tasks import generation
from uniter.tasks.base import Source, Task, sum_over_rows, sum_over_targets
from uniter.tasks.downstream import classify, nlvr2, referring, retrieval, vcr, vqa
from uniter.tasks.downstream.base import DownstreamTask
from uniter.tasks.pretraining import bert, itm, masked_regions, mlm
from uniter.tasks.registry import register_task

__all__ = [
    "DownstreamTask",
    "Source",
    "Task",
    "bert",
    "classify",
    "generation",
    "itm",
    "masked_regions",
    "mlm",
    "nlvr2",
    "referring",
    "register_task",
    "retrieval",
    "sum_over_rows",
    "sum_over_targets",
    "vcr",
    "vqa",
]
