"""Regions from photographs, by a Hugging Face backbone or detector."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uniter_data.errors import InputError
from uniter_data.prepare.feature_arrays import norm_boxes
from uniter_data.prepare.vision_models import load_vision_model, pixel_statistics
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.image_layout import RegionRule

DEFAULT_EXTRACTOR = "facebook/dinov2-small"
MAX_IMAGE_SIZE = 2048
Extracted = tuple[Arrays, int | None]  # a record, and its regions in use where no threshold decides


@dataclass(frozen=True)
class ExtractorSettings:
    """Stored with databases and checkpoints. A 0 stands for the extractor's default."""

    name: str = DEFAULT_EXTRACTOR
    grid: int = 0
    image_size: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class Extractor:
    settings: ExtractorSettings

    def __init__(self, model: Any, name: str, device: torch.device) -> None:
        self.model, self.device = model.eval().to(device), device
        self._mean, self._std = (each.to(device) for each in pixel_statistics(name))

    def pixels(self, photograph: Image.Image) -> np.ndarray:
        """uint8 (h, w, 3)."""
        raise NotImplementedError

    def __call__(
        self, pixels: Sequence[np.ndarray], boxes: Sequence[np.ndarray | None]
    ) -> list[Extracted]:
        """boxes: for each photograph, None or (n, 4) fractions to take features for as well."""
        raise NotImplementedError

    def normalised(self, pixels: np.ndarray) -> Tensor:
        """uint8 (B, h, w, 3) → (B, 3, h, w)."""
        return (
            torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) - self._mean
        ) / self._std


class GridExtractor(Extractor):
    """The whole image, then an N×N grid row by row. Photographs are squeezed, never cropped."""

    def __init__(self, model: Any, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(getattr(model, "vision_model", model), settings.name, device)
        patch = getattr(self.model.config, "patch_size", 1)
        size = max(1, round((settings.image_size or 224) / patch)) * patch
        self.settings = replace(settings, grid=settings.grid or 4, image_size=size)
        accepted = inspect.signature(self.model.forward).parameters
        self._options = {name: True for name in ("interpolate_pos_encoding",) if name in accepted}
        grid = self.settings.grid
        side = self.feature_maps([np.zeros((size, size, 3), np.uint8)])[1].size(1)
        if grid > side:
            raise InputError(
                f"At {size} pixels, {settings.name} sees only {side}×{side} cells, fewer than "
                f"--grid {grid}. Lower it, or raise --image_size."
            )
        rows, columns = np.divmod(np.arange(grid * grid), grid)
        self._cells = np.stack([columns, rows, columns + 1, rows + 1], axis=1) / grid

    def __str__(self) -> str:
        name, grid, size = self.settings.name, self.settings.grid, self.settings.image_size
        return f"{name} at {size} pixels, as the whole image and a {grid}×{grid} grid"

    def pixels(self, photograph: Image.Image) -> np.ndarray:
        size = self.settings.image_size
        return np.asarray(photograph.resize((size, size), Image.Resampling.BICUBIC))

    @torch.no_grad()
    def feature_maps(self, pixels: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Each whole image's feature (B, d), and its map (B, side, side, d)."""
        states = self.model(self.normalised(np.stack(pixels)), **self._options).last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3)), states.permute(0, 2, 3, 1)
        side = int(states.size(1) ** 0.5)
        patches = states[:, -side * side :]
        whole = states[:, 0] if states.size(1) > side * side else patches.mean(1)
        return whole, patches.unflatten(1, (side, side))

    def __call__(
        self, pixels: Sequence[np.ndarray], boxes: Sequence[np.ndarray | None]
    ) -> list[Extracted]:
        extracted: list[Extracted] = []
        for whole, feature_map, given in zip(*self.feature_maps(pixels), boxes):
            corners = self._cells if given is None else np.concatenate([self._cells, given])
            features = torch.cat([whole[None], _pooled(feature_map, corners)]).cpu().numpy()
            norm_bb = norm_boxes(np.concatenate([[[0, 0, 1, 1]], corners]))
            extracted.append(({"features": features, "norm_bb": norm_bb}, 1 + len(self._cells)))
        return extracted


def _pooled(feature_map: Tensor, corners: np.ndarray) -> Tensor:
    """The mean of (side, side, d) over each of (n, 4) boxes, by covered area: (n, d)."""
    edges = np.linspace(0, 1, len(feature_map) + 1)
    across, down = (
        (np.minimum(corners[:, [axis + 2]], edges[1:]) - np.maximum(corners[:, [axis]], edges[:-1]))
        for axis in (0, 1)
    )
    areas = (down.clip(0)[:, :, None] * across.clip(0)[:, None, :]).reshape(len(corners), -1)
    weights = torch.from_numpy(areas / areas.sum(1, keepdims=True)).to(feature_map)
    return weights @ feature_map.flatten(0, 1)


class DetrExtractor(Extractor):
    """Detected objects, most confident first, with class probabilities."""

    def __init__(self, model: Any, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(model, settings.name, device)
        if settings.grid:
            raise InputError(f"{settings.name} detects objects, and has no grid. Leave out --grid.")
        self.settings = replace(settings, image_size=settings.image_size or 800)

    def __str__(self) -> str:
        return f"{self.settings.name} at {self.settings.image_size} pixels, as detected objects"

    def pixels(self, photograph: Image.Image) -> np.ndarray:
        scale = self.settings.image_size / max(photograph.size)
        width, height = (max(1, round(side * scale)) for side in photograph.size)
        return np.asarray(photograph.resize((width, height), Image.Resampling.BILINEAR))

    @torch.no_grad()
    def __call__(
        self, pixels: Sequence[np.ndarray], boxes: Sequence[np.ndarray | None]
    ) -> list[Extracted]:
        # Always one square, so that a photograph's regions do not depend on its batch.
        size = self.settings.image_size
        padded = np.zeros((len(pixels), size, size, 3), np.uint8)
        mask = torch.zeros(len(pixels), size, size, dtype=torch.long)
        for number, image in enumerate(pixels):
            padded[number, : image.shape[0], : image.shape[1]] = image
            mask[number, : image.shape[0], : image.shape[1]] = 1
        mask = mask.to(self.device)
        output = self.model(pixel_values=self.normalised(padded) * mask[:, None], pixel_mask=mask)
        outputs = (output.last_hidden_state, output.logits.softmax(-1), output.pred_boxes)
        return [detections(*image) for image in zip(*(o.cpu().numpy() for o in outputs))]


def detections(features: np.ndarray, classes: np.ndarray, boxes: np.ndarray) -> Extracted:
    """features: (Q, d). classes: (Q, C), "no object" last. boxes: (Q, 4) centres and sizes."""
    conf = classes[:, :-1].max(1, keepdims=True)
    corners = np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)
    arrays = {
        "features": features,
        "norm_bb": norm_boxes(corners.clip(0, 1)),
        "conf": conf,
        "soft_labels": np.roll(classes, 1, axis=1),  # UNITER has the background first
    }
    order = np.argsort(-conf[:, 0], kind="stable")
    return {name: array[order] for name, array in arrays.items()}, None


def regions_in_use(extracted: Extracted, rule: RegionRule) -> int:
    arrays, count = extracted
    return count or rule.count(len(arrays["features"]), arrays.get("conf"))


def load_extractor(settings: ExtractorSettings, device: torch.device | None = None) -> Extractor:
    """On a GPU, if there is one and no `device` is given."""
    if settings.image_size > MAX_IMAGE_SIZE:
        raise InputError(f"--image_size is over the limit of {MAX_IMAGE_SIZE} pixels. Lower it.")
    if Path(settings.name).is_dir():  # so that it is found again from another folder
        settings = replace(settings, name=str(Path(settings.name).resolve()))
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each size of photograph
    model = load_vision_model(settings.name)
    if getattr(model, "vision_model", model).main_input_name != "pixel_values":
        raise InputError(f"{settings.name} is not an image model. Try {DEFAULT_EXTRACTOR}.")
    is_detr = model.config.model_type == "detr"
    return (DetrExtractor if is_detr else GridExtractor)(model, settings, device)
