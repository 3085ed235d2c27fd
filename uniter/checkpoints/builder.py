"""The one builder of models: for a new run, a resumed one, and a finished one."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from uniter.tasks.base import Task
from uniter_data import InputError
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.weights import State, sized_for, widths_of

TASK_HEADS = "task_heads"


def build(
    config: UniterConfig,
    tasks: Mapping[str, Task],
    weights: State,
    img_dim: int | None = None,
    img_label_dim: int | None = None,
) -> tuple[UniterForPretraining, State]:
    """A model with random weights and each task's head, and `weights` under its names.

    It has the room for `weights`, whose embeddings a task may have grown.
    """
    config, widths = sized_for(config, weights), widths_of(weights)
    model = UniterForPretraining(config, img_dim or widths[0], img_label_dim or widths[1])
    for name, task in tasks.items():
        if (head := task.build_head(config)) is not None:
            model.task_heads[name] = head.apply(model.init_weights)
            if task.head_in_bert:
                renamed = task.head_in_bert, f"{TASK_HEADS}.{name}"
                weights = {key.replace(*renamed): value for key, value in weights.items()}
    return model, weights


def heads_in(weights: State) -> list[str]:
    """The tasks whose own heads are among `weights`."""
    return sorted({name.split(".")[1] for name in weights if name.startswith(f"{TASK_HEADS}.")})


def without_head(weights: State, task: str) -> State:
    return {name: w for name, w in weights.items() if not name.startswith(f"{TASK_HEADS}.{task}.")}


class UnbuiltHead(nn.Module):
    """Stands where a head could not be built, so that its use says why."""

    def __init__(self, problem: str) -> None:
        super().__init__()
        self.problem = problem

    def forward(self, *inputs: Any, **options: Any) -> NoReturn:
        raise InputError(self.problem)
