"""From a checkpoint to a model that is ready to use."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from uniter.checkpoints.builder import TASK_HEADS, UnbuiltHead, build, heads_in, without_head
from uniter.checkpoints.folder import Description
from uniter.checkpoints.locate import Checkpoint, read_checkpoint
from uniter.config.files import SIZES, read_model_config
from uniter.config.schema import TrainingConfig
from uniter.plugins import load_plugin
from uniter.tasks import DownstreamTask, Task
from uniter.tasks.registry import is_registered, make_task, task_class
from uniter_data import InputError, Vocabulary
from uniter_data.tokenization import DEFAULT_TOKENIZER
from uniter_model import LoadReport, ModelError, UniterConfig, UniterForPretraining, load_weights
from uniter_model.weights import WORD_EMBEDDINGS, State
from uniter_model.weights import widths_of as widths_of

REGION_LAYERS = "uniter.img_embeddings"
_DEFAULTS = TrainingConfig(output_dir="", model_config="", train_datasets=[])


@dataclass
class RestoredModel:
    path: Path
    model: UniterForPretraining
    description: Description
    stored_dtype: torch.dtype
    tasks: dict[str, Task] = field(default_factory=dict)
    unbuilt: dict[str, str] = field(default_factory=dict)  # why, for each other task

    @property
    def sees_regions(self) -> bool:
        return REGION_LAYERS not in self.description.untrained

    def require(self, part: str, fix: str) -> None:
        if part in self.description.untrained:
            raise InputError(f"{self.path} has no trained {part}. {fix}")

    def predicting_task(
        self, name: str | None = None, options: Mapping[str, Any] | None = None
    ) -> DownstreamTask:
        """`options` are settings that the checkpoint may lack, such as VQA's answers."""
        task = self._predicting_task(name)
        for option in (options or {}).keys() - set(task.predicting_options):
            raise InputError(f"The task {task.name} takes no --{option}. Leave it out.")
        if options:
            task.use_options(options)
        return task

    def _zero_shot_task(self, name: str) -> DownstreamTask | None:
        """One that a pretraining head can stand in for."""
        task = make_task(name, _DEFAULTS) if is_registered(name) else None
        if not isinstance(task, DownstreamTask) or task.zero_shot_from is None:
            return None
        self.require(task.zero_shot_from, f"Fine-tune it with --task {name} first.")
        with torch.random.fork_rng(devices=[]):
            head = task.build_head(self.model.config)
        assert head is not None
        self.model.task_heads[name] = head.to(self.model.itm_output.weight.device).eval()
        task.start_head(self.model)
        self.tasks[name] = task
        return task

    def _predicting_task(self, name: str | None) -> DownstreamTask:
        found = {n: task for n, task in self.tasks.items() if isinstance(task, DownstreamTask)}
        if name is None and len(found) == 1:
            (name,) = found
        if name in found:
            return found[name]
        if name in self.unbuilt or (self.unbuilt and name is None and not found):
            raise InputError(self.unbuilt[name or min(self.unbuilt)])
        if found and name:
            raise InputError(
                f"{self.path} predicts {', '.join(found)}, not {name}. Check --task and the path."
            )
        if found:
            raise InputError(f"{self.path} predicts {', '.join(found)}. Choose one with --task.")
        if name and (task := self._zero_shot_task(name)):
            return task
        trained = ", ".join(self.tasks) or "none that it names"
        raise InputError(
            f"{self.path} has no task that predicts (its tasks: {trained}). Run `uniter finetune` "
            "first. A task of your own must be a DownstreamTask."
        )


def restore_model(
    checkpoint: str | os.PathLike[str],
    model_config: str | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
) -> RestoredModel:
    """The model in evaluation mode, on the CPU, with every head that it was trained with."""
    for plugin in plugins:
        load_plugin(os.fspath(plugin))
    found = read_checkpoint(checkpoint)
    config = config_for(found, model_config) if model_config else found.description.config
    if config is None:
        raise InputError(f"{found.path} does not hold the model's size. Pass --model_config too.")
    tasks, unbuilt = _tasks_of(found, config)
    model, weights = build(config, tasks, reduce(without_head, unbuilt, found.weights))
    report = load_into(model, found, weights)
    if report.concerns:
        raise InputError(
            f"{found.path} does not fit: {'; '.join(report.concerns)}. Check --model_config."
        )
    model.task_heads.update({name: UnbuiltHead(problem) for name, problem in unbuilt.items()})
    untrained = sorted({*found.description.untrained, *report.fresh_parts})
    description = replace(found.description, config=model.config, untrained=untrained)
    stored_dtype = reduce(
        torch.promote_types, (w.dtype for w in found.weights.values()), torch.half
    )
    return RestoredModel(found.path, model.eval(), description, stored_dtype, tasks, unbuilt)


def vocabulary_for(restored: RestoredModel, tokenizer: str | os.PathLike[str] | None) -> Vocabulary:
    """The checkpoint's own, unless it names none or the user gives one."""
    vocabulary = restored.description.vocabulary
    if tokenizer or vocabulary is None:
        chosen = Vocabulary.load(tokenizer or DEFAULT_TOKENIZER)
        check_same_tokenizer(chosen, "--tokenizer", vocabulary, restored.path)
        vocabulary = chosen
    if vocabulary.size > restored.model.config.vocab_size:
        raise InputError(
            f"The tokenizer {vocabulary.name} has {vocabulary.size:,} tokens, but {restored.path} "
            f"only {restored.model.config.vocab_size:,}. Pass the model's own with --tokenizer."
        )
    return vocabulary


def _tasks_of(found: Checkpoint, config: UniterConfig) -> tuple[dict[str, Task], dict[str, str]]:
    """Those that can be built, and why the others cannot. The rest of the model needs neither."""
    tasks, unbuilt = {}, {}
    # A release before `tasks` was recorded shows them only by their heads.
    for name in dict.fromkeys([*found.description.tasks, *heads_in(found.weights)]):
        if not is_registered(name):
            unbuilt[name] = (
                f"{found.path} was trained with the task {name!r}, which a plugin defines. "
                "A checkpoint runs no code, so pass that file again, with --plugins "
                "(in Python, plugins=)."
            )
            continue
        try:
            task = make_task(name, _DEFAULTS)
            task.head_settings = found.description.tasks.get(name, {})
            _check_head(task, config, found.weights)
            tasks[name] = task
        except Exception as error:  # a plugin may have changed in any way since
            is_built_in = task_class(name).__module__.startswith("uniter.")
            fix = "Check --model_config" if is_built_in else "Pass the plugin as it was in training"
            unbuilt[name] = (
                f"The head of {name!r} in {found.path} does not fit that task as it is now "
                f"({error}). {fix}."
            )
    return tasks, unbuilt


def _check_head(task: Task, config: UniterConfig, weights: State) -> None:
    with torch.random.fork_rng(devices=[]):
        head = task.build_head(config)
    prefix = f"{TASK_HEADS}.{task.name}."
    stored = {n.removeprefix(prefix): w.shape for n, w in weights.items() if n.startswith(prefix)}
    built = {} if head is None else {name: w.shape for name, w in head.state_dict().items()}
    if built != stored:
        raise ValueError(f"its weights differ in {min(dict(built.items() ^ stored.items()))}")


def config_for(checkpoint: Checkpoint, model_config: str) -> UniterConfig:
    """A named size takes its vocabulary from the checkpoint."""
    config = read_model_config(model_config)
    if model_config.lower() in SIZES and WORD_EMBEDDINGS in checkpoint.weights:
        config = replace(config, vocab_size=len(checkpoint.weights[WORD_EMBEDDINGS]))
    stored = checkpoint.description.config
    # No weight's shape would give this one away.
    if stored is not None and stored.num_attention_heads != config.num_attention_heads:
        raise InputError(
            f"{checkpoint.path} has {stored.num_attention_heads} attention heads, but model_config "
            f"{model_config} has {config.num_attention_heads}. Use the checkpoint's config.json."
        )
    return replace(config, norm_eps=stored.norm_eps) if stored else config


def load_into(model: UniterForPretraining, checkpoint: Checkpoint, weights: State) -> LoadReport:
    try:
        return load_weights(model, weights)
    except ModelError as error:
        raise InputError(f"The checkpoint {checkpoint.path} does not fit: {error}") from None


def check_same_tokenizer(
    data: Vocabulary, data_path: Path | str, other: Vocabulary | None, other_path: Path | str
) -> None:
    if other is not None and not data.matches(other):
        raise InputError(
            f"{data_path} and {other_path} have different tokenizers ({data.name}, vocabulary of "
            f"{data.size:,}, and {other.name}, {other.size:,}), so their ids mean different words. "
            "Run `uniter prepare-text` again with the matching --tokenizer."
        )
