"""From whatever names an image to its regions."""

import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from uniter.checkpoints.restore import RestoredModel
from uniter_data import DetectFeatLmdb, InputError, RegionRule, Regions
from uniter_data.files.lines import Broken
from uniter_data.prepare.extractors import (
    Extractor,
    ExtractorSettings,
    load_extractor,
    regions_in_use,
)
from uniter_data.prepare.image_keys import KeyMatcher
from uniter_data.prepare.photographs import as_rgb, read_photograph

ImageLike = str | os.PathLike[str] | Image.Image | Regions | None


class ImageFinder:
    """A name is a photograph's path, under `folders` too, or else a key of `img_db`."""

    def __init__(
        self, restored: RestoredModel, img_db: DetectFeatLmdb | None, device: torch.device
    ) -> None:
        self._restored, self.img_db, self._device = restored, img_db, device
        self.folders: Sequence[Path] = ()
        self._named = lru_cache(maxsize=256)(self._find)

    def regions(self, image: ImageLike) -> Regions | None:
        """None for a model that never saw regions."""
        if image is None or not self._restored.sees_regions:
            return None
        if isinstance(image, Regions):
            regions = image
        elif isinstance(image, Image.Image):
            regions = self._extract(as_rgb(image), "the image")
        else:
            regions = self._named(os.fspath(image))
        if regions.features.shape[1] != self._restored.model.img_dim:
            raise InputError(
                f"its features are {regions.features.shape[1]} wide, but the model takes "
                f"{self._restored.model.img_dim}. Use features of the kind that it was trained on."
            )
        return regions

    def photograph(self, image: ImageLike) -> Image.Image | None:
        """The picture itself, where there is one to be had."""
        if isinstance(image, Image.Image):
            return as_rgb(image)
        path = self._path(os.fspath(image)) if isinstance(image, str | os.PathLike) else None
        return None if path is None else _read(path, 400)

    def key(self, name: str) -> str | None:
        if self.img_db is None:
            return None
        return name if name in self.img_db else self._matcher.find(name)

    def _find(self, name: str) -> Regions:
        path = self._path(name)
        can_extract = path is not None and self._restored.description.extractor is not None
        # A photograph that merely shares a stored image's file name is not that image.
        if self.img_db is not None and not can_extract and (key := self.key(name)):
            return self.img_db.regions(key)
        if path is not None:
            return self._extract(_read(path, self._extractor(name).settings.image_size), name)
        if self.img_db is None:
            raise InputError(
                f"there is no photograph {name!r}. Check the path, or pass --img_db if it is a key."
            )
        raise InputError(
            f"{name!r} is neither a key of {self.img_db.img_dir} nor a photograph. Check the name."
        )

    def _path(self, name: str) -> Path | None:
        paths = (folder / name for folder in [*self.folders, Path()])
        return next(
            (path for path in paths if os.path.isfile(path) and path.suffix != ".npz"), None
        )

    def _extract(self, photograph: Image.Image, name: str) -> Regions:
        extractor = self._extractor(name)
        (extracted,) = extractor([extractor.pixels(photograph)], [None])
        count = regions_in_use(extracted, self._restored.description.region_rule or RegionRule())
        # Rounded as in a database, so that a photograph and its stored regions score alike.
        return Regions(
            *(extracted[0][key][:count].astype(np.float16) for key in ("features", "norm_bb"))
        )

    def _extractor(self, name: str) -> Extractor:
        if self._restored.description.extractor is None:
            raise InputError(
                f"{name} is a photograph, but {self._restored.path} was trained on imported "
                "features, so it has no extractor. Import this image's features the same way, "
                "and pass its key with --img_db."
            )
        return self._loaded_extractor

    @cached_property
    def _loaded_extractor(self) -> Extractor:
        settings = ExtractorSettings(**self._restored.description.extractor or {})
        return load_extractor(settings, self._device)

    @cached_property
    def _matcher(self) -> KeyMatcher:
        return KeyMatcher(self.img_db or (), self.img_db and self.img_db.img_dir)


def _read(path: Path, at_least: int) -> Image.Image:
    photograph = read_photograph(path, at_least)
    if isinstance(photograph, Broken):
        raise photograph.as_error()
    return photograph
