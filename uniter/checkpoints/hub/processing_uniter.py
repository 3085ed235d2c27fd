"""The processor of an export. `bundling` writes it out with what it imports from our packages."""

import copy
import inspect
import io
import json
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoTokenizer, BatchFeature, ProcessorMixin, logging
from transformers.utils import cached_file

from uniter_data.datasets.downstream.prompt_template import TEXT, PromptTemplate
from uniter_data.prepare.extractors import (
    Extractor,
    ExtractorSettings,
    load_extractor,
    regions_in_use,
)
from uniter_data.prepare.feature_arrays import as_imported, image_arrays
from uniter_data.readers.columns import as_text
from uniter_data.readers.decoding import as_rgb, drafted
from uniter_data.storage.image_layout import RegionRule, as_panel
from uniter_data.tokenization import FastEncoder, PlainTextEncoder

PROCESSOR_CONFIG, PROCESSOR_CODE = "processor_config.json", "processing_uniter.py"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_PHOTOGRAPHS_AT_ONCE = 16
ImageRegions = tuple[np.ndarray, np.ndarray]  # features (R, d) and boxes (R, 6), in float16


class UniterProcessor(ProcessorMixin):
    """Turns texts and their images into a batch for the model.

    `settings` are those of processor_config.json. `bundled` has the local path of each of their
    `extractor_files`. The extractor runs on `device`.
    """

    def __init__(
        self,
        tokenizer: Any,
        settings: Mapping[str, Any],
        bundled: Mapping[str, str] | None = None,
        device: Any = "cpu",
    ) -> None:
        super().__init__(tokenizer)
        self.settings, self._bundled, self._device = dict(settings), dict(bundled or {}), device
        self._encoder = (FastEncoder if tokenizer.is_fast else PlainTextEncoder)(tokenizer)
        self._rule = RegionRule(**settings["region_rule"])
        self._extractor: Extractor | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        name = pretrained_model_name_or_path
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        settings = json.loads(Path(cached_file(name, PROCESSOR_CONFIG, **hub)).read_bytes())
        bundled = {file: cached_file(name, file, **hub) for file in settings["extractor_files"]}
        is_trusted = options.get("trust_remote_code", False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=is_trusted, **hub)
        return cls(tokenizer, settings, bundled, options.get("device", "cpu"))

    def save_pretrained(self, save_directory: Any, **options: Any) -> None:
        folder = Path(save_directory)
        self.tokenizer.save_pretrained(folder)
        (folder / PROCESSOR_CONFIG).write_text(json.dumps(self.settings, indent=2))
        for name, file in {PROCESSOR_CODE: inspect.getfile(type(self)), **self._bundled}.items():
            if (folder / name).resolve() != Path(file).resolve():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / name)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings)

    @property
    def model_input_names(self) -> list[str]:
        regions = ["region_features", "region_boxes", "region_mask"]
        return ["input_ids", "attention_mask", *(regions if self.settings["img_dim"] else [])]

    def __call__(
        self,
        images: Any = None,
        text: Any = None,
        regions: Any = None,
        return_tensors: Any = "pt",
        padding: bool | str = True,
        truncation: bool | str = True,
        max_length: int | None = None,
    ) -> BatchFeature:
        """Return a padded batch. One text serves all images, and one image all texts.

        text: a string, or a dict that fills the braces of the model's prompt; or a list of those.
        images: a PIL image; or a list, with an image, a list of images or None for each text.
        regions: in place of images, each a dict or an .npz file with `features` (R, width) and
        `boxes` (R, 4), which are x1, y1, x2, y2 as fractions of the image.
        """
        if regions is not None and images is not None:
            raise ValueError("regions take the place of images. Pass only one of them.")
        images, settings = regions if images is None else images, self.settings
        if images is None and settings["img_dim"] and settings["is_classifier"]:
            raise ValueError("This model takes images. For a text without one, pass images=[None].")
        texts, images = _paired("" if text is None else text, images)
        positions = min(max_length or settings["positions"], settings["positions"])
        rows = [np.array(self._ids(each, positions, bool(truncation))) for each in texts]
        length = positions - settings["masks"] + 1 if padding == "max_length" else 1
        batch = {
            "input_ids": _padded(rows, length, np.int64, settings["pad"]),
            "attention_mask": _padded([np.ones(len(row)) for row in rows], length, np.int64),
        }
        if settings["img_dim"]:
            features, boxes = zip(*self._regions_of_rows(images))
            # At least one place, so that every batch has the same inputs.
            batch["region_features"] = _padded(features, 1, np.float32)
            batch["region_boxes"] = _padded(boxes, 1, np.float32)
            batch["region_mask"] = _padded([np.ones(len(each)) for each in boxes], 1, np.int64)
        return BatchFeature(batch, tensor_type=return_tensors)

    def _ids(self, text: Any, positions: int, cuts: bool) -> list[int]:
        settings = self.settings
        mask = self.tokenizer.convert_ids_to_tokens(settings["mask"]), settings["mask"]
        if settings["prompt"]:
            template = PromptTemplate(settings["prompt"], self._encoder, *mask)
            fields = text if isinstance(text, Mapping) else {TEXT: text}
            ids, is_cut = template.filled(fields, positions, settings["masks"])
        else:
            if not isinstance(text, str | None):
                raise ValueError(f"A text is a {type(text).__name__}. Pass strings.")
            if settings["is_classifier"]:  # for which "[MASK]" is only characters
                ids = self._encoder([as_text(text)])[0]
            else:
                ids = self._encoder.with_masks(as_text(text), *mask)
            ids, is_cut = ids[: positions - 2], len(ids) > positions - 2
        if is_cut and not cuts:
            raise ValueError(f"A text has over {positions} tokens. Pass truncation=True.")
        return [settings["cls"], *ids, settings["sep"]]

    def _regions_of_rows(self, images: list[Any]) -> list[ImageRegions]:
        """A row's images stand side by side, as the panels of one picture."""
        rows = [[each for each in _listed(row) if each is not None] for row in images]
        distinct = {id(each): each for row in rows for each in row}
        photographs = [each for each in distinct.values() if isinstance(each, Image.Image)]
        found = dict(zip(map(id, photographs), self._extracted(photographs)))
        found |= {n: self._imported(each) for n, each in distinct.items() if n not in found}
        joined = []
        for row in rows:
            features, boxes = [np.zeros((0, self.settings["img_dim"]))], [np.zeros((0, 6))]
            for place, image in enumerate(row):
                features.append(found[id(image)][0])
                boxes.append(as_panel(found[id(image)][1], place, len(row)))
            joined.append((np.concatenate(features), np.concatenate(boxes)))
        return joined

    def _imported(self, given: Any) -> ImageRegions:
        if not isinstance(given, Mapping):
            raise ValueError(
                f"An image is a {type(given).__name__}. Pass PIL images, or as regions a dict of "
                "features and boxes. Name the arguments: processor(text=..., images=...)."
            )
        arrays, count = as_imported(image_arrays(given), self._rule)
        features, boxes = arrays["features"], arrays["norm_bb"]
        if features.shape != (len(boxes), self.settings["img_dim"]):
            raise ValueError(
                f"The features have the shape {features.shape}, and there are {len(boxes)} boxes. "
                f"Pass a row of {self.settings['img_dim']} features for each box."
            )
        return features[:count], boxes[:count]

    def _extracted(self, photographs: list[Image.Image]) -> list[ImageRegions]:
        found = []
        for first in range(0, len(photographs), _PHOTOGRAPHS_AT_ONCE):
            extractor, batch = self._loaded_extractor(), photographs[first:][:_PHOTOGRAPHS_AT_ONCE]
            size, white = extractor.settings.image_size, extractor.settings.white_level
            pixels = [extractor.pixels(as_rgb(_as_we_decode(p, size), white)) for p in batch]
            for record in extractor(pixels, [None] * len(pixels)):
                count = regions_in_use(record, self._rule)
                # Rounded, as the features were that the model was trained on.
                features, boxes = (record[0][n].astype(np.float16) for n in ("features", "norm_bb"))
                found.append((features[:count], boxes[:count]))
        return found

    def _loaded_extractor(self) -> Extractor:
        if self.settings["extractor"] is None:
            raise ValueError(
                "This model has no extractor for photographs. Pass regions=, with features of the "
                "kind that it was trained on."
            )
        if self._extractor is None:
            settings, verbosity = dict(self.settings["extractor"]), logging.get_verbosity()
            for file in self._bundled.values():
                settings["name"] = str(Path(file).parent)
            placement: Any = SimpleNamespace(
                device=torch.device(self._device), autocast=nullcontext
            )
            self._extractor = load_extractor(ExtractorSettings(**settings), placement)
            logging.set_verbosity(verbosity)
        return self._extractor


def _as_we_decode(photograph: Image.Image, size: int) -> Image.Image:
    """Training read a large JPEG at a reduced size. The caller's own image stays as it is."""
    file = getattr(photograph, "fp", None)
    if file is None or photograph.format not in ("JPEG", "MPO"):
        return photograph
    file.seek(0)
    return drafted(Image.open(io.BytesIO(file.read())), size)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _paired(texts: Any, images: Any) -> tuple[list[Any], list[Any]]:
    texts, images = _listed(texts), _listed(images)
    count = max(len(texts), len(images))
    if not {len(texts), len(images)} <= {1, count} - {0}:
        raise ValueError(f"There are {len(texts)} texts and {len(images)} images. Pair them up.")
    return texts * (count // len(texts)), images * (count // len(images))


def _padded(rows: Any, least: int, dtype: type, filler: int = 0) -> np.ndarray:
    """Stack arrays (n, ...) into (B, longest, ...), where the longest is at `least` so long."""
    longest = max(least, *map(len, rows))
    stacked = np.full((len(rows), longest, *rows[0].shape[1:]), filler, dtype)
    for target, row in zip(stacked, rows):
        target[: len(row)] = row
    return stacked
