"""The training objectives. Importing this package registers the built-in ones."""

from uniter.tasks import bert, generation, itm, masked_regions, mlm
from uniter.tasks.base import Source, Task, sum_over_rows, sum_over_targets
from uniter.tasks.registry import register_task

__all__ = [
    "Source",
    "Task",
    "bert",
    "generation",
    "itm",
    "masked_regions",
    "mlm",
    "register_task",
    "sum_over_rows",
    "sum_over_targets",
]
