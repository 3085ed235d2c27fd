"""The tasks. Importing this package registers the built-in ones."""

from uniter.tasks.base import Task, sum_over_rows, sum_over_targets
from uniter.tasks.downstream import classify, nlvr2, referring, retrieval, vcr, vqa
from uniter.tasks.downstream.base import DownstreamTask
from uniter.tasks.generation import prefix
from uniter.tasks.pretraining import bert, itc, itm, masked_regions, mlm
from uniter.tasks.registry import register_model_change, register_task
from uniter.tasks.source import Source

__all__ = [
    "DownstreamTask",
    "Source",
    "Task",
    "bert",
    "classify",
    "itc",
    "itm",
    "masked_regions",
    "mlm",
    "nlvr2",
    "prefix",
    "referring",
    "register_model_change",
    "register_task",
    "retrieval",
    "sum_over_rows",
    "sum_over_targets",
    "vcr",
    "vqa",
]
