"""Loading Hugging Face image models, and how each wants its pixels."""

import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from uniter_data.errors import InputError

_IMAGENET = SimpleNamespace(
    do_rescale=True,
    rescale_factor=1 / 255,
    do_normalize=True,
    image_mean=[0.485, 0.456, 0.406],
    image_std=[0.229, 0.224, 0.225],
)
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def load_vision_model(name: str) -> Any:
    """A detector for DETR, else a backbone."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "detr":
            return _load_detr(name, config)
        return transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32
        )
    except ImportError:
        raise InputError(
            f"{name} needs timm, and a torchvision that matches your torch. Install them, or use "
            "facebook/detr-resnet-50, which needs neither."
        ) from None
    except Exception as error:  # the loaders share no base class
        raise InputError(
            f"The extractor {name} cannot be loaded ({_cause(error)}). "
            "Check the name and the network, or name a folder that holds it."
        ) from None


def _load_detr(name: str, config: Any) -> Any:
    """The published weights are for timm's ResNet. transformers' own is the same network."""
    from transformers import DetrForObjectDetection, ResNetConfig

    depths, names = _RESNET_DEPTHS.get(getattr(config.backbone_config, "backbone", "")), None
    if depths and getattr(config.backbone_config, "output_stride", None) in (None, 32):
        config.backbone_config = ResNetConfig(depths=depths, out_indices=[1, 2, 3, 4])
        names = _resnet_names(depths)
    model, report = DetrForObjectDetection.from_pretrained(
        name, config=config, key_mapping=names, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:  # they would stay random
        raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
    return model


def _resnet_names(depths: list[int]) -> dict[str, str]:
    """From timm's to transformers'."""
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


def pixel_statistics(name: str) -> tuple[Tensor, Tensor]:
    """The mean and the deviation (3 or 1, 1, 1) by which pixels from 0 to 255 are normalised."""
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        warnings.warn(
            f"{name} has no image processor, so it is given ImageNet's statistics.", stacklevel=2
        )
        processor = _IMAGENET
    except (ImportError, ValueError) as error:
        raise InputError(
            f"The image processor of {name} cannot be loaded ({_cause(error)}). Install what it "
            "needs, or choose another extractor."
        ) from None
    scale = 1 / processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else (0.0, 1.0)
    return scale * torch.tensor(mean).view(-1, 1, 1), scale * torch.tensor(std).view(-1, 1, 1)


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
