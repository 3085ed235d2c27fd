"""The one builder of networks: for a new run, a resumed one, and a finished one.

A checkpoint lists the changes that were made to its network. They are made again, in their order,
before its weights are loaded. An entry is the name of a registered change, or a task whose
`adapt_model` comes from a plugin.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import nn

from uniter.checkpoints.folder import Change
from uniter.checkpoints.locate import Checkpoint
from uniter.tasks.base import Task
from uniter.tasks.registry import MODEL_CHANGES, is_registered, task_with_settings
from uniter.terminal import warn
from uniter_data import InputError
from uniter_data.errors import suggest
from uniter_model import ModelError, UniterConfig, UniterForPretraining, load_weights
from uniter_model.pretraining import TASK_HEADS
from uniter_model.weights import sized_for, widths_of

PASS_THE_PLUGIN = (
    "A checkpoint runs no code, so pass that file again, with --plugins (in Python, plugins=)."
)


def build_network(
    config: UniterConfig,
    tasks: Mapping[str, Task],
    start: Checkpoint | None,
    img_dim: int | None = None,
    img_label_dim: int | None = None,
) -> UniterForPretraining:
    """A network with each task's head, and with the changes and the weights of `start`."""
    weights = start.weights if start else {}
    config, widths = sized_for(config, weights), widths_of(weights)
    if start and start.description.model_changes:  # which may have renamed the telling weights
        widths = start.description.widths or widths
    model = UniterForPretraining(config, img_dim or widths[0], img_label_dim or widths[1])
    for name, task in tasks.items():
        if (head := task.build_head(config)) is not None:
            model.task_heads[name] = head.apply(model.init_weights)
            if name_in_bert := task.traits.head_format.name_in_bert:
                renamed = name_in_bert, f"{TASK_HEADS}.{name}"
                weights = {key.replace(*renamed): value for key, value in weights.items()}
    if start is not None:
        _repeat_changes(model, tasks, start)
        try:
            model.load_report = load_weights(model, weights)
        except ModelError as error:
            raise InputError(f"The checkpoint {start.path} does not fit: {error}") from None
    return model


def make_new_changes(
    model: UniterForPretraining, names: Sequence[str], tasks: Mapping[str, Task], made: list[Change]
) -> list[Change]:
    """Make a run's changes, unless they are `made` already. Returns all that the network has."""
    changes = list(made)
    for name in names:
        if name not in MODEL_CHANGES:
            known = suggest(name, MODEL_CHANGES) if MODEL_CHANGES else ""
            raise InputError(
                f"model_changes names {name!r}, which no plugin registers. Pass its file with "
                f"--plugins. {known}".strip()
            )
        if name not in changes:
            MODEL_CHANGES[name](model)
            changes.append(name)
    adapted = {change["task"] for change in made if isinstance(change, dict)}
    for name, task in tasks.items():
        if name not in adapted:
            task.adapt_model(model)
            if _adapts_through_plugin(task):
                changes.append({"task": name, "head_settings": dict(task.head_settings)})
    return changes


def changes_of(checkpoint: Checkpoint) -> list[Change]:
    """A checkpoint that is older than the list shows its changes only through its tasks."""
    if (recorded := checkpoint.description.model_changes) is not None:
        return recorded
    return [
        {"task": name, "head_settings": settings}
        for name, settings in checkpoint.description.tasks.items()
        if is_registered(name) and _adapts_through_plugin(task_with_settings(name, settings))
    ]


def _adapts_through_plugin(task: Task) -> bool:
    """Our own tasks only grow embeddings or start a head, and the weights show that."""
    return not type(task).adapt_model.__module__.startswith("uniter.")


def _repeat_changes(
    model: UniterForPretraining, tasks: Mapping[str, Task], checkpoint: Checkpoint
) -> None:
    model.uniter.embeddings_may_grow = False
    for change in changes_of(checkpoint):
        name = change if isinstance(change, str) else change["task"]
        if not (name in MODEL_CHANGES if isinstance(change, str) else is_registered(name)):
            raise InputError(
                f"The network of {checkpoint.path} was changed by {name!r}, which a plugin "
                f"defines. {PASS_THE_PLUGIN}"
            )
        try:
            if isinstance(change, str):
                MODEL_CHANGES[name](model)
            else:
                _adapt_again(model, tasks.get(name), name, change["head_settings"])
        except Exception as error:  # a plugin can fail in any way
            problem = f"The change {name!r} fails on the network of {checkpoint.path} ({error!r})."
            if checkpoint.description.model_changes is not None:
                raise InputError(
                    f"{problem} It runs again on loading, where only `head_settings` is known."
                ) from error
            warn(f"{problem} It is left out, as this checkpoint does not record it.")
    model.uniter.embeddings_may_grow = True


def _adapt_again(
    model: UniterForPretraining, task: Task | None, name: str, head_settings: Mapping[str, Any]
) -> None:
    if task is None or task.head_settings != head_settings:
        task = task_with_settings(name, head_settings)
    # The change may reach into its task's head, which this network need not have.
    borrowed = None if name in model.task_heads else task.build_head(model.config)
    if borrowed is not None:
        model.task_heads[name] = borrowed
    task.adapt_model(model)
    if borrowed is not None:
        del model.task_heads[name]


class UnbuiltHead(nn.Module):
    """Stands where a head could not be built, so that its use says why."""

    def __init__(self, problem: str) -> None:
        super().__init__()
        self.problem = problem

    def forward(self, *inputs: Any, **options: Any) -> NoReturn:
        raise InputError(self.problem)
