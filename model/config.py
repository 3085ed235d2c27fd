"""The model's size, in BERT's JSON format."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from uniter_model.errors import ModelError

NORM_EPS = 1e-12
MAX_LAYERS, MAX_PARAMETERS = 1_000, 20_000_000_000
_REQUIRED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_NEEDS = (
    ("global_attention_every", "attention_window"),
    ("window_rotary_base", "attention_window"),
    ("window_rotary_base", "rotary_base"),
)
_BLOCK_KEYS = (
    "pre_norm",
    "gated_feed_forward",
    "rotary_base",
    "attention_window",
    "global_attention_every",
    "window_rotary_base",
)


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
    pre_norm: bool = False  # LayerNorm before each block and at the end, not after each sum
    gated_feed_forward: bool = False
    rotary_base: float | None = None  # rotary positions, in place of a learnt table
    attention_window: int | None = None  # a word sees half as many words on either side
    global_attention_every: int | None = None  # layers 0, n, 2n and so on have no window
    window_rotary_base: float | None = None  # in layers with a window; by default, rotary_base

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.type is bool and type(value) is not bool:
                raise ModelError(f"{field.name} must be true or false, not {value!r}")
            if field.type == float | None and not (type(value) in (int, float) and value > 1):
                raise ModelError(f"{field.name} must be a number above 1, not {value!r}")
            if field.type in (int, int | None) and not (type(value) is int and value > 0):
                raise ModelError(f"{field.name} must be a positive whole number, not {value!r}")
            if field.type is float and not (type(value) in (int, float) and 0 <= value < 1):
                raise ModelError(f"{field.name} must be a number from 0 to below 1, not {value!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ModelError("hidden_size must be a multiple of num_attention_heads")
        if self.rotary_base and self.hidden_size // self.num_attention_heads % 2:
            raise ModelError("rotary_base needs heads of an even width")
        for name, needed in _NEEDS:
            if getattr(self, name) and not getattr(self, needed):
                raise ModelError(f"{name} has no effect without {needed}")
        if self.hidden_act != "gelu":
            raise ModelError(f"hidden_act must be 'gelu', not {self.hidden_act!r}")
        if self.type_vocab_size < 2:
            raise ModelError("type_vocab_size must be at least 2, as regions take type 1")
        if self.num_hidden_layers > MAX_LAYERS:
            raise ModelError(f"num_hidden_layers is over the limit of {MAX_LAYERS:,}")
        if (size := self._matrix_parameters()) > MAX_PARAMETERS:
            raise ModelError(f"its {size:,} parameters are over the limit of {MAX_PARAMETERS:,}")

    def window_of(self, layer_number: int) -> int | None:
        every = self.global_attention_every
        return None if every and layer_number % every == 0 else self.attention_window

    def rotary_base_of(self, layer_number: int) -> float | None:
        has_own = self.window_of(layer_number) and self.window_rotary_base
        return self.window_rotary_base if has_own else self.rotary_base

    def block_keys(self) -> dict[str, Any]:
        """The keys that make its layers differ from BERT's."""
        return {key: value for key in _BLOCK_KEYS if (value := getattr(self, key))}

    def _matrix_parameters(self) -> int:
        embedded = self.vocab_size + self.max_position_embeddings + self.type_vocab_size
        per_layer = 4 * self.hidden_size + 2 * self.intermediate_size
        return self.hidden_size * (embedded + self.num_hidden_layers * per_layer)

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
        """A key that UNITER lacks is left out while it has its default."""
        values = {key: value for key, value in asdict(self).items() if key not in _BLOCK_KEYS}
        if self.norm_eps == NORM_EPS:
            del values["norm_eps"]
        return values | self.block_keys()
