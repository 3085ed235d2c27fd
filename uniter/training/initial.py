"""The model that a run starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from uniter.checkpoints.builder import build_network, changes_of, make_new_changes
from uniter.checkpoints.folder import Description
from uniter.checkpoints.head_names import without_head
from uniter.checkpoints.locate import Checkpoint
from uniter.checkpoints.restore import (
    POOLER,
    REGION_LAYERS,
    WORD_HEAD,
    check_same_tokenizer,
    config_for,
)
from uniter.config.files import SIZES, read_model_config
from uniter.config.schema import TrainingConfig
from uniter.tasks import Task
from uniter.tasks.base import predicts_words, trained_parameters
from uniter.training.counted_starts import init_regions, init_words
from uniter.training.data import RunData
from uniter_data import InputError
from uniter_data.fit import same_extractor
from uniter_data.randomness import derive_seed
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.adapters import add_adapters, is_adapter
from uniter_model.backbone import VCR_TYPES
from uniter_model.layer_wrappers import compile_layers, recompute_layers
from uniter_model.local_init import attend_to_neighbours
from uniter_model.pretraining import HEADS, TASK_HEADS
from uniter_model.weights import IMG_LINEAR, State, part_of, widths_of


def model_config_of(config: TrainingConfig, start: Checkpoint | None) -> UniterConfig:
    """The checkpoint's own size, unless the user has given one."""
    if start is None:
        return read_model_config(config.model_config)
    if config.model_config and not (config.given.size_is_a_recipes and start.description.config):
        return config_for(start, config.model_config)
    if start.description.config is None:
        raise InputError(f"{start.path} does not hold the model's size. Pass --model_config too.")
    return start.description.config


def build_model(
    config: TrainingConfig, data: RunData, start: Checkpoint | None, resumes: bool = False
) -> tuple[UniterForPretraining, Description]:
    """Build a run's model for its data, with the weights of `start` wherever those are trained."""
    model_config = replace(
        model_config_of(config, start),
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=config.dropout,
    )
    if start is None and config.model_config.lower() in SIZES:
        model_config = replace(model_config, vocab_size=data.vocabulary.size)
    adapters: State = {}
    if start is not None:
        weights = _usable_weights(data, start)
        if resumes:  # any other start merges them into its weights
            adapters = {name: weights.pop(name) for name in list(weights) if is_adapter(name)}
        start = replace(start, weights=weights)

    torch.manual_seed(derive_seed(config.seed, "weights"))
    model = build_network(model_config, data.tasks, start, data.img_dim, data.img_label_dim)
    if start is None and config.local_init:
        attend_to_neighbours(model.uniter)
    if start is None and config.word_init:
        init_words(model, data)
    if start is None and config.region_init:
        init_regions(model, data)
    for txt_db in data.txt_dbs:
        if txt_db.extra_words:
            model.grow_embeddings(txt_db.vocabulary.size + txt_db.extra_words, VCR_TYPES)
    unchanged = set(model.parameters())
    made = changes_of(start) if start else []
    changes = make_new_changes(model, config.model_changes, data.tasks, made)
    description = _describe(model, data, start)
    description.model_changes = changes
    if config.lora_rank:
        trained = start.description.trained_beside_adapters if start and resumes else None
        trained = _heads_and_new_weights(model, unchanged) if trained is None else trained
        add_adapters(model, config.lora_rank, also_trained=trained)
        model.load_state_dict(adapters, strict=False)
        description.trained_beside_adapters = trained
    _freeze(model, config.freeze, data)
    if config.pool_unseen_tokens:
        datasets = [each.dataset for each in data.train if predicts_words(each.task)]
        seen = sorted({id_ for dataset in datasets for id_ in dataset.seen_tokens()})
        model.word_head.pool_unseen(torch.tensor(seen, dtype=torch.long))
    if config.compile:
        compile_layers(model.uniter.encoder.layer)
    if config.activation_checkpointing:
        recompute_layers(model.uniter.encoder.layer)
    return model, description


def _heads_and_new_weights(model: UniterForPretraining, unchanged: set[nn.Parameter]) -> list[str]:
    """What trains beside adapters. Weights that the checkpoint lacks must not stay random."""
    heads = tuple(f"{name}." for name in (*HEADS, TASK_HEADS) if name != POOLER)
    fresh = model.load_report.fresh_parts if model.load_report else []
    return [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
        and (name.startswith(heads) or part_of(name) in fresh or parameter not in unchanged)
    ]


def _usable_weights(data: RunData, start: Checkpoint) -> State:
    data_path = data.txt_dbs[0].db_dir if data.txt_dbs else "The training data"
    check_same_tokenizer(data.vocabulary, data_path, start.description.vocabulary, start.path)
    weights = start.trained_weights
    if IMG_LINEAR in weights and data.img_dim not in (None, img_dim := widths_of(weights)[0]):
        raise InputError(
            f"{data.img_dbs[0].img_dir} has features {data.img_dim} wide, but {start.path} takes "
            f"{img_dim}. Use features of the checkpoint's kind, or start from BERT."
        )
    for name, task in data.tasks.items():
        if not _head_fits(task, start.description.tasks.get(name, {})):
            weights = without_head(weights, name)
    return weights


def _head_fits(task: Task, stored: Mapping[str, Any]) -> bool:
    """A setting of None is not known, as the answers of a bare file are not."""
    if (keys := task.traits.head_keys) is None:
        return stored == task.head_settings
    values = ((stored.get(key), task.head_settings[key]) for key in keys)
    return all(old is None or new is None or old == new for old, new in values)


def _freeze(model: UniterForPretraining, patterns: Sequence[str], data: RunData) -> None:
    """A pattern names whole parts of a name, anywhere in it: `embeddings`, `layer.[0-5]`."""
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matched = [p for name, p in named if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
        if not matched:
            raise InputError(
                f"freeze: no parameter matches {pattern!r}. Names look like "
                "uniter.embeddings.word_embeddings.weight and "
                "uniter.encoder.layer.0.output.dense.bias."
            )
        for parameter in matched:
            parameter.requires_grad_(False)
    for task_dataset in data.train:
        if not any(
            parameter.requires_grad for parameter in trained_parameters(task_dataset.task, model)
        ):
            raise InputError(f"freeze leaves {task_dataset.name} nothing to train. Freeze less.")


def _describe(model: UniterForPretraining, data: RunData, start: Checkpoint | None) -> Description:
    parts = {part_of(name) for name in model.state_dict()}
    fresh = set(model.load_report.fresh_parts) if model.load_report else parts
    moved = {
        id(parameter) for each in data.train for parameter in trained_parameters(each.task, model)
    }
    trained = {part_of(name) for name, p in model.named_parameters() if id(p) in moved}
    description = Description(model.config, data.vocabulary, untrained=sorted(fresh - trained))
    description.tasks = {p.task.name: dict(p.task.head_settings) for p in data.train}
    description.tasks |= {name: dict(data.tasks[name].head_settings) for name in model.task_heads}
    earlier = start.description if start else Description()
    named = [db.meta["extractor"] for db in data.img_dbs_of(True) if "extractor" in db.meta]
    if data.img_dbs:
        description.region_rule = min(data.img_dbs, key=lambda db: db.is_annotated).rule
        description.extractor = data.img_dbs[0].meta.get("extractor")
    else:
        description.region_rule, description.extractor = earlier.region_rule, earlier.extractor
    for extractor in named + (earlier.extractors if REGION_LAYERS not in fresh else []):
        if not any(same_extractor(extractor, known) for known in description.extractors):
            description.other_extractors.append(extractor)
    word_tasks = (each.task for each in data.train if predicts_words(each.task))
    # A prompt teaches the word head its labels, and no other word.
    word_tasks = (task for task in word_tasks if "prompt" not in task.head_settings)
    description.knows_masks = any(task.traits.generates_from is None for task in word_tasks) or (
        WORD_HEAD not in fresh and earlier.knows_masks is not False
    )
    return description
