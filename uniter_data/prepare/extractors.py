"""Regions from photographs, by a Hugging Face backbone or detector."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uniter_data.errors import InputError
from uniter_data.prepare.vision_models import load_vision_model, pixel_rule, weights_digest
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.image_layout import RegionRule, check_region_count, norm_boxes

DEFAULT_EXTRACTOR = "facebook/dinov2-small"
MAX_IMAGE_SIZE = 2048
_MOST_SPECIAL_TOKENS = 9  # before the patches: CLS, and registers
Extracted = tuple[Arrays, int | None]  # a record, and its regions in use where no threshold decides


@dataclass(frozen=True)
class ExtractorSettings:
    """Stored with databases and checkpoints. A 0 stands for the extractor's default."""

    name: str = DEFAULT_EXTRACTOR
    grid: int = 0
    image_size: int = 0
    weights: str = ""  # a digest, for a model in a local folder
    pixels: str = ""  # "measured", where the processor does more than its usual keys say
    white_level: int = 0  # of pictures with over 8 bits
    pooled: bool = False  # whether the model's own pooling head gives the whole image's region

    def to_dict(self) -> dict[str, Any]:
        always = ("grid", "image_size")
        return {key: value for key, value in asdict(self).items() if value or key in always}


class Placement(Protocol):
    """Where an extractor runs, and in which precision."""

    @property
    def device(self) -> torch.device: ...

    @property
    def precision(self) -> str: ...

    def autocast(self) -> AbstractContextManager[Any]: ...


class Extractor:
    settings: ExtractorSettings

    def __init__(
        self, model: Any, settings: ExtractorSettings, placement: Placement | None
    ) -> None:
        self.device = placement.device if placement else torch.device("cpu")
        self._autocast = placement.autocast if placement else nullcontext
        self.model = model.eval().to(self.device)
        self._order, mean, std, is_stated = pixel_rule(settings.name)
        self._mean, self._std = mean.to(self.device), std.to(self.device)
        self.settings = replace(settings, pixels="" if is_stated else "measured")
        if settings.pooled and not getattr(model, "use_head", False):
            raise InputError(f"{settings.name} has no pooling head. Leave out --pooled.")

    def pixels(self, photograph: Image.Image) -> np.ndarray:
        """Resize a photograph to the model's input: uint8 (h, w, 3)."""
        raise NotImplementedError

    def __call__(
        self, pixels: Sequence[np.ndarray], boxes: Sequence[np.ndarray | None]
    ) -> list[Extracted]:
        """Extract regions. Each of `boxes` is None, or (n, 4) fractions for more features."""
        raise NotImplementedError

    def normalised(self, pixels: np.ndarray) -> Tensor:
        """uint8 (B, h, w, 3) → (B, 3, h, w)."""
        channels = torch.from_numpy(pixels[..., self._order].copy()).to(self.device)
        return (channels.permute(0, 3, 1, 2) - self._mean) / self._std


class GridExtractor(Extractor):
    """The whole image, then an N×N grid row by row. Photographs are squeezed, never cropped."""

    def __init__(
        self, model: Any, settings: ExtractorSettings, placement: Placement | None
    ) -> None:
        super().__init__(getattr(model, "vision_model", model), settings, placement)
        patch = getattr(self.model.config, "patch_size", 1)
        size = max(1, round((settings.image_size or 224) / patch)) * patch
        self.settings = replace(self.settings, grid=settings.grid or 4, image_size=size)
        accepted = inspect.signature(self.model.forward).parameters
        self._options = {name: True for name in ("interpolate_pos_encoding",) if name in accepted}
        grid = self.settings.grid
        check_region_count(1 + grid * grid, f"With --grid {grid}, an image")
        side = self._checked_side(size)
        if grid > side:
            raise InputError(
                f"At {size} pixels, {settings.name} sees only {side}×{side} cells, fewer than "
                f"--grid {grid}. Lower it, or raise --image_size."
            )
        rows, columns = np.divmod(np.arange(grid * grid), grid)
        self._cells = np.stack([columns, rows, columns + 1, rows + 1], axis=1) / grid

    def _checked_side(self, size: int) -> int:
        """Return the feature map's side. Refuses a model that masks or shuffles its patches."""
        noise = [np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)]
        try:
            first, second = (self.feature_maps(noise)[1] for _ in range(2))
            if (first - second).norm() > 0.01 * first.norm():
                raise ValueError("it draws its patches at random")
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.settings.name} gives no grid of features ({error}). Choose another "
                "--extractor."
            ) from None
        return first.size(1)

    def __str__(self) -> str:
        name, grid, size = self.settings.name, self.settings.grid, self.settings.image_size
        return f"{name} at {size} pixels, as the whole image and a {grid}×{grid} grid"

    def pixels(self, photograph: Image.Image) -> np.ndarray:
        size = self.settings.image_size
        return np.asarray(photograph.resize((size, size), Image.Resampling.BICUBIC))

    @torch.no_grad()
    def feature_maps(self, pixels: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Each whole image's feature (B, d), and its map (B, side, side, d)."""
        with self._autocast():
            output = self.model(self.normalised(np.stack(pixels)), **self._options)
        states = output.last_hidden_state.float()
        if states.dim() == 4 and states.size(2) == states.size(3):
            return states.mean((2, 3)), states.permute(0, 2, 3, 1)
        side = int(states.size(1) ** 0.5)
        if states.dim() != 3 or states.size(1) - side * side > _MOST_SPECIAL_TOKENS:
            raise ValueError(f"its states have the shape {tuple(states.shape[1:])}")
        patches = states[:, -side * side :]
        whole = states[:, 0] if states.size(1) > side * side else patches.mean(1)
        if self.settings.pooled:
            whole = output.pooler_output.float()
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

    def __init__(
        self, model: Any, settings: ExtractorSettings, placement: Placement | None
    ) -> None:
        super().__init__(model, settings, placement)
        if settings.grid:
            raise InputError(f"{settings.name} detects objects, and has no grid. Leave out --grid.")
        self.settings = replace(self.settings, image_size=settings.image_size or 800)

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
        with self._autocast():
            inputs = self.normalised(padded) * mask[:, None]
            output = self.model(pixel_values=inputs, pixel_mask=mask)
        outputs = (output.last_hidden_state, output.logits.float().softmax(-1), output.pred_boxes)
        return [detections(*image) for image in zip(*(o.float().cpu().numpy() for o in outputs))]


def detections(features: np.ndarray, classes: np.ndarray, boxes: np.ndarray) -> Extracted:
    """Make a record of features (Q, d), classes (Q, C; "no object" last), boxes (Q, 4; cxcywh)."""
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


def load_extractor(settings: ExtractorSettings, placement: Placement | None = None) -> Extractor:
    """Load an extractor. Without a `placement`, it runs on the CPU in float32."""
    if settings.image_size > MAX_IMAGE_SIZE:
        raise InputError(f"--image_size is over the limit of {MAX_IMAGE_SIZE} pixels. Lower it.")
    is_local = Path(settings.name).is_dir()
    if settings.weights and not is_local:  # or a stranger's model of that name might be fetched
        raise InputError(
            f"The extractor {settings.name} was a local folder, and is not here. Put it at that "
            "path, or name stored images, with --img_db."
        )
    model = load_vision_model(settings.name)
    if is_local:  # absolute, so that it is found again from another folder
        path, digest = Path(settings.name).resolve(), weights_digest(model)
        settings = replace(settings, name=str(path), weights=digest)
    if getattr(model, "vision_model", model).main_input_name != "pixel_values":
        raise InputError(f"{settings.name} is not an image model. Try {DEFAULT_EXTRACTOR}.")
    is_detr = model.config.model_type == "detr"
    return (DetrExtractor if is_detr else GridExtractor)(model, settings, placement)
