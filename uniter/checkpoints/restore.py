"""From a checkpoint to a model that is ready to use."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from uniter.checkpoints.builder import PASS_THE_PLUGIN, UnbuiltHead, build_network, changes_of
from uniter.checkpoints.folder import Description
from uniter.checkpoints.head_names import heads_in, without_head
from uniter.checkpoints.locate import Checkpoint, read_checkpoint
from uniter.config.files import SIZES, read_model_config
from uniter.plugins import load_plugin
from uniter.tasks import DownstreamTask, Task
from uniter.tasks.base import predicts_words
from uniter.tasks.registry import (
    is_registered,
    registered,
    task_class,
    task_with_settings,
)
from uniter_data import InputError, Vocabulary
from uniter_data.fit import describe_extractor, same_extractor
from uniter_data.prepare.extractors import Extractor, ExtractorSettings, Placement, load_extractor
from uniter_data.storage.image_layout import RegionRule, check_region_count
from uniter_data.tokenization import DEFAULT_TOKENIZER
from uniter_model import LoadReport, UniterConfig, UniterForPretraining
from uniter_model.pretraining import TASK_HEADS
from uniter_model.weights import WORD_EMBEDDINGS, State

REGION_LAYERS, POOLER, WORD_HEAD = "uniter.img_embeddings", "uniter.pooler", "cls.predictions"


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

    @property
    def last_saw_images(self) -> bool:
        """Whether the run that saved it used images. A bare file counts as not having done so."""
        if self.unbuilt or not self.description.tasks:
            return self.sees_regions and self.description.region_rule is not None
        return any(task.needs_regions(task.head_settings) for task in self.tasks.values())

    @property
    def region_rule(self) -> RegionRule:
        return self.description.region_rule or RegionRule()

    def check_regions(self, features: np.ndarray) -> None:
        """features: (R, d), of one image."""
        check_region_count(len(features), "the image")
        if (width := features.shape[1]) != self.model.img_dim:
            raise InputError(
                f"its features are {width} wide, but the model takes {self.model.img_dim}. Use "
                "features of the kind that it was trained on."
            )

    def require_extractor(self, photograph: str) -> None:
        if self.description.extractor is None:
            raise InputError(
                f"{photograph} is a photograph, but {self.path} was trained on imported features, "
                "so it has no extractor. Import this image's features the same way, and pass its "
                ".npz file, or its key with --img_db."
            )

    def load_extractor(self, placement: Placement | None = None) -> Extractor:
        """Load the extractor that it was trained with, if that still gives the same features."""
        recorded = self.description.extractor or {}
        extractor = load_extractor(ExtractorSettings(**recorded), placement)
        if not same_extractor(recorded, now := extractor.settings.to_dict()):
            raise InputError(
                f"{self.path} was trained on features of {describe_extractor(recorded)}, but "
                f"photographs now give those of {describe_extractor(now)}. Name stored images, "
                "with --img_db, or extract and train anew."
            )
        return extractor

    def require(self, part: str, fix: str) -> None:
        if part in self.description.untrained:
            raise self._lacks(f"has no trained {part}", fix)

    def require_masks(self) -> None:
        fix = "Use a checkpoint that was trained with mlm or blind_mlm."
        self.require(WORD_HEAD, fix)
        if self.description.knows_masks is False:
            raise self._lacks("has never learnt to fill a mask", fix)

    def require_generation(self, prompt: str) -> None:
        """`prompt` is a task's `generates_from`. What a plugin's task teaches is not known."""
        able = " or ".join(
            n for n, task in registered().items() if task.traits.generates_from == prompt
        )
        fix = f"Use a checkpoint that was trained with {able}."
        self.require(WORD_HEAD, fix)
        may_generate = (
            task.traits.generates_from == prompt
            or (predicts_words(task) and not is_built_in(task.name))
            for task in self.tasks.values()
        )
        if self.description.tasks and not self.unbuilt and not any(may_generate):
            raise self._lacks(f"was not trained to generate from {prompt}", fix)

    def require_plain_network(self, reader: str) -> None:
        """Refuse a network whose modules were changed, as an export holds only weights."""
        changes = self.description.model_changes or []
        if changes and (any(isinstance(c, str) for c in changes) or _has_other_modules(self.model)):
            names = (change if isinstance(change, str) else change["task"] for change in changes)
            raise InputError(
                f"The network of {self.path} was changed by {', '.join(names)}, which {reader} "
                "cannot repeat. Share the checkpoint's folder together with the plugin."
            )

    def _lacks(self, what: str, fix: str) -> InputError:
        tasks = f" (its tasks: {', '.join(names)})" if (names := self.description.tasks) else ""
        return InputError(f"{self.path} {what}{tasks}. {fix}")

    def predicting_task(
        self, name: str | None = None, options: Mapping[str, Any] | None = None
    ) -> DownstreamTask:
        """`options` are settings that the checkpoint may lack, such as VQA's answers."""
        task = self._predicting_task(name)
        for option in (options or {}).keys() - set(task.traits.predicting_options):
            raise InputError(f"The task {task.name} takes no --{option}. Leave it out.")
        if options:
            task.use_options(options)
        return task

    def _zero_shot_task(self, name: str) -> DownstreamTask | None:
        """Build the task from a pretraining head, if it is one that can start from that."""
        task = task_with_settings(name, {}) if is_registered(name) else None
        if not isinstance(task, DownstreamTask) or not (
            part := task.traits.head_format.starts_from
        ):
            return None
        self.require(part, f"Fine-tune it with --task {name} first.")
        with torch.random.fork_rng(devices=[]):
            head = task.build_head(self.model.config)
        assert head is not None
        self.model.task_heads[name] = head.to(self.model.itm_output.weight.device).eval()
        cast(LoadReport, self.model.load_report).fresh_parts.append(f"{TASK_HEADS}.{name}")
        task.adapt_model(self.model)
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
    usable = replace(found, weights=reduce(without_head, unbuilt, found.weights))
    model = build_network(config, tasks, usable)
    report = cast(LoadReport, model.load_report)
    if report.concerns:
        raise InputError(
            f"{found.path} does not fit: {'; '.join(report.concerns)}. Check --model_config"
            + (" and the plugins." if changes_of(found) else ".")
        )
    model.task_heads.update({name: UnbuiltHead(problem) for name, problem in unbuilt.items()})
    untrained = sorted({*found.description.untrained, *report.fresh_parts})
    description = replace(
        found.description,
        config=model.config,
        untrained=untrained,
        model_changes=changes_of(found),
        trained_beside_adapters=None,
    )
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
    """Return the checkpoint's tasks that can be built, and why each of the others cannot."""
    tasks, unbuilt = {}, {}
    # A release before `tasks` was recorded shows them only by their heads.
    for name in dict.fromkeys([*found.description.tasks, *heads_in(found.weights)]):
        if not is_registered(name):
            unbuilt[name] = (
                f"{found.path} was trained with the task {name!r}, which a plugin defines. "
                + PASS_THE_PLUGIN
            )
            continue
        try:
            task = task_with_settings(name, found.description.tasks.get(name, {}))
            if not changes_of(found):  # which may have changed the head too
                _check_head(task, config, found.weights)
            tasks[name] = task
        except Exception as error:  # a plugin may have changed in any way since
            fix = "Pass the plugin as it was in training"
            if is_built_in(name):
                fix = "Check --model_config"
            unbuilt[name] = (
                f"The head of {name!r} in {found.path} does not fit that task as it is now "
                f"({error}). {fix}."
            )
    return tasks, unbuilt


def _has_other_modules(model: UniterForPretraining) -> bool:
    def outline(network: torch.nn.Module) -> dict[str, Any]:
        return {
            name: (
                type(module),
                list(module._parameters),
                "forward" in vars(module),
                len(module._forward_hooks),
                len(module._forward_pre_hooks),
            )
            for name, module in network.named_modules()
            if not name.startswith(TASK_HEADS)
        }

    with torch.device("meta"):
        return outline(model) != outline(UniterForPretraining(model.config))


def is_built_in(task: str) -> bool:
    return task_class(task).__module__.startswith("uniter.")


def _check_head(task: Task, config: UniterConfig, weights: State) -> None:
    with torch.random.fork_rng(devices=[]):
        head = task.build_head(config)
    prefix = f"{TASK_HEADS}.{task.name}."
    stored = {n.removeprefix(prefix): w.shape for n, w in weights.items() if n.startswith(prefix)}
    built = {} if head is None else {name: w.shape for name, w in head.state_dict().items()}
    if built != stored:
        raise ValueError(f"its weights differ in {min(dict(built.items() ^ stored.items()))}")


def config_for(checkpoint: Checkpoint, model_config: str) -> UniterConfig:
    """Fit a model config to a checkpoint. A named size takes the checkpoint's vocabulary."""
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
    if stored is None:
        return config
    if config.block_keys() and config.block_keys() != stored.block_keys():
        raise InputError(
            f"{checkpoint.path} has other layers than model_config {model_config}, which sets "
            f"{', '.join(config.block_keys())}. Leave out --model_config to take the checkpoint's."
        )
    return replace(config, norm_eps=stored.norm_eps, **stored.block_keys())


def check_same_tokenizer(
    data: Vocabulary, data_path: Path | str, other: Vocabulary | None, other_path: Path | str
) -> None:
    if other is not None and not data.matches(other):
        raise InputError(
            f"{data_path} and {other_path} have different tokenizers ({data.name}, vocabulary of "
            f"{data.size:,}, and {other.name}, {other.size:,}), so their ids mean different words. "
            "Run `uniter prepare-text` again with the matching --tokenizer."
        )
