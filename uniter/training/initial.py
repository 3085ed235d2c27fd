"""The model that a run starts from."""

from dataclasses import replace

import torch

from uniter.checkpoints.folder import Description
from uniter.checkpoints.locate import Checkpoint
from uniter.checkpoints.restore import check_same_tokenizer, config_for, load_into, widths_of
from uniter.config.files import SIZES, read_model_config
from uniter.config.schema import TrainingConfig
from uniter.training.data import RunData
from uniter_data import InputError
from uniter_data.randomness import derive_seed
from uniter_model import UniterForPretraining
from uniter_model.local_init import attend_to_neighbours
from uniter_model.weights import IMG_LINEAR, part_of


def build_model(
    config: TrainingConfig, data: RunData, start: Checkpoint | None
) -> tuple[UniterForPretraining, Description]:
    """Sized for the data, with the weights of `start` wherever it has trained ones."""
    if start is not None:
        model_config = config_for(start, config.model_config)
        data_path = data.txt_dbs[0].db_dir if data.txt_dbs else "The training data"
        check_same_tokenizer(data.vocabulary, data_path, start.description.vocabulary, start.path)
    else:
        model_config = read_model_config(config.model_config)
        if config.model_config.lower() in SIZES:
            model_config = replace(model_config, vocab_size=data.vocabulary.size)
    model_config = replace(
        model_config,
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=config.dropout,
    )
    weights = start.trained_weights if start else {}
    img_dim, img_label_dim = widths_of(weights)
    if start and IMG_LINEAR in weights and data.img_dim not in (None, img_dim):
        raise InputError(
            f"{data.img_dbs[0].img_dir} has features {data.img_dim} wide, but {start.path} takes "
            f"{img_dim}. Use features of the checkpoint's kind, or start from BERT."
        )

    torch.manual_seed(derive_seed(config.seed, "weights"))
    model = UniterForPretraining(
        model_config, data.img_dim or img_dim, data.img_label_dim or img_label_dim
    )
    for name, task in data.tasks.items():
        if (head := task.build_head(model_config)) is not None:
            model.task_heads[name] = head.apply(model.init_weights)
            if task.head_in_bert:
                renamed = task.head_in_bert, f"task_heads.{name}"
                weights = {key.replace(*renamed): value for key, value in weights.items()}
    if start is not None:
        model.load_report = load_into(model, start, weights)
    elif config.local_init:
        attend_to_neighbours(model.uniter)
    if config.pool_unseen_tokens:
        datasets = [pair.dataset for pair in data.train if "cls" in pair.task.heads]
        seen = sorted({id_ for dataset in datasets for id_ in dataset.seen_tokens()})
        model.word_head.pool_unseen(torch.tensor(seen, dtype=torch.long))
    model.uniter.encoder.recomputes = config.activation_checkpointing
    if config.compile:
        model.uniter.encoder.compile_layers(
            None if config.static_shapes else config.train_batch_size
        )
    return model, _describe(model, data, start)


def _describe(model: UniterForPretraining, data: RunData, start: Checkpoint | None) -> Description:
    parts = {part_of(name) for name in model.state_dict()}
    fresh = set(model.load_report.fresh_parts) if model.load_report else parts
    moved = {id(parameter) for pair in data.train for parameter in pair.task.parameters(model)}
    trained = {part_of(name) for name, p in model.named_parameters() if id(p) in moved}
    description = Description(model.config, data.vocabulary, untrained=sorted(fresh - trained))
    if data.img_dbs:
        description.region_rule = data.img_dbs[0].rule
        description.extractor = data.img_dbs[0].meta.get("extractor")
    elif start is not None:
        description.region_rule = start.description.region_rule
        description.extractor = start.description.extractor
    return description
