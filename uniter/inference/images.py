"""From whatever names an image to its regions."""

import os
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from uniter.checkpoints.restore import RestoredModel
from uniter.runtime.device import Compute
from uniter_data import DetectFeatLmdb, InputError, Regions
from uniter_data.datasets.generation.captioning import with_box
from uniter_data.prepare.extractors import (
    Extractor,
    regions_in_use,
)
from uniter_data.prepare.feature_arrays import as_imported
from uniter_data.prepare.feature_files import read_feature_file
from uniter_data.prepare.pairing import NamedImages
from uniter_data.prepare.photograph_inputs import stored_photographs
from uniter_data.readers.decoding import MAX_PIXELS, OWN_RANGE, as_rgb, read_photograph
from uniter_data.readers.delimited import IMAGE_SUFFIX
from uniter_data.readers.image_keys import path_of
from uniter_data.readers.images import ImageRef
from uniter_data.readers.records import Broken
from uniter_data.readers.visual_genome import box_corners
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.image_layout import check_fractions
from uniter_data.storage.joined_images import side_by_side
from uniter_data.storage.origins import read_origins

ImageLike = str | os.PathLike[str] | Image.Image | Regions | ImageRef | None
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".webp", ".JPG", ".PNG", ".JPEG")


class ImageFinder:
    """A name is a photograph or an .npz file, under `folders` too, or else a key of `img_db`."""

    def __init__(
        self, restored: RestoredModel, img_db: DetectFeatLmdb | None, compute: Compute
    ) -> None:
        self._restored, self.img_db, self._compute = restored, img_db, compute
        self.folders: Sequence[Path] = ()
        self._named = lru_cache(maxsize=256)(lambda name, stamp: self._regions(name))

    def regions(self, image: ImageLike | Sequence[ImageLike]) -> Regions | None:
        """Return an image's regions, or several side by side; None for a model of text alone."""
        if image is None or not self._restored.sees_regions:
            return None
        if isinstance(image, ImageRef) and image.content is None:
            image = image.key if self.img_db is not None and image.key else image.name
        elif isinstance(image, Sequence) and not isinstance(image, str | ImageRef):
            return side_by_side([regions for regions in map(self.regions, image) if regions])
        if not isinstance(image, str | os.PathLike):
            return self._regions(image)
        file = self._path(image) or self._path(image, is_features=True)
        status = file.stat() if file else None  # another file may have taken the name
        stamp = status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return self._named(str(image), stamp)

    def boxed(self, image: ImageLike, box: Sequence[float]) -> Regions:
        """Return the regions and a last for `box`: x, y, width, height, in fractions or pixels."""
        (corners,) = self._corners(image, [box])
        return with_box(*self._record(image, corners), corners)

    def in_boxes(self, image: ImageLike, boxes: Sequence[Sequence[float]]) -> Regions:
        """A region for each box of a photograph, as `prepare-images --boxes` stores them."""
        if not isinstance(image, Image.Image) and self._path(image) is None:
            raise InputError(f"{image!r} is no photograph, which boxes need. Check the path.")
        arrays, count = self._record(image, self._corners(image, boxes))
        if len(arrays["features"]) != count + len(boxes) or "conf" in arrays:
            raise InputError("This model's extractor cannot be given boxes. Leave them out.")
        return Regions(arrays["features"][count:], arrays["norm_bb"][count:])

    def _corners(self, image: ImageLike, boxes: Sequence[Sequence[float]]) -> np.ndarray:
        """Convert boxes to their corners (n, 4), as fractions of the image."""
        size: Sequence[int] | None = (1, 1)
        try:
            if np.ndim(boxes) != 2 or not len(boxes):
                raise ValueError("give a list of boxes, each x, y, width and height")
            if np.max(boxes) > 1:
                photograph = self.photograph(image, full_size=True)
                size = photograph.size if photograph else None
            if size is None:
                raise ValueError("a stored image has no pixels, so its box must be in fractions")
            return np.stack([box_corners(box, size) for box in boxes])
        except ValueError as error:
            raise InputError(f"{error}. Correct the box.") from None

    def stored_photograph(self, key: ImageLike) -> Image.Image | None:
        """Return the photograph of an image of `img_db`, if it is still where it was read."""
        origins = read_origins(self.img_db.img_dir) if self.img_db else ()
        own = {name: origin for name, origin in origins if isinstance(key, str) and name == key}
        read = (read_photograph(name, 400, content) for name, content in stored_photographs(own))
        return next((found for found in read if not isinstance(found, Broken)), None)

    def photograph(self, image: ImageLike, full_size: bool = False) -> Image.Image | None:
        """Return the picture if `image` is one or names a file, and otherwise None."""
        if isinstance(image, Image.Image):
            return as_rgb(image)
        path = self._path(image)
        return None if path is None else _decoded(path, MAX_PIXELS if full_size else 400)

    def _regions(self, image: ImageLike) -> Regions:
        arrays, count = self._record(image)
        self._restored.check_regions(arrays["features"][:count])
        return Regions(arrays["features"][:count], arrays["norm_bb"][:count])

    def _record(self, image: ImageLike, corners: np.ndarray | None = None) -> tuple[Arrays, int]:
        """The image's arrays and its regions in use. A photograph also gets the box `corners`."""
        if isinstance(image, Regions):
            check_fractions(image.boxes, "the boxes")
            return {"features": image.features, "norm_bb": image.boxes}, len(image)
        if isinstance(image, Image.Image):
            return self._extract(as_rgb(image, self._white_level), "the image", corners)
        if isinstance(image, ImageRef):  # a photograph that a table holds
            if self.img_db is not None and (
                key := self._stored.find(image, image.key or path_of(image.name))
            ):
                return self.img_db.arrays(key), self.img_db.count(key)
            return self._extract(self._read(image.name, image.content), image.name, corners)
        name, path = str(image), self._path(image)
        is_key = self.img_db is not None and name in self.img_db
        if not is_key and (features := self._path(image, is_features=True)):
            return self._imported(features)
        can_extract = path is not None and self._restored.description.extractor is not None
        # A photograph that merely shares a stored image's file name is not that image.
        if self.img_db is not None and not can_extract:
            key = name if is_key else self._stored.find(ImageRef(name))
            if key is None and name in self._stored.strangers:
                raise InputError(
                    f"{self._stored.strangers[name]}, which {self.img_db.img_dir} holds. If they "
                    "are the same, name it without its folder."
                )
            if key is not None:
                return self.img_db.arrays(key), self.img_db.count(key)
        if path is not None:
            return self._extract(self._read(path), name, corners)
        if self.img_db is None:
            raise InputError(
                f"there is no photograph {name!r}. Check the path, or pass --img_db if it is a key."
            )
        raise InputError(
            f"{name!r} is neither a key of {self.img_db.img_dir} nor a photograph. Check the name."
        )

    def _imported(self, path: Path) -> tuple[Arrays, int]:
        """Read a feature file into the arrays and count that `prepare-images` would store."""
        record = read_feature_file(path)
        if isinstance(record, Broken):
            raise record.as_error()
        return as_imported(record.arrays, self._restored.region_rule)

    def _path(self, image: ImageLike, is_features: bool = False) -> Path | None:
        if not isinstance(image, str | os.PathLike):
            return None
        has_suffix = re.search(IMAGE_SUFFIX + "$", name := os.fspath(image), re.I)
        # Winoground's rows leave the suffix out. A stored image of that name comes first.
        names = [
            name + suffix for suffix in _USUAL_SUFFIXES if not has_suffix and self.img_db is None
        ]
        paths = (folder / each for each in (name, *names) for folder in [*self.folders, Path()])
        files = (path for path in paths if os.path.isfile(path))
        return next(
            (path for path in files if (path.suffix.lower() == ".npz") == is_features), None
        )

    @property
    def _white_level(self) -> int:
        return (self._restored.description.extractor or {}).get("white_level", 0)

    def _read(self, path: Path | str, content: bytes | None = None) -> Image.Image:
        size = self._extractor(str(path)).settings.image_size
        return _decoded(path, size, content, self._white_level)

    def _extract(
        self, photograph: Image.Image, name: str, corners: np.ndarray | None
    ) -> tuple[Arrays, int]:
        extractor = self._extractor(name)
        (extracted,) = extractor(
            [extractor.pixels(photograph)], [None if corners is None else np.atleast_2d(corners)]
        )
        count = regions_in_use(extracted, self._restored.region_rule)
        # Rounded as in a database, so that a photograph and its stored regions score alike.
        return {key: array.astype(np.float16) for key, array in extracted[0].items()}, count

    def _extractor(self, name: str) -> Extractor:
        self._restored.require_extractor(name)
        return self._loaded_extractor

    @cached_property
    def _loaded_extractor(self) -> Extractor:
        return self._restored.load_extractor(self._compute)

    @cached_property
    def _stored(self) -> NamedImages:
        assert self.img_db is not None
        return NamedImages(self.img_db)


def _decoded(
    path: Path | str, at_least: int, content: bytes | None = None, white_level: int = OWN_RANGE
) -> Image.Image:
    photograph = read_photograph(path, at_least, content, white_level)
    if isinstance(photograph, Broken):
        raise photograph.as_error()
    return photograph
