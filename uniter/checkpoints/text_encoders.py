"""Hugging Face's text encoders in UNITER's terms: their sizes, weight names and tables."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from uniter_data import InputError
from uniter_model import UniterConfig
from uniter_model.weights import TYPE_EMBEDDINGS, WORD_EMBEDDINGS, State, with_uniter_names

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
_MODERNBERT_NAMES = {
    r"^(model\.)?embeddings\.tok_embeddings": "uniter.embeddings.word_embeddings",
    r"^(model\.)?embeddings\.norm": "uniter.embeddings.LayerNorm",
    r"^(model\.)?layers": "uniter.encoder.layer",
    r"^(model\.)?final_norm": "uniter.encoder.final_norm",
    r"\.attn_norm": ".attention.norm",
    r"\.attn\.Wo": ".attention.output.dense",
    r"\.mlp_norm": ".intermediate.norm",
    r"\.mlp\.Wo": ".output.dense",
    r"^head\.dense": "cls.predictions.transform.dense",
    r"^head\.norm": "cls.predictions.transform.LayerNorm",
    r"^decoder\.bias": "cls.predictions.bias",
    r"^decoder": "cls.predictions.decoder",
}
_MODERNBERT_JOINED = {
    "attn.Wqkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "mlp.Wi": ["intermediate.dense", "intermediate.gate"],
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
    "modernbert": _MODERNBERT_NAMES,
}


def is_text_encoder(values: Mapping[str, Any]) -> bool:
    """Whether a config.json is Hugging Face's, and not ours or UNITER's."""
    return values.get("model_type", "uniter") != "uniter" and "format_version" not in values


def encoder_config(values: Mapping[str, Any], name: str) -> UniterConfig:
    if str(values["model_type"]) not in _NAMES:
        raise InputError(
            f"{name} is a {values['model_type']} model. Name a BERT, RoBERTa, XLM-R, DistilBERT, "
            "ModernBERT or UNITER checkpoint."
        )
    sizes = {_DISTILBERT_KEYS.get(key, key): value for key, value in values.items()}
    try:
        sizes["type_vocab_size"] = max(2, sizes.get("type_vocab_size", 2))
        positions = sizes.get("max_position_embeddings", 512)
        sizes["max_position_embeddings"] = positions - _first_position(values)
        sizes["norm_eps"] = values.get("layer_norm_eps", 1e-12)
        if values["model_type"] == "modernbert":
            sizes |= _modernbert_keys(values)
        return UniterConfig.from_dict(sizes)
    except (ValueError, TypeError) as error:
        raise InputError(f"The config of {name} does not suit ({error}). Name another.") from None


def encoder_weights(values: Mapping[str, Any], weights: State) -> State:
    """Regions take type 1. Where the source has no such type, it starts as the text's."""
    for pattern, replacement in _NAMES[values["model_type"]].items():
        weights = {re.sub(pattern, replacement, name): w for name, w in weights.items()}
    weights = with_uniter_names(weights)
    if values["model_type"] == "modernbert":
        return _split_and_completed(weights)
    if values["model_type"] != "bert" and _POSITIONS in weights:
        weights[_POSITIONS] = weights[_POSITIONS][_first_position(values) :]
        types = weights.get(TYPE_EMBEDDINGS, torch.zeros_like(weights[_POSITIONS][:1]))
        weights[TYPE_EMBEDDINGS] = types.repeat(2, 1) if len(types) == 1 else types
    return weights


def _modernbert_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """transformers settles the defaults, and the two spellings of the rotary keys."""
    from transformers import ModernBertConfig

    config: Any = ModernBertConfig.from_dict(dict(values))
    is_global = [kind == "full_attention" for kind in config.layer_types]
    every = [*is_global[1:], True].index(True) + 1
    rotary = config.rope_parameters
    if is_global != [number % every == 0 for number in range(len(is_global))]:
        raise ValueError("its layers with global attention are not evenly spaced")
    if any(kind.get("rope_type", "default") != "default" for kind in rotary.values()):
        raise ValueError("its rotary positions are scaled")
    if config.classifier_activation != "gelu" or not config.tie_word_embeddings:
        raise ValueError("its word head is not tied, or has no gelu")
    return {
        "hidden_act": config.hidden_activation,
        "norm_eps": config.norm_eps,
        "pre_norm": True,
        "gated_feed_forward": True,
        "rotary_base": rotary["full_attention"]["rope_theta"],
        "window_rotary_base": rotary["sliding_attention"]["rope_theta"],
        "attention_window": config.local_attention,
        "global_attention_every": every,
    }


def _split_and_completed(weights: State) -> State:
    """ModernBERT joins matrices that we keep apart. The biases and types that it lacks are zero."""
    for joined, parts in _MODERNBERT_JOINED.items():
        for name in [name for name in weights if f".{joined}." in name]:
            names = (name.replace(joined, part) for part in parts)
            weights.update(zip(names, weights.pop(name).chunk(len(parts))))
    for name, weight in list(weights.items()):
        if name == WORD_EMBEDDINGS:
            weights[TYPE_EMBEDDINGS] = weight.new_zeros(2, weight.size(1))
        elif name == "cls.predictions.transform.dense.weight":
            weights.setdefault(
                "cls.predictions.bias", weight.new_zeros(len(weights[WORD_EMBEDDINGS]))
            )
        if name.endswith(".weight") and not name.endswith(("embeddings.weight", "decoder.weight")):
            weights.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    return weights


def _first_position(values: Mapping[str, Any]) -> int:
    """RoBERTa counts positions from after its padding token's id."""
    return values.get("pad_token_id", 1) + 1 if "roberta" in values["model_type"] else 0
