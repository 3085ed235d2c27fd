"""The model that a run starts from."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from uniter.checkpoints.builder import build, without_head
from uniter.checkpoints.folder import Description
from uniter.checkpoints.locate import Checkpoint
from uniter.checkpoints.restore import check_same_tokenizer, config_for, load_into
from uniter.config.files import SIZES, read_model_config
from uniter.config.schema import TrainingConfig
from uniter.execution.limits import ModelLimits, evenly_spaced
from uniter.training.data import RunData
from uniter_data import InputError
from uniter_data.randomness import derive_seed
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.backbone import VCR_TYPES
from uniter_model.local_init import attend_to_neighbours
from uniter_model.weights import IMG_LINEAR, State, part_of, widths_of
from uniter_model.word_init import start_words_from_counts

_COUNTED_CAPTIONS = 100_000


def model_config_of(config: TrainingConfig, start: Checkpoint | None) -> UniterConfig:
    """Without `model_config`, the checkpoint's own."""
    if start is None:
        return read_model_config(config.model_config)
    if config.model_config:
        return config_for(start, config.model_config)
    if start.description.config is None:
        raise InputError(f"{start.path} does not hold the model's size. Pass --model_config too.")
    return start.description.config


def build_model(
    config: TrainingConfig, data: RunData, start: Checkpoint | None
) -> tuple[UniterForPretraining, Description]:
    """Sized for the data, with the weights of `start` wherever it has trained ones."""
    model_config = replace(
        model_config_of(config, start),
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=config.dropout,
    )
    if start is None and config.model_config.lower() in SIZES:
        model_config = replace(model_config, vocab_size=data.vocabulary.size)
    weights = _usable_weights(data, start) if start else {}

    torch.manual_seed(derive_seed(config.seed, "weights"))
    model, weights = build(model_config, data.tasks, weights, data.img_dim, data.img_label_dim)
    if start is not None:
        model.load_report = load_into(model, start, weights)
    if start is None and config.local_init:
        attend_to_neighbours(model.uniter)
    if start is None and config.word_init:
        start_words_from_counts(model.uniter, model.word_head, _training_text(data, model))
    for txt_db in data.txt_dbs:
        if txt_db.extra_words:
            model.grow_embeddings(txt_db.vocabulary.size + txt_db.extra_words, VCR_TYPES)
    for task in data.tasks.values():
        task.adapt_model(model)
    _freeze(model, config.freeze, data)
    if config.pool_unseen_tokens:
        datasets = [pair.dataset for pair in data.train if pair.task.predicts_words]
        seen = sorted({id_ for dataset in datasets for id_ in dataset.seen_tokens()})
        model.word_head.pool_unseen(torch.tensor(seen, dtype=torch.long))
    model.uniter.encoder.recomputes = config.activation_checkpointing
    if config.compile:
        budget = max(pair.tokens_in(config.train_batch_size) for pair in data.train)
        model.uniter.encoder.compile_layers(None if config.static_shapes else budget)
    return model, _describe(model, data, start)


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
        if not task.fits_head(start.description.tasks.get(name, {})):
            weights = without_head(weights, name)
    return weights


def _training_text(data: RunData, model: UniterForPretraining) -> torch.Tensor:
    """(N,): the ids of evenly spread captions. Validation's have no part in it."""
    opened = [s.txt_db for s in data.sources if s.training and "txt_db" in vars(s)]
    txt_dbs = list({txt_db.db_dir: txt_db for txt_db in opened}.values())
    if not (total := sum(map(len, txt_dbs))) or any(db.extra_words for db in txt_dbs):
        raise InputError("word_init counts words in databases of captions. Leave it out here.")
    ids: list[int] = []
    for txt_db in txt_dbs:
        ModelLimits.of(model).check_text_db(txt_db)
        for index in evenly_spaced(len(txt_db), 1 + _COUNTED_CAPTIONS * len(txt_db) // total):
            ids += [txt_db.cls_, *txt_db.tokens(int(index)), txt_db.sep]
    # A stray id is for the batch that holds it to report, with its caption's name.
    return torch.tensor(ids).clamp(0, model.config.vocab_size - 1)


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
    for pair in data.train:
        if not any(parameter.requires_grad for parameter in pair.task.parameters(model)):
            raise InputError(f"freeze leaves {pair.name} nothing to train. Freeze less.")


def _describe(model: UniterForPretraining, data: RunData, start: Checkpoint | None) -> Description:
    parts = {part_of(name) for name in model.state_dict()}
    fresh = set(model.load_report.fresh_parts) if model.load_report else parts
    moved = {id(parameter) for pair in data.train for parameter in pair.task.parameters(model)}
    trained = {part_of(name) for name, p in model.named_parameters() if id(p) in moved}
    description = Description(model.config, data.vocabulary, untrained=sorted(fresh - trained))
    description.tasks = {p.task.name: dict(p.task.head_settings) for p in data.train}
    description.tasks |= {name: dict(data.tasks[name].head_settings) for name in model.task_heads}
    if data.img_dbs:
        description.region_rule = min(data.img_dbs, key=lambda db: db.is_annotated).rule
        description.extractor = data.img_dbs[0].meta.get("extractor")
    elif start is not None:
        description.region_rule = start.description.region_rule
        description.extractor = start.description.extractor
    return description
