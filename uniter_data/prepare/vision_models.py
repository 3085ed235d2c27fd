"""Loading a Hugging Face image model, and finding how it wants its pixels."""

import hashlib
import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uniter_data.errors import InputError, first_line

_SIGNS_OF_A_DETECTOR = ("num_queries", "num_detection_tokens", "decoder_layers")
_UNUSED_WEIGHTS = re.compile(r"(^|\.)(pooler|head|mask_token|num_batches_tracked)(\.|$)")
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_COLOURS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (40, 130, 220))
_is_close = partial(np.allclose, rtol=1e-3, atol=1e-3)


def load_vision_model(name: str) -> Any:
    """Load DETR as a detector, and any other model as a backbone."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "detr":
            return _load_detr(name, config)
        if any(hasattr(config, key) for key in _SIGNS_OF_A_DETECTOR):
            raise InputError(
                f"{name} answers with queries, which are no grid, and of such models only DETR's "
                "are understood. Choose another --extractor, or import its features as files."
            )
        model, report = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
        used = "vision_model." if hasattr(model, "vision_model") else ""
        _check_loaded([key for key in report["missing_keys"] if key.startswith(used)])
        return model
    except InputError:
        raise
    except ImportError:
        raise InputError(
            f"{name} needs timm, and a torchvision that matches your torch. Install them, or use "
            "facebook/detr-resnet-50, which needs neither."
        ) from None
    except Exception as error:  # the loaders share no base class
        raise InputError(
            f"The extractor {name} cannot be loaded ({first_line(error)}). "
            "Check the name and the network, or name a folder that holds it."
        ) from None


def _load_detr(name: str, config: Any) -> Any:
    """Load DETR without timm, by mapping its ResNet's weights to transformers' own ResNet."""
    from transformers import DetrForObjectDetection, ResNetConfig

    depths, names = _RESNET_DEPTHS.get(getattr(config.backbone_config, "backbone", "")), None
    if depths and getattr(config.backbone_config, "output_stride", None) in (None, 32):
        config.backbone_config = ResNetConfig(depths=depths, out_indices=[1, 2, 3, 4])
        names = _resnet_names(depths)
    model, report = DetrForObjectDetection.from_pretrained(
        name, config=config, key_mapping=names, dtype=torch.float32, output_loading_info=True
    )
    _check_loaded(report["missing_keys"])
    return model


def _check_loaded(missing: Iterable[str]) -> None:
    if needed := [key for key in missing if not _UNUSED_WEIGHTS.search(key)]:
        raise ValueError(f"it lacks the weight {min(needed)}, which would stay random")


def _resnet_names(depths: list[int]) -> dict[str, str]:
    """Map the names of timm's ResNet weights to those of transformers."""
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for n in range(3):
        parts |= {
            f"conv{n + 1}": f"layer.{n}.convolution",
            f"bn{n + 1}": f"layer.{n}.normalization",
        }
    for stage, depth in enumerate(depths):
        for block in range(depth):
            old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            names |= {f"{old}.{theirs}": f"{new}.{ours}" for theirs, ours in parts.items()}
    return {f"model.{old}.": f"model.{new}." for old, new in names.items()}


def weights_digest(model: Any) -> str:
    """Hash each tensor's first values. Names are left out, as they change with transformers."""
    starts = sorted(p.detach().flatten()[:16].numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(b"".join(starts)).hexdigest()[:16]


class PixelRule(NamedTuple):
    """A model's channel is (the photograph's channel of that `order` − mean) / std."""

    order: list[int]
    mean: Tensor  # (3, 1, 1), on the scale from 0 to 255
    std: Tensor  # (3, 1, 1)
    is_stated: bool  # whether the processor's usual keys say just this


def pixel_rule(name: str) -> PixelRule:
    """Find the model's normalisation by showing plain colours to its own processor."""
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        shown = [Image.new("RGB", (64, 64), colour) for colour in _COLOURS]
        pixels = np.asarray(processor(images=shown, return_tensors="pt")["pixel_values"], float)
        black, *primaries, mixed = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
        slopes = (np.array(primaries) - black).T / 255  # (the model's channel, the photograph's)
        order = np.abs(slopes).argmax(1)
        std = 1 / slopes[range(3), order]
        mean = -black * std
        if not _is_close((np.array(_COLOURS[-1])[order] - mean) / std, mixed):
            raise ValueError("it does more than scale each channel")
    except Exception as error:  # the processors share no base class
        cause = first_line(error)
        raise InputError(
            f"How {name} wants its pixels is not known, as its image processor cannot be used "
            f"({cause}). Put a preprocessor_config.json beside it, install what that needs, or "
            "choose another --extractor."
        ) from None
    stated = _stated(processor)
    if order.tolist() == [0, 1, 2] and _is_close(torch.stack(stated)[..., 0, 0], [mean, std]):
        return PixelRule([0, 1, 2], *stated, True)
    found = (torch.tensor(values, dtype=torch.float32).view(3, 1, 1) for values in (mean, std))
    return PixelRule(order.tolist(), next(found), next(found), False)


def _stated(processor: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and std that the processor states. Unlike measured ones, they are exact."""
    scale = 1 / processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
    normalises = getattr(processor, "do_normalize", False)
    values = (processor.image_mean, processor.image_std) if normalises else (0.0, 1.0)
    mean, std = (scale * torch.tensor(each).view(-1, 1, 1).expand(3, 1, 1) for each in values)
    return mean, std
