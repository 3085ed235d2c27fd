"""Low-rank adapters (Hu et al. 2021) on the encoder's dense layers, through peft.

A checkpoint holds the frozen weights under UNITER's names, and the adapters beside them. Whatever
loads it, except a run that resumes, gets the two merged and so needs no peft.
"""

import re
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from uniter_model.errors import ModelError

_NAME = "uniter_lora"  # tells ours from adapters that a plugin adds
_DOWN, _UP = f".lora_A.{_NAME}.weight", f".lora_B.{_NAME}.weight"
_SCALE = 2  # lora_alpha divided by the rank


def add_adapters(model: nn.Module, rank: int, also_trained: Collection[str]) -> None:
    """Adapt the encoder's frozen dense layers, and freeze all but the parameters `also_trained`."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise ModelError("lora_rank needs peft. Install it with `pip install peft`.") from None
    trained = {model.get_parameter(name) for name in also_trained}
    encoder = model.get_submodule("uniter.encoder")
    dense = [
        name
        for name, module in encoder.named_modules()
        if isinstance(module, nn.Linear) and module.weight not in trained
    ]
    config = LoraConfig(
        r=rank, lora_alpha=_SCALE * rank, target_modules="|".join(map(re.escape, dense))
    )
    inject_adapter_in_model(config, encoder, _NAME)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_adapter(name) or parameter in trained)


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def with_plain_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """peft moves a layer into its `base_layer`; this gives its weights their own names back."""
    renamed = {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".base_layer.")
        renamed[f"{layer}.{kind}" if layer + _DOWN in weights else name] = tensor
    return renamed


def merge_adapters(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    merged = {name: w for name, w in with_plain_names(weights).items() if not is_adapter(name)}
    for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        update = weights[layer + _UP] @ weights[layer + _DOWN]
        merged[f"{layer}.weight"] = merged[f"{layer}.weight"] + _SCALE * update
    return merged
