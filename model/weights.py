"""Reading weights files, and loading them with a report of what fitted."""

import argparse
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from uniter_model.adapters import merge_adapters
from uniter_model.config import UniterConfig
from uniter_model.errors import ModelError

State = dict[str, Tensor]
WORD_EMBEDDINGS = "uniter.embeddings.word_embeddings.weight"
IMG_LINEAR = "uniter.img_embeddings.img_linear.weight"
TYPE_EMBEDDINGS = "uniter.embeddings.token_type_embeddings.weight"
IMG_DIM, IMG_LABEL_DIM = 2048, 1601
CLASSIFIER = "region_classifier.net.3.weight"
_ENCODER = ("uniter.embeddings.", "uniter.encoder.")
_PART = re.compile(r"uniter\.img_embeddings\.mask_embedding|(uniter|cls|task_heads)\.[^.]+|[^.]+")
_RENAMES = [
    (r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.", ""),
    (r"^bert\.", "uniter."),
    (r"^(?=(embeddings|img_embeddings|encoder|pooler)\.)", "uniter."),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
]
_BEFORE_THE_ENCODER = re.compile(
    r"(.*?\.)??(?:(?:uniter|bert|roberta|distilbert)\.)?embeddings\.word_embeddings\.weight"
)
_USUAL_KEYS = ("", "model", "state_dict", "model_state_dict", "module")
# Scripts save their arguments and scores beside the weights.
_NUMBER_TYPES = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
_SCALAR: Any = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *_NUMBER_TYPES,
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
_RESTATED = ("embeddings.position_ids", "cls.predictions.decoder.bias")  # by transformers


def part_of(name: str) -> str:
    """The part of the model that a weight belongs to, such as `uniter.pooler` or `itm_output`."""
    match = _PART.match(name)
    return match[0] if match else name


def without_parts(weights: State, parts: Collection[str]) -> State:
    return {name: tensor for name, tensor in weights.items() if part_of(name) not in parts}


def widths_of(weights: Mapping[str, Tensor]) -> tuple[int, int]:
    """The width of the features and the number of region classes."""
    return (
        weights[IMG_LINEAR].size(-1) if IMG_LINEAR in weights else IMG_DIM,
        weights[CLASSIFIER].size(0) if CLASSIFIER in weights else IMG_LABEL_DIM,
    )


def sized_for(config: UniterConfig, weights: Mapping[str, Tensor]) -> UniterConfig:
    """Raise the config's sizes to those of embeddings that a task has grown."""
    names = {"vocab_size": WORD_EMBEDDINGS, "type_vocab_size": TYPE_EMBEDDINGS}
    found = {key: len(weights[name]) for key, name in names.items() if name in weights}
    grown: dict[str, Any] = {key: n for key, n in found.items() if n > getattr(config, key)}
    return replace(config, **grown)


def read_weights(path: str | os.PathLike[str]) -> State:
    """A `.safetensors` or torch file under UNITER's names. No code in the file can run."""
    path = Path(path)
    if not path.is_file():
        raise ModelError(f"The checkpoint {path} does not exist. Check the path.")
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            with torch.serialization.safe_globals(_HARMLESS):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ModelError(
            f"The checkpoint {path} cannot be read ({type(error).__name__}): it is truncated, or "
            "holds more than tensors. Copy it again, or save a plain state_dict."
        ) from None
    if not isinstance(content, Mapping) or not (state := _unwrapped(content, path)):
        raise ModelError(f"{path} holds no model weights. Name a file like model_step_N.pt.")
    return with_uniter_names(state)


def _unwrapped(content: Mapping[Any, Any], path: Path) -> State:
    """Find the weights where a training loop has put them, under a key or a prefix."""
    state = {str(name): value for name, value in content.items() if torch.is_tensor(value)}
    prefixes = {match[1] or "" for match in map(_BEFORE_THE_ENCODER.fullmatch, state) if match}
    if prefixes:
        prefix = _only(prefixes, path)
        return {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    inner = {str(k): _unwrapped(v, path) for k, v in content.items() if isinstance(v, Mapping)}
    holders = {
        key for key, found in inner.items() if any(map(_BEFORE_THE_ENCODER.fullmatch, found))
    }
    return inner[_only(holders, path)] if holders else state


def _only(names: set[str], path: Path) -> str:
    """Choose the trained weights, where a copy such as their moving average is beside them."""
    usual = {name for name in names if name.strip(".") in _USUAL_KEYS} or names
    if len(usual) > 1:
        listed = " and ".join(map(repr, sorted(usual)))
        raise ModelError(f"{path} holds a model under each of {listed}. Save one by itself.")
    return min(usual)


def with_uniter_names(state: Mapping[str, Tensor]) -> State:
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, str(name))
        if torch.is_tensor(tensor) and not name.endswith(_RESTATED):
            renamed[name] = tensor
    return renamed


@dataclass
class LoadReport:
    """`fresh_parts` and `unused_parts` are harmless; `concerns` are not."""

    loaded: int
    fresh_parts: list[str]  # wholly absent from the file
    unused_parts: list[str]  # the file's heads that this model lacks
    concerns: list[str]

    def __str__(self) -> str:
        lines = [f"Loaded {self.loaded} tensors."]
        if self.fresh_parts:
            lines.append(f"Harmless: not in the file, so new: {', '.join(self.fresh_parts)}.")
        if self.unused_parts:
            lines.append(f"Harmless: other heads, left out: {', '.join(self.unused_parts)}.")
        return "\n".join(lines + [f"It fits only in part: {concern}." for concern in self.concerns])


def load_weights(model: nn.Module, state: Mapping[str, Tensor]) -> LoadReport:
    """Copy `state` into `model`. A missing encoder weight or a wrong shape is an error."""
    state, own = merge_adapters(with_uniter_names(state)), model.state_dict(keep_vars=True)
    shared = [name for name in own if name in state]
    covered = {id(own[name]) for name in shared}  # either name of a tie will do
    missing = [name for name, tensor in own.items() if id(tensor) not in covered]
    if absent := [name for name in missing if name.startswith(_ENCODER)]:
        raise ModelError(
            f"it lacks {len(absent)} of the encoder's weights, such as {absent[0]}. "
            "Name a UNITER or BERT checkpoint, and the model config that goes with it."
        )
    for name in shared:
        if state[name].shape != own[name].shape:
            raise ModelError(
                f"its {name} is {tuple(state[name].shape)}, where the model needs "
                f"{tuple(own[name].shape)}. Use the model config and data that go with it."
            )
        if not state[name].isfinite().all():
            raise ModelError(f"its {name} is not finite. Use an earlier checkpoint.")
    with torch.no_grad():
        for name in reversed(shared):  # of a tie, the encoder's copy is written last
            own[name].copy_(state[name])

    found_parts = {part_of(name) for name in shared}
    unused = [name for name in state if name not in own]
    partly = [name for name in missing if part_of(name) in found_parts]
    surplus = [name for name in unused if part_of(name) in found_parts]
    concerns = [
        f"{len(names)} weights, such as {names[0]}, {problem}"
        for names, problem in (
            (partly, "are missing from a part that was otherwise loaded"),
            (surplus, "have no place in this model; the model config may be the wrong one"),
        )
        if names
    ]
    return LoadReport(
        len(shared),
        sorted({part_of(name) for name in missing} - found_parts),
        sorted({part_of(name) for name in unused} - found_parts),
        concerns,
    )


def load_state(model: nn.Module, state: Mapping[str, Tensor], allow_partial: bool) -> LoadReport:
    """Load the weights for `from_pretrained`, and refuse a partial fit unless it is allowed."""
    try:
        report = load_weights(model, state)
    except ModelError as error:
        raise ModelError(f"The state_dict does not fit: {error}") from None
    if report.concerns and not allow_partial:
        raise ModelError(
            f"The state_dict fits only in part: {'; '.join(report.concerns)}. Use its own config, "
            "or pass allow_partial=True."
        )
    return report


def standalone_weights(model: nn.Module) -> State:
    """The weights on the CPU, with both names of a tie in storage of their own."""
    return {
        name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()
    }
