"""Reading weights files, and loading them with a report of what fitted."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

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
    (r"^(module\.|_orig_mod\.)+", ""),
    (r"^bert\.", "uniter."),
    (r"^(?=(embeddings|img_embeddings|encoder|pooler)\.)", "uniter."),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
]
_RESTATED = ("embeddings.position_ids", "cls.predictions.decoder.bias")  # by transformers


def part_of(name: str) -> str:
    """The part of the model that a weight belongs to, such as `uniter.pooler` or `itm_output`."""
    match = _PART.match(name)
    return match[0] if match else name


def widths_of(weights: Mapping[str, Tensor]) -> tuple[int, int]:
    """The width of the features and the number of region classes."""
    return (
        weights[IMG_LINEAR].size(-1) if IMG_LINEAR in weights else IMG_DIM,
        weights[CLASSIFIER].size(0) if CLASSIFIER in weights else IMG_LABEL_DIM,
    )


def sized_for(config: UniterConfig, weights: Mapping[str, Tensor]) -> UniterConfig:
    """A config file has the sizes from before a task grew an embedding."""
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
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ModelError(
            f"The checkpoint {path} cannot be read ({type(error).__name__}): it is truncated, or "
            "holds more than tensors. Copy it again, or save a plain state_dict."
        ) from None
    if not isinstance(content, Mapping) or not any(map(torch.is_tensor, content.values())):
        raise ModelError(f"{path} holds no model weights. Name a file like model_step_N.pt.")
    return with_uniter_names(content)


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
        return "\n".join(lines + [f"Check this: {concern}." for concern in self.concerns])


def load_weights(model: nn.Module, state: Mapping[str, Tensor]) -> LoadReport:
    """Copy `state` into `model`. A missing encoder weight or a wrong shape is an error."""
    state, own = with_uniter_names(state), model.state_dict(keep_vars=True)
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


def load_state(model: nn.Module, state: Mapping[str, Tensor]) -> LoadReport:
    """`load_weights` for a `from_pretrained`, whose caller is warned of any concern."""
    try:
        report = load_weights(model, state)
    except ModelError as error:
        raise ModelError(f"The state_dict does not fit: {error}") from None
    if report.concerns:
        warnings.warn(str(report), stacklevel=3)
    return report


def standalone_weights(model: nn.Module) -> State:
    """The weights on the CPU, with both names of a tie in storage of their own."""
    return {
        name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()
    }
