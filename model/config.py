"""The model's size, in BERT's JSON format."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from uniter_model.errors import ModelError

NORM_EPS = 1e-12
_REQUIRED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


@dataclass(frozen=True)
class UniterConfig:
    vocab_size: int = 28996
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    # Not BERT's layer_norm_eps, which UNITER passes over in a config file, and so must we.
    norm_eps: float = NORM_EPS

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and value > 0):
                raise ModelError(f"{field.name} must be a positive whole number, not {value!r}")
            if field.type is float and not (type(value) in (int, float) and 0 <= value < 1):
                raise ModelError(f"{field.name} must be a number from 0 to below 1, not {value!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ModelError("hidden_size must be a multiple of num_attention_heads")
        if self.hidden_act != "gelu":
            raise ModelError(f"hidden_act must be 'gelu', not {self.hidden_act!r}")
        if self.type_vocab_size < 2:
            raise ModelError("type_vocab_size must be at least 2, as regions take type 1")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Keys that other libraries keep in the same file are passed over."""
        if missing := [key for key in _REQUIRED if key not in values]:
            raise ModelError(f"it lacks {', '.join(missing)}")
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})

    @classmethod
    def from_json_file(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise ModelError(
                f"{path} is not a usable model config: {error}. Check the path and its content."
            ) from None

    def to_dict(self) -> dict[str, Any]:
        """With only the keys that UNITER has, for a model that it could have built."""
        return {k: v for k, v in asdict(self).items() if (k, v) != ("norm_eps", NORM_EPS)}
