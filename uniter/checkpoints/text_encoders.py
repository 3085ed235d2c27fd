"""Hugging Face's text encoders in UNITER's terms: their sizes, weight names and tables."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from uniter_data import InputError
from uniter_model import ModelError, UniterConfig
from uniter_model.weights import TYPE_EMBEDDINGS, State, with_uniter_names

_POSITIONS = "uniter.embeddings.position_embeddings.weight"
_ROBERTA_NAMES = {
    r"^roberta\.": "uniter.",
    r"^lm_head\.dense": "cls.predictions.transform.dense",
    r"^lm_head\.layer_norm": "cls.predictions.transform.LayerNorm",
    r"^lm_head": "cls.predictions",
}
_DISTILBERT_NAMES = {
    r"^(distilbert\.)?transformer": "uniter.encoder",
    r"^distilbert\.": "uniter.",
    r"\.q_lin": ".self.query",
    r"\.k_lin": ".self.key",
    r"\.v_lin": ".self.value",
    r"\.out_lin": ".output.dense",
    r"\.sa_layer_norm": ".attention.output.LayerNorm",
    r"\.ffn\.lin1": ".intermediate.dense",
    r"\.ffn\.lin2": ".output.dense",
    r"\.output_layer_norm": ".output.LayerNorm",
    r"^vocab_transform": "cls.predictions.transform.dense",
    r"^vocab_layer_norm": "cls.predictions.transform.LayerNorm",
    r"^vocab_projector\.bias": "cls.predictions.bias",
    r"^vocab_projector": "cls.predictions.decoder",
}
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}
_NAMES = {
    "bert": {},
    "roberta": _ROBERTA_NAMES,
    "xlm-roberta": _ROBERTA_NAMES,
    "distilbert": _DISTILBERT_NAMES,
}


def is_text_encoder(values: Mapping[str, Any]) -> bool:
    """Whether a config.json is Hugging Face's, and not ours or UNITER's."""
    return values.get("model_type", "uniter") != "uniter" and "format_version" not in values


def encoder_config(values: Mapping[str, Any], name: str) -> UniterConfig:
    if str(values["model_type"]) not in _NAMES:
        raise InputError(
            f"{name} is a {values['model_type']} model. Name a BERT, RoBERTa, XLM-R, DistilBERT "
            "or UNITER checkpoint."
        )
    sizes = {_DISTILBERT_KEYS.get(key, key): value for key, value in values.items()}
    try:
        sizes["type_vocab_size"] = max(2, sizes.get("type_vocab_size", 2))
        positions = sizes.get("max_position_embeddings", 512)
        sizes["max_position_embeddings"] = positions - _first_position(values)
        return UniterConfig.from_dict(sizes | {"norm_eps": values.get("layer_norm_eps", 1e-12)})
    except (ModelError, TypeError) as error:
        raise InputError(f"The config of {name} does not suit ({error}). Name another.") from None


def encoder_weights(values: Mapping[str, Any], weights: State) -> State:
    """Regions take type 1. Where the source has no such type, it starts as the text's."""
    for pattern, replacement in _NAMES[values["model_type"]].items():
        weights = {re.sub(pattern, replacement, name): w for name, w in weights.items()}
    weights = with_uniter_names(weights)
    if values["model_type"] != "bert" and _POSITIONS in weights:
        weights[_POSITIONS] = weights[_POSITIONS][_first_position(values) :]
        types = weights.get(TYPE_EMBEDDINGS, torch.zeros_like(weights[_POSITIONS][:1]))
        weights[TYPE_EMBEDDINGS] = types.repeat(2, 1) if len(types) == 1 else types
    return weights


def _first_position(values: Mapping[str, Any]) -> int:
    """RoBERTa counts positions from after its padding token's id."""
    return values.get("pad_token_id", 1) + 1 if "roberta" in values["model_type"] else 0
